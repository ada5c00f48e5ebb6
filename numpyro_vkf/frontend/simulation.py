"""What a model says of its observations: their pointwise log likelihood, and fresh draws of them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_vkf.densities import log_density
from numpyro_vkf.frontend.tracing import KEY_SHAPE, TracedModel
from numpyro_vkf.outputs import AHEAD, KEY
from numpyro_vkf.program.program import Program


def data_sites(traced: TracedModel) -> dict[str, int]:
    """The observed sites that hold data, as a `numpyro.factor` does not, each with the rank of its batch shape."""
    shapes, sites = traced.program.shapes.values, traced.metadata.sites
    observed = [name for name in traced.metadata.named("observed") if shapes[name].size]
    return {name: shapes[name].ndim - sites[name].event_dim for name in observed}


def log_likelihoods(program: Program, inputs: dict[str, Any], ranks: dict[str, int]) -> dict[str, Array]:
    """By site, in its batch shape. What is masked adds nothing."""
    found, densities = {}, program.run(inputs, lambda outputs: {name: outputs.densities[name] for name in ranks})
    for name, density in densities.items():
        each = jnp.where(density.weight > 0, log_density(density, is_latent=False), 0.0)
        found[name] = each.sum(tuple(range(ranks[name], each.ndim)))
    return found


def _everywhere(traced: TracedModel) -> dict[str, Any]:
    return {name: np.ones(traced.program.shapes.values[name].shape, bool) for name in data_sites(traced)}


def replicator(traced: TracedModel) -> Program:
    """From the inputs of the model's own program to fresh observations. Raises if a distribution has no sampler."""
    return traced.retrace(lambda out: out.drawn, traced.input_shapes, **{AHEAD: _everywhere(traced)})


def simulator(traced: TracedModel) -> Callable[[Array], tuple[dict[str, Array], dict[str, Array]]]:
    """From a key to a draw of the prior: the unconstrained latent values, and the observations."""
    latents = traced.program.shapes.unconstrained
    ahead = _everywhere(traced) | {name: np.ones(x.shape, bool) for name, x in latents.items()}

    zeros = {name: np.zeros(x.shape, x.dtype) for name, x in latents.items()}
    program = traced.retrace(lambda out: (out.unconstrained, out.drawn), {KEY: KEY_SHAPE}, **zeros, **{AHEAD: ahead})
    return jax.jit(lambda key: program.run({KEY: jax.random.bits(key, (2,), jnp.uint32)}))
