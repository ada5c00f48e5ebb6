"""The dependence analysis of a model whose recursions over time are cut."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from numpyro_vkf.densities import own_log_density
from numpyro_vkf.families import Family
from numpyro_vkf.frontend.tracing import TracedModel
from numpyro_vkf.program.degrees import Degree
from numpyro_vkf.program.dependence import Analysis, Using
from numpyro_vkf.program.labels import TIED, Dependence, broadcast, compact, join
from numpyro_vkf.program.program import Interpreter
from numpyro_vkf.runtime.eager import is_on_host
from numpyro_vkf.ssm import KEY


class Reached(NamedTuple):
    """Something about each output of the cut model, by carry or site name."""

    first: dict[str, Any]  # the carries' first states
    next_state: dict[str, Any]
    terms: dict[str, Any]
    deterministic: dict[str, Any]


class CutModel:
    """Its inputs are the latent sites and each carry's previous states. Only dependence is followed through it."""

    def __init__(self, traced: TracedModel) -> None:
        program, self.metadata = traced.program, traced.metadata
        self.carries = {carry.name: carry for carry in traced.time_carries()}
        self.latents = list(program.shapes.unconstrained)
        self.families = traced.families(self.latents)
        types = {name: carry.history for name, carry in self.carries.items()}
        self.shapes = {name: like.shape for name, like in (program.shapes.unconstrained | types).items()}
        deterministic = [
            name
            for name in self.metadata.named("deterministic")
            if isinstance(like := program.shapes.values[name], jax.ShapeDtypeStruct)
            and like.dtype.kind == "f"
            and KEY not in program.sources.values[name]
        ]

        def run(given: dict[str, Any]) -> tuple[Reached, dict[str, list]]:
            interpreter = Interpreter(program, {name: given[name] for name in self.carries}, unrolls_scans=True)
            out = interpreter.outputs(given, lambda out: out._replace(corrections={}))
            deciding = {name: out.deciding(name) for name in out.densities}
            for name in self.families:
                deciding[name] += own_log_density(out.densities[name], name in self.latents)
            terms = {name: jax.tree.leaves(density) for name, density in out.densities.items()}
            values = {name: out.values[name] for name in deterministic + self.latents}
            return Reached(*interpreter.cut, terms, values), deciding

        self.analysis = Analysis(run, traced.input_shapes | types)
        self._output_shapes = self.analysis.graph.output_shapes[0]

    def degrees(self, degrees: Mapping[str, Degree]) -> tuple[Reached, dict[str, Degree]]:
        """For inputs of these degrees: each output's array of degrees, and the highest in each site's density.

        A term has a list, with an array for each leaf of its `Density`.
        """
        inputs = {name: Dependence.of(np.zeros((1,) * len(self.shapes[name])), x) for name, x in degrees.items()}
        outputs = self.analysis(inputs)
        found, deciding = jax.tree.map(lambda x: x.degree, outputs, is_leaf=lambda x: isinstance(x, Dependence))
        return found, {name: Degree(max(x.max() for x in arrays)) for name, arrays in deciding.items()}

    def follow(self, labels: Mapping[str, Any], using: Using) -> Reached:
        """The one label that reaches each element of each output, or `NONE` or `TIED`."""
        found = self.analysis({name: Dependence.of(x) for name, x in labels.items()}, using)[0]

        def whole(kind: str) -> dict[str, Any]:
            shapes = getattr(self._output_shapes, kind)
            return {name: broadcast(x.label, shapes[name].shape) for name, x in getattr(found, kind).items()}

        terms = {name: _term_label(family, found.terms[name]) for name, family in self.families.items()}
        deterministic = {name: x for name, x in whole("deterministic").items() if name not in self.latents}
        return Reached(whole("first"), whole("next_state"), terms, deterministic)

    def label(self, labels: Mapping[str, Any], closer_looks: Iterable[Using] = (Using.ZEROS,)) -> Reached:
        """`follow`, which looks at the data only for the outputs that would be tied without them."""
        found = self.follow(labels, Using.INDICES)
        for using in closer_looks:
            is_tied = jax.tree.map(lambda x: is_on_host(x) and bool((compact(x) == TIED).any()), found)
            if any(jax.tree.leaves(is_tied)):
                closer = self.follow(labels, using)
                found = jax.tree.map(lambda tied, new, old: new if tied else old, is_tied, closer, found)
        return found


def _term_label(family: Family, leaves: list[Dependence]) -> Any:
    parts = []
    for leaf in family.leaves:
        event_axes = tuple(range(-len(leaf.event_shape), 0))
        parts.append(Dependence(*(x.max(event_axes) for x in leaves[leaf.position])))
    return broadcast(join(*parts).label, family.shape)
