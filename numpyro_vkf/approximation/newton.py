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
from numpyro_vkf.runtime.eager import is_concrete
from numpyro_vkf.runtime.loops import SolverOptions, iterate_until
from numpyro_vkf.solvers import GaussianPath
from numpyro_vkf.solvers.linalg import WIDE, total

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

    def without_chols(self) -> "LinearisationPoint":
        """They are its largest part, and an iteration does not read them."""
        return self._replace(chols=None)  # type: ignore[arg-type]


def initial_point(
    target: Target, path: Array, covariances: Covariances, gain: Array | None = None
) -> LinearisationPoint:
    (steps, series, size), states = path.shape, target.ssm.state_dim
    gain = jnp.zeros((steps - 1, series, size - states, states)) if gain is None else gain
    chols, zeros = jnp.zeros((*path.shape, size)), jnp.zeros(series)
    return LinearisationPoint(path, covariances, gain, chols, zeros, zeros)


def fit_gaussian(target: Target, point: LinearisationPoint, options: SolverOptions) -> LinearisationPoint:
    """Iterate from `point`, which may have been found under other globals."""
    return _iterate(target, point.without_chols(), options)


@jit_often
def _iterate(target: Target, point: LinearisationPoint, options: SolverOptions) -> LinearisationPoint:
    path = point.path
    if not target.ssm.is_linear_gaussian:  # other globals give other states: steer back to the old ones
        path, _ = follow(target, path, point.gain, jnp.zeros_like(path), path)
    covariances = {name: x for name, x in point.covariances.items() if name in target.ssm.terms}
    point = initial_point(target, path, covariances, point.gain)._replace(change=jnp.full_like(point.change, jnp.inf))
    return iterate_until(lambda point: newton_step(target, point), point, lambda point: point.change, options)


def followed(target: Target, point: LinearisationPoint, options: SolverOptions) -> LinearisationPoint:
    """`fit_gaussian` for the sake of the log evidence, and so with no `chols`."""
    if not target.ssm.is_linear_gaussian:
        return fit_gaussian(target, point, options).without_chols()
    # One step is exact, and is needed: far from the mean, the slope in a small scale is lost in rounding.
    if is_concrete((target, point)) and target.ssm.shape[2] <= WIDE:  # the search has compiled this already
        return fit_gaussian(target, point, SolverOptions(1, 0.0)).without_chols()
    return _recentred(target, point.without_chols())


@jit_often
def _recentred(target: Target, point: LinearisationPoint) -> LinearisationPoint:
    posterior, log_evidence, _ = linearise(target, point.path, {}).linear.smooth()
    return point._replace(path=point.path + posterior.mean(), log_evidence=log_evidence)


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
