"""Finds the structure of a traced model, and builds its `StateSpaceModel`."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from numpyro_vkf.errors import ModelError
from numpyro_vkf.frontend import refusals
from numpyro_vkf.frontend.assembly import assemble
from numpyro_vkf.frontend.cut_model import CutModel
from numpyro_vkf.frontend.layout import Layout, find_layout
from numpyro_vkf.frontend.linearity import Linearity, find_linearity
from numpyro_vkf.frontend.metadata import SiteMetadata
from numpyro_vkf.frontend.placement import Placement, find_placement
from numpyro_vkf.frontend.tracing import TracedModel
from numpyro_vkf.program.dependence import Using
from numpyro_vkf.program.labels import NONE, compact
from numpyro_vkf.ssm import StateSpaceModel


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
        return range(before, self.ssm.shape[0] - after)

    def observed_components(self) -> Any:
        """(d,): the components of the pair that some observed site depends on."""
        size = self.ssm.shape[2]

        def is_observed(component: int) -> Any:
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
    return list(layout.roles) == model.latents and layout.named(None) == states


def _lay_out(
    traced: TracedModel, model: CutModel, local_sites: Collection[str], hints: Hints, earlier: Sequence[Layout]
) -> tuple[Layout, Placement]:
    """Where indices or zeros decide the layout and are tracers or shards, it is taken from `earlier` data."""
    known = next((layout for layout in earlier if _suits(layout, model)), None)
    try:
        layout = find_layout(model, local_sites, hints.globals_)
        refusals.check_dependence(traced, layout)
        placement = find_placement(model, layout, may_trace=False)
        if known is None or not model.analysis.has_skipped_data:
            return layout, placement
    except ModelError as error:
        if not model.analysis.has_skipped_data:
            raise
        if known is None:
            raise ModelError(
                "This model's structure depends on data that are tracers or sharded, so AutoVKF must see real data "
                "first. Call `svi.init` or the guide's method once outside `jax.jit`, on data that lie on one device. "
                f"Without them: {error}"
            ) from error
    refusals.check_dependence(traced, known)
    return known, find_placement(model, known, may_trace=True)


def parse(traced: TracedModel, local_sites: Collection[str], hints: Hints, earlier: Sequence[Layout]) -> ParsedModel:
    """Raises a `ModelError` for a model that cannot be served. Its data are not checked, and nothing is compiled."""
    refusals.check_sites(traced, local_sites)
    refusals.check_derivatives(traced, traced.initial.shapes, ["while", "pure_callback"])
    model = CutModel(traced)
    layout, placement = _lay_out(traced, model, local_sites, hints, earlier)
    refusals.check_scales(traced.metadata, layout, placement)
    linearity = find_linearity(traced, model, layout, placement, hints.linear_params)
    ssm = assemble(traced, layout, placement, linearity)
    refusals.check_sizes(ssm, layout, traced.metadata)
    return ParsedModel(ssm, traced.metadata, layout, placement, linearity, model)
