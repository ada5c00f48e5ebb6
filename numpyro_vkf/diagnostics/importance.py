"""Draws together with their importance weights, split into the globals' part and each series' own."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_vkf.approximation.gaussian import Approximation
from numpyro_vkf.outputs import Globals
from numpyro_vkf.runtime.compiling import jit_for
from numpyro_vkf.runtime.loops import map_in_chunks
from numpyro_vkf.variational.family import (
    Noise,
    Variational,
    draw_series,
    sampler,
    standard_noise,
)
from numpyro_vkf.variational.resampling import resampled_log_weights
from numpyro_vkf.variational.weighting import is_exact_given_globals, prior_log_weight

BATCH = 50
_COMMON_DRAWS = 4


class Latents(NamedTuple):
    """One draw, unconstrained."""

    vector: Array  # (p,)
    nonlinear_params: Array  # (series, q)
    path: Array  # (steps, series, d)

    def globals_(self, q: Variational) -> Globals:
        """All that the path is conditioned on, by site."""
        return q.target_with(self.vector, None, self.nonlinear_params).globals_


class LogWeights(NamedTuple):
    prior: Array  # log p(θ) - log q(θ)
    series: Array  # (series,): log p(y, path | θ) - log q(path | θ)
    evidence: Array  # (series,): log p(y | θ), with an error that is nearly the same throughout a batch


@jit_for(2000)
def weighted_batch(q: Variational, approximation: Approximation, key: Array) -> tuple[Latents, LogWeights]:
    """`BATCH` independent draws.

    A weight for the whole of a panel would be degenerate however good each series is. So every draw of the globals
    also weighs a few paths whose noise is common to the batch: their errors cancel between the draws.
    """
    common = _COMMON_DRAWS if q.centre.size and not is_exact_given_globals(q) else 0
    common = min(common, 1) if q.plan is not None and not q.ssm.num_nonlinear_params else common
    keys, sample = jax.random.split(key, BATCH + common), sampler(q, approximation)
    common_noise = jax.vmap(lambda key: standard_noise(q, key))(keys[BATCH:])

    def one(key: Array) -> tuple[Latents, LogWeights]:
        draw = sample(standard_noise(q, key))

        def weigh(noise_and_key: tuple[Noise, Array]) -> tuple[Array, Array, Array]:
            noise, key = noise_and_key
            own = draw_series(q, draw.shared, noise) if q.ssm.num_nonlinear_params else draw.with_path(noise.path)
            log_weight, path = resampled_log_weights(q, own, key)
            return log_weight, path, own.series.nonlinear_params

        noises = jax.tree.map(lambda own, rest: jnp.concatenate([own[None], rest]), draw.noise, common_noise)
        log_weights, paths, nonlinear_params = lax.map(weigh, (noises, jnp.concatenate([key[None], keys[BATCH:]])))
        evidence = log_weights[0] * bool(q.centre.size)
        if common:
            evidence = jax.nn.logsumexp(log_weights[1:], 0) - math.log(common)
        latents = Latents(draw.shared.vector, nonlinear_params[0], paths[0])
        return latents, LogWeights(prior_log_weight(q, draw), log_weights[0], evidence)

    return map_in_chunks(one, keys[:BATCH], q.chunk(BATCH))
