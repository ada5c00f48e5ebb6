"""Splits a large panel into chunks of series, so that memory does not grow with their number."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from tqdm.auto import tqdm

from numpyro_vkf.chain import Chain
from numpyro_vkf.compiling import jit_once
from numpyro_vkf.datasets import DataSets
from numpyro_vkf.reading.arguments import MODEL_COMPLAINTS, ArgumentAxes, Arguments, guess_axes
from numpyro_vkf.reading.influence import scramble
from numpyro_vkf.reading.program import Program
from numpyro_vkf.reading.sites import KEY
from numpyro_vkf.reading.tracing import TracedModel

_TRIAL_SERIES = 1009
_QUIET_SECONDS = 20  # a shorter job shows no progress bar


def with_progress(items: Any, unit: str) -> Any:
    return tqdm(items, desc="AutoVKF", unit=unit, delay=_QUIET_SECONDS, leave=False, disable=None)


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
                site_axes = _changed_axes(shapes.values, part.program.graph.output_shapes.values)
                if part.survey.plates[plate] != size or not _is_separable(data_sets, arguments, axes, total):
                    continue
            except MODEL_COMPLAINTS:
                continue
            reading = data_sets.read(first, part, is_made_up=True).reading
            if reading.layout.series_plates[:1] == (plate,):
                return Chunks(arguments, axes, site_axes, reading.chain, total, size)
            break
    return None


def _changed_axes(whole: Any, part: Any) -> Any:
    """For each array, the one axis along which its size differs, or None. Raises if there are several."""

    def changed(one: Any, other: Any) -> int | None:
        axes = np.flatnonzero(np.not_equal(one.shape, other.shape))
        return axes.item() if len(axes) else None

    return jax.tree.map(changed, whole, part)


@jit_once
def _typical_inputs(start: Program) -> dict[str, Any]:
    inputs = start.run({}, lambda outputs: outputs)
    return jax.tree.map(lambda x, random: x + 0.1 * random, inputs, scramble(inputs, 11))


@jit_once
def _by_site(program: Program, inputs: dict[str, Array]) -> dict[str, tuple[list, list]]:
    """The arrays of each site's value, and of its density."""
    out = program.run(inputs | {KEY: np.zeros(2, np.uint32)}, lambda outputs: outputs)
    return {name: (jax.tree.leaves(x), jax.tree.leaves(out.densities.get(name))) for name, x in out.values.items()}


def _is_close(found: np.ndarray, expected: np.ndarray) -> bool:
    largest = np.abs(1.0 * expected[np.isfinite(expected)]).max(initial=0)
    return found.shape == expected.shape and np.allclose(found, expected, rtol=0, atol=1e-5 * largest, equal_nan=True)


def _is_separable(data_sets: DataSets, arguments: Arguments, axes: ArgumentAxes, total: int) -> bool:
    """Whether some of the series have the same sites and densities alone as among others.

    They do not if the model takes a statistic across series, or tells them apart by position.
    """
    half = min(_TRIAL_SERIES, total // 2)
    chosen = np.linspace(0, total - 1, 2 * half).astype(int)
    many = data_sets.trace(arguments.at(axes, chosen))
    inputs = jax.device_get(_typical_inputs(many.start))
    expected = jax.device_get(_by_site(many.program, inputs))
    # A maximum lies in one half only, and a level of a factor is missing from a pair.
    for index in (np.arange(half), half + np.arange(half), np.array([0, half])):

        def part(tree: Any, like: Any, index: np.ndarray = index) -> Any:
            changed = _changed_axes(tree, like)
            return jax.tree.map(lambda x, axis: x if axis is None else x.take(index, axis), tree, changed)

        few = data_sets.trace(arguments.at(axes, chosen[index]))
        found = jax.device_get(_by_site(few.program, part(inputs, few.start.graph.output_shapes)))
        own = {name for name in found if jax.tree.leaves(_changed_axes(expected[name][0], found[name][0]))}
        for name, site in many.survey.sites.items():
            sources = frozenset().union(*jax.tree.leaves(many.program.graph.output_sources.values[name]))
            if name not in own and sources & (own | {KEY}):  # it sums over series, or each chunk would draw it afresh
                return False
            if KEY in sources:  # a random site cannot be compared, so it must be a plain draw
                if site.kind == "deterministic" and f"{name}_unobserved" not in found:
                    return False
                continue
            values, densities = jax.tree.map(_is_close, found[name], part(expected[name], found[name]))
            is_global = name not in own and site.kind == "latent"  # whose prior plays no part after training
            if not all(values) or not (is_global or all(densities)):
                return False
    return True
