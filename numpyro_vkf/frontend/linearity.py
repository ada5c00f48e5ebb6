"""Finds which parts of a model are affine in the path, so that inference can skip what they do not need."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from numpyro_vkf.frontend.cut_model import CutModel, Reached
from numpyro_vkf.frontend.layout import Layout
from numpyro_vkf.frontend.placement import Placement
from numpyro_vkf.frontend.tracing import TracedModel
from numpyro_vkf.program.degrees import AFFINE, DISCONTINUOUS, OTHER
from numpyro_vkf.ssm import TRANSITION


class Linearity(NamedTuple):
    nonlinear_params: tuple[str, ...]  # the per-series sites that are more than shifts
    has_affine_transition: bool
    affine_terms: frozenset[str]  # as `Term.is_affine` and `Term.is_curved` define them
    curved_terms: frozenset[str]
    affine_sites: frozenset[str]  # path and deterministic sites, by their values
    thresholded: tuple[str, ...]


def _highest(degrees: Iterable[np.ndarray]) -> int:
    return max((int(x.max()) for x in degrees), default=0)


def _transition_degree(found: Reached, states: Collection[str]) -> int:
    return _highest(part[name] for part in (found.first, found.next_state) for name in states)


def is_linear(site: str, others: Collection[str], model: CutModel, families: Mapping, states: list[str]) -> bool:
    """Whether the site's slope in the transition and in every linear predictor is the same wherever `others` are."""
    found, _ = model.degrees(dict.fromkeys(others, OTHER) | {site: AFFINE})
    for name, family in families.items():
        scales = [found.terms[name][leaf.position] for leaf in family.leaves if leaf.is_scale]
        # A scale could trade against the residual that it measures.
        moves_a_scale = any(family.is_residual) and _highest(scales) > OTHER
        if moves_a_scale or not family.has_linear_predictors(found.terms[name]):
            return False
    return _transition_degree(found, states) <= AFFINE


def find_linearity(
    traced: TracedModel, model: CutModel, layout: Layout, placement: Placement, known_linear: Collection[str]
) -> Linearity:
    """`known_linear` are per-series sites that a saved guide was trained with as linear parameters."""
    states, stepwise = layout.named(None), layout.named("initial", "path", None)
    linear = layout.named("series")
    while True:
        families = traced.families([*linear, *stepwise])
        # The prior of a per-series or initial site may be anything.
        priors = [
            name
            for name in layout.named("global", "series", "initial")
            if (a := placement.term_axes.get(name)) and a.time is None
        ]
        steps = {name: family for name, family in families.items() if name not in priors}
        # First with the other such sites held: a mean that multiplies a coefficient is linear once that is given.
        for others in (stepwise, stepwise + linear):
            tested = [name for name in linear if name not in known_linear]
            if nonlinear := [name for name in tested if not is_linear(name, others, model, steps, states)]:
                break
        if not nonlinear:
            break
        linear = [name for name in linear if name not in nonlinear]

    found, _ = model.degrees(dict.fromkeys(linear + stepwise, AFFINE))
    curved = {name for name, family in families.items() if not family.has_linear_predictors(found.terms[name])}
    linked = {name for name, f in families.items() if any(leaf.linear_degree != AFFINE for leaf in f.leaves)}

    # Densities read lags from the state. Where those are not affine in the path, what holds of the path is no guide.
    is_lag_affine = _highest(found.step_outputs[name] for name in layout.lags if name in found.step_outputs) <= AFFINE
    unknown = frozenset() if is_lag_affine else layout.windowed
    curved |= unknown & families.keys()

    in_everything, densities = model.degrees(dict.fromkeys(model.shapes, AFFINE))
    thresholded = [name for name, degree in densities.items() if degree == DISCONTINUOUS]
    thresholded += [TRANSITION] * (_highest(jax.tree.leaves(in_everything[:2])) == DISCONTINUOUS)
    return Linearity(
        nonlinear_params=tuple(name for name in layout.named("series") if name not in linear),
        has_affine_transition=is_lag_affine and _transition_degree(found, states) <= AFFINE,
        affine_terms=frozenset(families.keys() - curved - linked),
        curved_terms=frozenset(curved),
        affine_sites=frozenset(name for name, degrees in found.deterministic.items() if degrees.max() <= AFFINE)
        - unknown,
        thresholded=tuple(thresholded),
    )
