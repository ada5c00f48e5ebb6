"""Finds the path's posterior from nothing, from several starts where it may have several modes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_vkf.approximation.iterated_filter import iterated_filter
from numpyro_vkf.approximation.linearisation import Target, initial_covariances, linearise, squared_sds
from numpyro_vkf.approximation.newton import FROM_SCRATCH, LinearisationPoint, fit_gaussian, initial_point
from numpyro_vkf.approximation.points import normal_points
from numpyro_vkf.runtime.compiling import jit_often, jit_once
from numpyro_vkf.runtime.eager import is_concrete
from numpyro_vkf.solvers import PseudoObservations
from numpyro_vkf.solvers.linalg import invert_upper, matvec

_DISPERSED_STARTS = 16
_OFF_CENTRE = 1e-5
_PIN_SD = 0.25  # of the prior's


class Found(NamedTuple):
    best: LinearisationPoint
    disagreement: Array  # (series,): the RMS error, in posterior sds, of ignoring the other starts' optima


@jit_once
def _prior_start(target: Target) -> LinearisationPoint:
    ssm, path = target.ssm, target.ssm.prior_path(target.globals_)
    if ssm.thresholded:  # the priors' centres often lie just on a threshold, where a model may have no slope
        path = ssm.replay(target.globals_, path + _OFF_CENTRE * ssm.latent_components())
    return initial_point(target, path, initial_covariances(target, path))


@jit_once
def _pins(target: Target, prior: LinearisationPoint) -> PseudoObservations:
    """Potentials that hold time 0 near points spread over its prior. The first holds nothing."""
    (_, series, size), ssm = prior.path.shape, target.ssm.without_observations()
    rows, centres = jnp.zeros((1, series, size, size)), jnp.zeros((1, series, size))
    if target.ssm.is_curved and ssm.has_initial_sites:
        linearised = linearise(target._replace(ssm=ssm), prior.path, prior.covariances)
        scale = linearised.linear.smooth().posterior.first_scale
        points = jnp.asarray(normal_points(_DISPERSED_STARTS, size), float)[:, None]
        pinned = jnp.broadcast_to(invert_upper(scale) / _PIN_SD, (_DISPERSED_STARTS, *scale.shape))
        rows = jnp.concatenate([rows, pinned])
        centres = jnp.concatenate([centres, prior.path[0] + matvec(scale, points)])
    return PseudoObservations(rows[:, None], matvec(rows, centres)[:, None])


@jit_often
def _filter_start(target: Target, prior: LinearisationPoint, pin: PseudoObservations) -> LinearisationPoint:
    """The smoother that goes with a filter: it follows the data where a search from the prior would be trapped."""
    _, path, covariances, *_ = iterated_filter(target, prior.path, pin, is_rough=True)
    path = path.at[..., : target.ssm.num_static].set(path[-1, :, : target.ssm.num_static])  # as a smoother needs
    posterior = linearise(target, path, covariances).linear.smooth().posterior
    return initial_point(target, path + posterior.mean(), covariances, posterior.gain)


@jit_once
def _choose(target: Target, candidates: LinearisationPoint) -> Found:
    """Each series' best candidate. One that converged is preferred, as an unconverged ELBO may be anything."""
    score = jnp.where(jnp.isfinite(candidates.change), jnp.nan_to_num(candidates.log_evidence, nan=-jnp.inf), -jnp.inf)
    score = jnp.where((candidates.change < 1) | (candidates.change >= 1).all(0), score, -jnp.inf)
    winner, series = jnp.argmax(score, 0), jnp.arange(score.shape[1])

    def by_series(x: Array) -> Array:
        return jnp.moveaxis(x[winner, :, series], 0, 1)

    def by_element(name: str, x: Array) -> Array:
        chosen = target.ssm.terms[name].placement.gather(jnp.broadcast_to(winner, target.ssm.shape[:2]))
        return jnp.take_along_axis(x, chosen[None, ..., None, None], 0)[0]

    best = LinearisationPoint(
        by_series(candidates.path),
        {name: by_element(name, x) for name, x in candidates.covariances.items()},
        by_series(candidates.gain),
        by_series(candidates.chols),
        candidates.log_evidence[winner, series],
        candidates.change[winner, series],
    )
    distance = jnp.sqrt(squared_sds(candidates.path - best.path, best.path, best.chols).mean(1))
    share = jax.nn.sigmoid(score - score.max(0))
    return Found(best, jnp.where(share > 0, share * distance, 0.0).max(0))


def search(target: Target, also: LinearisationPoint | None = None) -> Found:
    """`also` is one more start, such as the optimum for nearby globals."""
    prior = _prior_start(target)
    found = [fit_gaussian(target, start, FROM_SCRATCH) for start in ([prior] if also is None else [prior, also])]
    if target.ssm.is_log_concave and also is None:
        return Found(found[0], found[0].change * 0)

    def from_filter(pin: PseudoObservations) -> LinearisationPoint:
        return fit_gaussian(target, _filter_start(target, prior, pin), FROM_SCRATCH)

    if target.ssm.is_log_concave:
        return _choose(target, _stack(found))
    pins = _pins(target, prior)
    if is_concrete(target):  # a loop in Python reuses the compiled `fit_gaussian`
        return _choose(target, _stack(found + [from_filter(PseudoObservations(*pin)) for pin in zip(*pins)]))
    candidates = jax.tree.map(lambda *parts: jnp.concatenate(parts), _stack(found), lax.map(from_filter, pins))
    return _choose(target, candidates)


@jit_once
def _stack(points: list[LinearisationPoint]) -> LinearisationPoint:
    return jax.tree.map(lambda *parts: jnp.stack(parts), *points)
