"""Finds the structure of a model with no continuous path: a chain of regimes, or no latent chain at all."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from numpyro_vkf.errors import ModelError, quoted
from numpyro_vkf.frontend.cut_model import CutModel, Reached, Span
from numpyro_vkf.frontend.labels import along, lagging_axis
from numpyro_vkf.frontend.layout import Layout, input_labels
from numpyro_vkf.frontend.limits import MAX_LAG, MAX_WINDOWS
from numpyro_vkf.frontend.placement import Placement, place
from numpyro_vkf.frontend.tracing import TracedModel
from numpyro_vkf.grid import Axes
from numpyro_vkf.outputs import KEY
from numpyro_vkf.program.degrees import AFFINE, DISCONTINUOUS
from numpyro_vkf.program.dependence import Using
from numpyro_vkf.program.labels import NONE, TIED, Dependence, compact

_LONGEST_MEMORY = MAX_WINDOWS.bit_length() + 1
_SHORTEST_STATE = 8  # steps. A shorter site is as likely to hold a value for each regime.


class Regimes(NamedTuple):
    model: CutModel
    layout: Layout
    placement: Placement


def _through_carries(model: CutModel, labels: Mapping[str, Any]) -> tuple[Reached, bool]:
    """The spans of the uncut model, and whether they are final. Each pass follows the carries one step further."""
    histories = {name: Dependence.none(len(carry.shape)) for name, carry in model.carries.items()}
    for _ in range(_LONGEST_MEMORY):
        spans, before = model.spans({**labels, **histories}, Using.INDICES), histories
        histories = {name: _history(spans.first[name], spans.next_state[name]) for name in histories}
        if all(np.all(new == old) for name in before for new, old in zip(histories[name][:2], before[name])):
            return spans, True
    return spans, False


def _history(first: Span, later: Span) -> Dependence:
    def joined(head: np.ndarray, tail: np.ndarray) -> np.ndarray:
        shape = np.broadcast_shapes(head.shape, tail.shape[1:])
        return np.concatenate(
            [np.broadcast_to(head, shape)[None], np.broadcast_to(tail, (later.shape[0], *shape))[:-1]]
        )

    return Dependence(*map(joined, first.dependence, later.dependence))


def _is_a_state(model: CutModel, name: str, axis: int) -> bool:
    """Whether the site's entries along `axis` enter a recursion's steps, or the observed ones, in order."""
    if (size := model.shapes[name][axis]) < _SHORTEST_STATE:
        return False
    metadata, spans = model.metadata, model.spans({name: along(model.shapes[name], axis)}, Using.ZEROS)
    timed = [(span, 0) for span in spans.next_state.values()]
    for term, span in spans.terms.items():
        time = None if metadata.is_prior(term) else metadata.likely_time_axis(term, span.shape)
        timed += [(span, time)] if time is not None and abs(span.shape[time] - size) <= MAX_LAG else []
    changes = (np.diff(np.moveaxis(span.highest, time, 0), axis=0) for span, time in timed)
    return any((x >= 0).all() and 2 * np.count_nonzero(x, 0).max() > size for x in changes)


def _require_one_chain(model: CutModel, discrete: list[str]) -> int:
    """Returns the number of its steps, which is 0 for discrete sites that are in no scan."""
    sites, shapes = model.metadata.sites, model.shapes
    lengths = {shapes[name][0] for name in discrete if sites[name].is_scanned}
    for name in (name for name in model.latents if name not in discrete and discrete):
        if sites[name].time_axis is not None or any(_is_a_state(model, name, x) for x in range(len(shapes[name]))):
            raise ModelError(
                f"The model has both the discrete site '{discrete[0]}' and the continuous state '{name}', which "
                "AutoVKF does not serve together. Let a second continuous state choose between the regimes, through "
                "`jax.nn.sigmoid`. If the regimes are independent from step to step, observe a "
                "`dist.MixtureSameFamily` in their place."
            )
    if len(lengths) > 1:
        raise ModelError(
            f"The discrete sites {quoted(discrete)} are in scans of different lengths. Sample them in one scan."
        )
    return max(lengths, default=0)


def _independent_plates(model: CutModel, discrete: list[str]) -> dict[str, Reached]:
    """Each output's labels over every plate whose members' regimes do not meet."""
    sites, found = model.metadata.sites, {}
    for plate in sites[discrete[0]].plates if discrete else ():
        if all(plate in sites[name].plates for name in discrete):
            labels = {name: along(model.shapes[name], sites[name].plates[plate]) for name in discrete}
            spans, is_final = _through_carries(model, labels)
            if is_final and not any(span.width for span in spans.terms.values()):
                found[plate] = spans.map(lambda span: span.label)
    return found


def _time_labels(model: CutModel, name: str, span: Span, length: int) -> np.ndarray:
    """Its own index if it is in the scan; else the last regime that it reads; else an axis that looks like time."""
    metadata, highest = model.metadata, span.highest
    is_scanned = metadata.site_of(name).is_scanned and span.shape[0] == length - 1
    if is_scanned and (compact(highest) <= compact(own := along(span.shape, 0, 1))).all():
        return own
    if (axis := lagging_axis(highest, length)) is not None:
        return along(span.shape, axis, 1)
    axis = metadata.likely_time_axis(name, span.shape)
    if (compact(highest) != NONE).any() or axis is None or not length <= 2 * span.shape[axis] < 2 * length:
        return highest
    return along(span.shape, axis, length - span.shape[axis])


def find_regimes(traced: TracedModel) -> Regimes:
    metadata = traced.metadata
    model = CutModel(traced, [x for x in traced.program.reach.carries if KEY not in x.sources], whole_densities=True)
    sites, discrete = metadata.sites, [name for name in model.latents if metadata.sites[name].is_discrete]
    steps, members = _require_one_chain(model, discrete), _independent_plates(model, discrete)
    roles = dict.fromkeys(model.latents, "global")
    roles |= {name: "path" if sites[name].is_scanned else "initial" if steps else "series" for name in discrete}
    axes = {}
    for name in discrete:
        series = tuple(sites[name].plates[plate] for plate in members)
        axes[name] = Axes(0, 1, series) if sites[name].is_scanned else Axes(None, 0, series)

    spans, is_final = _through_carries(model, input_labels(model.shapes, axes, {}, None))
    if not is_final:
        raise ModelError(
            f"The carry remembers {quoted(discrete)} from over {_LONGEST_MEMORY - 2} steps back, as a running sum or a "
            "smoothed value of them does. Let each step depend on the last few regimes alone: sample the regime "
            "itself, and not its change, and compute from the observations whatever has a longer memory."
        )
    terms = {
        name: x for name, x in spans.terms.items() if (compact(x.highest) != NONE).any() or not metadata.is_prior(name)
    }
    if not discrete:
        lengths = {name: metadata.likely_time_axis(name, span.shape) for name, span in terms.items()}
        steps = max((terms[name].shape[axis] for name, axis in lengths.items() if axis is not None), default=0)
    times = {name: _time_labels(model, name, span, steps + 1) for name, span in terms.items()}
    values = {n: _time_labels(model, n, span, steps + 1) for n, span in spans.deterministic.items()}

    def lag(times: np.ndarray, span: Span) -> int:
        return int(np.where(compact(span.lowest) == NONE, 0, compact(times) - compact(span.lowest)).max(initial=0))

    order = max((lag(times[name], span) for name, span in terms.items()), default=0)
    values = {name: x if lag(x, spans.deterministic[name]) <= order else 0 * x + TIED for name, x in values.items()}
    layout = Layout(roles, axes, tuple(members), order=order)
    reached = [Reached({}, {}, times, values, {}), *(_by_plate(model, *each) for each in members.items())]
    counts = [model.shapes[discrete[0]][sites[discrete[0]].plates[plate]] for plate in members]
    _require_few_windows(model, layout, order + 1, math.prod(counts))
    return Regimes(model, layout, place(model, layout, steps + 1, counts, reached))


def _by_plate(model: CutModel, plate: str, found: Reached) -> Reached:
    """With a site that reads no regime labelled by its own place in the plate."""
    terms = dict(found.terms)
    for name, labels in found.terms.items():
        axis = model.metadata.sites[name].plates.get(plate) if name in model.metadata.sites else None
        if axis is not None and 0 <= axis < labels.ndim and (compact(labels) == NONE).all():
            terms[name] = along(labels.shape, axis)
    return found._replace(terms=terms)


def _require_few_windows(model: CutModel, layout: Layout, window: int, series: int) -> None:
    """In logs, since the number may be vast."""
    log_choices = dict.fromkeys([None, 0], 0.0)
    for name, axes in layout.axes.items():
        each = math.prod(model.shapes[name][axes.time is not None :]) // series
        log_choices[axes.time] += each * math.log2(len(model.metadata.sites[name].values))
    if (bits := max(log_choices.values()) * window) > math.log2(MAX_WINDOWS) + 1e-9:
        raise ModelError(
            f"A density depends on {window} successive values of the discrete sites {quoted(layout.axes)}, "
            f"which have about 2^{bits:.0f} combinations, over the limit of {MAX_WINDOWS}. Sample a chain of regimes "
            "in a `scan`, and independent series in a `numpyro.plate`. Let each step depend on few earlier ones, and "
            "let a discrete site before the scan set only the first regime."
        )


def thresholded_sites(model: CutModel) -> tuple[str, ...]:
    """Those whose densities may jump as the globals move."""
    continuous = {name for name in model.latents if not model.metadata.sites[name].is_discrete}
    carried = [name for name, carry in model.carries.items() if carry.is_float and carry.sources & continuous]
    found, densities = model.degrees(dict.fromkeys([*continuous, *carried], AFFINE))
    is_carried_on = any(x.max() == DISCONTINUOUS for x in (*found.first.values(), *found.next_state.values()))
    return tuple(name for name, degree in densities.items() if degree == DISCONTINUOUS or (degree and is_carried_on))
