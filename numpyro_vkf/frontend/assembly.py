"""Lays a model's sites and carries out in a path, once their roles and axes are known."""

import math
from collections.abc import Collection

import jax

from numpyro_vkf.errors import ModelError
from numpyro_vkf.frontend.layout import Layout
from numpyro_vkf.frontend.linearity import Linearity
from numpyro_vkf.frontend.placement import Placement, grid_sizes
from numpyro_vkf.frontend.tracing import TracedModel
from numpyro_vkf.grid import Block, Scatter
from numpyro_vkf.program.program import Program
from numpyro_vkf.ssm import StateSlice, StateSpaceModel, StepSite, Term


def assemble(traced: TracedModel, layout: Layout, placement: Placement, linearity: Linearity) -> StateSpaceModel:
    metadata, axes, program = traced.metadata, layout.axes, traced.program
    shapes = {name: x.shape for name, x in program.shapes.unconstrained.items()}
    shapes |= {carry.name: carry.shape for carry in program.reach.carries}
    length, counts = grid_sizes(layout, shapes)
    grid = (length, math.prod(counts))

    def side_by_side(names: Collection[str], start: int) -> tuple[list[StateSlice], int]:
        parts = []
        for name in names:
            parts.append(StateSlice(name, Block(shapes[name], axes[name], grid), start))
            start = parts[-1].components.stop
        return parts, start

    # Saved filter states and `ObservationLSTM` weights rest on this order of the components.
    at_time_zero = [name for name in layout.named("initial") if axes[name].first_step == 0]
    later = layout.named("path") + [name for name in layout.named("initial") if name not in at_time_zero]
    linear_names = [name for name in layout.named("series") if name not in linearity.nonlinear_params]
    nonlinear, _ = side_by_side(linearity.nonlinear_params, 0)
    linear, num_linear = side_by_side(linear_names, 0)
    initial, first_size = side_by_side(at_time_zero, num_linear)
    carries, state_dim = side_by_side(layout.named(None), num_linear)
    state_dim = max(state_dim, first_size - side_by_side(later, 0)[1], 1)  # time 0 must fit in a pair
    path, size = side_by_side(later, state_dim)

    terms = {}
    for name, family in traced.families(linear_names + at_time_zero + later).items():
        own = placement.term_axes[name]
        place = Scatter(jax.device_put(placement.cells[name]), grid) if own is None else Block(family.shape, own, grid)
        terms[name] = Term(place, family, name in linearity.affine_terms, name in linearity.curved_terms)
    series_sites = []
    for name, family in traced.families(linearity.nonlinear_params).items():
        if name in terms:
            continue
        if (own := placement.term_axes[name]) is None:
            raise ModelError(
                f"Site '{name}' is ragged, and depends on no step of the path. Pad it to (series, ...) and mask it."
            )
        series_sites.append((name, Block(family.shape, own, grid)))
    others = [name for name in program.shapes.densities if name not in [*terms, *dict(series_sites)]]

    step_sites = []
    for name, own in ({name: axes[name] for name in layout.named("path")} | placement.value_axes).items():
        is_affine = name in linearity.affine_sites
        # The model reads a linear parameter once for all steps, so a filter can follow it only through an affine map.
        if own.time is not None and (is_affine or program.sources.values[name].isdisjoint(linear_names)):
            step_sites.append(StepSite(name, Block(program.shapes.values[name].shape, own, grid), is_affine))

    def centres_given(names: Collection[str]) -> Program:
        inputs = {name: traced.initial.shapes[name] for name in [*names, *metadata.named("param")]}
        return traced.retrace(lambda out: out.unconstrained, inputs)

    return StateSpaceModel(
        program=program,
        centres=centres_given([*layout.named("global"), *linearity.nonlinear_params]),
        nonlinear_centres=centres_given(layout.named("global")) if nonlinear else None,
        terms=terms,
        shape=(*grid, size),
        state_dim=state_dim,
        num_linear_params=num_linear,
        latents=tuple(linear + initial + path),
        carries=tuple(carries),
        entry_times=tuple(placement.entry_times[part.name] for part in carries),
        nonlinear_params=tuple(nonlinear),
        series_sites=tuple(series_sites),
        other_sites=tuple(others),
        scale=metadata.series_scale,
        reported=tuple(metadata.named("latent") + metadata.named("deterministic")),
        step_sites=tuple(step_sites),
        has_affine_transition=linearity.has_affine_transition,
        thresholded=linearity.thresholded,
        is_tied=placement.is_tied,
    )
