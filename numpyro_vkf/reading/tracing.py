"""Traces a model on its arguments. This is quick, and shows its sites and whether its data are new."""

import hashlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_vkf.eager import is_concrete, is_spread
from numpyro_vkf.reading import refusals
from numpyro_vkf.reading.coordinates import Coordinates, describe
from numpyro_vkf.reading.program import Program, trace
from numpyro_vkf.reading.sites import run_model
from numpyro_vkf.reading.survey import INDICES, KEY, Survey


@dataclass
class TracedModel:
    """A model bound to its arguments."""

    model: Callable[[], Any]
    survey: Survey
    start: Program  # no inputs; gives a starting value for every input of `program`
    program: Program

    @property
    def is_concrete(self) -> bool:
        return is_concrete(self.program)

    @property
    def is_local(self) -> bool:
        """Whether the data can be looked at on this host, with no gathering."""
        return self.is_concrete and not is_spread(self.program)

    @property
    def is_sample(self) -> bool:
        """Whether the model picks some of its data's series by index."""
        return bool(self.survey.indices.keys() & self.survey.subsampled.keys())

    @cached_property
    def digest(self) -> str:
        """Equal for equal models on equal data. Sharded arrays must be the same objects."""
        digest = hashlib.sha256(self.program.graph.fingerprint.encode())
        for constant in self.program.constants:
            digest.update(str(id(constant)).encode() if is_spread(constant) else np.asarray(constant).tobytes())
        return digest.hexdigest()

    def open_plates(self) -> dict[str, tuple[int, int]]:
        """The subsampled plates whose members are yet to be chosen. A model that is handed a batch ignores them."""
        plates = {name: sizes for name, sizes in self.survey.subsampled.items() if name not in self.survey.indices}
        if not plates:
            return {}

        def densities(given: dict[str, Any]) -> Any:
            return run_model(self.model, {INDICES: {**self.survey.indices, **given}}, self.survey).densities

        sources = trace(densities, {name: np.arange(count) for name, (_, count) in plates.items()}).graph.output_sources
        return {name: sizes for name, sizes in plates.items() if any(name in s for s in jax.tree.leaves(sources))}

    def families(self, moving: Collection[str]) -> dict[str, Coordinates]:
        """The coordinates of every density that depends on a site in `moving`."""
        graph, families = self.program.graph, {}
        for name, shapes in graph.output_shapes.densities.items():
            moves = [
                not sources.isdisjoint(moving) for sources in jax.tree.leaves(graph.output_sources.densities[name])
            ]
            if any(moves) and (family := describe(shapes, moves, self.survey.sites[name].kind == "latent")).leaves:
                families[name] = family
        return families


def trace_model(model: Callable[[], Any], init_loc_fn: Callable | None, survey: Survey) -> TracedModel:
    """`survey` is new, and says how to run the model."""

    def starting_values(_: dict) -> dict[str, Any]:
        outputs = run_model(model, {}, survey, init_loc_fn)
        return outputs.unconstrained | {name: outputs.values[name] for name in survey.named("param")}

    def whole_model(start: Program) -> Program:
        inputs = start.graph.output_shapes | {KEY: jax.ShapeDtypeStruct((2,), jnp.uint32)}
        return trace(lambda given: run_model(model, given, survey), inputs)

    start = trace(starting_values, {})
    refusals.require_a_chain(survey, start)
    program = whole_model(start)

    # A latent site with no observed descendant, such as a forecast or `obs_mask`'s filler, follows its own prior.
    needed: set[str] = set()
    waiting = survey.named("observed")
    while waiting:
        parents = frozenset().union(*jax.tree.leaves(program.graph.output_sources.densities.get(waiting.pop())))
        waiting += parents - needed
        needed |= parents
    survey.predicted = frozenset(survey.named("latent")) - needed
    if survey.predicted:
        survey.carry_transforms.clear()
        start = trace(lambda _: starting_values(_), {})  # a new function, or JAX would reuse the first trace
        program = whole_model(start)
    return TracedModel(model, survey, start, program)
