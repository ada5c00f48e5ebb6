"""What a model says of its observations: their pointwise log likelihood, and fresh draws of them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_vkf.reading.densities import log_density
from numpyro_vkf.reading.program import Program, trace
from numpyro_vkf.reading.sites import run_model
from numpyro_vkf.reading.survey import AHEAD, KEY
from numpyro_vkf.reading.tracing import TracedModel


def data_sites(traced: TracedModel) -> dict[str, int]:
    """The observed sites that hold data, as a `numpyro.factor` does not, each with the rank of its batch shape."""
    shapes, sites = traced.program.graph.output_shapes.values, traced.survey.sites
    observed = [name for name in traced.survey.named("observed") if shapes[name].size]
    return {name: shapes[name].ndim - sites[name].event_dim for name in observed}


def log_likelihoods(program: Program, inputs: dict[str, Any], ranks: dict[str, int]) -> dict[str, Array]:
    """By site, in its batch shape. What is masked adds nothing."""
    found, densities = {}, program.run(inputs, lambda outputs: {name: outputs.densities[name] for name in ranks})
    for name, density in densities.items():
        each = jnp.where(density.weight > 0, log_density(density, is_latent=False), 0.0)
        found[name] = each.sum(tuple(range(ranks[name], each.ndim)))
    return found


def _everywhere(traced: TracedModel) -> dict[str, Any]:
    return {name: np.ones(traced.program.graph.output_shapes.values[name].shape, bool) for name in data_sites(traced)}


def replicator(traced: TracedModel) -> Program:
    """From the inputs of the model's own program to fresh observations. Raises if a distribution has no sampler."""
    inputs = traced.start.graph.output_shapes | {KEY: jax.ShapeDtypeStruct((2,), jnp.uint32)}
    return trace(
        lambda given: run_model(traced.model, given | {AHEAD: _everywhere(traced)}, traced.survey).drawn, inputs
    )


def simulator(traced: TracedModel) -> Callable[[Array], tuple[dict[str, Array], dict[str, Array]]]:
    """From a key to a draw of the prior: the unconstrained latent values, and the observations."""
    latents = traced.program.graph.output_shapes.unconstrained
    ahead = _everywhere(traced) | {name: np.ones(x.shape, bool) for name, x in latents.items()}

    @jax.jit
    def simulate(key: Array) -> tuple[dict[str, Array], dict[str, Array]]:
        given: dict[str, Any] = {name: jnp.zeros(x.shape, x.dtype) for name, x in latents.items()}
        given |= {KEY: jax.random.bits(key, (2,), jnp.uint32), AHEAD: ahead}
        outputs = run_model(traced.model, given, traced.survey)
        return outputs.unconstrained, outputs.drawn

    return simulate
