"""Finds the time index and the series of every element of every density, and refuses one that has several."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from numpyro_vkf.errors import ModelError
from numpyro_vkf.frontend.cut_model import CutModel
from numpyro_vkf.frontend.labels import differs, find_ties, input_labels, regular_axes, times_spanned
from numpyro_vkf.frontend.layout import Layout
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


def grid_sizes(layout: Layout, shapes: dict[str, tuple[int, ...]]) -> tuple[int, list[int]]:
    """The number of time indices, and the size of each series plate."""
    length = max(first + shapes[name][time] for name, (time, first, _) in layout.axes.items() if time is not None)
    path = layout.named("path")[0]
    return length, [shapes[path][axis] for axis in layout.axes[path].series]


def _tie_error(model: CutModel, layout: Layout, name: str, over_time: bool) -> ModelError:
    what = f"Site '{name}'"
    if name in model.carries:
        sites = sorted(model.carries[name].sources & layout.axes.keys())
        what = "The state built from " + ", ".join(f"'{site}'" for site in sites)
    if over_time:
        return ModelError(
            f"{what} ties together the states of different steps, as a convolution, a difference, a sort, or a sum or "
            "maximum over time does. Each density may depend on one step only. Keep the lags or the running value "
            "that it needs in the scan's carry, and compute it in the body or from that step's outputs."
        )
    return ModelError(
        f"{what} ties different series together through their per-series sites. Declare those sites outside the "
        "plate, with `.expand([n]).to_event(1)`, to infer them as globals."
    )


def find_placement(model: CutModel, layout: Layout, *, may_trace: bool) -> Placement:
    """With `may_trace`, labels follow indices that are tracers, and ties are then found only when the code runs."""
    looks = [Using.ZEROS, Using.EVERYTHING] if may_trace and model.analysis.has_remote_data else [Using.ZEROS]
    states, (length, counts) = layout.named(None), grid_sizes(layout, model.shapes)
    labels = [input_labels(model.shapes, layout.axes, layout.roles, plate) for plate in [None, *range(len(counts))]]
    times, *members = reached = [model.label(each, looks) for each in labels]

    entry_times, traced_ties = {}, []
    ties = [find_ties(found, each, states) for found, each in zip(reached, labels)]
    for name in states:
        first, own = compact(times.first[name]), layout.axes[name].first_step - 1
        entry_times[name] = entry = int(first.max(initial=0)) if namespace(first) is np else own
        ties[0][name] |= (entry not in (0, own)) | differs(first, entry)
        for each, found, given in zip(ties[1:], members, labels[1:]):
            each[name] |= differs(found.first[name], given[name][0])
    for index, each in enumerate(ties):
        for name, is_tied in each.items():
            if isinstance(is_tied, jax.core.Tracer):
                traced_ties.append(is_tied)
            elif is_tied:
                raise _tie_error(model, layout, name, over_time=index == 0)

    def axes_of(name: str, kind: str) -> Axes | None:
        each = [getattr(found, kind)[name] for found in reached]
        return regular_axes(each, length, counts, model.metadata.sites[name].is_scanned)

    term_axes, cells = {name: axes_of(name, "terms") for name in times.terms}, {}
    for name in (name for name, axes in term_axes.items() if axes is None):
        strides = [math.prod(counts[axis:]) for axis in range(len(members) + 1)]
        cells[name] = sum(stride * found.terms[name].clip(0) for stride, found in zip(strides, reached))
    spans = [
        times_spanned(found, term_axes[name], length)
        for name, found in times.terms.items()
        if name not in model.latents and (namespace(found) is not np or (compact(found) != NONE).any())
    ]
    return Placement(
        term_axes=term_axes,
        cells=cells,
        value_axes={name: axes for name in times.deterministic if (axes := axes_of(name, "deterministic"))},
        entry_times=entry_times,
        unobserved=(min((s.start for s in spans), default=1), length - max((s.stop for s in spans), default=length)),
        is_tied=jax.numpy.stack(traced_ties).any() if traced_ties else None,
    )
