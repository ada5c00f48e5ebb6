"""Finds the structure of a traced model, and builds its `Chain`."""

import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_vkf.compiling import jit_once
from numpyro_vkf.errors import ModelError
from numpyro_vkf.reading import refusals
from numpyro_vkf.reading.assembly import build_chain
from numpyro_vkf.reading.curvature import classify
from numpyro_vkf.reading.influence import Probe
from numpyro_vkf.reading.labels import label_outputs
from numpyro_vkf.reading.layout import Layout, chain_carries, find_layout
from numpyro_vkf.reading.program import Carry, Program, indexed_by, trace
from numpyro_vkf.reading.scrambling import nudged
from numpyro_vkf.reading.sites import run_model
from numpyro_vkf.reading.survey import KEY, Survey
from numpyro_vkf.reading.traced_chain import TracedChain
from numpyro_vkf.reading.tracing import TracedModel


class Reading(NamedTuple):
    chain: TracedChain
    layout: Layout
    survey: Survey
    roles: dict[str, str]  # of every latent site, in the model's order
    start: dict[str, Any]  # the global sites and coefficients, unconstrained, and the model's params

    @property
    def series_shape(self) -> tuple[int, ...]:
        return tuple(self.survey.plates[plate] for plate in self.layout.series_plates)

    @property
    def global_names(self) -> list[str]:
        return [name for name, role in self.layout.roles.items() if role == "global"]

    @property
    def observed_rows(self) -> range:
        before, after = self.layout.unobserved_rows
        return range(before, self.chain.shape[0] - after)

    def constrained(self, globals_: dict[str, Any]) -> dict[str, Any]:
        """Unconstrained global sites, as the model sees them."""
        return _values_of(self.chain, self.start | globals_)

    def observations(self) -> dict[str, np.ndarray]:
        """The data of each observed site, with NaN where they are masked."""
        names, chain = self.survey.named("observed"), self.chain
        inputs = chain.inputs(self.start, jnp.zeros(chain.shape))
        pairs = chain.program.run(inputs, lambda out: {name: (out.values[name], out.masks[name]) for name in names})
        return {
            name: np.asarray(value) if mask.all() else np.where(mask, value, np.nan)
            for name, (value, mask) in pairs.items()
            if value.size  # a `numpyro.factor` has none
        }


@jit_once
def _values_of(chain: TracedChain, globals_: dict[str, Any]) -> dict[str, Any]:
    inputs = chain.inputs(globals_, jnp.zeros(chain.shape))
    return chain.program.run(inputs, lambda outputs: {name: outputs.values[name] for name in globals_})


@jit_once
def _starting_values(start: Program) -> dict[str, Any]:
    return start.run({}, lambda outputs: outputs) | {KEY: jnp.zeros(2, jnp.uint32)}


def prior_centres(traced: TracedModel, names: Collection[str]) -> dict[str, Any]:
    """Unconstrained, whatever `init_loc_fn` says."""
    centres = _starting_values(trace(lambda _: run_model(traced.model, {}, traced.survey).unconstrained, {}))
    return {name: centres[name] for name in names}


@jit_once
def _move_off_centre(probe: Probe) -> Probe:
    histories = probe.program.histories(probe.fixed | probe.latents, list(probe.previous))
    params = {name: value for name, value in probe.fixed.items() if name != KEY}
    point = jax.tree.map(lambda x: jnp.nan_to_num(x, posinf=1.0, neginf=-1.0), (probe.latents, histories, params))
    latents, previous, params = nudged(point, 2)
    return dataclasses.replace(probe, latents=latents, previous=previous, fixed=probe.fixed | params)


def _probe(traced: TracedModel, start: dict[str, Any], carries: list[Carry]) -> Probe:
    survey, graph = traced.survey, traced.program.graph
    deterministic = [
        name
        for name in survey.named("deterministic")
        if isinstance(shape := graph.output_shapes.values[name], jax.ShapeDtypeStruct)
        and shape.dtype.kind == "f"
        and KEY not in graph.output_sources.values[name]
    ]
    latents = {name: start[name] for name in graph.output_shapes.unconstrained}
    fixed = {name: value for name, value in start.items() if name not in latents}
    families = tuple(traced.families(latents).items())
    previous: dict[str, Any] = dict.fromkeys((carry.name for carry in carries), 0.0)
    return _move_off_centre(Probe(traced.program, fixed, latents, previous, families, tuple(deterministic)))


def _loosened(layout: Layout, traced: TracedModel) -> Layout:
    """`layout` for other data, which may say which step an observation outside a scan belongs to."""
    indexed = {indexed_by(name) for name, role in layout.roles.items() if role != "global"}
    sources = traced.program.graph.output_sources.densities
    outside = [name for name in traced.survey.named("observed") if not traced.survey.sites[name].is_scanned]
    loose = [name for name in outside if any(indexed & leaf for leaf in jax.tree.leaves(sources[name]))]
    return layout._replace(term_axes=layout.term_axes | dict.fromkeys(layout.term_axes.keys() & set(loose)))


def read_chain(
    traced: TracedModel,
    local_sites: Collection[str],
    known_globals: Collection[str],
    known_coefficients: Collection[str],
    earlier: Reading | None,
    *,
    is_made_up: bool = False,
) -> Reading:
    """Known globals and coefficients stay so. Tracers and shards take the layout of an `earlier` reading.

    Data that are made up, to find the model's structure, are not checked.
    """
    survey, graph = traced.survey, traced.program.graph
    refusals.check_sites(survey, local_sites)
    start = _starting_values(traced.start)
    latents = {name: start[name] for name in survey.named("latent") if name not in survey.predicted}
    carries = chain_carries(survey, graph.carries, latents)
    if traced.is_concrete and not is_made_up:
        refusals.check_data(traced.program, start, survey)
    if traced.is_local:
        probe = _probe(traced, start, carries)
        layout, steps, members = find_layout(probe, survey, carries, local_sites, known_globals)
        known = [name for name in known_coefficients if layout.roles.get(name) == "series"]
        layout, labels = layout._replace(coefficients=tuple(known)), [steps, *members]
    elif earlier is None:
        raise ModelError(
            "AutoVKF must see real data before it is given tracers. Call `svi.init`, `svi.run` or the guide's method "
            "once outside `jax.jit`, or close over the data instead of passing them to the jitted function."
        )
    else:
        layout, labels = _loosened(earlier.layout, traced), []
        if None in layout.term_axes.values():
            steps, members = label_outputs(
                _probe(traced, start, carries), layout.axes, layout.roles, len(layout.series_plates)
            )
            labels = [steps, *members]

    refusals.check_scales(survey, layout)
    while True:
        given = [name for name in latents if layout.roles[name] == "global" or name in layout.coefficients]
        globals_ = {name: start[name] for name in given + survey.named("param")}
        chain = build_chain(traced, layout, globals_, labels)
        refusals.check_structure(chain, layout, survey, graph, globals_)
        if earlier is not None and not traced.is_local:
            chain = _with_curvature_of(chain, earlier.chain)
            break
        chain, more = classify(chain, {name: (probe.fixed | probe.latents)[name] for name in globals_}, layout.roles)
        if not more:
            break
        layout = layout._replace(coefficients=(*layout.coefficients, *more))
    if traced.is_concrete and not is_made_up:
        refusals.check_masks(chain, globals_, survey)
    return Reading(chain, layout, survey, _all_roles(traced, layout), globals_)


def read_like(traced: TracedModel, earlier: Reading) -> Reading:
    """Read other data with no probing, for a model whose terms all lie on regular grids."""
    chain = _with_curvature_of(build_chain(traced, earlier.layout, earlier.start, []), earlier.chain)
    return earlier._replace(chain=chain, survey=traced.survey)


def _all_roles(traced: TracedModel, layout: Layout) -> dict[str, str]:
    paths = {name for name, role in layout.roles.items() if role == "path"}

    def role_of_predicted(name: str) -> str:
        follows_the_path = traced.program.graph.output_sources.values[name] & paths
        return "path" if follows_the_path or traced.survey.sites[name].is_scanned else "global"

    return {name: layout.roles.get(name) or role_of_predicted(name) for name in traced.survey.named("latent")}


def _with_curvature_of(chain: TracedChain, earlier: TracedChain) -> TracedChain:
    terms = {
        n: dataclasses.replace(earlier.terms[n], placement=t.placement, family=t.family) for n, t in chain.terms.items()
    }
    is_affine = {site.name: site.is_affine for site in earlier.step_sites}
    step_sites = tuple(s._replace(is_affine=is_affine[s.name]) for s in chain.step_sites if s.name in is_affine)
    structure = chain.structure._replace(has_affine_transition=earlier.has_affine_transition, step_sites=step_sites)
    return dataclasses.replace(chain, terms=terms, structure=structure)
