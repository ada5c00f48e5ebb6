"""Finds how the steps that a model makes follow the length of its arguments."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from numpyro_vkf.frontend.arguments import MODEL_COMPLAINTS, ArgumentAxes, Arguments, guess_axes, take, vary
from numpyro_vkf.frontend.tracing import TracedModel


class Pace(NamedTuple):
    """Arguments of n entries make stride n + extra steps."""

    axes: ArgumentAxes
    entries: int  # of the arguments that it was found on. Some of their axes may have a multiple of that.
    stride: int = 1
    extra: int = 0

    def steps(self, entries: int) -> int:
        return self.stride * entries + self.extra

    def at(self, arguments: Arguments, entries: int, index: np.ndarray) -> Arguments:
        """The chosen ones of the arguments' `entries`."""

        def chosen(leaf: Any, axis: int) -> Any:
            each = (np.shape(leaf)[axis] if np.ndim(leaf) else leaf) // entries
            return take(leaf, (each * index[:, None] + np.arange(each)).ravel(), axis)

        return arguments.change({position: partial(chosen, axis=axis) for position, axis in self.axes.items()})

    def stretched(self, arguments: Arguments, length: int) -> Arguments:
        return self.at(arguments, self.entries, np.arange(length) % self.entries)

    def made_up(self, arguments: Arguments, length: int, change: Callable) -> Arguments:
        """Stretched, and with `change` made to the values of each array that is."""
        return self.stretched(arguments, length).change(dict.fromkeys(self.axes, partial(vary, change=change)))


def _guesses(arguments: Arguments, likeliest: int) -> Iterator[Pace]:
    leaves = jax.tree.leaves(arguments)
    sizes = sorted({size for leaf in leaves for size in ([leaf] if type(leaf) is int else np.shape(leaf)) if size > 0})
    for entries in sorted(sizes, key=lambda size: size != likeliest):
        yield from (Pace(axes, entries) for axes in guess_axes(arguments, entries) if axes)
    for entries, multiple in itertools.combinations(sizes, 2):  # such as monthly covariates beside quarterly data
        if multiple % entries == 0:
            yield Pace(next(guess_axes(arguments, multiple)) | next(guess_axes(arguments, entries)), entries)


def find_paces(
    arguments: Arguments,
    trace: Callable[[Arguments], TracedModel],
    count_steps: Callable[[TracedModel], int],
    likeliest: int,
    length: int,
) -> Iterator[Pace]:
    """The axes that lengthen the path, and no site along more than one axis. They are tried at `length`."""
    for pace in _guesses(arguments, likeliest):
        found = None
        with suppress(*MODEL_COMPLAINTS):
            shorter, longer = (trace(pace.stretched(arguments, entries)) for entries in (length, length + 1))
            shapes = [jax.tree.leaves(traced.program.shapes.densities) for traced in (shorter, longer)]
            is_one_axis = all(np.not_equal(one.shape, other.shape).sum() <= 1 for one, other in zip(*shapes))
            if is_one_axis and (stride := count_steps(longer) - (steps := count_steps(shorter))) > 0:
                found = pace._replace(stride=stride, extra=steps - stride * length)
        if found:
            yield found
