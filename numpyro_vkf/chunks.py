"""Splits a large panel into chunks of series, so that memory does not grow with their number."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from tqdm.auto import tqdm

from numpyro_vkf.chain import Chain
from numpyro_vkf.datasets import DataSets
from numpyro_vkf.eager import jit_once
from numpyro_vkf.reading.arguments import MODEL_COMPLAINTS, ArgumentAxes, Arguments, guess_axes
from numpyro_vkf.reading.influence import scramble
from numpyro_vkf.reading.program import Program
from numpyro_vkf.reading.sites import KEY, Outputs
from numpyro_vkf.reading.tracing import TracedModel

_TRIAL_SERIES = 1009
_QUIET_SECONDS = 20  # a shorter job shows no progress bar


def with_progress(items: Any, unit: str) -> Any:
    return tqdm(items, desc="AutoVKF", unit=unit, delay=_QUIET_SECONDS, leave=False)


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
    numbers = sum(math.prod(x.shape) for x in traced.program.graph.output_shapes.unconstrained.values())
    if numbers <= limit or not traced.is_local:
        return None
    for plate, total in traced.survey.plates.items():
        size = max(2, math.ceil(total / math.ceil(numbers / limit)))
        for axes in guess_axes(arguments, total) if size < total else ():
            with suppress(*MODEL_COMPLAINTS):
                first = arguments.at(axes, np.arange(size))
                part = data_sets.trace(first)
                site_axes = _changed_axes(*(t.program.graph.output_shapes for t in (traced, part))).values
                if part.survey.plates[plate] == size and _is_separable(data_sets, arguments, axes, total):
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
def _run(program: Program, inputs: dict[str, Array]) -> Outputs:
    return program.run(inputs | {KEY: np.zeros(2, np.uint32)}, lambda outputs: outputs)


def _is_separable(data_sets: DataSets, arguments: Arguments, axes: ArgumentAxes, total: int) -> bool:
    """Whether some of the series have the same sites and densities alone as among others.

    They do not if the model takes a statistic across series, or tells them apart by position.
    """
    count = min(2 * _TRIAL_SERIES, total)
    chosen, half = np.linspace(0, total - 1, count).astype(int), np.arange(count // 2, count)
    both, later = (data_sets.trace(arguments.at(axes, index)) for index in (chosen, chosen[half]))

    def halved(tree: Any, like: Any) -> Any:
        return jax.tree.map(lambda x, a: x if a is None else x.take(half, a), tree, _changed_axes(tree, like))

    inputs = jax.device_get(_typical_inputs(both.start))
    found = jax.device_get(_run(later.program, halved(inputs, later.start.graph.output_shapes)))
    whole = jax.device_get(_run(both.program, inputs))
    expected, sources, changed = halved(whole, found), both.program.graph.output_sources, _changed_axes(whole, found)
    for name, site in both.survey.sites.items():
        is_shared = not jax.tree.leaves(changed.values[name])
        if any(KEY in leaf for leaf in jax.tree.leaves(sources.values[name])):
            if is_shared:  # each chunk would draw its own
                return False
            continue
        fields = ["values"] + ["densities"] * (name in whole.densities and not (is_shared and site.kind == "latent"))
        for new, old in zip(
            *(jax.tree.leaves([getattr(x, field)[name] for field in fields]) for x in (found, expected))
        ):
            if not np.allclose(
                new, old, 1e-5, 1e-5 * np.abs(np.nan_to_num(1.0 * old, posinf=0, neginf=0)).max(initial=0), True
            ):
                return False
    return True
