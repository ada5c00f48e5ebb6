"""A model's arguments, and made-up variations of them that show how the model uses them."""

import copy
import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from numpyro_vkf.frontend.snapshot import Snapshot
from numpyro_vkf.runtime.eager import own_copy

_MOST_GUESSES = 64

ArgumentAxes = dict[int, int]  # by the position of an argument's leaf
MODEL_COMPLAINTS = (TypeError, ValueError, IndexError, KeyError, AssertionError, RuntimeError)  # of made-up arguments


class Arguments(NamedTuple):
    args: tuple
    kwargs: dict[str, Any]

    @staticmethod
    def of(args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> "Arguments":
        """With their own copy of the data, which neither a later edit nor an earlier trace of them can affect."""
        return Arguments(tuple(args), dict(kwargs or {})).map(_copied)

    def map(self, function: Callable[[Any], Any]) -> "Arguments":
        """`jax.tree.map`, but with each dict's keys in their own order, which a model may rely on."""
        return _in_the_order_of(self, jax.tree.map(function, self))

    def key_order(self) -> tuple:
        """That of every dict in them."""
        return *self.kwargs, _key_order([*self.args, *self.kwargs.values()])

    def bind(self, model: Callable) -> Callable[[], Any]:
        return partial(model, *self.args, **self.kwargs)

    def change(self, changes: dict[int, Callable[[Any], Any]]) -> "Arguments":
        """With a function applied to some of the leaves, by position."""
        positions = itertools.count()
        return self.map(lambda leaf: changes.get(next(positions), lambda same: same)(leaf))

    def with_leaves(self, is_replaced: Callable[[Any], bool], values: Sequence[Any]) -> "Arguments":
        """With `values`, in order, in place of the leaves that pass a test."""
        remaining = iter(values)
        return self.map(lambda leaf: next(remaining) if is_replaced(leaf) else leaf)

    def at(self, axes: ArgumentAxes, index: np.ndarray) -> "Arguments":
        return self.change({position: partial(take, index=index, axis=axis) for position, axis in axes.items()})

    def by_name(self, model: Callable) -> dict[str, Any]:
        """By the model's own names for them, with its defaults. Raises a `TypeError` for one that it does not take."""
        bound = inspect.signature(model).bind_partial(*self.args, **self.kwargs)
        bound.apply_defaults()
        return bound.arguments

    def are_too_few_for(self, model: Callable) -> bool:
        try:
            inspect.signature(model).bind(*self.args, **self.kwargs)
        except TypeError:
            return True
        return False

    def replace(self, model: Callable, changes: Mapping[str, Any]) -> "Arguments":
        """With some of them given other values, by name."""
        bound = inspect.signature(model).bind_partial(*self.args, **self.kwargs)
        bound.arguments.update(changes)
        return Arguments(bound.args, bound.kwargs)


def _is_dict(node: Any) -> bool:
    return type(node) in (dict, defaultdict)


def _in_the_order_of(old: Any, new: Any) -> Any:
    def reordered(old: Any, new: Any) -> Any:
        if _is_dict(old):
            for key in old:
                new[key] = _in_the_order_of(old[key], new.pop(key))
        return new

    return jax.tree.map(reordered, old, new, is_leaf=_is_dict)


def _key_order(tree: Any) -> tuple:
    dicts = filter(_is_dict, jax.tree.leaves(tree, is_leaf=_is_dict))
    return tuple((*node, _key_order(list(node.values()))) for node in dicts if node)


def _copied(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array):
        return own_copy(leaf)
    if isinstance(leaf, np.ndarray):
        return leaf.copy()
    if callable(leaf) or not Snapshot(leaf, every_attribute=True).arrays:  # an option may be compared by identity
        return leaf
    try:
        return copy.deepcopy(leaf)
    except TypeError:  # it holds a lock or an open file, and so is no plain container of data
        return leaf


Features = Callable[[Any, Arguments], Any]  # what an encoder reads of a model's arguments, or None


def guess_axes(arguments: Arguments, length: int) -> Iterator[ArgumentAxes]:
    """Ways that the arguments may run over `length` things: first with most arrays, fewest integers, earliest axes."""
    options: dict[int, list[tuple[int | None, int]]] = {}  # each axis, and the cost of choosing it
    for position, leaf in enumerate(jax.tree.leaves(arguments)):
        if type(leaf) is int and leaf == length:
            options[position] = [(None, 0), (0, 1)]
        elif axes := [(axis, axis) for axis, size in enumerate(np.shape(leaf)) if size == length]:
            options[position] = [*axes, (None, 100)]
    guesses = itertools.islice(itertools.product(*options.values()), 100_000)
    ranked = sorted(guesses, key=lambda guess: sum(cost for _, cost in guess))[:_MOST_GUESSES]
    return ({p: axis for p, (axis, _) in zip(options, guess) if axis is not None} for guess in ranked)


def take(leaf: Any, index: np.ndarray, axis: int) -> Any:
    """`np.take` for arrays and tables. An integer is taken to count the entries."""
    return len(index) if np.ndim(leaf) == 0 else leaf.take(index, axis=axis)


def vary(leaf: Any, change: Callable[[np.ndarray], np.ndarray], where: Any = True) -> Any:
    """An array or table like `leaf`, with `change` made to its values `where` asked."""

    def varied(values: Any, where: Any) -> np.ndarray:
        values = np.asarray(values)
        return np.where(where, change(values), values).astype(values.dtype) if values.dtype.kind in "biufM" else values

    if hasattr(leaf, "columns"):
        table, where = leaf.copy(), np.broadcast_to(where, leaf.shape)
        for position, name in enumerate(leaf.columns):
            table[name] = varied(leaf[name], where[:, position])
        return table.set_axis(varied(leaf.index, where.all(1)))
    if hasattr(leaf, "iloc"):
        return type(leaf)(varied(leaf, where), index=varied(leaf.index, where), name=leaf.name)
    if np.ndim(leaf) == 0:
        return leaf
    return jax.numpy.asarray(varied(leaf, where)) if isinstance(leaf, jax.Array) else varied(leaf, where)


def nearby(values: np.ndarray, share: float = 0.3) -> np.ndarray:
    """Other values that a model is likely to accept. Floats shrink by up to `share`, and gaps and zeros are filled."""
    random, kind = np.random.default_rng(0).random(values.shape), values.dtype.kind
    if kind == "b":
        return random < 0.8
    if kind == "M":
        return values + (1000 * random).astype("timedelta64[D]")
    if (values == np.round(values)).all() and (kind != "f" or values.any()):  # counts or indices
        return np.where(random < 0.5, values, np.where(values > 0, values - 1, values + 1))
    return np.where(np.isfinite(values) & (values != 0), values, 0.5) * (1 - share * random)


def distant(values: np.ndarray, sign: int) -> np.ndarray:
    """Values far to one side of these, which cross a model's thresholds. It may well refuse them."""
    if values.dtype.kind in "bM":
        return ~values if values.dtype.kind == "b" else nearby(values)
    factor = 1 + 30 ** np.random.default_rng(0).random(values.shape)
    return sign * np.ceil((1 + np.abs(np.nan_to_num(values, posinf=0, neginf=0))) * factor)
