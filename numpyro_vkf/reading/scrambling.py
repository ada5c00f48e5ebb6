"""Arbitrary numbers, with which to probe a model away from its special points."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def scramble(tree: Any, seed: int) -> Any:
    """Arbitrary numbers in [0, 1) shaped like `tree`. A hash compiles far faster than a random generator."""

    def hashed(like: Array, offset: int) -> Array:
        x = (jnp.arange(like.size, dtype=jnp.uint32) + jnp.uint32(7919 * offset)) * jnp.uint32(0x9E3779B1)
        x = (x ^ (x >> 15)) * jnp.uint32(0x85EBCA6B)
        return (((x ^ (x >> 13)) >> 8) / 2**24).astype(like.dtype).reshape(like.shape)

    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [hashed(leaf, 1000 * seed + index + 1) for index, leaf in enumerate(leaves)])


def nudged(tree: Any, seed: int, size: float = 1e-3) -> Any:
    """Each number raised by one to two times `size`. At the priors' centres many derivatives are zero by accident."""
    return jax.tree.map(lambda x, random: x + size * (1 + random), tree, scramble(tree, seed))
