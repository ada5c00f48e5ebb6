"""Draws together with their importance weights, split into the globals' part and each series' own."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_vkf.approximation.gaussian import Approximation
from numpyro_vkf.runtime.compiling import jit_for
from numpyro_vkf.solvers.linalg import largest
from numpyro_vkf.ssm import Globals
from numpyro_vkf.variational.family import (
    Draw,
    Noise,
    Variational,
    draw_series,
    path_of,
    sampler,
    standard_noise,
)
from numpyro_vkf.variational.sampling import map_in_chunks

BATCH = 50
_COMMON_DRAWS = 4
_LARGEST_SPACING = 0.5  # of floats, in sds of a step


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


def prior_log_weight(q: Variational, draw: Draw) -> Array:
    return q.ssm.other_log_density(q.named(draw.shared.vector)) - draw.shared.log_density


@jax.jit
def series_log_weights(q: Variational, draw: Draw) -> tuple[Array, Array]:
    """Each series' log weight at the draw's path, and that path.

    As a noise scale nears zero, rounding erases the path's steps, and with them their cost: a false mode of great
    weight. So affine terms are measured from the linearisation point. The weight is NaN where even that fails.
    """
    path, log_density, move = path_of(q, draw)
    (ssm, globals_, _), conditional = draw.target(q), draw.series.conditional
    at, cells = ssm.evaluate(globals_, path), ssm.series_log_density(globals_)
    origin, change = jax.jvp(lambda path: ssm.evaluate(globals_, path).predictors, (conditional.origin,), (move,))
    is_measured = {name: term.is_affine and ssm.has_affine_transition for name, term in ssm.terms.items()}
    for name, term in ssm.terms.items():
        predictors = origin[name] + change[name] if is_measured[name] else at.predictors[name]
        cells += term.placement.total(term.family.log_density(at.densities[name], predictors))
    rounded = move if all(is_measured[name] for name, t in ssm.terms.items() if t.family.is_latent) else path
    spacing = jnp.finfo(path.dtype).eps * rounded * jnp.exp(-conditional.gaussian.log_scales())
    is_sound = largest(jnp.mean((spacing * ssm.latent_components()) ** 2, 0)) < _LARGEST_SPACING**2
    if not ssm.has_affine_transition:  # the search for the path's states may have given up
        states = path[1:, :, : ssm.state_dim]
        defect = jnp.abs(at.next_state[:-1] - states) - 1e-3 * (jnp.abs(states) + jnp.abs(states).mean(0))
        is_sound &= largest(defect.max(0)) <= 0
    return jnp.where(is_sound, cells.sum(0) - log_density, jnp.nan), path


def is_exact_given_globals(q: Variational) -> bool:
    return q.ssm.is_linear_gaussian and q.inputs is None and not q.ssm.num_nonlinear_params


@jit_for(2000)
def weighted_batch(q: Variational, approximation: Approximation, key: Array) -> tuple[Latents, LogWeights]:
    """`BATCH` independent draws.

    A weight for the whole of a panel would be degenerate however good each series is. So every draw of the globals
    also weighs a few paths whose noise is common to the batch: their errors cancel between the draws.
    """
    common = _COMMON_DRAWS if q.centre.size and not is_exact_given_globals(q) else 0
    keys, sample = jax.random.split(key, BATCH + common), sampler(q, approximation)
    common_noise = jax.vmap(lambda key: standard_noise(q, key))(keys[BATCH:])

    def one(key: Array) -> tuple[Latents, LogWeights]:
        draw = sample(standard_noise(q, key))

        def weigh(noise: Noise) -> tuple[Array, Array, Array]:
            own = draw_series(q, draw.shared, noise) if q.ssm.num_nonlinear_params else draw.with_path(noise.path)
            log_weight, path = series_log_weights(q, own)
            return log_weight, path, own.series.nonlinear_params

        noises = jax.tree.map(lambda own, rest: jnp.concatenate([own[None], rest]), draw.noise, common_noise)
        log_weights, paths, nonlinear_params = lax.map(weigh, noises)
        evidence = log_weights[0] * bool(q.centre.size)
        if common:
            evidence = jax.nn.logsumexp(log_weights[1:], 0) - math.log(common)
        latents = Latents(draw.shared.vector, nonlinear_params[0], paths[0])
        return latents, LogWeights(prior_log_weight(q, draw), log_weights[0], evidence)

    return map_in_chunks(one, keys[:BATCH], q.chunk(BATCH))
