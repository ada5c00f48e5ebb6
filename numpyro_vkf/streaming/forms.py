"""Splits a model's arguments into what a compiled step is built for, and the numbers that it is called with."""

from typing import Any

import jax
import numpy as np

from numpyro_vkf.reading.arguments import Arguments


def is_number(leaf: Any) -> bool:
    return isinstance(leaf, float | np.floating | jax.Array) or (
        isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf"
    )


def form_of(arguments: Arguments) -> tuple[tuple, list[Any]]:
    """What one compiled step serves, and the leaves that may change from call to call."""
    leaves, tree = jax.tree.flatten(arguments)
    return (tree, jax.enable_x64.value, *map(_form_of_leaf, leaves)), [leaf for leaf in leaves if is_number(leaf)]


def _form_of_leaf(leaf: Any) -> Any:
    if (varies := is_number(leaf)) or getattr(leaf, "shape", None):
        return getattr(leaf, "shape", ()), varies
    return leaf if leaf.__hash__ else id(leaf)


def with_numbers(arguments: Arguments, numbers: list[Any]) -> Arguments:
    leaves, tree = jax.tree.flatten(arguments)
    remaining = iter(numbers)
    return jax.tree.unflatten(tree, [next(remaining) if is_number(leaf) else leaf for leaf in leaves])
