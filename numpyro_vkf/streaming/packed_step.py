"""The quickest way through `update`, for a small step that is called from Python."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_vkf.eager import is_at_hand, is_concrete
from numpyro_vkf.filtering.results import Filtered, FilterState
from numpyro_vkf.params import Params
from numpyro_vkf.streaming.packing import Packing

_MOST_PACKED = 2**18  # bytes of results. Larger ones stay on their device.


class PackedStep:
    """A jitted `step`, whose state goes in and whose results come out as one array. Those results are NumPy's.

    `step` takes arguments like `example`, and returns a `Filtered`, whether it is sound, and a flag that is not used.
    """

    def __init__(self, step: Any, signature: Callable[[Params], Array], example: tuple) -> None:
        like = step.eval_shape(*example)[0]
        self._is_small = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(like)) <= _MOST_PACKED
        if not self._is_small:
            return
        self._state, self._results = Packing(like.state), Packing(like)

        def packed(params: Params, words: Array, numbers: list[Any]) -> Array:
            filtered, is_fine, _ = step(params, self._state.unpack(words), numbers)
            return self._results.pack((filtered, is_fine.astype(jnp.uint32)))

        self._compiled, self._sign = jax.jit(packed), jax.jit(signature)
        self._signed: tuple[list[Any], bytes] = [], b""

    def _signature(self, params: Params) -> bytes | None:
        """A checksum takes as long as a step, so that of arrays which cannot change is kept."""
        leaves, (known, found) = jax.tree.leaves(params), self._signed
        if known and len(known) == len(leaves) and all(map(operator.is_, leaves, known)):
            return found
        if not is_at_hand(leaves) or not is_concrete(signed := self._sign(params)):
            return None
        self._signed = leaves if all(isinstance(x, Array) for x in leaves) else [], (found := signed.tobytes())
        return found

    def __call__(self, params: Params, state: FilterState, numbers: list[Any]) -> tuple[Filtered, Any] | None:
        """The results, and whether they are sound. None for a large, traced or sharded step, or for other params."""
        leaves = jax.tree.leaves(state)
        if not self._is_small or not is_at_hand(leaves + numbers):
            return None
        if self._signature(params) != state.signature.tobytes():
            return None
        words = self._compiled(params, self._state.pack_on_host(leaves), numbers)
        if isinstance(words, jax.core.Tracer):
            return None
        words = np.asarray(words)
        return self._results.unpack_on_host(words), words[-1]
