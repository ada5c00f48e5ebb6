"""Leaves the steps after the observations to the model itself, which draws them with its own tails."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_vkf.frontend.parsing import ParsedModel
from numpyro_vkf.frontend.tracing import TracedModel
from numpyro_vkf.runtime.compiling import jit_once
from numpyro_vkf.runtime.eager import is_concrete
from numpyro_vkf.ssm import AHEAD, Future, Globals, StateSpaceModel


@jit_once
def observed_cells(ssm: StateSpaceModel, globals_: Globals) -> Array:
    """(steps, series): the cells that have an observation."""
    densities = ssm.evaluate(globals_, jnp.zeros(ssm.shape)).densities
    terms = ssm.observed_terms
    return jnp.asarray(sum(t.placement.total(t.family.weight(densities[name])) for name, t in terms.items())) > 0


@jit_once
def _live_cells(ssm: StateSpaceModel, globals_: Globals) -> tuple[Array, Array]:
    live = (jax.lax.cummax(1.0 * observed_cells(ssm, globals_), reverse=True) > 0).at[0].set(True)
    return live, live.all()


def with_future(traced: TracedModel, ssm: StateSpaceModel, live: Any, observed: Mapping[str, Any]) -> StateSpaceModel:
    """`ssm` with only the `live` cells inferred. `observed` marks the observations that are to be drawn too."""
    latents = [part for part in ssm.latents if part.block.has_later_steps]
    ahead = {part.name: part.block.gather(~live) for part in latents} | dict(observed)
    program = traced.retrace(lambda out: out, traced.input_shapes | {AHEAD: ahead})
    return dataclasses.replace(ssm, future=Future(jnp.asarray(live), ahead, program))


def end_at_last_observations(traced: TracedModel, parsed: ParsedModel, typical: Callable[[], Globals]) -> ParsedModel:
    """Leave each series' padding to the model. A Gaussian fitted to it would distort the steps before it too."""
    ssm, masks = parsed.ssm, traced.program.shapes.masks
    is_masked = any(masks[name].size > 1 for name in ssm.observed_terms)
    if not is_masked or ssm.without_observations().is_linear_gaussian:
        return parsed
    live, is_whole = _live_cells(ssm, typical())
    return parsed if is_concrete(is_whole) and is_whole else parsed._replace(ssm=with_future(traced, ssm, live, {}))
