"""Helpers for work that is done once per data set, at once, even while SVI is tracing the guide."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from numpyro_vkf.errors import ModelError


def is_concrete(tree: Any) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_spread(tree: Any) -> bool:
    """Whether some array lies on several devices."""
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array) and is_concrete(leaf)]
    return any(len(array.sharding.device_set) > 1 for array in arrays)


def is_at_hand(leaves: list[Any]) -> bool:
    """Whether NumPy can read them all, with no gathering."""
    others = [leaf for leaf in leaves if type(leaf) is not np.ndarray]
    return not others or (is_concrete(others) and not is_spread(others))


def require_same_hashing(tree: Any) -> None:
    """NumPyro orders a distribution's arrays by their names' hashes. Hosts that compile unlike programs would hang."""
    if jax.process_count() > 1 and is_spread(tree):
        with jax.core.eval_context():
            hashes = process_allgather(np.uint32(hash("numpyro") % 2**32))
        if len(set(hashes.tolist())) > 1:
            raise ModelError(
                "The hosts hash strings differently, so NumPyro would build a different program on each. Start them "
                "all with the environment variable PYTHONHASHSEED=0."
            )


def at_once(tree: Any) -> AbstractContextManager:
    """A context in which JAX computes instead of tracing, if nothing in `tree` is a tracer."""
    return jax.core.eval_context() if is_concrete(tree) else nullcontext()


def require(check: Callable[[Any], None], measured: Any) -> None:
    """Call `check`, which raises, now or when a compiled program has computed `measured`."""
    if is_concrete(measured):
        check(jax.device_get(measured))
    else:
        jax.debug.callback(lambda values: check(jax.device_get(values)), measured)
