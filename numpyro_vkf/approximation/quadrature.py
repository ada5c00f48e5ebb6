"""Fits a quadratic to each element of a term, over the marginal posterior of its linear predictors.

The fit is a regression of the log density's gradient on the predictors. It needs first derivatives only, sees the
curvature of a kink, and is the potential that the Gaussian variational approximation uses.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_vkf.approximation.points import normal_points
from numpyro_vkf.families import Family
from numpyro_vkf.solvers.linalg import (
    cholesky_pair,
    diagonal,
    largest,
    leading,
    matmul,
    matvec,
    squared_norm,
    total,
    vecmat,
)

_NODES, _SPACING = 16, 0.55  # a grid over ±4.4 sd
_MOST_AVERAGED = 32  # linear predictors of one element. With more, the fit is the Taylor expansion at their centre.
_WIDEST_LOG = 4.0  # sd of a log rate or log scale to average over. An exponential's mean would lie beyond the grid.
_LATENT_FLOOR = 0.02  # of 1 / variance: keeps a latent value's posterior proper in a heavy tail


class Quadratic(NamedTuple):
    """constant + gradient·δ - |chol δ|² / 2 for each element, with δ its move from the given predictors."""

    constant: Array  # (*elements,)
    gradient: Array  # (*elements, k)
    chol: Array  # (*elements, k, k)
    expected: Array  # (*elements,): the mean log density under that marginal
    hermite: Array  # (*elements, k, 4): the log density's first four Hermite coefficients, per sd

    @property
    def stiffness(self) -> Array:
        """(*elements, k): one over the sd that the element alone allows each predictor."""
        return jnp.sqrt(squared_norm(self.chol.mT))


def _average(function: Callable[[Array, Array], Any], centre: Array, chol: Array, is_smooth: bool) -> Any:
    """The mean of function(x, ξ) over x = centre + ξ chol, with ξ standard normal. Nodes are visited one by one."""
    size = centre.shape[-1]
    points = normal_points(max(32, 8 * size), size) if size > 1 else _SPACING * (np.arange(_NODES) - _NODES // 2 + 1)
    # The grid straddles zero evenly, where a location family has its kink, so the fit is smooth in `centre`.
    # Under a log link there is no kink, and the last node may dominate, so that grid must not move.
    shift = jnp.full_like(centre, 0.5 * _SPACING * (size == 1))
    if size == 1 and not is_smooth:
        shift = _SPACING * jnp.mod(centre / (_SPACING * chol[..., 0]) + 0.5, 1)

    def weighted(point: Array) -> tuple[Array, Any]:
        node = point - shift
        weight = jnp.exp(-0.5 * node[..., 0] ** 2) if size == 1 else jnp.ones(centre.shape[:-1])
        return weight, jax.tree.map(lambda x: leading(weight, x) * x, function(centre + vecmat(node, chol), node))

    nodes = jnp.asarray(points, centre.dtype)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(weighted, nodes[0]))
    weight, sums = lax.scan(lambda sums, point: (jax.tree.map(jnp.add, sums, weighted(point)), None), zeros, nodes)[0]
    return jax.tree.map(lambda x: x / leading(weight, x), sums)


def expected_log_density(family: Family, density: Any, centre: Array, covariance: Array | None) -> Array:
    if covariance is None or centre.shape[-1] > _MOST_AVERAGED:
        return family.log_density(density, centre)
    return _average(
        lambda x, _: family.log_density(density, x), centre, cholesky_pair(covariance)[0], all(family.is_linked)
    )


def fit_quadratic(family: Family, density: Any, centre: Array, covariance: Array | None) -> Quadratic:
    """`covariance` (*elements, k, k) is that of the linear predictors. A Gaussian term needs none."""
    weight = family.weight(density)[..., None]
    if covariance is None:
        constant = family.log_density(density, centre)
        hermite = jnp.zeros((*centre.shape, 4))
        return Quadratic(constant, -weight * centre, jnp.sqrt(weight)[..., None], constant, hermite)

    if centre.shape[-1] > _MOST_AVERAGED:
        return _expansion(family, density, centre)

    fixed = lax.stop_gradient(centre)
    if centre.shape[-1] > 1 and any(family.is_linked):
        # A global may move these where the path cannot follow, as a precision moves both of a Beta's concentrations.
        # If the curvature did not follow either, the gradient in that global would be mostly noise.
        fixed = jnp.where(np.array(family.is_linked), centre, fixed)
    chol, inverse = cholesky_pair(covariance)

    def moments(x: Array, node: Array) -> tuple[Array, ...]:
        value, pull_back = jax.vjp(lambda x: family.log_density(density, x), x)
        slope = jnp.where(weight > 0, matvec(chol, pull_back(jnp.ones_like(value))[0]), 0.0)  # per sd
        curvature = -slope[..., :, None] * node[..., None, :]  # by Stein's lemma
        return value, slope, curvature, slope * (node**2 - 1), slope * (node**3 - 3 * node)

    expected, mean, curvature, third, fourth = _average(moments, fixed, chol, all(family.is_linked))
    hermite = jnp.stack([mean, diagonal(curvature), third, fourth], -1)
    white_chol = _clipped_cholesky(curvature, _LATENT_FLOOR if family.is_latent else 0.0)
    gradient, factor = vecmat(mean, inverse), matmul(white_chol, inverse)

    # Otherwise the derivative with respect to the centre is the quadratic's own: a kink has none at the nodes.
    moved = centre - fixed
    constant = expected + total(0.5 * squared_norm(white_chol) + gradient * moved)
    gradient = gradient - vecmat(matvec(factor, moved), factor)
    return Quadratic(constant, gradient, factor, expected, lax.stop_gradient(hermite))


def _expansion(family: Family, density: Any, centre: Array) -> Quadratic:
    gradient = jax.grad(lambda x: family.log_density(density, x).sum())
    curvature = -jax.jacfwd(lambda shift: gradient(centre + shift))(jnp.zeros(centre.shape[-1]))
    constant, hermite = family.log_density(density, centre), jnp.zeros((*centre.shape, 4))
    return Quadratic(constant, gradient(centre), _clipped_cholesky(curvature, 0.0), constant, hermite)


def _clipped_cholesky(curvature: Array, floor: float) -> Array:
    """R with RᵀR = `curvature`, once its eigenvalues are raised to `floor`."""
    if curvature.shape[-1] == 1:
        is_clipped = curvature <= floor + 1e-12
        return jnp.where(is_clipped, math.sqrt(floor), jnp.sqrt(jnp.where(is_clipped, 1.0, curvature)))
    # The eigenvectors' own derivative is infinite where two eigenvalues meet, so the change is taken in their basis.
    fixed = lax.stop_gradient(curvature)
    values, vectors = jnp.linalg.eigh(fixed)
    is_kept, roots = values > floor + 1e-12, jnp.sqrt(jnp.maximum(values, floor))
    change = matmul(vectors.mT, matmul(0.5 * (curvature - fixed + (curvature - fixed).mT), vectors))
    shares = jnp.where(is_kept[..., None] & is_kept[..., None, :], 1 / (roots[..., None] + roots[..., None, :]), 0.0)
    return roots[..., None] * vectors.mT + matmul(shares * change, vectors.mT)


def initial_covariance(family: Family, density: Any, centre: Array) -> Array:
    """A covariance to start from. A wide one makes a robust loss act as least squares, which has a single optimum."""
    units = family.units(density)
    sd = jnp.where(jnp.array(family.is_residual), jnp.maximum(jnp.abs(centre), units), 0.1 * units)
    return sd[..., None] ** 2 * jnp.eye(sd.shape[-1])


def predictor_covariance(family: Family, density: Any, centre: Array, loadings: Array) -> Array:
    """The covariance of predictors with `loadings` (*elements, k, d) on independent standard normals."""
    # Below this floor the gradient's differences are rounding error.
    floor = (1e-4 * (jnp.abs(centre) + family.units(density))) ** 2
    floor += 1e-3 * squared_norm(loadings) * (centre.shape[-1] > 1)
    return matmul(loadings, loadings.mT) + floor[..., None] * jnp.eye(centre.shape[-1])


def next_covariance(
    family: Family, density: Any, centre: Array, old: Array, loadings: Array, hermite: Array
) -> tuple[Array, Array]:
    """A damped step from `old` to the covariance of `loadings` (*elements, k, d), and how far apart they are."""
    new = predictor_covariance(family, density, centre, loadings)
    if [leaf.kind for leaf in family.leaves] == ["positive"]:
        new = new * jnp.minimum(1, _WIDEST_LOG**2 / largest(diagonal(new)))[..., None, None]
    ratio = diagonal(new) / diagonal(old)
    limit = jnp.minimum(1.0, 2 * lax.rsqrt(ratio))  # an exponential overflows if the variance jumps
    # Under a log link the curvature grows with the variance, which then overshoots, as in a long run of zero counts.
    share: Any = 0.8
    if family.is_residual == (False,):
        elasticity = jnp.where(hermite[..., 1] > 0, -0.5 * hermite[..., 3] / jnp.maximum(hermite[..., 1], 1e-20), 0.0)
        share = 2 / (2 + elasticity.clip(0.5, 30))[..., None]
    blended = (1 - share) * old + share * new * limit[..., :, None] * limit[..., None, :]
    apart = jnp.abs(ratio - 1) * lax.rsqrt(ratio)  # |log ratio| where that is small, and far quicker
    distance = jnp.where(family.weight(density) > 0, 0.5 * largest(apart), 0.0)
    return jnp.where(jnp.isfinite(blended), blended, old), distance
