"""Works out each site's role, and which axes run over time and over series.

No axis is chosen by its size. An array's axis is time if, label for label, it follows the steps that it affects.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from numpyro_vkf.errors import ModelError
from numpyro_vkf.grid import Axes
from numpyro_vkf.reading.influence import NONE, Probe, Reach, spread
from numpyro_vkf.reading.labels import (
    MAX_LAG,
    along,
    first_tied,
    input_labels,
    label_outputs,
    matching_axis,
    regular_axes,
    rows_spanned,
)
from numpyro_vkf.reading.program import Carry
from numpyro_vkf.reading.survey import KEY, Survey

_HEADROOM = 16  # keeps time labels positive while chains are still being aligned


Placed = dict[str, tuple[int, int]]  # name -> (axis, label of its first index)


class Layout(NamedTuple):
    """What reading a model found. It holds no sizes, so it also serves data that arrive as tracers."""

    roles: dict[str, str]
    axes: dict[str, Axes]  # of the sites that are not global, and of the carries that depend on them
    term_axes: dict[str, Axes | None]  # None where the elements lie on no regular grid
    value_axes: dict[str, Axes]  # of the deterministic sites that follow from one step's pair
    series_plates: tuple[str, ...]
    entry_rows: dict[str, int]  # by carry: the row whose pair gives its first state
    unobserved_rows: tuple[int, int]  # before and after the observations
    coefficients: tuple[str, ...] = ()  # the per-series sites that are more than shifts


def chain_carries(survey: Survey, carries: Iterable[Carry], shapes: Mapping[str, Any]) -> list[Carry]:
    """The carries that may run over time: those about as long as the longest chain."""
    latent = set(survey.named("latent"))
    carries = [carry for carry in carries if carry.sources & latent and KEY not in carry.sources]
    lengths = [shapes[name].shape[axis] for name, axis in _declared_chains(survey).items()]
    length = max(lengths or [carry.shape[0] for carry in carries], default=None)
    if length is None:
        raise no_chain(survey)
    return [carry for carry in carries if abs(carry.shape[0] - length) <= MAX_LAG and carry.is_float]


def _declared_chains(survey: Survey) -> dict[str, int]:
    sites = {name: survey.sites[name] for name in survey.named("latent") if name not in survey.predicted}
    return {name: site.time_axis for name, site in sites.items() if site.time_axis is not None}


def no_chain(survey: Survey) -> ModelError:
    names = survey.named("latent")
    shown = ", ".join(f"'{name}'" for name in names[:4]) + (", ..." if len(names) > 4 else "")
    if not survey.named("observed") or any(survey.sites[name].time_axis is not None for name in survey.predicted):
        return ModelError(
            f"No observed site depends on a chain of the latent sites ({shown}), so its posterior would be its prior. "
            "Pass the observations: a guide that is fresh or loaded holds none. To predict, give the draws of "
            "`sample_posterior` to `Predictive`. To sample the prior, use `Predictive` with no guide."
        )
    return ModelError(
        f"No latent chain was found among the model's latent sites ({shown}). A Python loop with one site per step "
        "cannot be read. Write the chain with `numpyro.contrib.control_flow.scan`, as in "
        "`scan(lambda z, y: (sample('z', Normal(z, scale)), None), z0, ys)`, with `GaussianRandomWalk` or "
        "`GaussianStateSpace`, or as innovations passed to `jnp.cumsum` or `jax.lax.scan`."
    )


class _Reader:
    def __init__(self, probe: Probe, survey: Survey, carries: list[Carry], globals_: Iterable[str]) -> None:
        self.probe, self.survey, self.carries = probe, survey, {carry.name: carry for carry in carries}
        self.shapes = {name: value.shape for name, value in probe.point.items()}
        self.globals = set(globals_)

    def labels(self, placed: Placed) -> dict[str, Any]:
        return {
            name: along(shape, *placed[name]) if name in placed else np.full(shape, NONE, np.int32)
            for name, shape in self.shapes.items()
        }

    def spread(self, labels: dict[str, Any], label_first_states: bool = False) -> tuple[Reach, dict[str, Any]]:
        first = {name: labels[name][0] for name in self.carries}
        if not label_first_states:
            first = {name: np.full_like(label, NONE) for name, label in first.items()}
        return jax.device_get(spread(self.probe, labels, first))

    def grow(self, placed: Placed, candidates: Any, over_series: bool) -> None:
        """Add to `placed` every array that lines up with those in it."""
        while True:
            forward, backward = self.spread(self.labels(placed), over_series)
            size = len(placed)
            for name in self.shapes.keys() - placed.keys() - self.globals:
                for labels in [forward.following.get(name), backward[name]]:
                    found = None if labels is None else matching_axis(labels, candidates(name))
                    if found and not (over_series and found[1]):
                        placed.setdefault(name, found)
            if len(placed) == size:
                return

    def find_time(self) -> Placed:
        declared = _declared_chains(self.survey)
        anchors = declared | dict.fromkeys(self.carries, 0)
        length = max(self.shapes[name][axis] for name, axis in (declared or anchors).items())

        def candidates(name: str) -> list[int]:
            shape, shortest = self.shapes[name], max(length - MAX_LAG, min(length, 2))
            if name in anchors:
                return [anchors[name]] if shape[anchors[name]] >= length - MAX_LAG else []
            return [axis for axis, size in enumerate(shape) if shortest <= size <= length + MAX_LAG]

        placed: Placed = {}
        for name, axis in sorted(anchors.items(), key=lambda item: -self.shapes[item[0]][item[1]]):
            if name not in placed and candidates(name):  # a chain that nothing ties to the others ends with them
                placed[name] = (axis, _HEADROOM + length - self.shapes[name][axis])
                self.grow(placed, candidates, over_series=False)
        return placed

    def is_initial(self, name: str, time: Placed) -> bool:
        """Whether the site sets a first state, and shares no density or later state with a step."""
        if not any(name in carry.sources for carry in self.carries.values()):
            return False
        before = self.spread(self.labels(time))[0]
        after = self.spread(self.labels(time) | {name: np.zeros(self.shapes[name], np.int32)})[0]
        return (
            any((label == 0).any() for label in after.first.values())
            and all((after.following[key] == label).all() for key, label in before.following.items())
            and all((after.terms[key] == label)[label != NONE].all() for key, label in before.terms.items())
        )

    def first_increments(self, time: Placed) -> dict[str, int]:
        """Sites that enter only the first step of a sum, as in `cumsum(concatenate([start, steps]))`, and that step."""
        backward, found = self.spread(self.labels(time))[1], {}
        for name, carry in self.carries.items():
            for site in carry.sources & backward.keys() - time.keys() if carry.shape[0] > 1 else ():
                if (backward[site] == time[name][1]).all():
                    found[site] = time[name][1]
        return found

    def states(self, sites: Iterable[str]) -> list[str]:
        return [name for name, carry in self.carries.items() if carry.sources & set(sites)]

    def find_series(self, plate: str, time: Placed, paths: list[str]) -> Placed | None:
        """The axes that follow `plate`, if its members are independent of each other."""
        sites = self.survey.sites
        members = [name for name in self.probe.latents if plate in sites[name].plates]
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
        if not any(name in paths for name in members):  # the chain may broadcast over a plate that it is not in
            is_batch_axis = (placed[n][0] < len(self.shapes[n]) - sites[n].event_dim for n in paths if n in placed)
            if self.globals & set(members) or not placed.keys() >= set(paths) or not all(is_batch_axis):
                return None
        forward = self.spread(labels := self.labels(placed))[0]
        return None if first_tied(forward, labels, self.states(paths)) else placed


def find_layout(
    probe: Probe, survey: Survey, carries: list[Carry], local_sites: Iterable[str], known_globals: Iterable[str]
) -> tuple[Layout, Reach, list[Reach]]:
    """The layout, and the step and the series that each output belongs to."""
    reader = _Reader(probe, survey, carries, known_globals)
    time = reader.find_time()
    paths = [name for name in probe.latents if name in time]
    if not paths:
        feeding = ", ".join(f"'{name}'" for name in probe.latents if any(name in carry.sources for carry in carries))
        raise ModelError(
            f"No latent chain was found: none of {feeding} has an axis whose entries each enter one step, in order. "
            "Give each sum its own site of innovations, or write the recursion as one `jax.lax.scan` and keep any "
            "lags in its carry."
        )
    others = [name for name in probe.latents if name not in time and name not in reader.globals]
    found = {plate: None for name in paths + others for plate in survey.sites[name].plates}
    series = {plate: placed for plate in found if (placed := reader.find_series(plate, time, paths)) is not None}

    roles = dict.fromkeys(probe.latents, "global") | dict.fromkeys(paths, "path")
    increments = reader.first_increments(time)
    for name in others:
        has_every_axis = all(name in placed for placed in series.values())
        if has_every_axis and (name in increments or reader.is_initial(name, time)):
            roles[name] = "initial"
        elif name in local_sites or (series and series.keys() <= survey.sites[name].plates.keys()):
            roles[name] = "series"
            for plate, placed in series.items():
                if plate not in survey.sites[name].plates:
                    raise ModelError(f"Site '{name}' is in local_sites, but not in the series' plate '{plate}'.")
                placed[name] = (survey.sites[name].plates[plate], 0)

    local = [name for name, role in roles.items() if role != "global"]
    states = reader.states(local)
    start = min(time[name][1] for name in paths + states) - 1
    axes = {}
    for name in local + states:
        series_axes = tuple(placed[name][0] for placed in series.values() if name in placed)
        axis, label = time.get(name, (None, increments.get(name, start) if roles.get(name) == "initial" else start))
        axes[name] = Axes(axis, label - start, series_axes)

    steps, members = label_outputs(probe, axes, roles, len(series))
    entry_rows = {name: int(steps.first[name].max(initial=0)) for name in states}
    _refuse_ties(reader, axes, roles, entry_rows, steps, members)
    counts = [reader.shapes[paths[0]][axis] for axis in axes[paths[0]].series]
    length = max(axes[name].first_step + reader.shapes[name][time[name][0]] for name in paths + states)

    def axes_of(name: str, kind: str) -> Axes | None:
        labels = [getattr(reach, kind)[name] for reach in (steps, *members)]
        return regular_axes(labels, length, counts, survey.sites[name].is_scanned)

    term_axes = {name: axes_of(name, "terms") for name in steps.terms}
    value_axes = {name: a for name in steps.deterministic if (a := axes_of(name, "deterministic"))}
    observed = {name: (steps.terms[name], term_axes[name]) for name in survey.named("observed") if name in term_axes}
    rows = [rows_spanned(labels, placed, length) for labels, placed in observed.values() if (labels != NONE).any()]
    unobserved = min((r.start for r in rows), default=1), length - max((r.stop for r in rows), default=length)
    return Layout(roles, axes, term_axes, value_axes, tuple(series), entry_rows, unobserved), steps, members


def _refuse_ties(
    reader: _Reader,
    axes: dict[str, Axes],
    roles: dict[str, str],
    states: dict[str, int],
    steps: Reach,
    members: list[Reach],
) -> None:
    def describe(name: str) -> str:
        if name not in reader.carries:
            return f"Site '{name}'"
        return "The state built from " + ", ".join(
            f"'{site}'" for site in sorted(reader.carries[name].sources & set(axes))
        )

    late_starts = [
        name
        for name, row in states.items()
        if row not in (0, axes[name].first_step - 1) or not np.isin(steps.first[name], (NONE, row)).all()
    ]
    labels = input_labels(reader.probe, axes, roles, None)
    if tied := first_tied(steps, labels, states) or next(iter(late_starts), None):
        raise ModelError(
            f"{describe(tied)} ties together the states of different steps, as a convolution, a difference or a sum "
            "over time does. Each density may depend on one step only. Keep the lags that it needs in the scan's "
            "carry, and compute it in the body or from that step's outputs."
        )
    for plate, reach in enumerate(members):
        if tied := first_tied(reach, input_labels(reader.probe, axes, roles, plate), states):
            raise ModelError(
                f"{describe(tied)} ties different series together through their per-series sites. Declare those "
                "sites outside the plate, with `.expand([n]).to_event(1)`, to infer them as globals."
            )
