"""The posterior of the per-series sites that act as scales or coefficients, with the path integrated out.

Carried as constant state, a scale would collapse to zero. Instead each series gets the best Gaussian over these sites,
from the score of its marginal likelihood at 2q points, one to either side along each axis.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_vkf.chain import Globals, is_linear_gaussian
from numpyro_vkf.gaussian.linalg import log_diagonal, matmul, matvec, squared_norm, triangularise, vecmat
from numpyro_vkf.gaussian.smoother import smooth
from numpyro_vkf.inference.expansion import Target, expand
from numpyro_vkf.inference.newton import Effort, Reference, settle

_SCORE_NODES = (-2.5, 0.0, 2.5)  # in sds


class Coefficients(NamedTuple):
    """A Gaussian for each series, unconstrained."""

    mean: Array  # (series, q)
    root: Array  # (series, q, q), lower triangular
    change: Array  # (series,): how far the last iteration asked to move, in sds

    def at(self, noise: Array) -> Array:
        return self.mean + matvec(self.root, noise)


class Fit(NamedTuple):
    coefficients: Coefficients
    reference: Reference  # for values near the mean
    log_evidence: Array  # (series,): the ELBO of the coefficients and the path, less a constant
    slope: Globals  # of its sum, in the globals


def with_coefficients(target: Target, values: Array) -> Target:
    return target._replace(globals_=target.globals_ | target.chain.named_coefficients(values))


def _points(size: int) -> Array:
    return size**0.5 * jnp.concatenate([jnp.eye(size), -jnp.eye(size)])


def _search(measure: Callable, start: Coefficients, reach: Array, extra: Any, effort: Effort) -> tuple[Any, Any]:
    """`measure(values, root, extra)` gives the scores at `values` and a new `extra`. `reach` bounds the first step."""
    points = _points(start.mean.shape[-1])

    def iterate(state: tuple) -> tuple:
        (mean, root, _), last_step, radius, extra, count = state
        scores, extra = measure(mean + matvec(root, points[:, None]), root, extra)
        white = vecmat(scores, root)
        is_lost = ~jnp.isfinite(white).all((0, 2))[:, None]
        white = jnp.where(is_lost, 0.0, white)
        values, vectors = _eigh(-jnp.mean(white[..., None] * points[:, None, None], 0))
        widths = lax.rsqrt(jnp.maximum(values, 0.25))  # where the density is flat or convex, widen twofold
        axes = vectors * widths[:, None]
        pull, wider = vecmat(white.mean(0), axes), matmul(root, axes)
        step = matvec(wider, pull)

        length = jnp.sqrt(squared_norm(step / reach))[:, None]
        turns_back = jnp.sum(step * last_step / reach**2, -1, keepdims=True) < 0
        last_length = jnp.sqrt(squared_norm(last_step / reach))[:, None]
        radius = jnp.where(turns_back | is_lost, 0.5 * jnp.maximum(last_length, 0.1 * radius), 1.5 * radius)
        step = jnp.where(is_lost, -0.5 * last_step, step * jnp.minimum(1.0, radius / length))
        change = jnp.sqrt(squared_norm(pull) + squared_norm(jnp.log(widths)))
        root = jnp.where(is_lost[..., None], 0.5 * root, triangularise(wider.mT).mT)
        found = Coefficients(mean + step, root, jnp.where(is_lost[:, 0], jnp.inf, change))
        return found, jnp.where(is_lost, 0.5 * last_step, step), radius, extra, count + 1

    def unfinished(state: tuple) -> Array:
        return (state[0].change > effort.tolerance).any() & (state[-1] < effort.iterations)

    start = start._replace(change=jnp.full_like(start.change, jnp.inf))
    state = lax.while_loop(unfinished, iterate, (start, 0 * start.mean, jnp.ones_like(reach[:, :1]), extra, 0))
    return state[0], state[3]


def _eigh(square: Array) -> tuple[Array, Array]:
    return (square[..., 0], jnp.ones_like(square)) if square.shape[-1] == 1 else jnp.linalg.eigh(square)


@jax.jit
def fit_prior(target: Target) -> Coefficients:
    """The best Gaussian for each series' prior."""
    chain, centre = target.chain, target.chain.prior_coefficients(target.globals_)
    score = jax.vmap(
        jax.grad(lambda values: chain.series_log_density(with_coefficients(target, values).globals_)[0].sum())
    )
    start = Coefficients(centre, 0.3 * jnp.eye(centre.shape[-1]) * jnp.ones_like(centre)[..., None], centre[:, 0])
    return _search(lambda values, *_: (score(values), None), start, jnp.ones_like(centre), None, Effort(30, 0.01))[0]


def _at_point(target: Target, reference: Reference, values: Array, effort: Effort) -> tuple[Reference, Array, Any]:
    """The path's posterior at `values`, the log density there, and its slopes in the globals and in `values`."""

    def log_density(globals_: Globals, values: Array) -> tuple[Array, Array]:
        whole = with_coefficients(target._replace(globals_=globals_), values)
        expansion = expand(whole, reference.path, reference.spreads)
        each = smooth(expansion.factors, expansion.transition).log_evidence
        each += target.chain.series_log_density(whole.globals_).sum(0)
        return each.sum(), each

    if not is_linear_gaussian(target.chain):
        reference = settle(with_coefficients(target, values), reference, effort)
    slopes, each = jax.grad(log_density, (0, 1), has_aux=True)(target.globals_, values)
    return reference, each, slopes


@jax.jit
def fit_coefficients(target: Target, start: Coefficients, reference: Reference, effort: Effort) -> Fit:
    """`reference` is the path's posterior at `start`'s mean, perhaps under other globals."""
    inner = Effort(25, jnp.maximum(0.25 * effort.tolerance, 0.01))

    def measure(values: Array, root: Array, last: tuple) -> tuple[Array, tuple]:
        found, each, (slope, scores) = lax.map(lambda values: _at_point(target, last[0], values, inner), values)
        reference = jax.tree.map(lambda new, old: jnp.where(jnp.isfinite(new).all(0), new.mean(0), old), found, last[0])
        log_evidence = each.mean(0) + log_diagonal(root).sum(-1)
        return scores, (reference, log_evidence, jax.tree.map(lambda x: x.mean(0), slope))

    extra = reference, reference.log_evidence, jax.tree.map(jnp.zeros_like, target.globals_)
    found, extra = _search(measure, start, 3 * jnp.sqrt(squared_norm(start.root)), extra, effort)
    return Fit(found, *extra)


@jax.jit
def score_profile(target: Target, found: Coefficients, reference: Reference) -> Array:
    """What the Gaussian misses: the score less its own, in sds, along each axis. (nodes, series, q)."""
    size = found.mean.shape[-1]

    def missed(node: tuple[Array, Array]) -> Array:
        noise, axis = node
        score = _at_point(target, reference, found.at(noise), Effort(25, 0.05))[2][1]
        return jnp.sum((vecmat(score, found.root) + noise) * axis, -1)

    axes = np.tile(np.eye(size), (len(_SCORE_NODES), 1))
    nodes = jnp.asarray(np.repeat(_SCORE_NODES, size)[:, None] * axes), jnp.asarray(axes)
    return jnp.nan_to_num(lax.map(missed, nodes), posinf=0, neginf=0).reshape(-1, size, len(found.mean)).mT
