"""The way into the front end: from a model's arguments to a checked `DataSet`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_vkf.errors import ModelError
from numpyro_vkf.frontend.arguments import Arguments
from numpyro_vkf.frontend.audit import check_data, check_masks, check_summands
from numpyro_vkf.frontend.future import end_at_last_observations
from numpyro_vkf.frontend.layout import Layout
from numpyro_vkf.frontend.metadata import SiteMetadata
from numpyro_vkf.frontend.parsing import Hints, ParsedModel, parse
from numpyro_vkf.frontend.tracing import TracedModel, trace_model
from numpyro_vkf.outputs import KEY, Globals
from numpyro_vkf.program.program import Program, run_compiled
from numpyro_vkf.runtime.cache import Cache
from numpyro_vkf.runtime.compiling import jit_once
from numpyro_vkf.runtime.eager import eagerly, require_same_hashing
from numpyro_vkf.ssm import StateSpaceModel

_CACHED_DATA_SETS = 3


class Batch(NamedTuple):
    """How a training step picks its series."""

    indices: Mapping[str, Array]  # by plate
    choose: Callable[[str, int, int], Array]  # for any other subsampled plate, from its name, size and subsample size


@jit_once
def _values(program: Program, inputs: dict[str, Any], wanted: dict[str, None]) -> dict[str, Any]:
    return program.run(inputs, lambda out: {name: (out.values[name], out.masks.get(name)) for name in wanted})


@dataclass(frozen=True)
class DataSet:
    """A model on the arguments of one call."""

    traced: TracedModel
    parsed: ParsedModel
    key: Any  # it determines `parsed` in full; None if nothing does

    @property
    def ssm(self) -> StateSpaceModel:
        return self.parsed.ssm

    @cached_property
    def initial_inputs(self) -> dict[str, Any]:
        """For the model's program: the priors' centres, unless `init_loc_fn` says otherwise."""
        return run_compiled(self.traced.initial, {}) | {KEY: np.zeros(2, np.uint32)}

    @property
    def initial_globals(self) -> Globals:
        """The part of them that the path is conditioned on."""
        given = [*self.parsed.global_shapes, *self.parsed.linearity.nonlinear_params]
        return {name: self.initial_inputs[name] for name in given + self.traced.metadata.named("param")}

    def constrained(self, globals_: Globals) -> dict[str, np.ndarray]:
        """Unconstrained global sites, as the model sees them."""
        found = _values(self.traced.program, self.initial_inputs | globals_, dict.fromkeys(globals_))
        return {name: np.asarray(value) for name, (value, _) in found.items()}

    def observations(self) -> dict[str, np.ndarray]:
        """The data of each observed site, with NaN where they are masked."""
        names = dict.fromkeys(self.traced.metadata.named("observed"))
        return {
            name: value if mask.all() else np.where(mask, value, np.nan)
            for name, (value, mask) in jax.device_get(_values(self.traced.program, self.initial_inputs, names)).items()
            if value.size  # a `numpyro.factor` has none
        }


@dataclass(frozen=True)
class Parser:
    """A model, and the options that bear on how it is read."""

    model: Callable
    init_loc_fn: Callable | None
    local_sites: tuple[str, ...]
    _cache: Cache[ParsedModel] = field(default_factory=lambda: Cache(_CACHED_DATA_SETS), init=False)

    @property
    def recent(self) -> list[ParsedModel]:
        """The last few models that were parsed, the latest first."""
        return self._cache.values()

    def trace(self, arguments: Arguments, batch: Batch | None = None, *, has_placeholders: bool = False) -> TracedModel:
        """With no `batch`, a subsampled plate is given all its members."""

        def on(indices: Mapping[str, Array]) -> TracedModel:
            return trace_model(self.model, arguments, self.init_loc_fn, SiteMetadata(has_placeholders, indices))

        traced = on(batch.indices if batch else {})
        if not (plates := traced.open_plates()):
            return traced
        if batch:
            return on({**batch.indices, **{name: batch.choose(name, *sizes) for name, sizes in plates.items()}})
        try:
            with jax.core.eval_context():
                everything = {name: jnp.arange(size) for name, (size, _) in plates.items()}
            return on(everything)
        except (TypeError, ValueError) as error:
            raise ModelError(
                f"The guide answers for every member of plate '{next(iter(plates))}', and the model fails without its "
                f"subsampling ({error}). Take sizes from the plate's indices, or pass subsample_size=None."
            ) from error

    def structure(self, traced: TracedModel, hints: Hints, training: Layout | None = None) -> DataSet:
        """With no check of the data, which may be made up. `training` is the layout of the training data."""
        require_same_hashing(traced.program)
        earlier = [training] if training else []
        with eagerly(traced.program):
            parsed = parse(traced, self.local_sites, hints, earlier + [x.layout for x in self.recent])
        return DataSet(traced, parsed, None)

    def parse(self, traced: TracedModel, hints: Hints, training: Layout | None = None) -> DataSet:
        """Raises a `ModelError` for a model, or for data that are not tracers, that cannot be served."""

        def compute() -> ParsedModel:
            data = self.structure(traced, hints, training)
            with eagerly(traced.program):
                if traced.is_concrete:
                    check_data(traced, data.initial_inputs)
                    check_masks(data.parsed, data.initial_inputs)
                    check_summands(data.parsed, data.initial_inputs)
                return end_at_last_observations(traced, data.parsed, lambda: data.initial_globals)

        key = traced.digest and (traced.digest, hints)
        return DataSet(traced, self._cache.get(key, compute), key)
