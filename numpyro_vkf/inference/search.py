"""Finds the path's posterior from nothing, from several starts where it may have several modes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_vkf.chain import has_one_mode, is_curved
from numpyro_vkf.compiling import jit_often, jit_once
from numpyro_vkf.eager import is_concrete
from numpyro_vkf.gaussian.factors import Regression
from numpyro_vkf.gaussian.linalg import invert_upper, matvec
from numpyro_vkf.gaussian.points import normal_points
from numpyro_vkf.gaussian.smoother import roll_out, smooth
from numpyro_vkf.inference.expansion import Target, expand, first_spreads, squared_sds
from numpyro_vkf.inference.newton import FROM_SCRATCH, Reference, settle, unsettled
from numpyro_vkf.inference.sweeps import run_filter

_DISPERSED_STARTS = 16
_PIN_SD = 0.25  # of the prior's


class Found(NamedTuple):
    best: Reference
    disagreement: Array  # (series,): the RMS error, in posterior sds, of ignoring the other starts' optima


@jit_once
def _prior_start(target: Target) -> Reference:
    path = target.chain.prior_path(target.globals_)
    return unsettled(target, path, first_spreads(target, path))


@jit_once
def _pins(target: Target, prior: Reference) -> Regression:
    """Factors that hold row 0 near points spread over its prior. The first holds nothing."""
    (_, series, size), chain = prior.path.shape, target.chain.without_observations()
    rows, centres = jnp.zeros((1, series, size, size)), jnp.zeros((1, series, size))
    if is_curved(target.chain) and chain.has_initial_sites:
        expansion = expand(target._replace(chain=chain), prior.path, prior.spreads)
        scale = smooth(expansion.factors, expansion.transition).policy.first_scale
        points = jnp.asarray(normal_points(_DISPERSED_STARTS, size), float)[:, None]
        pinned = jnp.broadcast_to(invert_upper(scale) / _PIN_SD, (_DISPERSED_STARTS, *scale.shape))
        rows, centres = (
            jnp.concatenate([rows, pinned]),
            jnp.concatenate([centres, prior.path[0] + matvec(scale, points)]),
        )
    return Regression(rows[:, None], matvec(rows, centres)[:, None])


@jit_often
def _filter_start(target: Target, prior: Reference, pin: Regression) -> Reference:
    """The smoother that goes with a filter: it follows the data where a search from the prior would be trapped."""
    later_steps = len(prior.path) - 1
    pin = jax.tree.map(lambda x: jnp.pad(x, [(0, later_steps)] + [(0, 0)] * (x.ndim - 1)), pin)
    _, path, spreads, *_ = run_filter(target, prior.path, pin)
    expansion = expand(target, path, spreads)
    policy = smooth(expansion.factors, expansion.transition).policy
    step = roll_out(expansion.transition, policy.gain, policy.offsets(jnp.zeros_like(path)))
    return unsettled(target, path + step, spreads, policy.gain)


@jit_once
def _choose(target: Target, candidates: Reference) -> Found:
    """Each series' best candidate. One that converged is preferred, as an unconverged ELBO may be anything."""
    score = jnp.where(jnp.isfinite(candidates.change), jnp.nan_to_num(candidates.log_evidence, nan=-jnp.inf), -jnp.inf)
    score = jnp.where((candidates.change < 1) | (candidates.change >= 1).all(0), score, -jnp.inf)
    winner, series = jnp.argmax(score, 0), jnp.arange(score.shape[1])

    def by_series(x: Array) -> Array:
        return jnp.moveaxis(x[winner, :, series], 0, 1)

    def by_element(name: str, x: Array) -> Array:
        chosen = target.chain.terms[name].placement.gather(jnp.broadcast_to(winner, target.chain.shape[:2]))
        return jnp.take_along_axis(x, chosen[None, ..., None, None], 0)[0]

    best = Reference(
        by_series(candidates.path),
        {name: by_element(name, x) for name, x in candidates.spreads.items()},
        by_series(candidates.gain),
        by_series(candidates.roots),
        candidates.log_evidence[winner, series],
        candidates.change[winner, series],
    )
    distance = jnp.sqrt(squared_sds(candidates.path - best.path, best.path, best.roots).mean(1))
    share = jax.nn.sigmoid(score - score.max(0))
    return Found(best, jnp.where(share > 0, share * distance, 0.0).max(0))


def search(target: Target, also: Reference | None = None) -> Found:
    """`also` is one more start, such as the optimum for nearby globals."""
    prior = _prior_start(target)
    found = [settle(target, start, FROM_SCRATCH) for start in ([prior] if also is None else [prior, also])]
    if has_one_mode(target.chain) and also is None:
        return Found(found[0], found[0].change * 0)

    def from_filter(pin: Regression) -> Reference:
        return settle(target, _filter_start(target, prior, pin), FROM_SCRATCH)

    if has_one_mode(target.chain):
        return _choose(target, _stack(found))
    pins = _pins(target, prior)
    if is_concrete(target):  # a loop in Python reuses the compiled `settle`
        return _choose(target, _stack(found + [from_filter(Regression(*pin)) for pin in zip(*pins)]))
    return _choose(
        target, jax.tree.map(lambda *parts: jnp.concatenate(parts), _stack(found), lax.map(from_filter, pins))
    )


@jit_once
def _stack(references: list[Reference]) -> Reference:
    return jax.tree.map(lambda *parts: jnp.stack(parts), *references)
