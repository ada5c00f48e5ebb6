"""A hash of a data set's full content, by which params know the data that they were trained on.

Saved files hold these hashes, so they must never change.
"""

import hashlib
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_vkf.frontend.arguments import Arguments
from numpyro_vkf.frontend.snapshot import Snapshot
from numpyro_vkf.frontend.tracing import TracedModel
from numpyro_vkf.runtime.eager import all_of, is_concrete, is_sharded

HASH_BYTES, _FORMAT_3_BYTES = 16, 6


def _mix(x: Any) -> Any:
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _checksums(array: Any) -> list[int]:
    """128 bits. They are sums, so that each device can work out its own shard's part."""
    xp = jnp if isinstance(array, jax.Array) else np
    array = xp.atleast_1d(array).astype(float) + 0.0
    # The same data count as equal in either precision, unless float32 would blur their differences.
    finite, rounded = xp.where(xp.isfinite(array), array, 0.0), array.astype(np.float32)
    if not 0 < 1e-3 * finite.std() < xp.abs(finite - finite.astype(np.float32)).max():
        array = rounded
    words = xp.where(xp.isnan(array), np.nan, array).astype(array.dtype)
    words, sums = (np.ascontiguousarray(words) if xp is np else words).view(np.uint32), []
    for lane in range(4):
        total = words
        for axis, size in reversed(list(enumerate(words.shape))):
            salt = np.uint32(0x9E3779B1 * (1 + lane + 4 * axis) % 2**32)
            total = _mix(total ^ _mix(np.arange(size, dtype=np.uint32) + salt)).sum(-1, dtype=np.uint32)
        sums.append(int(total))
    return sums


def content(value: Any, depth: int = 8) -> Any:
    """A plain description that is equal for equal data, whether they come in NumPy, JAX or a pandas column."""
    if isinstance(value, np.ma.MaskedArray):
        return content(value.filled(0)), content(np.ma.getmaskarray(value))
    if hasattr(value, "columns"):
        return [(str(name), content(value[name])) for name in value.columns], content(getattr(value, "index", None))
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return content(jax.random.key_data(value))
    if isinstance(value, bool | int | float) or hasattr(value, "__array__"):
        array = value if is_sharded(value) else np.asarray(value)
        is_numeric = array.dtype.kind in "biuf" and array.size
        with jax.core.eval_context(), np.errstate(over="ignore"):
            return array.shape, _checksums(array) if is_numeric else str(array.tolist())
    leaves, tree = jax.tree.flatten(value)
    if not jax.tree_util.treedef_is_leaf(tree) and depth:
        kind = str(tree) if isinstance(value, dict) else "" if isinstance(value, list | tuple) else type(value).__name__
        return kind or len(leaves), [content(leaf, depth - 1) for leaf in leaves]
    if callable(value) or not depth:
        return getattr(value, "__qualname__", type(value).__qualname__)
    slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
    fields = getattr(value, "__dict__", slots)
    return content(dict(fields), depth - 1) if fields else repr(value)


def _contents(arrays: Iterable[Any]) -> set[str]:
    return {repr(content(array)) for array in arrays if array.size > 1 and is_concrete(array)}


def data_hash(traced: TracedModel) -> np.ndarray:
    """Of the model's arguments, options included, and of the arrays that it closes over."""
    described = [(name, content(value)) for name, value in traced.arguments.by_name(traced.function).items()]
    given = [leaf for leaf in jax.tree.leaves(traced.arguments) if getattr(leaf, "shape", ())]
    # What the model computes from its arguments is a constant of its program or not, as they are NumPy's or JAX's.
    closed_over = _contents(Snapshot(traced.function).arrays if given else traced.program.arrays)
    if given and closed_over:
        closed_over = (closed_over & _contents(traced.program.arrays)) - _contents(given)
    if closed_over := closed_over - _contents(traced.metadata.indices.values()):
        described.append(("", sorted(closed_over)))
    return np.frombuffer(hashlib.sha256(repr(described).encode()).digest()[:HASH_BYTES], np.uint8)


def _format_3_hash(arguments: Arguments) -> np.ndarray:
    """What files of format 3 hold. It is of a sample of each array, and their data are not there to hash again."""

    def sampled(array: Any) -> str:
        array = array if isinstance(array, jax.Array) else np.asarray(array)
        stride = max(1, int((array.size / 2**14) ** (1 / array.ndim)))
        some = all_of(array[(slice(None, None, stride),) * array.ndim] if stride > 1 else array)
        return f"{array.shape} {(some.astype(np.float32) if some.dtype.kind in 'biuf' else some).tolist()}"

    parts = sorted(sampled(leaf) for leaf in jax.tree.leaves(arguments) if np.ndim(leaf))
    return np.frombuffer(hashlib.sha256(repr(parts).encode()).digest()[:_FORMAT_3_BYTES], np.uint8)


def has_hash(traced: TracedModel, saved: np.ndarray) -> bool:
    own = _format_3_hash(traced.arguments) if len(saved) == _FORMAT_3_BYTES else data_hash(traced)
    return np.array_equal(own, saved)
