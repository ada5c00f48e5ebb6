"""Helpers for work that is done once per data set, eagerly, even while SVI is tracing the guide."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from numpyro_vkf.errors import ModelError


def is_concrete(tree: Any) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_sharded(tree: Any) -> bool:
    """Whether some array lies on several devices."""
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array) and is_concrete(leaf)]
    return any(len(array.sharding.device_set) > 1 for array in arrays)


def is_on_host(tree: Any) -> bool:
    """Whether NumPy can read every array, with no gathering."""
    others = [leaf for leaf in jax.tree.leaves(tree) if type(leaf) is not np.ndarray]
    return not others or (is_concrete(others) and not is_sharded(others))


def fetched(x: Any) -> Any:
    """The array as NumPy's, if NumPy can read it."""
    return np.asarray(x) if is_on_host(x) and not jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) else x


def all_of(x: Any) -> np.ndarray:
    """The whole array as NumPy's, even if other hosts hold some of it."""
    return np.asarray(process_allgather(x, tiled=True) if is_sharded(x) else x)


def own_copy(x: Any) -> Any:
    """An array that no later edit can reach. Even a JAX array may share its memory with a NumPy one."""
    if not isinstance(x, jax.Array):
        return np.array(x)
    with jax.core.eval_context():
        return jax.device_put(x, may_alias=False) if is_on_host(x) else x


def require_same_hashing(tree: Any) -> None:
    """NumPyro orders a distribution's arrays by their names' hashes. Hosts that compile unlike programs would hang."""
    if jax.process_count() > 1 and is_sharded(tree):
        with jax.core.eval_context():
            hashes = process_allgather(np.uint32(hash("numpyro") % 2**32))
        if len(set(hashes.tolist())) > 1:
            raise ModelError(
                "The hosts hash strings differently, so NumPyro would build a different program on each. Start them "
                "all with the environment variable PYTHONHASHSEED=0."
            )


def eagerly(tree: Any) -> AbstractContextManager:
    """A context in which JAX computes instead of tracing, if nothing in `tree` is a tracer."""
    return jax.core.eval_context() if is_concrete(tree) else nullcontext()


def require(validate: Callable[[Any], None], info: Any) -> None:
    """Call `validate`, which raises, on the host: now, or when a compiled program has computed `info`."""
    if is_concrete(info):
        validate(jax.device_get(info))
    else:
        jax.debug.callback(lambda values: validate(jax.device_get(values)), info)
