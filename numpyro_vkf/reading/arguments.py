"""A model's arguments, and made-up variations of them that show how the model uses them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np


class Arguments(NamedTuple):
    args: tuple
    kwargs: dict[str, Any]

    def bind(self, model: Callable) -> Callable[[], Any]:
        return partial(model, *self.args, **self.kwargs)

    def change(self, changes: dict[int, Callable[[Any], Any]]) -> "Arguments":
        """With a function applied to some of the leaves, by position."""
        leaves, tree = jax.tree.flatten(self)
        return jax.tree.unflatten(tree, [changes[i](x) if i in changes else x for i, x in enumerate(leaves)])


def take(leaf: Any, index: np.ndarray, axis: int) -> Any:
    """`np.take` for arrays and tables. A number is taken to count the steps."""
    return len(index) if np.ndim(leaf) == 0 else leaf.take(index, axis=axis)


def vary(leaf: Any, where: Any = True, share: float = 0.3) -> Any:
    """An array or table like `leaf`, with other plausible values `where` asked. Floats shrink by up to `share`."""
    if hasattr(leaf, "columns"):
        varied, where = leaf.copy(), np.broadcast_to(where, leaf.shape)
        for position, name in enumerate(leaf.columns):
            varied[name] = vary(leaf[name], where[:, position], share).to_numpy()
        return varied.set_axis(_vary_array(leaf.index, where.all(1), share))
    if hasattr(leaf, "iloc"):
        return type(leaf)(_vary_array(leaf, where, share), index=_vary_array(leaf.index, where, share), name=leaf.name)
    if np.ndim(leaf) == 0:
        return leaf
    varied = _vary_array(leaf, where, share)
    return jax.numpy.asarray(varied) if isinstance(leaf, jax.Array) else varied


def _vary_array(values: Any, where: Any, share: float) -> np.ndarray:
    values = np.asarray(values)
    random, kind = np.random.default_rng(0).random(values.shape), values.dtype.kind
    if kind == "b":
        varied = random < 0.8
    elif kind in "iuf" and (values == np.round(values)).all() and (kind != "f" or values.any()):
        varied = np.where(random < 0.5, values, np.where(values > 0, values - 1, values + 1))  # counts or indices
    elif kind == "f":
        varied = np.where(np.isfinite(values) & (values != 0), values, 0.5) * (1 - share * random)
    elif kind == "M":
        varied = values + (1000 * random).astype("timedelta64[D]")
    else:
        varied = values
    return np.where(where, varied, values).astype(values.dtype)
