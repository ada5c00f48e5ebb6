"""Traces a model on its arguments. This is quick, and shows its sites and whether its data are new."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_vkf.errors import ModelError
from numpyro_vkf.families import Family, describe
from numpyro_vkf.frontend.arguments import Arguments
from numpyro_vkf.frontend.limits import MAX_LAG
from numpyro_vkf.frontend.loops import with_stacks
from numpyro_vkf.frontend.metadata import INDICES, SiteMetadata
from numpyro_vkf.frontend.sites import run_model
from numpyro_vkf.frontend.summands import with_summands
from numpyro_vkf.outputs import KEY
from numpyro_vkf.program.program import Program, trace
from numpyro_vkf.program.sources import Carry, joined
from numpyro_vkf.runtime.eager import is_concrete

KEY_SHAPE = jax.ShapeDtypeStruct((2,), jnp.uint32)


@dataclass(frozen=True)
class TracedModel:
    """A model on its arguments."""

    function: Callable
    arguments: Arguments
    metadata: SiteMetadata
    initial: Program  # no inputs; gives an initial value for every input of `program` but the key
    program: Program

    @property
    def model(self) -> Callable[[], Any]:
        return self.arguments.bind(self.function)

    @property
    def is_concrete(self) -> bool:
        return is_concrete(self.program)

    @property
    def is_subsample(self) -> bool:
        """Whether the model picks some of its data's series by index."""
        return bool(self.metadata.indices.keys() & self.metadata.subsampled.keys())

    @property
    def input_shapes(self) -> dict[str, Any]:
        return self.initial.shapes | {KEY: KEY_SHAPE}

    @cached_property
    def digest(self) -> str | None:
        """Equal for equal models on equal data, and None for tracers."""
        if not is_concrete((self.program, self.initial)):
            return None
        metadata = self.metadata
        sites = metadata.sites, metadata.plates, metadata.subsampled, metadata.has_placeholders
        return f"{self.program.digest()} {self.initial.digest()} {sites}"

    def retrace(self, select: Callable[[Any], Any], inputs: dict[str, Any], /, **fixed: Any) -> Program:
        """A program from other `inputs` to part of the model's `Outputs`. Sites that are not given are at centres."""
        return trace(lambda given: select(run_model(self.model, given | fixed, self.metadata)), inputs)

    def open_plates(self) -> dict[str, tuple[int, int]]:
        """The subsampled plates whose members are yet to be chosen. A model that is handed a batch ignores them."""
        metadata = self.metadata
        plates = {name: sizes for name, sizes in metadata.subsampled.items() if name not in metadata.indices}
        if not plates:
            return {}

        def densities(given: dict[str, Any]) -> Any:
            return run_model(self.model, {INDICES: {**metadata.indices, **given}}, metadata).densities

        sources = joined(trace(densities, {name: np.arange(count) for name, (_, count) in plates.items()}).sources)
        return {name: sizes for name, sizes in plates.items() if name in sources}

    def time_carries(self, slack: int = MAX_LAG) -> list[Carry]:
        """The carries that may run over time: those within `slack` steps of the longest latent time series."""
        latent, shapes = set(self.metadata.named("latent")), self.initial.shapes
        carries = [c for c in self.program.reach.carries if c.sources & latent and KEY not in c.sources]
        lengths = [shapes[name].shape[axis] for name, axis in self.metadata.declared_series().items()]
        length = max(lengths or [carry.shape[0] for carry in carries], default=0)
        return [carry for carry in carries if abs(carry.shape[0] - length) <= slack and carry.is_float]

    @cached_property
    def _describe(self) -> Callable[[str, tuple[bool, ...]], Family]:
        shapes = self.program.shapes.densities

        def described(name: str, moves: tuple[bool, ...]) -> Family:
            try:
                return describe(shapes[name], moves, self.metadata.is_prior(name))
            except AttributeError as error:
                raise ModelError(
                    f"The distribution of site '{name}' loses an attribute when JAX rebuilds it ({error}). List its "
                    "arrays in the class's `pytree_data_fields`, and its other attributes in `pytree_aux_fields`."
                ) from error

        return cache(described)

    @property
    def terms(self) -> list[str]:
        """The densities that add up to the log joint, in the form that suits a path."""
        return self.metadata.terms(self.program.shapes.densities)

    def whole_families(self) -> dict[str, Family]:
        """For a model with no path, in which no factor is split: each density's, with no linear predictors."""
        metadata, sources = self.metadata, self.program.sources.densities
        stacks = [name for name, members in metadata.stacks.items() if members[0] not in metadata.summands]
        names = [*stacks, *metadata.remaining(sources, stacks)]
        return {name: self._describe(name, (False,) * len(jax.tree.leaves(sources[name]))) for name in names}

    def families(self, moving: Collection[str]) -> dict[str, Family]:
        """The family of every density that depends on a site in `moving`."""
        families = {}
        for name in self.terms:
            moves = tuple(not x.isdisjoint(moving) for x in jax.tree.leaves(self.program.sources.densities[name]))
            if any(moves) and (family := self._describe(name, moves)).leaves:
                families[name] = family
        return families


def trace_model(
    function: Callable, arguments: Arguments, init_loc_fn: Callable | None, metadata: SiteMetadata
) -> TracedModel:
    """`metadata` is new, and says how to run the model."""
    model = arguments.bind(function)

    def initial_values(_: dict) -> dict[str, Any]:
        outputs = run_model(model, {}, metadata, init_loc_fn)
        return outputs.unconstrained | {name: outputs.values[name] for name in metadata.named("param")}

    def whole_model(initial: Program) -> Program:
        return trace(lambda given: run_model(model, given, metadata), initial.shapes | {KEY: KEY_SHAPE})

    initial = trace(initial_values, {})
    program = whole_model(initial)

    # A latent site with no observed descendant, such as a forecast or `obs_mask`'s filler, follows its own prior.
    needed: set[str] = set()
    waiting = metadata.named("observed")
    while waiting:
        name = waiting.pop()
        parents = joined(program.sources.deciding(name)) if name in program.sources.densities else frozenset()
        waiting += parents - needed
        needed |= parents
    metadata.predicted = frozenset(metadata.named("latent")) - needed
    if metadata.predicted:
        metadata.carry_transforms.clear()
        initial = trace(initial_values, {})
        program = whole_model(initial)

    program = with_summands(program, inputs := initial.shapes | {KEY: KEY_SHAPE}, metadata)
    if not any(site.time_axis is not None for site in metadata.sites.values()) and not program.reach.carries:
        program = with_stacks(program, inputs, metadata)
    return TracedModel(function, arguments, metadata, initial, program)
