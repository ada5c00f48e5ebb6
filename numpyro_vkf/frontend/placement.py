"""Finds the time index and the series of every element of every density."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from numpyro_vkf.frontend.cut_model import CutModel, Reached
from numpyro_vkf.frontend.labels import Tie, differs, find_ties, lagging_axis, regular_axes, times_spanned, window_axes
from numpyro_vkf.frontend.layout import Layout, grid_sizes, input_labels
from numpyro_vkf.frontend.windows import find_unheld_lags, with_lags
from numpyro_vkf.grid import Axes
from numpyro_vkf.program.dependence import Using
from numpyro_vkf.program.labels import NONE, compact, namespace


class Placement(NamedTuple):
    """Where a model's outputs lie on the grid of (steps, series)."""

    term_axes: dict[str, Axes | None]  # None where the elements lie on no regular grid
    cells: dict[str, Any]  # for those, each element's flat index in the grid
    value_axes: dict[str, Axes]  # of the deterministic sites that follow from one step's pair
    entry_times: dict[str, int]  # by carry: the time index whose pair gives its first state
    unobserved: tuple[int, int]  # the number of time indices before and after the observations
    is_tied: Any  # for labels that follow tracers, whether there is a tie; otherwise None
    early: tuple[str, ...] = ()  # the observed terms that lie before the steps at which they arrive


def place(model: CutModel, layout: Layout, length: int, counts: list[int], reached: Sequence[Reached]) -> Placement:
    """From each output's labels over time, and then over each series plate."""
    metadata, times = model.metadata, reached[0]

    def axes_of(name: str, kind: str) -> Axes | None:
        each = [getattr(found, kind)[name] for found in reached]
        is_scanned = name in metadata.sites and metadata.sites[name].is_scanned and length > 1
        axes = regular_axes(each, length, counts, is_scanned)
        return axes or (window_axes(each, length, counts) if layout.lags else None)

    term_axes, cells = {name: axes_of(name, "terms") for name in times.terms}, {}
    for name in (name for name, axes in term_axes.items() if axes is None):
        strides = [math.prod(counts[axis:]) for axis in range(len(reached))]
        cells[name] = sum(stride * found.terms[name].clip(0) for stride, found in zip(strides, reached))
    spans = [
        times_spanned(found, term_axes[name], length)
        for name, found in times.terms.items()
        if not metadata.is_prior(name) and (namespace(found) is not np or (compact(found) != NONE).any())
    ]
    return Placement(
        term_axes=term_axes,
        cells=cells,
        value_axes={name: axes for name in times.deterministic if (axes := axes_of(name, "deterministic"))},
        entry_times={},
        unobserved=(min((s.start for s in spans), default=1), length - max((s.stop for s in spans), default=length)),
        is_tied=None,
    )


def _raise_ties(ties: Mapping[str, Any], *, over_time: bool) -> list[Any]:
    """Returns those that are tracers."""
    for name, is_tied in ties.items():
        if not isinstance(is_tied, jax.core.Tracer) and is_tied:
            raise Tie(name, over_time=over_time)
    return [is_tied for is_tied in ties.values() if isinstance(is_tied, jax.core.Tracer)]


def find_placement(model: CutModel, layout: Layout, *, may_trace: bool) -> tuple[Layout, Placement]:
    """Also returns the layout with the lags that the densities need. Raises a `Tie` where lags cannot serve.

    With `may_trace`, the lags are the layout's own. Labels then follow indices that are tracers, and ties are found
    only when the code runs.
    """
    looks = [Using.ZEROS, Using.EVERYTHING] if may_trace and model.analysis.has_remote_data else [Using.ZEROS]
    states, (length, counts) = layout.named(None), grid_sizes(layout, model.shapes)
    labels = [input_labels(model.shapes, layout.axes, layout.roles, plate) for plate in [None, *range(len(counts))]]
    spans, members = model.closest_spans(labels[0], looks), [model.label(each, looks) for each in labels[1:]]

    traced_ties, entry_times, late = [], {}, {}
    for found, given in zip(members, labels[1:]):
        ties = find_ties(found, given, states)
        ties |= {name: ties[name] | differs(found.first[name], given[name][0]) for name in states}
        traced_ties += _raise_ties(ties, over_time=False)
    for name in states:
        first, own = compact(spans.first[name].label), layout.axes[name].first_step - 1
        entry_times[name] = entry = int(first.max(initial=0)) if namespace(first) is np else own
        reads_ahead = (compact(spans.next_state[name].highest) > compact(labels[0][name])).any()
        late[name] = (entry not in (0, own)) | differs(first, entry) | reads_ahead
    traced_ties += _raise_ties(late, over_time=True)

    # An observation arrives at its own step, even if it reads only earlier ones.
    observed = {name: span for name, span in spans.terms.items() if not model.metadata.is_prior(name)}
    axes = {name: lagging_axis(span.highest, length) for name, span in (observed | spans.deterministic).items()}
    lagging = {name: axis for name, axis in axes.items() if axis is not None}
    if not may_trace and any(span.width for span in spans.terms.values()):
        layout = layout._replace(lagging=lagging)
    for part in (spans.terms, spans.deterministic):
        part.update({name: part[name].ending_along(axis) for name, axis in layout.lagging.items() if name in part})
    early = tuple(name for name in observed if name in lagging and name not in layout.lagging)

    times = spans.map(lambda span: span.label)
    if not may_trace:
        layout = with_lags(model, layout, spans, members)
    elif layout.lags:
        traced_ties += _raise_ties(find_unheld_lags(model, layout, spans), over_time=True)
    else:
        traced_ties += _raise_ties(find_ties(times, labels[0], states), over_time=True)
    if layout.lags:
        sites = {name: span.highest for name, span in spans.deterministic.items() if name in layout.windowed}
        terms = {name: span.highest for name, span in spans.terms.items()}
        times = times._replace(terms=terms, deterministic=times.deterministic | sites)

    placement = place(model, layout, length, counts, [times, *members])
    is_tied = jax.numpy.stack(traced_ties).any() if traced_ties else None
    return layout, placement._replace(entry_times=entry_times, is_tied=is_tied, early=early)
