"""The Gaussian variational approximation to the path's posterior, given the globals.

It is found by natural-gradient iterations, which are Newton steps on the expected log density. Each one linearises
every term over its predictors' current covariance, smooths, and moves both the path and those covariances.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from numpyro_vkf.approximation.linearisation import (
    Covariances,
    LinearisedModel,
    Target,
    linearise,
    next_covariances,
    squared_sds,
)
from numpyro_vkf.approximation.quadrature import expected_log_density
from numpyro_vkf.approximation.rollout import follow
from numpyro_vkf.runtime.compiling import jit_often
from numpyro_vkf.runtime.loops import SolverOptions, iterate_until
from numpyro_vkf.solvers import GaussianPath
from numpyro_vkf.solvers.linalg import total

_SMALLEST_STEP = 1e-14  # a count of a million, seen from a rate of one, asks for a step a million times too long

FROM_SCRATCH = SolverOptions(200, 0.003)
FROM_NEARBY = SolverOptions(25, 0.05)  # a further Newton step follows, when the posterior is formed


class LinearisationPoint(NamedTuple):
    """Where to linearise the model, and what the last iteration knew of the posterior there."""

    path: Array  # (steps, series, d)
    covariances: Covariances
    gain: Array  # of the forward conditionals
    chols: Array  # (steps, series, d, d), of each pair's covariance
    log_evidence: Array  # (series,): the Gaussian's ELBO
    change: Array  # (series,): how far the last iteration asked to move, as an RMS in posterior sds


def initial_point(
    target: Target, path: Array, covariances: Covariances, gain: Array | None = None
) -> LinearisationPoint:
    (steps, series, size), states = path.shape, target.ssm.state_dim
    gain = jnp.zeros((steps - 1, series, size - states, states)) if gain is None else gain
    chols, zeros = jnp.zeros((*path.shape, size)), jnp.zeros(series)
    return LinearisationPoint(path, covariances, gain, chols, zeros, zeros)


@jit_often
def fit_gaussian(target: Target, point: LinearisationPoint, options: SolverOptions) -> LinearisationPoint:
    """Iterate from `point`, which may have been found under other globals."""
    # Other globals give other states for the same latent values: steer back to the old ones.
    path, _ = follow(target, point.path, point.gain, jnp.zeros_like(point.path), point.path)
    covariances = {name: x for name, x in point.covariances.items() if name in target.ssm.terms}
    point = point._replace(path=path, covariances=covariances, change=jnp.full_like(point.change, jnp.inf))
    return iterate_until(lambda point: newton_step(target, point), point, lambda point: point.change, options)


def newton_step(target: Target, point: LinearisationPoint) -> LinearisationPoint:
    linearised = linearise(target, point.path, point.covariances)
    posterior, log_evidence, _ = linearised.linear.smooth()
    step, chols = posterior.mean(), posterior.marginal_cholesky()
    covariances, distance = next_covariances(linearised, point.covariances, chols)
    # The mean alone would let one stray step hide in a long series.
    squared = squared_sds(step, point.path, chols) + 0.25 * distance
    change = jnp.sqrt(jnp.maximum(squared.mean(0), 0.01 * squared.max(0)))
    path = _line_search(target, point, linearised, posterior, step)
    return LinearisationPoint(path, covariances, posterior.gain, chols, log_evidence, change)


def _line_search(
    target: Target, point: LinearisationPoint, linearised: LinearisedModel, posterior: GaussianPath, step: Array
) -> Array:
    """Shorten each series' step until the expected log density does not fall."""
    ssm, path, before = target.ssm, point.path, linearised.slopes.at
    if ssm.is_linear_gaussian:
        return path + step
    offsets = posterior.offsets()

    def attempt(length: Array) -> tuple[Array, Array]:
        trial, is_feasible = path + length[:, None] * step, jnp.array(True)
        if not ssm.has_affine_transition:
            trial, is_feasible = follow(target, path, posterior.gain, length[:, None] * offsets, trial)
        after, gain, surprise = target.evaluate(trial), jnp.zeros(ssm.shape[:2]), jnp.zeros(ssm.shape[:2])
        for name, term in ssm.terms.items():
            family, place, covariance = term.family, term.placement, point.covariances.get(name)
            new = expected_log_density(family, after.densities[name], after.predictors[name], covariance)
            gain += place.total(new - linearised.quadratics[name].expected)
            move = after.predictors[name] - before.predictors[name]
            if family.is_gaussian:
                move -= linearised.slopes.change(name, trial - path)
            surprise += place.total(total(1.0 * ~(jnp.abs(move) < 0.03 * family.units(before.densities[name]))))
        if target.extra is not None:
            gain += target.extra.around(trial).constant - target.extra.around(path).constant
        # Where the quadratics must hold, the step is taken on trust: the gain may be lost in rounding.
        return trial, is_feasible & ((gain.sum(0) >= 0) | (surprise.sum(0) == 0))

    def shorten(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        best, length, is_done = state
        trial, is_better = attempt(length)
        return jnp.where((is_better & ~is_done)[:, None], trial, best), 0.3 * length, is_done | is_better

    def unfinished(state: tuple[Array, Array, Array]) -> Array:
        return (~state[2] & (state[1] > _SMALLEST_STEP)).any()

    is_hopeless = ~jnp.isfinite(total(step)).all(0)
    return lax.while_loop(unfinished, shorten, (path, jnp.ones(path.shape[1]), is_hopeless))[0]
