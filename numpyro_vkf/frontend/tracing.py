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
from numpyro_vkf.frontend.metadata import INDICES, SiteMetadata
from numpyro_vkf.frontend.sites import run_model
from numpyro_vkf.program.program import Program, trace
from numpyro_vkf.program.sources import Carry, joined
from numpyro_vkf.runtime.eager import is_concrete
from numpyro_vkf.ssm import KEY

MAX_LAG = 2  # recursions and innovations may be this many steps shorter, as when a first value is given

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

    def time_carries(self) -> list[Carry]:
        """The carries that may run over time: those about as long as the longest latent time series."""
        latent, shapes = set(self.metadata.named("latent")), self.initial.shapes
        carries = [c for c in self.program.reach.carries if c.sources & latent and KEY not in c.sources]
        lengths = [shapes[name].shape[axis] for name, axis in self.metadata.declared_series().items()]
        length = max(lengths or [carry.shape[0] for carry in carries], default=None)
        if length is None:
            raise no_state(self.metadata)
        return [carry for carry in carries if abs(carry.shape[0] - length) <= MAX_LAG and carry.is_float]

    @cached_property
    def _describe(self) -> Callable[[str, tuple[bool, ...]], Family]:
        shapes, sites = self.program.shapes.densities, self.metadata.sites
        return cache(lambda name, moves: describe(shapes[name], moves, sites[name].kind == "latent"))

    def families(self, moving: Collection[str]) -> dict[str, Family]:
        """The family of every density that depends on a site in `moving`."""
        families = {}
        for name, sources in self.program.sources.densities.items():
            moves = tuple(not x.isdisjoint(moving) for x in jax.tree.leaves(sources))
            try:
                family = self._describe(name, moves) if any(moves) else None
            except AttributeError as error:
                raise ModelError(
                    f"The distribution of site '{name}' loses an attribute when JAX rebuilds it ({error}). List its "
                    "arrays in the class's `pytree_data_fields`, and its other attributes in `pytree_aux_fields`."
                ) from error
            if family is not None and family.leaves:
                families[name] = family
        return families


def no_state(metadata: SiteMetadata) -> ModelError:
    """The error for a model in which no observed site depends on a latent time series."""
    names = metadata.named("latent")
    shown = ", ".join(f"'{name}'" for name in names[:4]) + (", ..." if len(names) > 4 else "")
    if not metadata.named("observed") or any(metadata.sites[name].time_axis is not None for name in metadata.predicted):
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
    if not initial.reach.has_recursion and all(site.time_axis is None for site in metadata.sites.values()):
        raise no_state(metadata)  # before any more time goes into a Python loop of sites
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
    return TracedModel(function, arguments, metadata, initial, program)
