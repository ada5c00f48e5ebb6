"""A site's distribution in a standard form."""

import copy
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.transforms import biject_to

from numpyro_vkf.gaussian.linalg import solve_lower


class Density(NamedTuple):
    """A site's log density, element by element: `weight * (fn.log_prob(value) + offset)`.

    A latent site's value is unconstrained. A location family is centred, so its value is the residual.
    """

    fn: Any
    value: Array
    weight: Array  # zero where an observation is masked
    offset: Any = 0.0
    magnitude: Any = 0.0  # of the numbers that the residual is a difference of


def unwrap(fn: Any) -> tuple[Any, Any]:
    """The distribution under all masks, expansions and `to_event`s, and the mask on its elements."""
    masks = []
    while isinstance(fn, dist.MaskedDistribution | dist.ExpandedDistribution | dist.Independent):
        if isinstance(fn, dist.MaskedDistribution):
            masks.append((fn._mask, fn.event_dim))
        fn = fn.base_dist
    if any(part is False for part, _ in masks):
        return fn, False
    mask: Any = True
    for part, event_dim in masks:
        mask = mask & jnp.reshape(part, jnp.shape(part) + (1,) * (event_dim - fn.event_dim))
    return fn, mask


def observed_density(fn: Any, mask: Any, value: Array, scale: Any) -> Density:
    if mask is not True and not isinstance(fn, dist.Unit):
        seen = jnp.reshape(mask, jnp.shape(mask) + (1,) * fn.event_dim)
        value = jnp.where(seen, value, fn.support.feasible_like(value))
    weight = jnp.asarray(mask, float) * scale
    if isinstance(fn, dist.LogNormal):
        return _centred(Density(dist.Normal(fn.loc, fn.scale), jnp.log(value), weight, -jnp.log(value)))
    return _centred(Density(fn, value, weight))


def latent_density(fn: Any, unconstrained: Array, offset: Any = 0.0) -> Density:
    if isinstance(fn, dist.LogNormal):
        fn = dist.Normal(fn.loc, fn.scale)
    return _centred(Density(fn, unconstrained, jnp.ones(()), offset))


def is_location_family(fn: Any) -> bool:
    on_the_real_line = fn.support in (constraints.real, constraints.real_vector)
    return on_the_real_line and "loc" in vars(fn) and not isinstance(fn, dist.TransformedDistribution)


def _centred(density: Density) -> Density:
    fn = density.fn
    if not is_location_family(fn):
        return density
    residual, density = density.value - fn.loc, density._replace(magnitude=jnp.abs(density.value))
    if isinstance(fn, dist.MultivariateNormal):  # as a product of its conditionals
        scale = jnp.diagonal(fn.scale_tril, axis1=-2, axis2=-1)
        residual = solve_lower(fn.scale_tril / scale[..., None, :], residual[..., None])[..., 0]
        return density._replace(fn=dist.Normal(0.0, scale), value=residual, weight=density.weight[..., None])
    fn = copy.copy(fn)
    fn.loc = jnp.zeros(jnp.shape(fn.loc))
    return density._replace(fn=fn, value=residual)


def log_density(density: Density, is_latent: bool) -> Array:
    """The unweighted log density of each element."""
    fn, value = copy.copy(density.fn), density.value
    fn._validate_args = False
    if not is_latent or fn.support.is_discrete:
        return fn.log_prob(value) + density.offset
    transform = biject_to(fn.support)
    constrained = transform(value)
    return fn.log_prob(constrained) + transform.log_abs_det_jacobian(value, constrained) + density.offset
