"""Fits a quadratic to each element of a term, over the spread that the posterior gives its coordinates.

The fit is a regression of the log density's gradient on the coordinates. It needs first derivatives only, sees the
curvature of a kink, and is the factor that the best Gaussian posterior would use.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_vkf.chain import Family
from numpyro_vkf.gaussian.linalg import (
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
from numpyro_vkf.gaussian.points import normal_points

_NODES, _SPACING = 16, 0.55  # a grid over ±4.4 sd
_LATENT_FLOOR = 0.02  # of 1 / variance: keeps a latent value's posterior proper in a heavy tail


class Quadratic(NamedTuple):
    """level + gradient·δ - |root δ|² / 2 for each element, with δ its move from the given coordinates."""

    level: Array  # (*elements,)
    gradient: Array  # (*elements, k)
    root: Array  # (*elements, k, k)
    expected: Array  # (*elements,): the mean log density over the spread
    hermite: Array  # (*elements, k, 4): the log density's first four Hermite coefficients, per sd

    @property
    def stiffness(self) -> Array:
        """(*elements, k): one over the sd that the element alone allows each coordinate."""
        return jnp.sqrt(squared_norm(self.root.mT))


def _average(function: Callable[[Array, Array], Any], centre: Array, root: Array) -> Any:
    """The mean of function(x, ξ) over x = centre + ξ root, with ξ standard normal. Nodes are visited one by one."""
    size = centre.shape[-1]
    points = normal_points(max(32, 8 * size), size) if size > 1 else _SPACING * (np.arange(_NODES) - _NODES // 2 + 1)
    # The grid straddles zero evenly, where a location family has its kink, so the fit is smooth in `centre`.
    shift = _SPACING * jnp.mod(centre / (_SPACING * root[..., 0]) + 0.5, 1) if size == 1 else jnp.zeros_like(centre)

    def weighted(point: Array) -> tuple[Array, Any]:
        node = point - shift
        weight = jnp.exp(-0.5 * node[..., 0] ** 2) if size == 1 else jnp.ones(centre.shape[:-1])
        return weight, jax.tree.map(lambda x: leading(weight, x) * x, function(centre + vecmat(node, root), node))

    nodes = jnp.asarray(points, centre.dtype)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(weighted, nodes[0]))
    weight, sums = lax.scan(lambda sums, point: (jax.tree.map(jnp.add, sums, weighted(point)), None), zeros, nodes)[0]
    return jax.tree.map(lambda x: x / leading(weight, x), sums)


def expected_log_density(family: Family, density: Any, centre: Array, covariance: Array | None) -> Array:
    if covariance is None:
        return family.log_density(density, centre)
    return _average(lambda x, _: family.log_density(density, x), centre, cholesky_pair(covariance)[0])


def fit_quadratic(family: Family, density: Any, centre: Array, covariance: Array | None) -> Quadratic:
    """`covariance` (*elements, k, k) is the spread of the coordinates. A Gaussian term needs none."""
    weight = family.weight(density)[..., None]
    if covariance is None:
        level = family.log_density(density, centre)
        return Quadratic(level, -weight * centre, jnp.sqrt(weight)[..., None], level, jnp.zeros((*centre.shape, 4)))

    fixed, (root, inverse) = lax.stop_gradient(centre), cholesky_pair(covariance)

    def moments(x: Array, node: Array) -> tuple[Array, ...]:
        value, pull_back = jax.vjp(lambda x: family.log_density(density, x), x)
        slope = jnp.where(weight > 0, matvec(root, pull_back(jnp.ones_like(value))[0]), 0.0)  # per sd
        return (
            value,
            slope,
            -slope[..., :, None] * node[..., None, :],
            slope * (node**2 - 1),
            slope * (node**3 - 3 * node),
        )

    expected, mean, bend, third, fourth = _average(moments, fixed, root)
    hermite = jnp.stack([mean, diagonal(bend), third, fourth], -1)
    white_root = _clipped_root(bend, _LATENT_FLOOR if family.is_latent else 0.0)
    gradient, factor = vecmat(mean, inverse), matmul(white_root, inverse)

    # The derivative with respect to the centre is the quadratic's own: a kink has none at the nodes.
    moved = centre - fixed
    level = expected + total(0.5 * squared_norm(white_root) + gradient * moved)
    gradient = gradient - vecmat(matvec(factor, moved), factor)
    return Quadratic(level, gradient, factor, expected, lax.stop_gradient(hermite))


def _clipped_root(bend: Array, floor: float) -> Array:
    """R with RᵀR = `bend`, once its eigenvalues are raised to `floor`."""
    if bend.shape[-1] == 1:
        values, vectors = bend[..., 0], jnp.ones_like(bend)
    else:
        vectors = jnp.linalg.eigh(lax.stop_gradient(bend))[1]
        values = total(vectors * matmul(bend, vectors), -2)
    is_clipped = values <= floor + 1e-12
    return jnp.where(is_clipped, math.sqrt(floor), jnp.sqrt(jnp.where(is_clipped, 1.0, values)))[..., None] * vectors.mT


def first_spread(family: Family, density: Any, centre: Array) -> Array:
    """A spread to start from. A wide one makes a robust loss act as least squares, which has a single optimum."""
    units = family.units(density)
    sd = jnp.where(jnp.array(family.is_residual), jnp.maximum(jnp.abs(centre), units), 0.1 * units)
    return sd[..., None] ** 2 * jnp.eye(sd.shape[-1])


def spread_of(family: Family, density: Any, centre: Array, loadings: Array) -> Array:
    """The covariance of coordinates with `loadings` (*elements, k, d) on independent standard normals."""
    # Below this floor the gradient's differences are rounding error.
    floor = (
        1e-3 * squared_norm(loadings) * (centre.shape[-1] > 1) + (1e-4 * (jnp.abs(centre) + family.units(density))) ** 2
    )
    return matmul(loadings, loadings.mT) + floor[..., None] * jnp.eye(centre.shape[-1])


def next_spread(family: Family, density: Any, centre: Array, old: Array, loadings: Array) -> tuple[Array, Array]:
    """A damped step from `old` to the covariance of `loadings` (*elements, k, d), and how far apart they are."""
    new = spread_of(family, density, centre, loadings)
    ratio = diagonal(new) / diagonal(old)
    limit = jnp.minimum(1.0, 2 * lax.rsqrt(ratio))  # an exponential overflows if the spread jumps
    blended = 0.2 * old + 0.8 * new * limit[..., :, None] * limit[..., None, :]
    apart = jnp.abs(ratio - 1) * lax.rsqrt(ratio)  # |log ratio| where that is small, and far quicker
    distance = jnp.where(family.weight(density) > 0, 0.5 * largest(apart), 0.0)
    return jnp.where(jnp.isfinite(blended), blended, old), distance
