"""Rewrites a site that is a whole chain as one density per step, joined by a scan."""

from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array, lax
from numpyro.distributions.transforms import AffineTransform, ExpTransform

from numpyro_vkf.reading.densities import Density, latent_density, unwrap

_WALKS = (dist.GaussianRandomWalk, dist.GaussianStateSpace)


def find_walk(fn: Any, unconstrained: Array) -> tuple[int, Density] | None:
    """The time axis and the steps' density, if `fn` is a walk, perhaps shifted, scaled and then exponentiated."""
    transforms: list[Any] = []
    if type(fn) is dist.TransformedDistribution:
        fn, transforms = unwrap(fn.base_dist)[0], list(fn.transforms)
        if isinstance(transforms[-1], ExpTransform):  # unconstraining the site has undone it
            transforms.pop()
    if not isinstance(fn, _WALKS) or not all(isinstance(transform, AffineTransform) for transform in transforms):
        return None
    value, log_jacobian = unconstrained, jnp.zeros(())
    for transform in reversed(transforms):
        value, log_jacobian = transform.inv(value), log_jacobian - jnp.log(jnp.abs(transform.scale))

    axis = value.ndim - fn.event_dim
    steps = jnp.moveaxis(value, axis, 0)
    is_scalar = isinstance(fn, dist.GaussianRandomWalk)
    start = jnp.broadcast_to(0.0 if is_scalar else fn.initial_value, steps.shape[1:]).astype(steps.dtype)
    previous = jnp.moveaxis(lax.scan(lambda before, now: (now, before), start, steps)[1], 0, axis)
    if is_scalar:
        each_step = dist.Normal(previous, jnp.expand_dims(fn.scale, -1))
    else:
        mean = jnp.matmul(previous, jnp.transpose(fn.transition_matrix), precision="highest")
        each_step = dist.MultivariateNormal(mean, scale_tril=jnp.expand_dims(fn.scale_tril, -3))
    return axis, latent_density(each_step, value, log_jacobian)
