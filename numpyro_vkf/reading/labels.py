"""Labels of step and series: putting them on a model's inputs, and reading axes off those of its outputs."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from numpyro_vkf.eager import is_concrete
from numpyro_vkf.grid import Axes
from numpyro_vkf.reading.influence import NONE, TIED, Probe, Reach, combine, shifted, spread

MAX_LAG = 2  # chains and innovations may be this many steps shorter, as when a first value is given
_FAR_SHIFTS = (5.0, -5.0, 1e4, -1e4)


def along(shape: tuple[int, ...], axis: int, start: int = 0) -> np.ndarray:
    index = np.arange(start, start + shape[axis], dtype=np.int32)
    return np.broadcast_to(index.reshape([-1 if i == axis else 1 for i in range(len(shape))]), shape)


def matching_axis(labels: np.ndarray, candidates: Iterable[int]) -> tuple[int, int] | None:
    """The first candidate axis along which the labels count up, and the label of its first index."""
    if (labels == TIED).any() or (labels == NONE).all():
        return None
    for axis in candidates:
        starts = (labels - along(labels.shape, axis))[labels >= 0]
        if (starts == starts[0]).all():
            return axis, int(starts[0])
    return None


def first_tied(forward: Reach, labels: Mapping[str, Any], states: Iterable[str]) -> str | None:
    """A term or state that depends on more than one label, or on another than its own."""
    for name, label in forward.terms.items():
        if (label == TIED).any():
            return name
    for name in states:
        if ((forward.following[name] != labels[name]) & (forward.following[name] != NONE)).any():
            return name
    return None


def input_labels(probe: Probe, axes: Mapping[str, Axes], roles: Mapping[str, str], plate: int | None) -> dict:
    labels = {name: np.full(value.shape, NONE, np.int32) for name, value in probe.point.items()}
    for name, (time, first_step, series) in axes.items():
        shape = labels[name].shape
        if plate is not None:
            labels[name] = along(shape, series[plate]) if plate < len(series) else np.zeros(shape, np.int32)
        elif roles.get(name) != "series":  # a per-series site belongs to every step
            labels[name] = np.full(shape, first_step, np.int32) if time is None else along(shape, time, first_step)
    return labels


def label_outputs(
    probe: Probe, axes: Mapping[str, Axes], roles: Mapping[str, str], plates: int
) -> tuple[Reach, list[Reach]]:
    """Each output's step, and its index in each series plate."""
    first = {name: np.full(value.shape[1:], NONE, np.int32) for name, value in probe.previous.items()}

    def reach(labels: dict[str, Any]) -> Reach:
        found = spread(probe, labels, first)[0]
        # A clipped or saturated link has no slope at some points, which would leave its elements with no place.
        for shift in _FAR_SHIFTS:
            if is_concrete(found) and all((np.asarray(found.terms[name]) != NONE).all() for name in moving):
                break
            found = combine(found, spread(shifted(probe, tuple(axes), shift), labels, first)[0])
        return found

    sources = probe.program.graph.output_sources.densities
    paths = {name for name, role in roles.items() if role == "path"}
    moving = [name for name, _ in probe.families if any(leaf & paths for leaf in jax.tree.leaves(sources[name]))]
    reaches = [reach(input_labels(probe, axes, roles, plate)) for plate in [None, *range(plates)]]
    steps, *members = jax.tree.map(lambda x: x if isinstance(x, jax.core.Tracer) else np.asarray(x), reaches)
    return steps, members


def regular_axes(labels: list[np.ndarray], length: int, counts: list[int], is_scanned: bool) -> Axes | None:
    """Axes for an output from its labels over time and over each plate, if they lie on a regular grid."""
    shape = labels[0].shape
    series: list[int] = []
    for label, count in zip(labels[1:], counts):
        free = [axis for axis, size in enumerate(shape) if size == count and axis not in series and axis >= is_scanned]
        found = matching_axis(label, free)
        if found and not found[1]:
            series.append(found[0])
        elif count > 1:
            return None
    found = matching_axis(labels[0], [0] if is_scanned else [a for a in range(len(shape)) if a not in series])
    if is_scanned and (labels[0] == NONE).all():  # no step moves it, but it still has one entry for each
        found = 0, length - shape[0]
    if found and found[1] >= 0 and length - 1 - MAX_LAG <= shape[found[0]] <= length - found[1]:
        return Axes(*found, tuple(series))
    return Axes(None, 0, tuple(series)) if np.isin(labels[0], (NONE, 0)).all() and not is_scanned else None


def rows_spanned(labels: np.ndarray, axes: Axes | None, length: int) -> range:
    """The rows that an observed site spans. Ragged data span every step, also those that they skip."""
    if axes is None:
        return range(int(not (labels == 0).any()), length)
    return range(axes.first_step, axes.first_step + (1 if axes.time is None else labels.shape[axes.time]))
