"""Works out each latent site's role, and which axes run over time and over series.

No axis is chosen by its size. An array's axis is time if, label for label, it follows the steps that it affects.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from numpyro_vkf.errors import ModelError
from numpyro_vkf.frontend.anchors import looped_sites, shrunk_coefficients, undeclared_series
from numpyro_vkf.frontend.cut_model import CutModel, Reached
from numpyro_vkf.frontend.labels import along, common_offset, find_ties, matching_axis
from numpyro_vkf.frontend.limits import MAX_STATE
from numpyro_vkf.grid import Axes
from numpyro_vkf.program.dependence import Using
from numpyro_vkf.program.labels import NONE, compact

_HEADROOM = 16 + MAX_STATE  # keeps time labels positive while recursions are still being aligned

Placed = dict[str, tuple[int, int]]  # name -> (axis, label of its first index)


class Lags(NamedTuple):
    """Of an array whose earlier steps are read."""

    axes: Axes
    counts: tuple[int, ...]  # how far back, for each of its elements in one cell


class Layout(NamedTuple):
    """The roles and axes of a model's inputs. It holds no sizes, so it also serves data that arrive as tracers."""

    roles: dict[str, str]  # of the latent sites that are inferred
    axes: dict[str, Axes]  # of the sites that are not global, and of the carries that depend on them
    series_plates: tuple[str, ...]
    lags: Mapping[str, Lags] = {}  # by latent site or step output
    windowed: frozenset[str] = frozenset()  # the terms, states and deterministic sites that read them
    lagging: Mapping[str, int] = {}  # the time axes of the terms and sites whose entries end before their own steps
    is_dense: bool = False  # everything is at time 0, and no recursion is cut
    order: int | None = None  # with no continuous path: how many earlier regimes a density depends on

    def dense(self, *, as_one_series: bool = False) -> "Layout":
        """The same sites, for densities that tie their steps together."""
        sites = [name for name in self.axes if name in self.roles]
        axes = {name: Axes(None, 0, () if as_one_series else self.axes[name].series) for name in sites}
        return Layout(self.roles, axes, () if as_one_series else self.series_plates, is_dense=True)

    def named(self, *roles: str | None) -> list[str]:
        """The sites that have one of these roles. The carries have the role None."""
        return [name for name in {**self.roles, **self.axes} if self.roles.get(name) in roles]


class _Finder:
    def __init__(self, model: CutModel, globals_: Collection[str]) -> None:
        self.model, self.shapes, self.carries = model, model.shapes, model.carries
        self.globals = set(globals_)
        self._alone: dict[tuple[str, int | None], Reached] = {}

    def labels(self, placed: Placed) -> dict[str, np.ndarray]:
        return {name: along(self.shapes[name], *place) for name, place in placed.items()}

    def alone(self, name: str, axis: int | None, over_series: bool = False) -> Reached:
        """What one input reaches, labelled along `axis`, or else with 0 throughout."""
        if (name, axis) not in self._alone:
            shape = self.shapes[name]
            self._alone[name, axis] = (
                self.model.spans({name: np.broadcast_to(0, shape)}, Using.ZEROS)
                if axis is None
                else self.model.closest_spans({name: along(shape, axis)})
            )
        return self._read(self._alone[name, axis], over_series)

    def _read(self, spans: Reached, over_series: bool) -> Reached:
        """In time, an element belongs to the last step that it reads."""
        return spans.map(lambda span: span.label if over_series else span.highest)

    def known(self, placed: Placed, over_series: bool) -> Reached:
        """The outputs' labels. A carry that is placed lends its own to its next states, and over series its first."""
        labels = self.labels(placed)
        found = self._read(self.model.closest_spans(labels), over_series)
        own = {name: labels[name] for name in self.carries if name in labels}
        first = {name: label[0] for name, label in own.items() if over_series}
        return Reached(first, found.next_state | own, found.terms, {}, {})

    def offset(self, known: Reached, name: str, axis: int | None, over_series: bool = False) -> int | None:
        """The label of the input's first index, if it lines up with the outputs that it reaches.

        Terms may read it at different lags. The steps of its own recursion then decide.
        """
        own = self.alone(name, axis, over_series)
        pairs = [[(label, mine[key]) for key, label in part.items()] for part, mine in zip(known, own)]
        found = common_offset(pair for part in pairs for pair in part)
        return common_offset(pairs[1]) if found is None and axis is not None and not over_series else found

    def grow(self, placed: Placed, candidates: Callable[[str], list[int]], over_series: bool) -> None:
        """Add to `placed` every input that lines up with those in it."""
        while waiting := [n for n in self.shapes if n not in placed and n not in self.globals and candidates(n)]:
            known, size = self.known(placed, over_series), len(placed)
            for name in waiting:
                forwards = [matching_axis(known.next_state[name], candidates(name))] if name in self.carries else []
                backwards = ((axis, self.offset(known, name, axis, over_series)) for axis in candidates(name))
                for found in (found for options in (forwards, backwards) for found in options if found):
                    if found[1] is not None and not (over_series and found[1]):
                        placed[name] = found[0], found[1]
                        break
            if len(placed) == size:
                return

    def find_time(self, declared: dict[str, int], slack: int, *, any_recursion: bool = False) -> Placed:
        """From the time axes of some sites. Others are within `slack` steps of those, unless `any_recursion` does."""
        anchors = declared | dict.fromkeys(self.carries, 0)
        length = max((self.shapes[name][axis] for name, axis in (declared or anchors).items()), default=0)

        def candidates(name: str) -> list[int]:
            shape, shortest = self.shapes[name], max(length - slack, min(length, 2))
            if name in anchors:
                return [anchors[name]] if any_recursion or shape[anchors[name]] >= length - slack else []
            return [axis for axis, size in enumerate(shape) if shortest <= size <= length + slack]

        placed: Placed = {}
        for name, axis in sorted(anchors.items(), key=lambda item: -self.shapes[item[0]][item[1]]):
            if name not in placed and candidates(name):  # a series that nothing ties to the others ends with them
                placed[name] = (axis, _HEADROOM + length - self.shapes[name][axis])
                self.grow(placed, candidates, over_series=False)
        return placed

    def entry(self, name: str, time: Placed, known: Reached) -> int | None:
        """For an initial site, the time label of the one step that it enters, or `NONE` if it sets a first state."""
        carries = [carry for carry in self.carries.values() if name in carry.sources]
        if not carries:
            return None
        first, next_state, terms, *_ = self.alone(name, None)
        sets_a_first_state = any((compact(x) == 0).any() for x in first.values())
        # The first increment of a sum, as in `cumsum(concatenate([start, steps]))`.
        label = self.offset(known, name, None)
        if not sets_a_first_state and label in [time[c.name][1] for c in carries if c.shape[0] > 1]:
            return label
        in_timed_terms = [(compact(x) != NONE) & (compact(known.terms[term]) != NONE) for term, x in terms.items()]
        is_in_a_step = any(map(np.any, [*(compact(x) != NONE for x in next_state.values()), *in_timed_terms]))
        return NONE if sets_a_first_state and not is_in_a_step else None

    def states(self, sites: Iterable[str]) -> list[str]:
        return [name for name, carry in self.carries.items() if carry.sources & set(sites)]

    def find_series(self, plate: str, time: Placed, paths: list[str]) -> Placed | None:
        """The axes that follow `plate`, if its members are independent of each other."""
        sites = self.model.metadata.sites
        members = [name for name in self.model.latents if plate in sites[name].plates]
        placed = {name: (sites[name].plates[plate], 0) for name in [n for n in members if n in paths] or members}
        if any(axis == time[name][0] for name, (axis, _) in placed.items() if name in time):
            return None
        count = next(self.shapes[name][axis] for name, (axis, _) in placed.items())

        def candidates(name: str) -> list[int]:
            time_axis = time.get(name, (None,))[0]
            return [axis for axis, size in enumerate(self.shapes[name]) if size == count and axis != time_axis]

        self.grow(placed, candidates, over_series=True)
        if count > 1 and not placed.keys() >= {*paths, *self.states(paths)}:
            return None
        if not any(name in paths for name in members):  # the path may broadcast over a plate that it is not in
            is_batch_axis = (placed[n][0] < len(self.shapes[n]) - sites[n].event_dim for n in paths if n in placed)
            if self.globals & set(members) or not placed.keys() >= set(paths) or not all(is_batch_axis):
                return None
        labels = self.labels(placed)
        ties = find_ties(self.model.label(labels), labels, [name for name in self.states(paths) if name in labels])
        return None if any(ties.values()) else placed


def find_layout(model: CutModel, local_sites: Collection[str], known_globals: Collection[str], slack: int) -> Layout:
    """`known_globals` stay global, as a site that only happens to have the shape of a time series must.

    The paths' lengths may differ by `slack` steps.
    """
    finder, sites = _Finder(model, known_globals), model.metadata.sites
    time = finder.find_time(model.metadata.declared_series(), slack)
    if time.keys().isdisjoint(model.latents):
        time = finder.find_time(undeclared_series(model, known_globals), slack, any_recursion=True)
    if not (paths := [name for name in model.latents if name in time]):
        own = dict.fromkeys(looped_sites(model, known_globals), "path")
        own = own or dict.fromkeys([*shrunk_coefficients(model, known_globals), *local_sites], "series")
        roles, at_once = dict.fromkeys(model.latents, "global") | own, dict.fromkeys(own, Axes(None, 0))
        return Layout(roles, at_once, (), is_dense=bool(own), order=None if own else 0)
    others = [name for name in model.latents if name not in time and name not in finder.globals]
    plates = dict.fromkeys(plate for name in paths + others for plate in sites[name].plates)
    series = {plate: placed for plate in plates if (placed := finder.find_series(plate, time, paths)) is not None}

    roles = dict.fromkeys(model.latents, "global") | dict.fromkeys(paths, "path")
    known, entries = finder.known(time, over_series=False), {}
    for name in others:
        has_every_axis = all(name in placed for placed in series.values())
        if has_every_axis and (entry := finder.entry(name, time, known)) is not None:
            roles[name], entries[name] = "initial", entry
        elif name in local_sites or (series and series.keys() <= sites[name].plates.keys()):
            roles[name] = "series"
            for plate, placed in series.items():
                if plate not in sites[name].plates:
                    raise ModelError(f"Site '{name}' is in local_sites, but not in the series' plate '{plate}'.")
                placed[name] = (sites[name].plates[plate], 0)

    local = [name for name, role in roles.items() if role != "global"]
    states = finder.states(local)
    origin = min(time[name][1] for name in paths + states) - 1
    axes = {}
    for name in local + states:
        axis, label = time.get(name, (None, max(origin, entries.get(name, NONE))))
        axes[name] = Axes(axis, label - origin, tuple(placed[name][0] for placed in series.values() if name in placed))
    return Layout(roles, axes, tuple(series))


def grid_sizes(layout: Layout, shapes: Mapping[str, tuple[int, ...]]) -> tuple[int, list[int]]:
    """The number of time indices, and the size of each series plate."""
    ends = [x.first_step + shapes[name][x.time] for name, x in layout.axes.items() if x.time is not None]
    sites = layout.named("path") or list(layout.axes)
    return max(ends, default=1), [shapes[name][axis] for name in sites[:1] for axis in layout.axes[name].series]


def input_labels(
    shapes: Mapping[str, tuple[int, ...]], axes: Mapping[str, Axes], roles: Mapping[str, str], plate: int | None
) -> dict[str, np.ndarray]:
    """Each input's index in a series plate, or with no plate its time index."""
    labels = {}
    for name, (time, first_step, series, _) in axes.items():
        if plate is not None:
            axis, start = series[plate] if plate < len(series) else None, 0
        elif roles.get(name) == "series":  # it belongs to every step
            continue
        else:
            axis, start = time, first_step
        labels[name] = np.broadcast_to(start, shapes[name]) if axis is None else along(shapes[name], axis, start)
    return labels
