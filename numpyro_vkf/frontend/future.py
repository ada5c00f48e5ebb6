"""Leaves the steps after the observations to the model itself, which draws them with its own tails."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_vkf.frontend.parsing import ParsedModel
from numpyro_vkf.frontend.tracing import TracedModel
from numpyro_vkf.outputs import AHEAD, Globals, Outputs
from numpyro_vkf.program.program import trace
from numpyro_vkf.runtime.compiling import jit_once
from numpyro_vkf.runtime.eager import is_concrete
from numpyro_vkf.ssm import Future, StateSpaceModel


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


def with_future(
    traced: TracedModel,
    ssm: StateSpaceModel,
    live: Any,
    observed: Mapping[str, Any],
    run: Callable[[dict[str, Any]], Outputs] | None = None,
) -> StateSpaceModel:
    """`ssm` with only the `live` cells inferred. `observed` marks the observations that are to be drawn too.

    A path that is dense, or whose prior is only a density, is inferred throughout. `run` stands in for a plain run of
    the model.
    """
    ahead, ssm = dict(observed), dataclasses.replace(ssm, program=traced.program)
    if ssm.has_priors_as_densities or ssm.is_dense:
        ssm = ssm.counting({name: term.placement.gather(live) for name, term in ssm.observed_terms.items()})
    else:
        ahead |= {part.name: part.block.gather(~live) for part in ssm.local_sites if part.block.has_later_steps}
        ssm = ssm.only_at(live)
    inputs = traced.input_shapes | {AHEAD: ahead}
    program = traced.retrace(lambda out: out, inputs) if run is None else trace(run, inputs)
    return dataclasses.replace(ssm, future=Future(ahead, program))


def end_at_last_observations(traced: TracedModel, parsed: ParsedModel, typical: Callable[[], Globals]) -> ParsedModel:
    """Leave each series' padding to the model. A Gaussian fitted to it would distort the steps before it too."""
    ssm, masks = parsed.ssm, traced.program.shapes.masks
    is_masked = any(masks[name].size > 1 for name in ssm.observed_terms if name in masks)
    if not is_masked or ssm.is_dense or ssm.has_priors_as_densities or ssm.without_observations().is_linear_gaussian:
        return parsed
    live, is_whole = _live_cells(ssm, typical())
    return parsed if is_concrete(is_whole) and is_whole else parsed._replace(ssm=with_future(traced, ssm, live, {}))
