"""Lays a model's sites and carries out in a path, once their roles and axes are known."""

import math
from collections.abc import Collection

from numpyro_vkf.errors import ModelError
from numpyro_vkf.families import Family, Term
from numpyro_vkf.frontend.layout import Layout, grid_sizes
from numpyro_vkf.frontend.linearity import Linearity
from numpyro_vkf.frontend.placement import Placement
from numpyro_vkf.frontend.tracing import TracedModel
from numpyro_vkf.grid import Block, Scatter, StateSlice, StepSite
from numpyro_vkf.hmm import DiscreteSite, HiddenMarkovModel
from numpyro_vkf.lags import Register
from numpyro_vkf.outputs import KEY
from numpyro_vkf.program.program import Program
from numpyro_vkf.ssm import StateSpaceModel


class _Assembly:
    def __init__(self, traced: TracedModel, layout: Layout, placement: Placement, linearity: Linearity) -> None:
        self.traced, self.layout, self.placement, self.linearity = traced, layout, placement, linearity
        program, self.metadata = traced.program, traced.metadata
        self.shapes = {name: x.shape for name, x in program.shapes.unconstrained.items()}
        self.shapes |= {carry.name: carry.shape for carry in program.reach.carries}
        self.shapes |= {output.name: output.like.shape for output in program.reach.step_outputs}
        length, counts = grid_sizes(layout, self.shapes)
        if not layout.axes:  # only the observations run over time
            families, timed = traced.whole_families(), placement.term_axes.items()
            ends = [x.first_step + families[name].shape[x.time] for name, x in timed if x and x.time is not None]
            length = max(ends, default=1)
        self.grid = (length, math.prod(counts))

    def side_by_side(self, names: Collection[str], start: int) -> tuple[list[StateSlice], int]:
        parts = []
        for name in names:
            parts.append(StateSlice(name, Block(self.shapes[name], self.layout.axes[name], self.grid), start))
            start = parts[-1].components.stop
        return parts, start

    def term(self, name: str, family: Family, size: int = 0) -> Term:
        """For pairs of this `size`."""
        own, linearity = self.placement.term_axes[name], self.linearity
        cells = self.placement.cells.get(name)
        place = Scatter.of(cells, self.grid, size) if own is None else Block(family.shape, own, self.grid)
        has_sampler = self.metadata.site_of(name).has_sampler
        return Term(place, family, name in linearity.affine_terms, name in linearity.curved_terms, has_sampler)

    def series_sites(self, terms: Collection[str]) -> dict[str, Block]:
        found = {}
        for name, family in self.traced.families(self.linearity.nonlinear_params).items():
            if name in terms:
                continue
            if (own := self.placement.term_axes[name]) is None:
                raise ModelError(
                    f"Site '{name}' is ragged, and depends on no step of the path. Pad it to (series, ...) and mask it."
                )
            found[name] = Block(family.shape, own, self.grid)
        return found

    def step_sites(self, linear_params: Collection[str]) -> tuple[StepSite, ...]:
        program, found = self.traced.program, []
        paths = {name: self.layout.axes[name] for name in self.layout.named("path")}
        for name, own in (paths | self.placement.value_axes).items():
            is_affine = name in self.linearity.affine_sites
            # The model reads a linear parameter once for all steps, so a filter can follow only an affine map of it.
            if own.time is not None and (is_affine or program.sources.values[name].isdisjoint(linear_params)):
                found.append(StepSite(name, Block(program.shapes.values[name].shape, own, self.grid), is_affine))
        return tuple(found)

    def centres_given(self, names: Collection[str]) -> Program:
        inputs = {name: self.traced.initial.shapes[name] for name in [*names, *self.metadata.named("param")]}
        return self.traced.retrace(lambda out: out.unconstrained, inputs)

    def hmm(self, order: int) -> HiddenMarkovModel:
        families, sites = self.traced.whole_families(), self.metadata.sites
        terms = {name: self.term(name, families[name]) for name in self.placement.term_axes}
        parts = self.side_by_side(self.layout.axes, 0)[0]
        discrete = tuple(DiscreteSite(part.name, part.block, sites[part.name].values) for part in parts)
        # A counter is left out, since NumPyro's own must start again with each call.
        carries = [x for x in self.traced.program.reach.carries if not (x.is_counter or x.is_sum or KEY in x.sources)]
        handed_on = tuple(carry.name for carry in carries if carry.shape[0] == self.grid[0] - 1)
        return HiddenMarkovModel(terms, discrete, order, self.grid, handed_on)


def assemble(traced: TracedModel, layout: Layout, placement: Placement, linearity: Linearity) -> StateSpaceModel:
    parts, metadata = _Assembly(traced, layout, placement, linearity), traced.metadata
    hmm = None if layout.order is None else parts.hmm(layout.order)

    def named(*roles: str | None) -> list[str]:
        return [] if hmm else layout.named(*roles)

    # Saved filter states and `ObservationLSTM` weights rest on this order of the components.
    linear_names = [name for name in named("series") if name not in linearity.nonlinear_params]
    at_time_zero = [name for name in named("initial") if layout.axes[name].first_step == 0]
    later = named("path") + [name for name in named("initial") if name not in at_time_zero]
    if layout.is_dense:
        linear_names, at_time_zero, later = [], linear_names + at_time_zero + later, []
    nonlinear, _ = parts.side_by_side(linearity.nonlinear_params, 0)
    linear, num_linear = parts.side_by_side(linear_names, 0)
    initial, first_size = parts.side_by_side(at_time_zero, num_linear)
    carries, state_dim = parts.side_by_side(named(None), num_linear)
    registers = []
    for name, (axes, counts) in layout.lags.items():
        registers.append(Register(name, Block(parts.shapes[name], axes, parts.grid), counts, state_dim))
        state_dim = registers[-1].components.stop
    state_dim = max(state_dim, first_size - parts.side_by_side(later, 0)[1], 1) if later else 1  # time 0 must fit
    path, size = parts.side_by_side(later, state_dim)
    shape = (*parts.grid, size) if later else (1, parts.grid[1], max(first_size, 2))

    families = traced.families(linear_names + at_time_zero + later)
    terms = {name: parts.term(name, family, shape[2]) for name, family in families.items()}
    series_sites = parts.series_sites(terms)
    return StateSpaceModel(
        program=traced.program,
        centres=parts.centres_given([*layout.named("global"), *linearity.nonlinear_params]),
        nonlinear_centres=parts.centres_given(layout.named("global")) if nonlinear else None,
        terms=terms,
        shape=shape,
        state_dim=state_dim,
        num_linear_params=num_linear,
        latents=tuple(linear + initial + path),
        carries=tuple(carries),
        entry_times=tuple(placement.entry_times[part.name] for part in carries),
        nonlinear_params=tuple(nonlinear),
        series_sites=tuple(series_sites.items()),
        other_sites=metadata.remaining(
            traced.program.shapes.densities, [*(hmm.terms if hmm else terms), *series_sites]
        ),
        scale=metadata.series_scale,
        reported=tuple(metadata.named("latent") + metadata.named("deterministic")),
        step_sites=parts.step_sites(linear_names),
        has_affine_transition=linearity.has_affine_transition,
        thresholded=linearity.thresholded,
        registers=tuple(registers),
        hmm=hmm,
        is_tied=placement.is_tied,
    )
