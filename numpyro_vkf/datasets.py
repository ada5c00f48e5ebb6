"""The data sets that a guide has read."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_vkf.eager import at_once, is_concrete, require_same_hashing
from numpyro_vkf.errors import ModelError
from numpyro_vkf.inference.posterior import Posterior
from numpyro_vkf.inference.start import Start, find_start
from numpyro_vkf.inference.trust import require_trust
from numpyro_vkf.reading.arguments import Arguments, Features
from numpyro_vkf.reading.future import end_at_last_observations, split
from numpyro_vkf.reading.model import Reading, read_chain
from numpyro_vkf.reading.recognition import Recogniser, require_same_mark
from numpyro_vkf.reading.survey import Survey
from numpyro_vkf.reading.tracing import TracedModel, trace_model


class Batch(NamedTuple):
    """How a training step picks its series."""

    indices: dict[str, Array]  # by plate
    choose: Callable[[str, int, int], Array]  # for any other subsampled plate, from its name, size and subsample size


@dataclass
class DataSet:
    """A model read on some arguments, and the last posterior that was searched for on them."""

    arguments: Arguments
    traced: TracedModel
    reading: Reading
    searched: tuple[list[bytes], Start] | None = None

    @cached_property
    def support_marks(self) -> dict[str, np.ndarray]:
        """What each global site is when its unconstrained value is 0.5."""
        reading = self.reading
        halves = {name: np.full(np.shape(reading.start[name]), 0.5) for name in reading.global_names}
        with at_once(reading.chain):
            marks = reading.constrained(halves) if halves else {}
        return {name: np.asarray(marks[name]) for name in halves}

    def checked_start(self, posterior: Posterior) -> Start:
        """The path's posterior at the globals' median. Raises if it cannot be trusted."""
        with at_once(target := posterior.at_centre()):
            key = [np.asarray(x).tobytes() for x in jax.tree.leaves(target.globals_)] if is_concrete(target) else None
            if self.searched and self.searched[0] == key:
                return self.searched[1]
            start, disagreement = find_start(target)
            require_trust(target, start, disagreement)
        if key is not None:
            self.searched = key, start
        return start


class DataSets:
    """Keeps the training data and the latest other data, so that neither is read twice."""

    def __init__(self, model: Callable, init_loc_fn: Callable | None, local_sites: Collection[str]) -> None:
        self.model, self.init_loc_fn, self.local_sites = model, init_loc_fn, local_sites
        self.training_arguments: Arguments | None = None
        self.training_mark: np.ndarray | None = None  # as params with globals hold it
        self.loaded: dict[str, Any] = {}  # what a saved file says of the training data, their roles among it
        self._training_indices: dict[str, Array] = {}
        self._training: DataSet | None = None
        self._latest: DataSet | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_training": None, "_latest": None}  # jaxprs do not pickle, and are quick to rebuild

    @property
    def training(self) -> DataSet | None:
        """With a subsampled plate, its first batch."""
        if self._training is None and (arguments := self.training_arguments) is not None:
            self._training = self._read(arguments, self._trace(arguments, self._training_indices, False), None, False)
        return self._training

    @training.setter
    def training(self, data: DataSet) -> None:
        self.training_arguments, self._training = data.arguments, data
        self._training_indices = dict(data.traced.survey.indices)
        has_mark = data.reading.global_names and is_concrete(data.arguments)
        self.training_mark = data.arguments.mark() if has_mark else None

    @property
    def known(self) -> DataSet | None:
        return self.training or self._latest

    @property
    def roles(self) -> dict[str, str]:
        """Of the data that the params were trained on, as far as that is known."""
        return self.loaded.get("roles") or (dict(self.known.reading.roles) if self.known else {})

    @property
    def _recogniser(self) -> Recogniser:
        return Recogniser(self.model, self.training_arguments, self.training.reading if self.training else None)

    def resolve(self, arguments: Arguments, batch: Batch | None = None) -> DataSet:
        return self.data_set(*self.identify(arguments, batch))

    def identify(
        self, arguments: Arguments, batch: Batch | None = None, *, mark: Any = None, predicting: bool = False
    ) -> tuple[Arguments, TracedModel]:
        """`arguments`, or those of the training data if they hold no observations; and the model traced on them.

        `mark` is that of the params which will answer.
        """
        traced = self._recogniser.trace_unless_training(arguments, lambda: self.trace(arguments, batch), predicting)
        if traced is None:
            assert self.training is not None
            if self.training.reading.chain.scale != 1 and not self.training.traced.is_sample and any(arguments):
                raise ModelError(
                    "The guide was trained on minibatches, so it cannot tell which series these are. Pass their "
                    "observations. To predict, give the draws of `sample_posterior` to `Predictive`."
                )
            if not predicting:  # `Predictive` runs the model itself on the covariates that it is given
                self._recogniser.require_same_covariates(arguments)
            require_same_mark(mark, self.training_mark)
            arguments, traced = self.training.arguments, self.training.traced
            traced = self.trace(arguments, batch) if traced.is_sample else traced
        if predicting and traced.survey.indices:
            raise ModelError(
                f"`Predictive` would run the model and the guide on different members of plate "
                f"'{next(iter(traced.survey.indices))}'. Predict with subsample_size=None, or use `sample_posterior`."
            )
        return arguments, traced

    def data_set(self, arguments: Arguments, traced: TracedModel) -> DataSet:
        for data in (self.training, self._latest) if traced.is_concrete else ():
            if data and data.traced.digest == traced.digest:
                return data
        data = self.read(arguments, traced)
        if traced.is_concrete:
            self._latest = data
        return data

    def split(self, arguments: Arguments, num_observed: int, features: Features) -> tuple[DataSet, dict[str, tuple]]:
        """The history in `arguments`, and the index of each site's later elements."""
        if not is_concrete((arguments, num_observed)):
            raise ModelError("`forecast` checks its data. Call it outside `jax.jit`, or close over the data.")
        with jax.core.eval_context():
            data = self.read(arguments, self.trace(arguments, has_placeholders=True))
            reading, later = split(self.model, arguments, data.reading, num_observed, features)
        return DataSet(arguments, data.traced, reading), later

    def is_training(self, data: DataSet) -> Array | bool:
        """Whether `data`, which may be tracers, equal the training data."""
        return not data.traced.is_sample and self._recogniser.equals_training(data.arguments)

    def _trace(self, arguments: Arguments, indices: dict[str, Array], has_placeholders: bool) -> TracedModel:
        survey = Survey(indices=indices, has_placeholders=has_placeholders)
        return trace_model(arguments.bind(self.model), self.init_loc_fn, survey)

    def trace(self, arguments: Arguments, batch: Batch | None = None, *, has_placeholders: bool = False) -> TracedModel:
        """With no `batch`, a subsampled plate is given all its members."""
        traced = self._trace(arguments, batch.indices if batch else {}, has_placeholders)
        if not (plates := traced.open_plates()):
            return traced
        if batch:
            chosen = {name: batch.choose(name, *sizes) for name, sizes in plates.items()}
            return self._trace(arguments, batch.indices | chosen, has_placeholders)
        try:
            with jax.core.eval_context():
                everything = {name: jnp.arange(size) for name, (size, _) in plates.items()}
            return self._trace(arguments, everything, has_placeholders)
        except (TypeError, ValueError) as error:
            raise ModelError(
                f"The guide answers for every member of plate '{next(iter(plates))}', and the model fails without its "
                f"subsampling ({error}). Take sizes from the plate's indices, or pass subsample_size=None."
            ) from error

    def read(self, arguments: Arguments, traced: TracedModel, *, is_made_up: bool = False) -> DataSet:
        require_same_hashing(traced.program)
        earlier = self.known
        if earlier is None and traced.is_concrete and not traced.is_local:
            shard = arguments.one_shard()
            try:
                earlier = self.read(shard, self.trace(shard), is_made_up=True)
            except (TypeError, ValueError) as error:
                raise ModelError(
                    f"The model's structure is read from one shard of the data, which failed ({error}). Shard along "
                    "the series only, and take their number from the data; or call `svi.init` on some unsharded series."
                ) from error
        return self._read(arguments, traced, earlier.reading if earlier else None, is_made_up)

    def _read(self, arguments: Arguments, traced: TracedModel, earlier: Reading | None, is_made_up: bool) -> DataSet:
        roles = self.loaded.get("roles") or (earlier.layout.roles if earlier else {})
        globals_ = [name for name, role in roles.items() if role == "global"]
        coefficients = self.loaded.get("coefficients") or (earlier.layout.coefficients if earlier else ())
        with at_once(traced.program):
            reading = read_chain(traced, self.local_sites, globals_, coefficients, earlier, is_made_up=is_made_up)
            if self.loaded and not reading.layout.roles.keys() <= roles.keys():
                raise ModelError(
                    f"The loaded guide was trained with the latent sites {list(roles)}, but the model has "
                    f"{list(reading.roles)} with these arguments. Use the model and options that it was trained with."
                )
            if is_made_up:
                return DataSet(arguments, traced, reading)
            return DataSet(arguments, traced, end_at_last_observations(traced.model, reading))
