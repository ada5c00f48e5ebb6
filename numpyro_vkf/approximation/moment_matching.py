"""Moment matching, as in assumed-density filtering, for noise with a kink or heavy tails.

The variational Gaussian is too narrow there, and sits on one mode where there are two: an outlier, or a real move.
Each element's quadratic is swapped back for its density, which leaves an integral over that element's residual alone.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from numpyro_vkf.approximation.linearisation import LinearisedModel
from numpyro_vkf.approximation.quadrature import Quadratic
from numpyro_vkf.families import Family
from numpyro_vkf.solvers import HALF_LOG_TWO_PI, MomentMatch, TwoSlice
from numpyro_vkf.solvers.linalg import squared_norm
from numpyro_vkf.ssm import StateSpaceModel

_NODES = 40
_REACH = 5.5  # sds of a Gaussian
# How far to integrate, in the variational sds. The quadratics of a step's other elements hold only nearby.
_NEAR, _FAR = 5.0, 300.0


def matched_terms(ssm: StateSpaceModel) -> list[str]:
    return [name for name, t in ssm.terms.items() if t.family.is_residual == (True,) and not t.family.is_gaussian]


def match_moments(ssm: StateSpaceModel, linearised: LinearisedModel, pairs: TwoSlice) -> MomentMatch:
    """`pairs` were filtered from `linearised`. Where a step has several such elements, their corrections are added."""
    shift, stretch, log_ratio = (jnp.zeros_like(x) for x in pairs)
    fitted, at = {name: t for name, t in ssm.terms.items() if not t.family.is_gaussian}, linearised.slopes.at
    count = sum(t.placement.total(1.0 * (t.family.weight(at.densities[name]) > 0)) for name, t in fitted.items())
    for name in matched_terms(ssm):
        term, place = fitted[name], fitted[name].placement
        loading = linearised.slopes.loadings(name, pairs.chol)[..., 0, :]
        sd, move = jnp.sqrt(squared_norm(loading)), linearised.slopes.change(name, pairs.mean)[..., 0]
        element = term.family, at.densities[name], at.predictors[name][..., 0], linearised.quadratics[name]
        moments = jnp.stack(_moments(*element, move, sd, place.gather(jnp.where(count > 1, _NEAR, _FAR))))
        mean, excess, log_mass = jnp.where((sd > 0) & jnp.isfinite(moments).all(0), moments, 0.0)
        direction = loading / jnp.where(sd > 0, sd, 1.0)[..., None]
        shift += place.total(mean[..., None] * direction)
        stretch += place.total(excess[..., None, None] * direction[..., :, None] * direction[..., None, :])
        log_ratio += place.total(log_mass)
    return MomentMatch(shift, stretch, log_ratio)


def _moments(
    family: Family, density: Any, centre: Array, fit: Quadratic, move: Array, sd: Array, farthest: Array
) -> tuple[Array, Array, Array]:
    """The mean, sd less 1 and log mass of z ~ N(0, 1), reweighted by density / `fit` at centre + move + sd z."""
    curvature, gradient = fit.chol[..., 0, 0] ** 2, fit.gradient[..., 0]
    constant = fit.constant + move * (gradient - 0.5 * curvature * move)
    # Without the element, z has log density slope z - precision z² / 2.
    slope, precision = (curvature * move - gradient) * sd, jnp.maximum(1 - curvature * sd**2, 1e-6)
    middle, reach = slope / precision, _REACH * lax.rsqrt(precision)
    low = jnp.minimum(middle - reach, -_REACH).clip(-farthest)
    high = jnp.maximum(middle + reach, _REACH).clip(max=farthest)

    # The nodes crowd around a residual of zero, where the peak is, and thin out from there.
    peak, width = -(centre + move) / sd, family.units(density)[..., 0] / sd
    first, last = jnp.arcsinh((low - peak) / width), jnp.arcsinh((high - peak) / width)
    spacing = (last - first) / _NODES

    def add(sums: tuple[Array, Array], index: Array) -> tuple[tuple[Array, Array], None]:
        # sinh(first + along) - sinh(first), in a form that keeps its digits when the peak is far away
        along = (index + 0.5) * spacing
        z = low + 2 * width * jnp.cosh(first + along / 2) * jnp.sinh(along / 2)
        log_weight = family.log_density(density, (centre + move + sd * z)[..., None])
        log_weight += z * (slope - 0.5 * precision * z)
        top = jnp.maximum(sums[0], log_weight)
        weight = jnp.exp(log_weight - top) * jnp.hypot(width, z - peak) * spacing
        return (top, jnp.exp(sums[0] - top) * sums[1] + jnp.stack([weight, weight * z, weight * z**2])), None

    nothing = jnp.full_like(sd, -1e30), jnp.zeros((3, *sd.shape))
    top, (mass, first_moment, second_moment) = lax.scan(add, nothing, jnp.arange(_NODES, dtype=sd.dtype))[0]
    mean = first_moment / mass
    return mean, jnp.sqrt(second_moment / mass - mean**2) - 1, top - constant + jnp.log(mass) - HALF_LOG_TWO_PI
