"""The variational Gaussian for each of many small densities, from their values and scores at a few nodes.

The objective is the ELBO, averaged over 2q nodes, one to either side along each column of its Cholesky factor.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from numpyro_vkf.runtime.loops import SolverOptions, iterate_until
from numpyro_vkf.solvers.linalg import log_diagonal, matmul, matvec, select, squared_norm, triangularise, vecmat

_LONGEST_STEP = 2.0  # in units of a search's reach


class Gaussians(NamedTuple):
    mean: Array  # (series, q)
    chol: Array  # (series, q, q), lower triangular
    change: Array  # (series,): how far the last iteration moved, in sds

    def at(self, noise: Array) -> Array:
        return self.mean + matvec(self.chol, noise)


class _Move(NamedTuple):
    """A full Newton step from the Gaussian with the highest ELBO so far."""

    mean: Array
    axes: Array  # a square root of its covariance, turned to the curvature's own axes
    step: Array
    log_widths: Array  # by which to stretch those axes
    size: Array  # in sds
    elbo: Array

    def taken(self, share: Array) -> Gaussians:
        chol = triangularise((self.axes * jnp.exp(share[:, None] * self.log_widths)[:, None]).mT).mT
        return Gaussians(self.mean + share[:, None] * self.step, chol, share * self.size)


def _points(size: int) -> Array:
    """The nodes (2q, q), in sds: first those above the mean, and then those below."""
    return size**0.5 * jnp.concatenate([jnp.eye(size), -jnp.eye(size)])


def _newton(now: Gaussians, log_densities: Array, scores: Array, reach: Array) -> _Move:
    white = vecmat(scores, now.chol)
    curvature = -jnp.mean(white[..., None] * _points(white.shape[-1])[:, None, None], 0)
    if white.shape[-1] == 1:
        values, vectors = curvature[..., 0], jnp.ones_like(curvature)
    else:  # the lower triangle alone is the gradient for a triangular factor
        values, vectors = jnp.linalg.eigh(jnp.nan_to_num(curvature), UPLO="L", symmetrize_input=False)
    log_widths = -0.5 * jnp.log(jnp.maximum(values, 0.25))  # where the density is flat or convex, widen twofold
    axes, pull = matmul(now.chol, vectors), vecmat(white.mean(0), vectors) * jnp.exp(log_widths)
    step = matvec(axes, pull * jnp.exp(log_widths))
    step *= jnp.minimum(1.0, _LONGEST_STEP * lax.rsqrt(squared_norm(step / reach)))[:, None]
    size = jnp.sqrt(squared_norm(pull) + squared_norm(log_widths))
    return _Move(now.mean, axes, step, log_widths, size, log_densities.mean(0) + log_diagonal(now.chol).sum(-1))


def fit_small_gaussians(
    measure: Callable, initial: Gaussians, reach: Array, extra: Any, options: SolverOptions
) -> tuple[Gaussians, Array, Any]:
    """`measure(points, extra)` gives log densities (2q, series), scores (2q, series, q) and a new `extra`.

    `reach` (series, q) is the size of a bold step. Also returns each ELBO, less a constant, and the last `extra`.
    """

    def iterate(state: tuple) -> tuple:
        now, best, share, extra = state
        log_densities, scores, extra = measure(now.at(_points(reach.shape[-1])[:, None]), extra)
        move = _newton(now, log_densities, scores, reach)
        # With large counts, rounding hides the last gains. A shorter next step then vouches for this one.
        slack = jnp.where(move.size < 0.7 * best.size, 2.0, 0.01 + 8 * jnp.finfo(reach.dtype).eps * jnp.abs(move.elbo))
        is_sane = move.size < 30 * (1 + best.size)  # else the points have strayed to where the model is all rounding
        is_better = is_sane & (move.elbo > best.elbo - slack)
        is_overshooting = jnp.sum(move.step * best.step / reach**2, -1) < 0
        share *= jnp.where(is_better, jnp.where(is_overshooting & (move.size > 0.5 * best.size), 0.6, 1.4), 0.4)
        best = select(is_better, move, best)
        # Until some Gaussian has given finite values, try narrower ones.
        best = best._replace(axes=best.axes * jnp.where(jnp.isfinite(best.elbo), 1.0, 0.3)[:, None, None])
        share = share.clip(1e-3, 1)
        return best.taken(share), best, share, extra

    zeros, infinite = jnp.zeros_like(reach), jnp.full_like(reach[:, 0], jnp.inf)
    nothing = _Move(initial.mean, initial.chol, zeros, zeros, infinite, -infinite)
    state = initial._replace(change=infinite), nothing, zeros[:, 0] + 1, extra
    found, best, _, extra = iterate_until(iterate, state, lambda state: state[0].change, options)
    return found, best.elbo, extra
