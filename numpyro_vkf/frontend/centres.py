"""Where a latent site starts, and what values a discrete one can take."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions.transforms import biject_to

from numpyro_vkf.densities import unwrap
from numpyro_vkf.runtime.eager import is_concrete


def centre_of(fn: Any, shape: tuple[int, ...]) -> Array:
    """A typical unconstrained value."""
    base, _ = unwrap(fn)
    if base.support.is_discrete:
        return jnp.asarray(base.support.feasible_like(jnp.zeros(shape, int)), int)
    transform = biject_to(fn.support)
    if isinstance(base, dist.LogNormal) or (base.support is dist.constraints.real and "loc" in vars(base)):
        return jnp.broadcast_to(base.loc, shape).astype(float)
    try:
        # A diffusion has no mean, and may have no noise at zero. Its first value is a place that it can be.
        is_diffusion = isinstance(base, dist.EulerMaruyama)
        mean = _first_value(base) if is_diffusion else base.mean
        centre = transform.inv(jnp.broadcast_to(mean, shape).astype(float))
    except NotImplementedError:
        return jnp.zeros(transform.inverse_shape(shape))
    return jnp.where(jnp.isfinite(centre), centre, 0.0)


def _first_value(diffusion: Any) -> Array:
    first = diffusion.init_dist
    return jnp.expand_dims(biject_to(first.support)(centre_of(first, first.shape())), -diffusion.event_dim)


def finite_values(fn: Any) -> range:
    """Those of a discrete distribution's elements. It is empty unless they lie between bounds that are fixed."""
    support = unwrap(fn)[0].support
    if support is dist.constraints.boolean:
        return range(2)
    bounds: list[Any] = [getattr(support, name, None) for name in ("lower_bound", "upper_bound")]
    if support.event_dim or len(jax.tree.leaves(bounds)) < 2 or not is_concrete(bounds) or any(map(np.ptp, bounds)):
        return range(0)
    return range(int(np.min(bounds[0])), int(np.max(bounds[1])) + 1)
