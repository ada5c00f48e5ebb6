"""Splits an `update` call into what a compiled step is built for, and the numbers that it is called with.

A compiled step cannot see a change to what the model closes over, and tracing the model again takes a hundred times
as long as the step. So each call takes a snapshot of the Python values that the model's code can reach.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from numpyro_vkf.frontend.arguments import Arguments
from numpyro_vkf.frontend.snapshot import Snapshot


class Form(NamedTuple):
    structure: tuple  # equal for the calls that one compiled step can serve
    numbers: list[Any]  # the arguments' arrays and floats, which it takes as inputs
    constants: list[Any]  # the other numbers that the model can reach, which it has built in


def is_number(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind in "biuf" and not isinstance(leaf, np.ma.MaskedArray)
    return isinstance(leaf, float | np.floating | jax.Array)


def form_of(arguments: Arguments, functions: tuple) -> Form:
    """`functions` are the model, and whatever else is called on the arguments."""
    leaves, tree = jax.tree.flatten(arguments)
    # A copy, because JAX may hold an old conversion of an array that has since been refilled.
    numbers = [np.array(leaf) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves if is_number(leaf)]
    snapshot = Snapshot([*functions, *(leaf for leaf in leaves if not is_number(leaf))])
    types = tuple(
        (getattr(leaf, "shape", ()), getattr(leaf, "dtype", float)) if is_number(leaf) else None for leaf in leaves
    )
    return Form(
        (tree, arguments.key_order(), jax.enable_x64.value, types, *snapshot.structure), numbers, snapshot.constants
    )
