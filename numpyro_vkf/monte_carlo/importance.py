"""Draws together with their importance weights, split into the globals' part and each series' own."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_vkf.chain import is_linear_gaussian
from numpyro_vkf.compiling import jit_for
from numpyro_vkf.gaussian.linalg import largest
from numpyro_vkf.inference.posterior import (
    Given,
    Noise,
    Posterior,
    Shared,
    condition_on,
    conditioner,
    path_given,
    standard_noise,
)
from numpyro_vkf.inference.sampling import map_in_chunks
from numpyro_vkf.inference.start import Start

BATCH = 50
_COMMON_DRAWS = 4
_LARGEST_SPACING = 0.5  # of floats, in sds of a step


class Latents(NamedTuple):
    """One draw, unconstrained."""

    vector: Array  # (p,)
    coefficients: Array  # (series, q)
    path: Array  # (steps, series, d)


class LogWeights(NamedTuple):
    prior: Array  # log p(θ) - log q(θ)
    series: Array  # (series,): log p(y, path | θ) - log q(path | θ)
    evidence: Array  # (series,): log p(y | θ), with an error that is nearly the same throughout a batch


def prior_log_weight(posterior: Posterior, shared: Shared) -> Array:
    return posterior.chain.other_log_density(posterior.named(shared.vector)) - shared.log_density


@jax.jit
def series_log_weights(posterior: Posterior, shared: Shared, given: Given, noise: Array) -> tuple[Array, Array]:
    """Each series' log weight at the path that `noise` gives, and that path.

    As a noise scale nears zero, rounding erases the path's steps, and with them their cost: a false mode of great
    weight. So affine terms are measured from the reference, and the weight is NaN where even that fails.
    """
    path, log_density, move = path_given(posterior, shared, given, noise)
    chain, globals_, _ = posterior.target_with(shared.vector, None, given.coefficients)
    at, cells = chain.evaluate(globals_, path), chain.series_log_density(globals_)
    origin, change = jax.jvp(
        lambda path: chain.evaluate(globals_, path).coordinates, (given.conditional.path,), (move,)
    )
    is_measured = {name: term.is_affine and chain.has_affine_transition for name, term in chain.terms.items()}
    for name, term in chain.terms.items():
        coordinates = origin[name] + change[name] if is_measured[name] else at.coordinates[name]
        cells += term.placement.total(term.family.log_density(at.densities[name], coordinates))
    rounded = move if all(is_measured[name] for name, t in chain.terms.items() if t.family.is_latent) else path
    spacing = jnp.finfo(path.dtype).eps * rounded * jnp.exp(-given.conditional.policy.log_scales())
    is_sound = largest(jnp.mean((spacing * chain.latent_slots()) ** 2, 0)) < _LARGEST_SPACING**2
    if not chain.has_affine_transition:  # the search for the path's states may have given up
        states = path[1:, :, : chain.states]
        defect = jnp.abs(at.following[:-1] - states) - 1e-3 * (jnp.abs(states) + jnp.abs(states).mean(0))
        is_sound &= largest(defect.max(0)) <= 0
    return jnp.where(is_sound, cells.sum(0) - log_density, jnp.nan), path


def is_exact_given_globals(posterior: Posterior) -> bool:
    return is_linear_gaussian(posterior.chain) and posterior.inputs is None and not posterior.chain.coefficients


@jit_for(2000)
def weighted_batch(posterior: Posterior, start: Start, key: Array) -> tuple[Latents, LogWeights]:
    """`BATCH` independent draws.

    A weight for the whole of a panel would be degenerate however good each series is. So every draw of the globals
    also weighs a few paths whose noise is common to the batch: their errors cancel between the draws.
    """
    common = _COMMON_DRAWS if posterior.centre.size and not is_exact_given_globals(posterior) else 0
    keys, before_path = jax.random.split(key, BATCH + common), conditioner(posterior, start)
    common_noise = jax.vmap(lambda key: standard_noise(posterior, key))(keys[BATCH:])

    def one(key: Array) -> tuple[Latents, LogWeights]:
        shared, given = before_path(noise := standard_noise(posterior, key))

        def weigh(noise: Noise) -> tuple[Array, Array, Array]:
            own = condition_on(posterior, shared, noise.coefficients) if posterior.chain.coefficients else given
            log_weights, path = series_log_weights(posterior, shared, own, noise.path)
            return log_weights, path, own.coefficients

        noises = jax.tree.map(lambda own, rest: jnp.concatenate([own[None], rest]), noise, common_noise)
        log_weights, paths, coefficients = lax.map(weigh, noises)
        evidence = log_weights[0] * bool(posterior.centre.size)
        if common:
            evidence = jax.nn.logsumexp(log_weights[1:], 0) - math.log(common)
        latents = Latents(shared.vector, coefficients[0], paths[0])
        return latents, LogWeights(prior_log_weight(posterior, shared), log_weights[0], evidence)

    return map_in_chunks(one, keys[:BATCH], posterior.chunk(BATCH))
