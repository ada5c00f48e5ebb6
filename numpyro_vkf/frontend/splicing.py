"""Draws a site from the model, in whole or only where it lies ahead of the observations."""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from numpyro.distributions.transforms import biject_to

from numpyro_vkf.densities import unwrap
from numpyro_vkf.errors import ModelError
from numpyro_vkf.frontend.walks import find_walk


def site_key(key: Array, msg: dict) -> Array:
    # The two halves of an `obs_mask` site draw alike, so that the mask makes no difference ahead.
    name = msg["name"].removesuffix("_unobserved").removesuffix("_observed")
    key = jax.random.fold_in(key, zlib.crc32(name.encode()) >> 1)
    return jax.random.fold_in(key, msg["infer"].get("_scan_current_index", 0))


def splice_latent(msg: dict, unconstrained: Array, ahead: Array, key: Array) -> Array:
    fn, (base, mask) = msg["fn"], unwrap(msg["fn"])
    if mask is False:
        raise ModelError(f"Site '{msg['name']}' has a flat prior, so it cannot be forecast. Give it a proper one.")
    ahead = ahead.reshape(unconstrained.shape)
    if walk := find_walk(base):
        drawn = walk.continued(unconstrained, ahead, key)
    else:
        drawn = fn.sample(key, msg["kwargs"]["sample_shape"])
        drawn = drawn.astype(unconstrained.dtype) if fn.support.is_discrete else biject_to(fn.support).inv(drawn)
    return jnp.where(ahead, lax.stop_gradient(drawn), unconstrained)


def splice_observed(fn: Any, value: Array, ahead: Array, key: Array) -> Array:
    shape = jnp.broadcast_shapes(fn.shape(), value.shape)
    drawn = fn.expand(shape[: len(shape) - fn.event_dim]).sample(key)
    return jnp.where(ahead.reshape(value.shape), drawn, value)


def without_placeholders(fn: Any, value: Array) -> Array:
    """`value`, with what the distribution rules out, such as NaN, replaced unless the model itself masks it."""
    base, mask = unwrap(fn)
    is_valid = base.support(value) | ~jnp.asarray(mask)
    return jnp.where(is_valid.reshape(is_valid.shape + (1,) * base.event_dim), value, base.support.feasible_like(value))
