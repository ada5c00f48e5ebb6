"""Splits a large panel into chunks of series, so that memory does not grow with their number."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from numpyro_vkf.chain import Chain
from numpyro_vkf.datasets import DataSets
from numpyro_vkf.progress import with_progress
from numpyro_vkf.reading.arguments import MODEL_COMPLAINTS, ArgumentAxes, Arguments, guess_axes
from numpyro_vkf.reading.separability import (
    changed_axes,
    is_separable,
)
from numpyro_vkf.reading.tracing import TracedModel


class Chunks(NamedTuple):
    """How a model's arguments and sites run over a plate of independent series."""

    arguments: Arguments
    axes: ArgumentAxes
    site_axes: dict[str, Any]  # None for a site that the series share
    chain: Chain  # of a chunk
    total: int
    size: int

    def each(self) -> Iterator[tuple[int, Arguments]]:
        """Each chunk's first series and arguments. The last one overlaps, so that one compiled program serves all."""
        for first in with_progress(range(0, self.total, self.size), " chunks of series"):
            first = min(first, self.total - self.size)
            yield first, self.arguments.at(self.axes, np.arange(first, first + self.size))

    def join(self, job: Callable[[int, Arguments], tuple[Any, Any]]) -> Any:
        """Gather the chunks' results on the host. `job` returns one, and the series' axis in each of its leaves."""
        joined: list[np.ndarray] = []
        for first, arguments in self.each():
            result, axes = job(first, arguments)
            leaves, tree = jax.tree.flatten(jax.device_get(result))
            axes = jax.tree.leaves(axes, is_leaf=lambda axis: axis is None)
            joined = joined or [self._allocate(leaf, axis) for leaf, axis in zip(leaves, axes)]
            for whole, leaf, axis in zip(joined, leaves, axes):
                if axis is not None:
                    start = first * leaf.shape[axis] // self.size
                    np.moveaxis(whole, axis, 0)[start : start + leaf.shape[axis]] = np.moveaxis(leaf, axis, 0)
        return jax.tree.unflatten(tree, joined)

    def _allocate(self, leaf: np.ndarray, axis: int | None) -> np.ndarray:
        if axis is None:
            return leaf
        return np.empty([n * self.total // self.size if i == axis else n for i, n in enumerate(leaf.shape)], leaf.dtype)


def plan_chunks(data_sets: DataSets, arguments: Arguments, traced: TracedModel, limit: int) -> Chunks | None:
    """Chunks of at most `limit` latent values. None if the data are that small, or cannot be split."""
    shapes = traced.program.graph.output_shapes
    numbers = sum(math.prod(x.shape) for x in shapes.unconstrained.values())
    if numbers <= limit or not traced.is_local:
        return None
    for plate, total in traced.survey.plates.items():
        size = max(2, math.ceil(total / math.ceil(numbers / limit)))
        while any(abs(size - n) <= 1 for x in shapes.unconstrained.values() for n in x.shape if n > 2):
            size += 1  # so that no axis of a chunk can be mistaken for time
        for axes in guess_axes(arguments, total) if size < total else ():
            try:
                part = data_sets.trace(first := arguments.at(axes, np.arange(size)))
                site_axes = changed_axes(shapes.values, part.program.graph.output_shapes.values)
                if part.survey.plates[plate] != size or not is_separable(data_sets.trace, arguments, axes, total):
                    continue
            except MODEL_COMPLAINTS:
                continue
            reading = data_sets.read(first, part, is_made_up=True).reading
            if reading.layout.series_plates[:1] == (plate,):
                return Chunks(arguments, axes, site_axes, reading.chain, total, size)
            break
    return None
