"""What the dependence analysis knows of an array, element by element."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_vkf.program.degrees import AFFINE

NONE, TIED = -1, -2  # of an element that no label reaches, and of one that several do
_TOP = 2**30


def namespace(*arrays: Any) -> Any:
    """NumPy, unless labels have followed indices that only JAX can read."""
    return jnp if any(isinstance(x, jax.Array) for x in arrays) else np


def compact(x: Any) -> Any:
    """A broadcast array, with each repeated axis back at size 1."""
    return x[tuple(slice(None if stride else 1) for stride in x.strides)] if isinstance(x, np.ndarray) else x


def broadcast(x: Any, shape: Sequence[int]) -> Any:
    return namespace(x).broadcast_to(x, tuple(shape))


class Dependence(NamedTuple):
    """For each element, the interval of the labels on the inputs that reach it, and its `Degree` in those inputs.

    Each field is coded so that zero means no dependence, and the larger of two values is their join. An axis along
    which a field is the same has size 1, so labels of time cost nothing for each series.
    """

    below: Any  # how far the lowest label is below `_TOP`
    above: Any  # the highest label, plus 1
    degree: Any

    @staticmethod
    def of(labels: Any, degree: int = AFFINE) -> "Dependence":
        """For an input. Its elements that are labelled `NONE` are held constant."""
        labels = compact(np.asarray(labels, np.int32))
        is_moving = labels >= 0
        return Dependence(*(np.int32(is_moving * x) for x in (_TOP - labels, labels + 1, degree)))

    @staticmethod
    def none(rank: int) -> "Dependence":
        return Dependence(*[np.zeros((1,) * rank, np.int32)] * 3)

    @property
    def lowest(self) -> Any:
        return namespace(self.below).where(self.below > 0, _TOP - self.below, NONE)

    @property
    def highest(self) -> Any:
        return self.above - 1

    @property
    def label(self) -> Any:
        """The one label that reaches each element, or `NONE` or `TIED`."""
        return namespace(*self).where(self.lowest == self.highest, self.highest, TIED)

    def map(self, function: Callable[[Any], Any]) -> "Dependence":
        return Dependence(*(compact(function(x)) for x in self))

    def mixed(self, axes: Iterable[int]) -> "Dependence":
        """With every element depending on all that the others along `axes` depend on."""
        axes = tuple(axes)
        return self.map(lambda x: x.max(axes, keepdims=True, initial=0))

    def through(self, table: np.ndarray, *others: "Dependence") -> "Dependence":
        """The result of an elementwise operation with `others`, whose degrees `table` gives."""
        whole = join(self, *others)
        degrees = (whole.degree,) if table.ndim == 1 else tuple(x.degree for x in (self, *others))
        return whole._replace(degree=namespace(*degrees).asarray(table)[degrees])


def join(*parts: Dependence) -> Dependence:
    return Dependence(*(reduce(namespace(*fields).maximum, fields) for fields in zip(*parts)))
