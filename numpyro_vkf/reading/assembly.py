"""Lays a model's sites and carries out in a path, once their roles and axes are known."""

import math
from collections.abc import Collection
from typing import Any

from numpyro_vkf.chain import StepSite, Term
from numpyro_vkf.grid import Block, Scatter
from numpyro_vkf.reading import refusals
from numpyro_vkf.reading.influence import Reach
from numpyro_vkf.reading.layout import Layout
from numpyro_vkf.reading.program import Program, trace
from numpyro_vkf.reading.sites import run_model
from numpyro_vkf.reading.traced_chain import Slots, Structure, TracedChain
from numpyro_vkf.reading.tracing import TracedModel


def build_chain(traced: TracedModel, layout: Layout, globals_: dict[str, Any], labels: list[Reach]) -> TracedChain:
    """`labels` give each ragged element's step, and then its index in each series plate."""
    survey, axes, graph = traced.survey, layout.axes, traced.program.graph
    shapes = graph.input_shapes | {carry.name: carry.shape for carry in graph.carries}
    by_role = {role: [n for n in axes if layout.roles.get(n) == role] for role in ("series", "initial", "path", None)}
    in_row_zero = [name for name in by_role["initial"] if axes[name].first_step == 0]
    in_later_rows = by_role["path"] + [name for name in by_role["initial"] if name not in in_row_zero]
    counts = [shapes[by_role["path"][0]][axis] for axis in axes[by_role["path"][0]].series]
    length = max(first + shapes[name][time] for name, (time, first, _) in axes.items() if time is not None)
    grid = (length, math.prod(counts))

    def side_by_side(names: list[str], start: int) -> tuple[list[Slots], int]:
        slots = []
        for name in names:
            slots.append(Slots(name, Block(shapes[name], axes[name], grid), start))
            start = slots[-1].cells[2].stop
        return slots, start

    coefficients, _ = side_by_side([name for name in by_role["series"] if name in layout.coefficients], 0)
    per_series, constants = side_by_side([name for name in by_role["series"] if name not in layout.coefficients], 0)
    initial, first_size = side_by_side(in_row_zero, constants)
    carries, states = side_by_side(by_role[None], constants)
    states = max(states, first_size - side_by_side(in_later_rows, 0)[1], 1)  # row 0 must fit in a pair
    path, size = side_by_side(in_later_rows, states)

    terms = {}
    for name, family in traced.families([slots.name for slots in per_series + initial + path]).items():
        placement: Block | Scatter
        if (term_axes := layout.term_axes[name]) is not None:
            placement = Block(family.shape, term_axes, grid)
        else:
            cell = labels[0].terms[name].clip(0)
            for reach, count in zip(labels[1:], counts):
                cell = cell * count + reach.terms[name].clip(0)
            placement = Scatter(cell, grid)
        terms[name] = Term(placement, family, is_affine=False, is_curved=True)

    series_sites = []
    for name, family in traced.families(layout.coefficients).items():
        if name not in terms:
            series_sites.append((name, family.is_latent, Block(family.shape, refusals.regular(name, layout), grid)))
    placed = terms.keys() | {name for name, *_ in series_sites}

    stepwise = {name: axes[name] for name in by_role["path"]} | layout.value_axes
    blocks = {name: Block(graph.output_shapes.values[name].shape, a, grid) for name, a in stepwise.items()}
    with_density = graph.outputs.densities
    structure = Structure(
        shape=(*grid, size),
        states=states,
        constants=constants,
        latents=tuple(per_series + initial + path),
        carries=tuple(carries),
        entry_rows=tuple(layout.entry_rows[name] for name in by_role[None]),
        other_sites=tuple((name, survey.sites[name].kind == "latent") for name in with_density if name not in placed),
        coefficients=tuple(coefficients),
        series_sites=tuple(series_sites),
        scale=survey.series_scale,
        reported=tuple(survey.named("latent") + survey.named("deterministic")),
        step_sites=tuple(StepSite(name, b, False) for name, b in blocks.items() if b.axes.time is not None),
        has_affine_transition=False,
    )

    def centres(names: Collection[str]) -> Program:
        return trace(
            lambda given: run_model(traced.model, given, survey).unconstrained, {n: globals_[n] for n in names}
        )

    shared = centres(globals_.keys() - set(layout.coefficients)) if coefficients else None
    return TracedChain(traced.program, centres(globals_), shared, terms, structure)
