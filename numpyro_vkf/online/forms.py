"""Splits an `update` call into what a compiled step is built for, and the numbers that it is called with.

A compiled step cannot see a change to what the model closes over, and tracing the model again takes a hundred times
as long as the step. So each call takes a snapshot of the Python values that the model's code can reach.
"""

import sys
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np

from numpyro_vkf.frontend.arguments import Arguments

_LIBRARIES = frozenset({"jax", "jaxlib", "numpy", "numpyro", "pandas", "scipy", *sys.stdlib_module_names})
_PLAIN = frozenset({bool, int, str, bytes, type(None)})


class Form(NamedTuple):
    structure: tuple  # equal for the calls that one compiled step can serve
    numbers: list[Any]  # the arguments' arrays and floats, which it takes as inputs
    constants: list[Any]  # the other numbers that the model can reach, which it has built in


def is_number(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind in "biuf" and not isinstance(leaf, np.ma.MaskedArray)
    return isinstance(leaf, float | np.floating | jax.Array)


def with_numbers(arguments: Arguments, numbers: list[Any]) -> Arguments:
    leaves, tree = jax.tree.flatten(arguments)
    remaining = iter(numbers)
    return jax.tree.unflatten(tree, [next(remaining) if is_number(leaf) else leaf for leaf in leaves])


@lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> frozenset[str]:
    """The globals and attributes that the code, and the functions defined in it, may read."""
    return frozenset(code.co_names).union(*(_names_in(x) for x in code.co_consts if isinstance(x, CodeType)))


def _is_from_a_library(value: Any) -> bool:
    module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return str(module).partition(".")[0] in _LIBRARIES


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that is not assigned yet
        return None


class _Snapshot:
    def __init__(self) -> None:
        self.structure: list[Any] = []
        self.constants: list[Any] = []
        self.names: set[str] = {"__call__"}
        self.seen: dict[int, Any] = {}
        self.objects: list[tuple[Any, set[str]]] = []  # and those of their attributes that were taken

    def take(self, values: Any) -> None:
        """An object's attributes are taken only if some code that was reached names them."""
        self.add(values)
        while unread := [(x, n, done) for x, done in self.objects for n in sorted((self.names & x.keys()) - done)]:
            for attributes, name, done in unread:
                done.add(name)
                self.add(attributes[name])

    def add(self, value: Any) -> None:
        kind = type(value)
        if kind in _PLAIN:
            self.structure.append(value)
        elif isinstance(value, jax.Array):
            self.structure.append(value.shape)
            self.constants.append(_Identity(value))
        elif kind is float or (hasattr(kind, "__array__") and not isinstance(value, type)):
            array = np.asarray(value)
            self.structure.append((kind, array.shape))
            self.constants.append(array.tolist() if array.dtype.hasobject else array.tobytes())
        elif id(value) not in self.seen:
            self.seen[id(value)] = value
            self.structure.append(kind)
            for part in self._parts(value):
                self.add(part)

    def _parts(self, value: Any) -> Any:
        if isinstance(value, dict):
            return [len(value), *value, *value.values()]
        if isinstance(value, list | tuple):
            return [len(value), *value]
        if isinstance(value, partial):
            return value.func, value.args, value.keywords
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, FunctionType):
            self.structure.append(value.__code__)
            if _is_from_a_library(value):
                return ()
            self.names |= (names := _names_in(value.__code__))
            cells = list(map(_contents, value.__closure__ or ()))
            scope = value.__globals__
            return [*cells, value.__defaults__, value.__kwdefaults__, *(scope[n] for n in sorted(names) if n in scope)]
        if callable(value) and hasattr(value, "__wrapped__"):  # a handler around a model, or a jitted function
            return value.__wrapped__, getattr(value, "data", None)
        is_code = callable(value) or isinstance(value, ModuleType)
        if not (is_code and _is_from_a_library(value)) and hasattr(value, "__dict__"):
            owners = [value] if isinstance(value, ModuleType | type) else [value, *type(value).__mro__[:-1]]
            self.objects += [(vars(x), set()) for x in owners if x is value or not _is_from_a_library(x)]
            return ()
        if slots := getattr(type(value), "__slots__", ()):
            return [getattr(value, name, None) for name in slots]
        self.structure.append(_Identity(value) if is_code else repr(value))
        return ()


class _Identity:
    """Equal only for the same object, which it keeps alive."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


def form_of(arguments: Arguments, functions: tuple) -> Form:
    """`functions` are the model, and whatever else is called on the arguments."""
    leaves, tree = jax.tree.flatten(arguments)
    # A copy, because JAX may hold an old conversion of an array that has since been refilled.
    numbers = [np.array(leaf) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves if is_number(leaf)]
    snapshot = _Snapshot()
    snapshot.take([*functions, *(leaf for leaf in leaves if not is_number(leaf))])
    shapes = tuple(getattr(leaf, "shape", ()) if is_number(leaf) else None for leaf in leaves)
    return Form((tree, jax.enable_x64.value, shapes, *snapshot.structure), numbers, snapshot.constants)
