"""A guide together with its params: from the arguments of a call to a `Posterior`."""

import hashlib
import itertools
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax import Array

from numpyro_vkf.argument_checks import require_params
from numpyro_vkf.chunks import DRAWN_AT_ONCE, FILTERED_AT_ONCE, plan_chunks
from numpyro_vkf.errors import ModelError, SeveralModesError
from numpyro_vkf.frontend.arguments import MODEL_COMPLAINTS, Arguments, guess_axes
from numpyro_vkf.frontend.data_hash import has_hash
from numpyro_vkf.frontend.forecasting import Split, split
from numpyro_vkf.frontend.padding import padded_to_a_bucket, unpadded
from numpyro_vkf.frontend.parser import Batch, DataSet, Parser
from numpyro_vkf.frontend.parsing import Hints
from numpyro_vkf.frontend.refusals import no_observations
from numpyro_vkf.frontend.tracing import TracedModel
from numpyro_vkf.online.forms import Form, form_of
from numpyro_vkf.online.results import Filtered, FilterState, series_axes
from numpyro_vkf.online.update import Updater
from numpyro_vkf.posterior import Posterior
from numpyro_vkf.prototype import Prototype
from numpyro_vkf.runtime.cache import Cache
from numpyro_vkf.runtime.eager import eagerly, is_concrete, is_on_host
from numpyro_vkf.runtime.progress import working
from numpyro_vkf.variational.params import ParamNames, Params, from_params, require_same_supports
from numpyro_vkf.variational.sampling import Sites, WeightedGlobals, weighted_globals
from numpyro_vkf.verification import DRAWS, find_fault, raise_for

_MOST_PADDED = 2**15  # latent values. More take longer to draw than to compile for.


@dataclass(frozen=True)
class Caches:
    """Work that a guide need not do twice. Each entry is keyed by all that it depends on."""

    approximations: Cache[Any] = field(default_factory=lambda: Cache(6))  # and the proposals that are built on them
    faults: Cache[str] = field(default_factory=lambda: Cache(8))
    updaters: Cache[Updater] = field(default_factory=lambda: Cache(32))


@dataclass(frozen=True)
class Trained:
    """It is made afresh for each call, and changes nothing in the guide but its caches."""

    parser: Parser
    names: ParamNames
    params: Params
    prototype: Prototype | None
    loaded: Mapping[str, Any]
    caches: Caches
    is_new_data: bool = False  # as in `Posterior`

    def __post_init__(self) -> None:
        require_params(self.params)

    @property
    def hints(self) -> Hints:
        return Hints(self.names.trained_globals(self.params), tuple(self.loaded.get("linear_params", ())))

    @property
    def _filtered_at_once(self) -> int:
        """More for a model with one filter, which has neither global sites nor nonlinear per-series parameters."""
        has_series_lstm = any(name.startswith(f"{self.names.prefix}_series_") for name in self.params)
        return FILTERED_AT_ONCE * (1 if self.hints.globals_ or has_series_lstm else 16)

    def trace(self, arguments: Arguments, batch: Batch | None = None, predicting: bool = False) -> TracedModel:
        """The model on `arguments`, or on the training data if they hold no observations."""
        if self.prototype is not None:
            # Params for other global sites get an error that names them, once the model is parsed.
            has_same_globals = set(self.hints.globals_) <= self.prototype.roles.keys()
            trained_on = self.names.trained_hash(self.params) if has_same_globals else None
            traced = self.prototype.trace(self.parser, arguments, batch, trained_on, predicting)
        elif any(arguments) or not arguments.are_too_few_for(self.parser.model):
            traced = self.parser.trace(arguments, batch)
        else:
            raise ModelError("This guide has seen no data. Pass the model's arguments after `params`.")
        if predicting and traced.metadata.indices:
            raise ModelError(
                f"`Predictive` would run the model and the guide on different members of plate "
                f"'{next(iter(traced.metadata.indices))}'. Predict with subsample_size=None, or use `sample_posterior`."
            )
        return traced

    def with_history(self, arguments: Arguments, num_observed: int) -> Arguments:
        """A forecast's arguments, with the training data in place of observations that are left out."""
        if self.prototype is None or not any(arguments):
            return arguments
        return self.prototype.with_history(self.parser, arguments, self.names.trained_hash(self.params), num_observed)

    def split_forecast(self, arguments: Arguments, num_observed: int) -> Split:
        return split(self.parser, self.parse, self.hints, arguments, num_observed, self.names.encoder.inputs)

    def parse(self, traced: TracedModel) -> DataSet:
        data = self.parser.parse(traced, self.hints, self.prototype and self.prototype.layout)
        if self.params and self.loaded and not data.parsed.layout.roles.keys() <= self.loaded["roles"].keys():
            raise ModelError(
                f"The loaded guide was trained with the latent sites {list(self.loaded['roles'])}, but the model has "
                f"{list(data.parsed.roles)} with these arguments. Use the model and options that it was trained with."
            )
        unobserved = data.traced.metadata.predicted - self.loaded.get("roles", data.parsed.roles).keys()
        if self.params and unobserved and data.ssm.hmm and not data.ssm.hmm.sites:  # the path may have gone with them
            raise no_observations(unobserved)
        return data

    def posterior(self, data: DataSet, first_series: int = 0) -> Posterior:
        """`first_series` is where the data begin, if they are a chunk of a panel."""
        q = from_params(data, self.params, self.names)
        require_same_supports(data, self.params, self.names)
        return Posterior(data, q, self.caches.approximations, self.is_new_data).of_chunk(first_series)

    def by_chunk(
        self,
        job: Callable[[TracedModel, int], Any],
        traced: TracedModel,
        *given: Any,
        limit: int = 0,
        axes_of: Any = None,
    ) -> Any:
        """`job` on all the series, a chunk at a time if they hold over `limit` latent values, or too many to draw.

        It also reads `given`.
        """
        limit = limit or DRAWN_AT_ONCE
        with eagerly(inputs := (self.params, given, traced.program)):  # chunks are gathered on the host, also under jit
            chunks = plan_chunks(self.parser, traced, self.hints, limit) if is_concrete(inputs) else None
            if chunks is None:
                return job(traced, 0)
            return chunks.join(lambda first, part: job(self.parser.trace(part), first), axes_of)

    def by_site(self, job: Callable[[Posterior], Sites], traced: TracedModel, *given: Any) -> Sites:
        """What `job`, which also reads `given`, makes of the posterior: every site, after one leading axis."""
        own = self.answering(traced)
        if own.is_new_data and (padded := own._padded(traced, given)):
            found, shapes = job(own.posterior(padded)), traced.program.shapes.values
            with jax.core.eval_context():
                return jax.device_put({name: jax.tree.map(unpadded, x, shapes[name]) for name, x in found.items()})
        return own.by_chunk(lambda part, first: job(own.posterior(own.parse(part), first)), traced, *given)

    def _padded(self, traced: TracedModel, given: Any) -> DataSet | None:
        numbers = sum(x.size for x in traced.program.shapes.unconstrained.values())
        if numbers > _MOST_PADDED or not is_on_host((self.params, given, traced.program)):
            return None
        with jax.core.eval_context():
            data = self.parser.structure(traced, self.hints, self.prototype and self.prototype.layout)
            if self.names.encoder.inputs(data.ssm, traced.arguments) is not None:
                return None
            return padded_to_a_bucket(data, self.parser.trace, self.parse)

    def is_training_data(self, traced: TracedModel) -> bool:
        trained_on = self.names.trained_hash(self.params)
        return trained_on is not None and traced.is_concrete and has_hash(traced, trained_on)

    def answering(self, traced: TracedModel) -> "Trained":
        """For these data, and for chunks of them."""
        return replace(self, is_new_data=not (is_concrete(self.params) and self.is_training_data(traced)))

    def verify(self, traced: TracedModel, job: int) -> None:
        """Raises if these are the training data, and the globals are far from their posterior.

        It runs the program that was compiled for a `job` of so many draws.
        """
        if not (self.hints.globals_ and is_concrete(self.params)) or traced.metadata.series_scale != 1:
            return
        labels: list[str] = []

        def weigh(key: Array) -> WeightedGlobals:
            def of_chunk(part: TracedModel, first: int) -> WeightedGlobals:
                q, approximation = self.posterior(self.parse(part), first).proposal
                labels[:] = q.global_labels
                return weighted_globals(q, approximation, key, DRAWS, job)

            axes = WeightedGlobals(None, None, 1)
            return self.by_chunk(of_chunk, traced, axes_of=lambda *_: axes)

        def judge() -> str:
            return find_fault(weigh, labels) if self.is_training_data(traced) else ""

        with jax.core.eval_context():
            values = hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(dict(self.params))))
            raise_for(self.caches.faults.get(traced.digest and (traced.digest, values.digest()), judge))

    def history_of(self, arguments: Arguments, num_observed: int) -> TracedModel | None:
        """The model on the training data, if a forecast's `arguments` begin with them."""
        if self.prototype is not None and self.prototype.repeats_training(self.parser.model, arguments):
            return self.parser.trace(self.prototype.arguments)
        lengths = {size for leaf in jax.tree.leaves(arguments) for size in np.shape(leaf) if size > num_observed}
        for axes in (axes for length in lengths for axes in itertools.islice(guess_axes(arguments, length), 2)):
            with suppress(*MODEL_COMPLAINTS):
                if self.is_training_data(traced := self.parser.trace(arguments.at(axes, np.arange(num_observed)))):
                    return traced
        return None

    def filter(self, arguments: Arguments, levels: tuple[float, ...]) -> Filtered:
        """With one Gaussian for each draw of the globals, or if that misses a mode in any series, with many."""
        traced = self.trace(arguments)

        def run(splits: bool) -> Filtered:
            def job(part: TracedModel, _: int) -> Filtered:
                return self.posterior(self.parse(part)).filter(levels, splits)

            limit = self._filtered_at_once // (32 if splits else 1)
            return self.by_chunk(job, traced, limit=limit, axes_of=series_axes)

        with suppress(SeveralModesError):
            return run(splits=False)
        return run(splits=True)

    def update(self, state: FilterState, piece: Arguments, levels: tuple[float, ...]) -> Filtered:
        """A chunk of the series at a time, if the piece is large."""
        form = form_of(piece, (self.parser.model, self.names.encoder))
        is_large = (numbers := sum(map(np.size, form.numbers))) > FILTERED_AT_ONCE and numbers > self._filtered_at_once
        if not (is_large and is_on_host((self.params, state, piece))):
            return self._update(state, piece, form, levels)
        with working("updating the filter"), jax.core.eval_context():
            chunks = None
            with suppress(*MODEL_COMPLAINTS):  # a model that reads windows may not run on the piece alone
                chunks = plan_chunks(self.parser, self.parser.trace(piece), self.hints, self._filtered_at_once)
            if chunks is None or (held := state.predictions.pair.shape[2]) != chunks.num_series:
                return self._update(state, piece, form, levels)

            def job(first: int, part: Arguments) -> Filtered:
                own = state.of_series(slice(*(held * n // chunks.total for n in (first, first + chunks.size))))
                return self._update(own, part, form_of(part, (self.parser.model, self.names.encoder)), levels)

            return chunks.join(job, series_axes)

    def _update(self, state: FilterState, piece: Arguments, form: Form, levels: tuple[float, ...]) -> Filtered:
        hints = self.hints
        with ExitStack() as first_call:

            def prepare() -> Updater:
                first_call.enter_context(working("preparing to update the filter"))
                return Updater(self.parser, self.names, hints, levels, form, (self.params, state, piece))

            updater = self.caches.updaters.get((form.structure, state.predictions.pair.shape, levels, hints), prepare)
            return updater(self.params, state, piece, form)
