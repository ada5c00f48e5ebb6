"""Labels of time and series: putting them on a model's inputs, and reading axes off those of its outputs."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from numpyro_vkf.frontend.cut_model import Reached
from numpyro_vkf.frontend.limits import MAX_LAG
from numpyro_vkf.grid import Axes
from numpyro_vkf.program.labels import NONE, TIED, compact, namespace


class Tie(Exception):
    """A term or a state depends on steps, or on series, that cannot be kept apart."""

    def __init__(self, name: str, *, over_time: bool) -> None:
        super().__init__(name)
        self.name, self.over_time = name, over_time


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


def _series_axes(labels: list[Any], counts: list[int], is_scanned: bool) -> list[int] | None:
    if namespace(*labels) is not np:
        return None
    shape = labels[0].shape
    series: list[int] = []
    for label, count in zip(labels[1:], counts):
        free = [axis for axis, size in enumerate(shape) if size == count and axis not in series and axis >= is_scanned]
        found = matching_axis(label, free)
        if found and not found[1]:
            series.append(found[0])
        elif count > 1:
            return None
    return series


def regular_axes(labels: list[Any], length: int, counts: list[int], is_scanned: bool) -> Axes | None:
    """Axes for an output from its labels over time and over each plate, if they lie on a regular grid."""
    if (series := _series_axes(labels, counts, is_scanned)) is None:
        return None
    shape, times = labels[0].shape, compact(labels[0])
    found = matching_axis(labels[0], [0] if is_scanned else [a for a in range(len(shape)) if a not in series])
    if is_scanned and (times == NONE).all():  # it depends on no step, but still has one entry for each
        found = 0, length - shape[0]
    if found and found[1] >= 0 and length - 1 - MAX_LAG <= shape[found[0]] <= length - found[1]:
        return Axes(*found, tuple(series))
    return Axes(None, 0, tuple(series)) if np.isin(times, (NONE, 0)).all() and not is_scanned else None


def window_axes(labels: list[Any], length: int, counts: list[int]) -> Axes | None:
    """The same for an output that starts late, comes only every few steps, or belongs to one of the first steps."""
    if (series := _series_axes(labels, counts, False)) is None or (times := compact(labels[0])).min() < 0:
        return None
    shape, first = labels[0].shape, int(times.min())
    if times.max() == first <= MAX_LAG:
        return Axes(None, first, tuple(series))
    for axis in (axis for axis, size in enumerate(shape) if axis not in series and size > 1):
        stride = (length - 1 - first) // (shape[axis] - 1)
        if stride and (times == first + stride * compact(along(shape, axis))).all():
            return Axes(axis, first, tuple(series), stride)
    return None


def times_spanned(labels: Any, axes: Axes | None, length: int) -> range:
    """The time indices that an observed site spans. Data that skip steps span those too."""
    if axes is None or axes.stride > 1:
        return range(0 if namespace(labels) is np and (compact(labels) == 0).any() else 1, length)
    return range(axes.first_step, axes.first_step + (1 if axes.time is None else labels.shape[axes.time]))


def lagging_axis(highest: Any, length: int) -> int | None:
    """The axis of an output that has an entry for each step, if every entry ends the same few steps before its own."""
    for axis, size in enumerate(highest.shape if namespace(highest) is np else ()):
        if size == length - 1 and (common_offset([(along(highest.shape, axis, 1), highest)]) or 0) > 0:
            return axis
    return None
