"""Arbitrary numbers, with which to run a model away from its special points."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def pseudorandom(tree: Any) -> Any:
    """Numbers in [0, 1) shaped like `tree`. A hash compiles far faster than a random generator."""

    def hashed(like: Array, offset: int) -> Array:
        x = (jnp.arange(like.size, dtype=jnp.uint32) + jnp.uint32(7919 * offset)) * jnp.uint32(0x9E3779B1)
        x = (x ^ (x >> 15)) * jnp.uint32(0x85EBCA6B)
        return (((x ^ (x >> 13)) >> 8) / 2**24).astype(like.dtype).reshape(like.shape)

    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [hashed(leaf, index + 1) for index, leaf in enumerate(leaves)])


def nudged(tree: Any, size: Any) -> Any:
    """Each float raised by one to two times `size`. At the priors' centres, many effects are zero by accident."""
    return jax.tree.map(lambda x, u: x + size * (1 + u) if x.dtype.kind == "f" else x, tree, pseudorandom(tree))
