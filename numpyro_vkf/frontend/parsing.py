"""Finds the structure of a traced model, and builds its `StateSpaceModel`."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import numpy as np

from numpyro_vkf.errors import ModelError
from numpyro_vkf.frontend import refusals
from numpyro_vkf.frontend.assembly import assemble
from numpyro_vkf.frontend.cut_model import CutModel
from numpyro_vkf.frontend.labels import Tie
from numpyro_vkf.frontend.layout import Layout, find_layout, grid_sizes
from numpyro_vkf.frontend.limits import MAX_LAG, MAX_STATE
from numpyro_vkf.frontend.linearity import Linearity, find_linearity
from numpyro_vkf.frontend.metadata import SiteMetadata
from numpyro_vkf.frontend.placement import Placement, find_placement
from numpyro_vkf.frontend.regimes import find_regimes, thresholded_sites
from numpyro_vkf.frontend.tracing import TracedModel
from numpyro_vkf.program.dependence import Using
from numpyro_vkf.program.labels import NONE, compact
from numpyro_vkf.ssm import StateSpaceModel

Found = tuple[CutModel, Layout, Placement]


class Hints(NamedTuple):
    """What training fixed, and other data must not change."""

    globals_: tuple[str, ...] = ()
    linear_params: tuple[str, ...] = ()


class ParsedModel(NamedTuple):
    """A state-space model, with all that relates it to the NumPyro model's sites."""

    ssm: StateSpaceModel
    metadata: SiteMetadata
    layout: Layout
    placement: Placement
    linearity: Linearity
    cut_model: CutModel

    @property
    def roles(self) -> dict[str, str]:
        """Of every latent site, the predicted ones too, in the model's order."""
        paths, sources = self.layout.named("path"), self.ssm.program.sources.values

        def of_predicted(name: str) -> str:
            return "global" if sources[name].isdisjoint(paths) and not self.metadata.sites[name].is_scanned else "path"

        return {name: self.layout.roles.get(name) or of_predicted(name) for name in self.metadata.named("latent")}

    @property
    def global_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the global sites' unconstrained values."""
        return {name: self.ssm.program.shapes.unconstrained[name].shape for name in self.layout.named("global")}

    @property
    def series_shape(self) -> tuple[int, ...]:
        return tuple(self.metadata.plates[plate] for plate in self.layout.series_plates)

    @property
    def observed_times(self) -> range:
        before, after = self.placement.unobserved
        return range(before, self.ssm.grid[0] - after)

    def observed_components(self) -> Any:
        """(d,): the components of the pair that some observed site depends on. All the lags count as such."""
        size = self.ssm.shape[2]

        def is_observed(component: int) -> Any:
            if any(component in range(size)[register.components] for register in self.ssm.registers):
                return True
            marked = np.broadcast_to(np.where(np.arange(size) == component, 0, NONE), self.ssm.shape)
            labels = {part.name: part.read(marked) for part in self.ssm.latents + self.ssm.carries}
            reached = self.cut_model.follow(labels, Using.EVERYTHING).terms
            return sum((compact(reached[name]) != NONE).any() for name in self.ssm.observed_terms) > 0

        return jax.numpy.array([is_observed(component) for component in range(size)])

    def like(self, traced: TracedModel) -> "ParsedModel":
        """The same structure on other data, with no analysis, for a model whose terms all lie on regular grids."""
        ssm = assemble(traced, self.layout, self.placement, self.linearity)
        return self._replace(ssm=ssm, metadata=traced.metadata)


def _suits(layout: Layout, model: CutModel) -> bool:
    """Whether `layout` is for a model with the same inputs."""
    states = [name for name, carry in model.carries.items() if not carry.sources.isdisjoint(layout.axes)]
    return list(layout.roles) == model.latents and (layout.is_dense or layout.named(None) == states)


def _placed(model: CutModel, layout: Layout, *, may_trace: bool) -> Found:
    if layout.order is not None:
        return find_regimes(model.traced)
    refusals.check_dependence(model.traced, layout)
    model = CutModel(model.traced, []) if layout.is_dense and model.carries else model
    return model, *find_placement(model, layout, may_trace=may_trace)


def _find(model: CutModel, local_sites: Collection[str], globals_: Collection[str], slack: int = MAX_LAG) -> Found:
    """The first of these that the model allows: steps that read short windows, and then a dense path."""
    layout, tie = find_layout(model, local_sites, globals_, slack), None
    while True:
        if layout.is_dense:
            refusals.check_dense_size(model, layout, tie)
        try:
            return _placed(model, layout, may_trace=False)
        except Tie as found:
            tie = found
        if tie.over_time:
            layout = layout.dense()
        elif tying := [name for name in layout.named("series") if name not in local_sites]:
            globals_ = [*globals_, *tying]
            layout = find_layout(model, local_sites, globals_, slack)
        else:
            layout = layout.dense(as_one_series=True)


def _with_paths_of_other_lengths(found: Found, local_sites: Collection[str], globals_: Collection[str]) -> Found:
    """A path that a window reads from before the first observation is longer than one that is read step by step."""
    model, layout, _ = found
    length = grid_sizes(layout, model.shapes)[0]
    slack, others = min(MAX_STATE, length // 2), set(layout.named("global")) - set(globals_)
    if slack > MAX_LAG and any(abs(size - length) <= slack for name in others for size in model.shapes[name]):
        with suppress(ModelError):
            wider = _find(CutModel(model.traced, model.traced.time_carries(slack)), local_sites, globals_, slack)
            if wider[1].lags and set(wider[1].named("path")) > set(layout.named("path")):
                return wider
    return found


def _lay_out(traced: TracedModel, local_sites: Collection[str], hints: Hints, earlier: Sequence[Layout]) -> Found:
    """Where indices or zeros decide the layout and are tracers or shards, it is taken from `earlier` data."""
    model = CutModel(traced, traced.time_carries())
    known, cause = next((layout for layout in earlier if _suits(layout, model)), None), "a density ties steps together."
    try:
        found = _with_paths_of_other_lengths(_find(model, local_sites, hints.globals_), local_sites, hints.globals_)
        if not model.analysis.has_skipped_data or (known is None and not (found[1].is_dense or found[1].lags)):
            return found
    except ModelError as error:
        if not model.analysis.has_skipped_data:
            raise
        cause = str(error)
    try:
        if known is not None:
            return _placed(model, known, may_trace=True)
    except Tie as tie:
        cause = f"{refusals.subject_of(tie, model)} ties together more than it did on the data seen before."
    raise ModelError(
        "This model's structure depends on data that are tracers or sharded, so AutoVKF must see real data first. Call "
        "`svi.init` or the guide's method once outside `jax.jit`, on data that lie on one device. "
        f"Without them: {cause}"
    )


def parse(traced: TracedModel, local_sites: Collection[str], hints: Hints, earlier: Sequence[Layout]) -> ParsedModel:
    """Raises a `ModelError` for a model that cannot be served. Its data are not checked, and nothing is compiled."""
    metadata = traced.metadata
    refusals.check_sites(traced, local_sites)
    refusals.check_derivatives(traced)
    has_regimes = any(metadata.sites[name].is_discrete for name in traced.program.shapes.unconstrained)
    model, layout, placement = find_regimes(traced) if has_regimes else _lay_out(traced, local_sites, hints, earlier)
    refusals.check_scales(metadata, layout, placement)
    if layout.order is None:
        linearity = find_linearity(traced, model, layout, placement, hints.linear_params)
    else:
        linearity = Linearity((), True, frozenset(), frozenset(), frozenset(), thresholded_sites(model))
    ssm = assemble(traced, layout, placement, linearity)
    refusals.check_sizes(ssm, layout, local_sites)
    return ParsedModel(ssm, metadata, layout, placement, linearity, model)
