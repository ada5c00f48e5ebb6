"""Passes many small arrays to or from a compiled function as one, since each costs microseconds to hand over."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


class Packing:
    """Between a vector of 32-bit words and a pytree shaped `like` another, whose numbers have 32 or 64 bits."""

    def __init__(self, like: Any) -> None:
        self._leaves, self._tree = jax.tree.flatten(like)
        self._record = np.dtype([("", x.dtype, x.shape) for x in self._leaves])
        self._scalars = [index for index, x in enumerate(self._leaves) if not x.shape]

    def pack(self, tree: Any) -> Array:
        return jnp.concatenate([lax.bitcast_convert_type(x, jnp.uint32).ravel() for x in jax.tree.leaves(tree)])

    def unpack(self, words: Array) -> Any:
        def read(part: Array, like: Any) -> Array:
            return lax.bitcast_convert_type(part.reshape(like.shape + (2,) * (like.dtype.itemsize == 8)), like.dtype)

        ends = np.cumsum([x.size * x.dtype.itemsize // 4 for x in self._leaves])
        return jax.tree.unflatten(self._tree, map(read, jnp.split(words, ends[:-1]), self._leaves))

    def pack_on_host(self, leaves: list[Any]) -> np.ndarray:
        parts = [np.asarray(x, like.dtype).tobytes() for x, like in zip(leaves, self._leaves)]
        return np.frombuffer(b"".join(parts), np.uint32)

    def unpack_on_host(self, words: np.ndarray) -> Any:
        leaves = list(np.frombuffer(words, self._record, 1).item())
        for index in self._scalars:
            leaves[index] = np.array(leaves[index], self._leaves[index].dtype)
        return jax.tree.unflatten(self._tree, leaves)
