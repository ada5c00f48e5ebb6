"""The Python values that a function's code can reach, which a trace does not show and compiled code cannot follow."""

import sys
from functools import lru_cache, partial
from itertools import chain
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np
from numpyro.primitives import Messenger

_LIBRARIES = frozenset({"jax", "jaxlib", "numpy", "numpyro", "pandas", "scipy", *sys.stdlib_module_names})
_PLAIN = frozenset({bool, int, str, bytes, type(None)})
_READ_EVERY_ATTRIBUTE = frozenset({"vars", "getattr", "asdict", "astuple", "__dict__"})


@lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> frozenset[str]:
    """The globals and attributes that the code, and the functions defined in it, may read."""
    return frozenset(code.co_names).union(*(_names_in(x) for x in code.co_consts if isinstance(x, CodeType)))


def _package_of(value: Any) -> str:
    module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return str(module).partition(".")[0]


@lru_cache(maxsize=1024)
def _is_installed(package: str) -> bool:
    return package != "__main__" and "-packages" in str(getattr(sys.modules.get(package), "__file__", ""))


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that is not assigned yet
        return None


class Snapshot:
    """Of `values`, and all that they hold. An object's attributes count if some code that was reached names them."""

    def __init__(self, values: Any, *, every_attribute: bool = False) -> None:
        self.structure: list[Any] = []  # hashable
        self.constants: list[Any] = []  # the content of each float and array
        self.arrays: list[Any] = []
        self._names = {"__call__", *(_READ_EVERY_ATTRIBUTE if every_attribute else ())}
        self._own = ""  # the package of the first function that is not NumPyro's or JAX's
        self._seen: dict[int, Any] = {}
        self._objects: list[tuple[Any, set[str]]] = []  # their attributes, and those of them that were taken
        self._add(values)
        while unread := [(x, name, done) for x, done in self._objects for name in sorted(self._wanted(x) - done)]:
            for attributes, name, done in unread:
                done.add(name)
                self._add(attributes[name])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and (self.structure, self.constants) == (other.structure, other.constants)

    def _is_from_a_library(self, value: Any) -> bool:
        package = _package_of(value)
        return package in _LIBRARIES or (package != self._own and _is_installed(package))

    def _wanted(self, attributes: Any) -> set[str]:
        if self._names.isdisjoint(_READ_EVERY_ATTRIBUTE):
            return self._names & attributes.keys()
        return {name for name in attributes if name in self._names or not name.startswith("__")}

    def _add(self, value: Any) -> None:
        kind = type(value)
        if kind in _PLAIN or (kind is ModuleType and self._is_from_a_library(value)):
            self.structure.append(value)
        elif isinstance(value, jax.Array):
            self.structure.append(value.shape)
            self.constants.append(_Identity(value))
            self.arrays.append(value)
        elif kind is float or (hasattr(kind, "__array__") and not isinstance(value, type)):
            array = np.asarray(value)
            self.structure.append((kind, array.shape))
            self.constants.append(array.tolist() if array.dtype.hasobject else array.tobytes())
            self.arrays += [array] * bool(array.ndim)
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            self.structure.append(kind)
            for part in self._parts(value):
                self._add(part)

    def _reached_by(self, function: FunctionType) -> list[Any]:
        self.structure.append(id(function.__code__))  # its hash is slow, so `constants` keeps it alive instead
        self.constants.append(function.__code__)
        if (package := _package_of(function)) in _LIBRARIES:
            return []
        self._own = self._own or package
        # Another library's function may close over the user's data, but its globals are its own.
        names, scope = _names_in(function.__code__), {} if self._is_from_a_library(function) else function.__globals__
        self._names.update(names)
        own = function.__defaults__ or (), (function.__kwdefaults__ or {}).values(), vars(function).values()
        return [*map(_contents, function.__closure__ or ()), *(scope[x] for x in names if x in scope), *chain(*own)]

    def _parts(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            return self._reached_by(value)
        if isinstance(value, dict):
            return [len(value), *value, *value.values()]
        if isinstance(value, list | tuple):
            return [len(value), *value]
        if isinstance(value, partial):
            return value.func, value.args, value.keywords
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, Messenger):
            return [vars(value)]
        if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):  # such as a jitted function
            return [value.__wrapped__]
        if isinstance(value, type) and self._is_from_a_library(value):
            self.structure.append(value)
            return ()
        if self._is_from_a_library(value) and not jax.tree_util.all_leaves([value]):  # such as a distribution
            return jax.tree.leaves(value)
        is_code = callable(value) or isinstance(value, ModuleType)
        if not (is_code and _package_of(value) in _LIBRARIES) and hasattr(value, "__dict__"):
            owners = [value] if isinstance(value, ModuleType | type) else [value, *type(value).__mro__[:-1]]
            self._objects += [(vars(x), set()) for x in owners if x is value or not self._is_from_a_library(x)]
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
