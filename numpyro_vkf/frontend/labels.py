"""Labels of time and series: putting them on a model's inputs, and reading axes off those of its outputs."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from numpyro_vkf.frontend.cut_model import Reached
from numpyro_vkf.frontend.tracing import MAX_LAG
from numpyro_vkf.grid import Axes
from numpyro_vkf.program.labels import NONE, TIED, compact, namespace


def along(shape: tuple[int, ...], axis: int, start: int = 0) -> np.ndarray:
    """Labels that count up from `start` along one axis."""
    index = np.arange(start, start + shape[axis], dtype=np.int32)
    return np.broadcast_to(index.reshape([-1 if i == axis else 1 for i in range(len(shape))]), shape)


def common_offset(pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> int | None:
    """The one number by which the first labels of each pair exceed the second, wherever both have one."""
    offsets: set[int] = set()
    for pair in pairs:
        known, own = np.broadcast_arrays(*map(compact, pair))
        if (own[known >= 0] == TIED).any():
            return None
        offsets.update(np.unique((known - own)[(known >= 0) & (own >= 0)]).tolist())
    return offsets.pop() if len(offsets) == 1 else None


def matching_axis(labels: np.ndarray, candidates: Iterable[int]) -> tuple[int, int] | None:
    """The first candidate axis along which the labels count up, and the label of its first index."""
    for axis in () if (compact(labels) == TIED).any() else candidates:
        if (start := common_offset([(labels, along(labels.shape, axis))])) is not None:
            return axis, start
    return None


def differs(found: Any, own: Any) -> Any:
    """Whether some element is reached by another label than its own."""
    return ((compact(found) != compact(own)) & (compact(found) != NONE)).any()


def find_ties(reached: Reached, labels: Mapping[str, Any], states: Iterable[str]) -> dict[str, Any]:
    """By term and state: whether an element depends on more than one label, or on another than its own."""
    ties = {name: (compact(label) == TIED).any() for name, label in reached.terms.items()}
    return ties | {name: differs(reached.next_state[name], labels[name]) for name in states}


def input_labels(
    shapes: Mapping[str, tuple[int, ...]], axes: Mapping[str, Axes], roles: Mapping[str, str], plate: int | None
) -> dict[str, np.ndarray]:
    """Each input's index in a series plate, or with no plate its time index."""
    labels = {}
    for name, (time, first_step, series) in axes.items():
        if plate is not None:
            axis, start = series[plate] if plate < len(series) else None, 0
        elif roles.get(name) == "series":  # it belongs to every step
            continue
        else:
            axis, start = time, first_step
        labels[name] = np.broadcast_to(start, shapes[name]) if axis is None else along(shapes[name], axis, start)
    return labels


def regular_axes(labels: list[Any], length: int, counts: list[int], is_scanned: bool) -> Axes | None:
    """Axes for an output from its labels over time and over each plate, if they lie on a regular grid."""
    if namespace(*labels) is not np:
        return None
    shape, times = labels[0].shape, compact(labels[0])
    series: list[int] = []
    for label, count in zip(labels[1:], counts):
        free = [axis for axis, size in enumerate(shape) if size == count and axis not in series and axis >= is_scanned]
        found = matching_axis(label, free)
        if found and not found[1]:
            series.append(found[0])
        elif count > 1:
            return None
    found = matching_axis(labels[0], [0] if is_scanned else [a for a in range(len(shape)) if a not in series])
    if is_scanned and (times == NONE).all():  # it depends on no step, but still has one entry for each
        found = 0, length - shape[0]
    if found and found[1] >= 0 and length - 1 - MAX_LAG <= shape[found[0]] <= length - found[1]:
        return Axes(*found, tuple(series))
    return Axes(None, 0, tuple(series)) if np.isin(times, (NONE, 0)).all() and not is_scanned else None


def times_spanned(labels: Any, axes: Axes | None, length: int) -> range:
    """The time indices that an observed site spans. Ragged data span every step, also those that they skip."""
    if axes is None:
        return range(0 if namespace(labels) is np and (compact(labels) == 0).any() else 1, length)
    return range(axes.first_step, axes.first_step + (1 if axes.time is None else labels.shape[axes.time]))
