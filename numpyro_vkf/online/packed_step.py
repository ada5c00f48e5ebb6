"""Calls `update`'s compiled step with as little overhead as it can."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_vkf.online.results import Filtered, FilterState
from numpyro_vkf.runtime.eager import is_concrete, is_on_host
from numpyro_vkf.variational.params import Params

_MOST_PACKED = 2**18  # bytes of results. Larger ones stay on their device.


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


class PackedStep:
    """A jitted `step`. If it is small, its state goes in and its results come out as one array, and they are NumPy's.

    `step` takes arguments like `example`. It returns a `Filtered`, whether that is sound, and whether the state has
    the `signature` of the params.
    """

    def __init__(self, step: Any, signature: Callable[[Params], Array], example: tuple) -> None:
        like = step.eval_shape(*example)[0]
        self._is_small = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(like)) <= _MOST_PACKED
        if self._is_small:
            self._state, self._results = Packing(like.state), Packing(like)

        def packed(params: Params, words: Array, numbers: list[Any]) -> Array:
            filtered, (is_fine, _) = step(params, self._state.unpack(words), numbers)
            return self._results.pack((filtered, is_fine.astype(jnp.uint32)))

        self._step, self._packed, self._sign = step, jax.jit(packed), jax.jit(signature)
        self._signed: tuple[list[Any], bytes] = [], b""

    def _signature(self, params: Params) -> bytes | None:
        """A checksum takes as long as a step, so that of arrays which cannot change is kept."""
        leaves, (known, found) = jax.tree.leaves(params), self._signed
        if known and len(known) == len(leaves) and all(map(operator.is_, leaves, known)):
            return found
        if not is_on_host(leaves) or not is_concrete(signed := self._sign(params)):
            return None
        found = signed.tobytes()
        self._signed = leaves if all(isinstance(x, Array) for x in leaves) else [], found
        return found

    def __call__(self, params: Params, state: FilterState, numbers: list[Any]) -> tuple[Filtered, Any]:
        """The results, and whether they can be used."""
        leaves = jax.tree.leaves(state)
        if self._is_small and is_on_host(leaves + numbers) and self._signature(params) == state.signature.tobytes():
            words = self._packed(params, self._state.pack_on_host(leaves), numbers)
            if not isinstance(words, jax.core.Tracer):
                words = np.asarray(words)
                return self._results.unpack_on_host(words), words[-1]
        filtered, (is_fine, is_same) = self._step(params, state, numbers)
        return filtered, is_fine & is_same
