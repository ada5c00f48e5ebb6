"""Splits a large panel into chunks of series, so that memory does not grow with their number."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from numpyro_vkf.frontend.arguments import MODEL_COMPLAINTS, ArgumentAxes, Arguments, guess_axes
from numpyro_vkf.frontend.parser import Parser
from numpyro_vkf.frontend.parsing import Hints
from numpyro_vkf.frontend.separability import changed_axes, is_separable
from numpyro_vkf.frontend.tracing import TracedModel
from numpyro_vkf.runtime.eager import is_on_host
from numpyro_vkf.runtime.progress import with_progress
from numpyro_vkf.ssm import StateSpaceModel

DRAWN_AT_ONCE, FILTERED_AT_ONCE = 2**18, 2**16  # latent values in a chunk of series
_ON_AN_ACCELERATOR = 32  # times as many, since reading each chunk takes the host longer than a device takes to answer


class Chunks(NamedTuple):
    """How a model's arguments and sites run over a plate of independent series."""

    arguments: Arguments
    axes: ArgumentAxes
    site_axes: dict[str, Any]  # None for a site that the series share
    ssm: StateSpaceModel  # of a chunk
    total: int
    size: int

    @property
    def num_series(self) -> int:
        """In all the chunks, counting the members of any inner plates."""
        return self.ssm.shape[1] * self.total // self.size

    def join(self, job: Callable[[int, Arguments], Any], axes_of: Callable[[Any, StateSpaceModel], Any] | None) -> Any:
        """Gather on the host what `job` gives for each chunk's first series and arguments.

        `axes_of` gives the series' axis in each leaf of a result. By default those are sites, after one more axis.
        """
        joined: list[np.ndarray] = []
        for first in with_progress(range(0, self.total, self.size), "chunk of series"):
            first = min(first, self.total - self.size)  # the last one overlaps, so that one compiled program serves all
            result = jax.device_get(job(first, self.arguments.at(self.axes, np.arange(first, first + self.size))))
            if axes_of is None:
                axes = {name: jax.tree.map(lambda axis: 1 + axis, self.site_axes[name]) for name in result}
            else:
                axes = axes_of(result, self.ssm)
            (leaves, tree), each = jax.tree.flatten(result), jax.tree.leaves(axes, is_leaf=lambda axis: axis is None)
            joined = joined or [self._allocate(leaf, axis) for leaf, axis in zip(leaves, each)]
            for whole, leaf, axis in zip(joined, leaves, each):
                if axis is not None:
                    offset = first * leaf.shape[axis] // self.size
                    np.moveaxis(whole, axis, 0)[offset : offset + leaf.shape[axis]] = np.moveaxis(leaf, axis, 0)
        return jax.tree.unflatten(tree, joined)

    def _allocate(self, leaf: np.ndarray, axis: int | None) -> np.ndarray:
        if axis is None:
            return leaf
        return np.empty([n * self.total // self.size if i == axis else n for i, n in enumerate(leaf.shape)], leaf.dtype)


def plan_chunks(parser: Parser, traced: TracedModel, hints: Hints, limit: int) -> Chunks | None:
    """Chunks of at most `limit` latent values on a CPU. None if the data are that small, or cannot be split."""
    shapes, arguments = traced.program.shapes, traced.arguments
    numbers = sum(x.size for x in shapes.unconstrained.values())
    limit *= 1 if jax.default_backend() == "cpu" else _ON_AN_ACCELERATOR
    if numbers <= limit or not is_on_host(traced.program):
        return None
    for plate, total in traced.metadata.plates.items():
        size = max(2, math.ceil(total / math.ceil(numbers / limit)))
        while any(abs(size - n) <= 1 for x in shapes.unconstrained.values() for n in x.shape if n > 2):
            size += 1  # so that no axis of a chunk can be mistaken for time
        for axes in guess_axes(arguments, total) if size < total else ():
            try:
                part = parser.trace(arguments.at(axes, np.arange(size)))
                site_axes = changed_axes(shapes.values, part.program.shapes.values)
                if part.metadata.plates[plate] != size or not is_separable(parser.trace, arguments, axes, total):
                    continue
            except MODEL_COMPLAINTS:
                continue
            parsed = parser.structure(part, hints).parsed
            if parsed.layout.series_plates[:1] == (plate,) and parsed.ssm.hmm is None:
                return Chunks(arguments, axes, site_axes, parsed.ssm, total, size)
            break
    return None
