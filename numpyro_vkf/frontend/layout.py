"""Works out each latent site's role, and which axes run over time and over series.

No axis is chosen by its size. An array's axis is time if, label for label, it follows the steps that it affects.
"""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import numpy as np

from numpyro_vkf.errors import ModelError
from numpyro_vkf.frontend.cut_model import CutModel, Reached
from numpyro_vkf.frontend.labels import along, common_offset, find_ties, matching_axis
from numpyro_vkf.frontend.tracing import MAX_LAG
from numpyro_vkf.grid import Axes
from numpyro_vkf.program.dependence import Using
from numpyro_vkf.program.labels import NONE, compact

_HEADROOM = 16  # keeps time labels positive while recursions are still being aligned

Placed = dict[str, tuple[int, int]]  # name -> (axis, label of its first index)


class Layout(NamedTuple):
    """The roles and axes of a model's inputs. It holds no sizes, so it also serves data that arrive as tracers."""

    roles: dict[str, str]  # of the latent sites that are inferred
    axes: dict[str, Axes]  # of the sites that are not global, and of the carries that depend on them
    series_plates: tuple[str, ...]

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

    def alone(self, name: str, axis: int | None) -> Reached:
        """What one input reaches, labelled along `axis`, or else with 0 throughout."""
        if (name, axis) not in self._alone:
            shape = self.shapes[name]
            self._alone[name, axis] = (
                self.model.follow({name: np.broadcast_to(0, shape)}, Using.ZEROS)
                if axis is None
                else self.model.label({name: along(shape, axis)})
            )
        return self._alone[name, axis]

    def known(self, placed: Placed, over_series: bool) -> Reached:
        """The outputs' labels. A carry that is placed lends its own to its next states, and over series its first."""
        labels = self.labels(placed)
        found, own = self.model.label(labels), {name: labels[name] for name in self.carries if name in labels}
        first = {name: label[0] for name, label in own.items() if over_series}
        return Reached(first, found.next_state | own, found.terms, {})

    def offset(self, known: Reached, name: str, axis: int | None) -> int | None:
        """The label of the input's first index, if it lines up with the outputs that it reaches."""
        own = self.alone(name, axis)
        return common_offset((label, mine[key]) for part, mine in zip(known, own) for key, label in part.items())

    def grow(self, placed: Placed, candidates: Callable[[str], list[int]], over_series: bool) -> None:
        """Add to `placed` every input that lines up with those in it."""
        while waiting := [n for n in self.shapes if n not in placed and n not in self.globals and candidates(n)]:
            known, size = self.known(placed, over_series), len(placed)
            for name in waiting:
                forwards = [matching_axis(known.next_state[name], candidates(name))] if name in self.carries else []
                backwards = ((axis, self.offset(known, name, axis)) for axis in candidates(name))
                for found in (found for options in (forwards, backwards) for found in options if found):
                    if found[1] is not None and not (over_series and found[1]):
                        placed[name] = found[0], found[1]
                        break
            if len(placed) == size:
                return

    def find_time(self) -> Placed:
        declared = self.model.metadata.declared_series()
        anchors = declared | dict.fromkeys(self.carries, 0)
        length = max(self.shapes[name][axis] for name, axis in (declared or anchors).items())

        def candidates(name: str) -> list[int]:
            shape, shortest = self.shapes[name], max(length - MAX_LAG, min(length, 2))
            if name in anchors:
                return [anchors[name]] if shape[anchors[name]] >= length - MAX_LAG else []
            return [axis for axis, size in enumerate(shape) if shortest <= size <= length + MAX_LAG]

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
        # The first increment of a sum, as in `cumsum(concatenate([start, steps]))`.
        if (label := self.offset(known, name, None)) in [time[c.name][1] for c in carries if c.shape[0] > 1]:
            return label
        first, next_state, terms, _ = self.alone(name, None)
        in_timed_terms = [(compact(x) != NONE) & (compact(known.terms[term]) != NONE) for term, x in terms.items()]
        is_in_a_step = any(map(np.any, [*(compact(x) != NONE for x in next_state.values()), *in_timed_terms]))
        return NONE if any((compact(x) == 0).any() for x in first.values()) and not is_in_a_step else None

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


def find_layout(model: CutModel, local_sites: Collection[str], known_globals: Collection[str]) -> Layout:
    """`known_globals` stay global, as a site that only happens to have the shape of a time series must."""
    finder, sites = _Finder(model, known_globals), model.metadata.sites
    time = finder.find_time()
    paths = [name for name in model.latents if name in time]
    if not paths:
        feeding = ", ".join(f"'{name}'" for name in model.latents if finder.states([name]))
        raise ModelError(
            f"No latent chain was found: none of {feeding} has an axis whose entries each enter one step, in order. "
            "Give each sum its own site of innovations, or write the recursion as one `jax.lax.scan` and keep any "
            "lags in its carry."
        )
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
