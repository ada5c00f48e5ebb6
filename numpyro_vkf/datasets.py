"""The data sets that a guide has read, and which of them a call means."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_vkf.eager import at_once, is_concrete
from numpyro_vkf.errors import ModelError
from numpyro_vkf.inference.expansion import Target
from numpyro_vkf.inference.newton import Reference
from numpyro_vkf.inference.search import search
from numpyro_vkf.inference.trust import require_trust
from numpyro_vkf.reading.arguments import Arguments, Features
from numpyro_vkf.reading.future import split
from numpyro_vkf.reading.model import Reading, read_chain
from numpyro_vkf.reading.refusals import check_supports
from numpyro_vkf.reading.sites import ShortObservationsError
from numpyro_vkf.reading.tracing import TracedModel, trace_model


@dataclass
class DataSet:
    """A model read on some arguments, and the last posterior that was searched for on them."""

    arguments: Arguments
    reading: Reading
    digest: str | None  # None if the data are tracers
    searched: tuple[list[bytes], Reference] | None = None

    def checked_start(self, target: Target) -> Reference:
        """The posterior of the path for `target`'s globals. Raises if it cannot be trusted."""
        with at_once(target):
            key = [np.asarray(x).tobytes() for x in jax.tree.leaves(target.globals_)] if is_concrete(target) else None
            if self.searched and self.searched[0] == key:
                return self.searched[1]
            found = search(target)
            require_trust(target, found)
        if key is not None:
            self.searched = key, found.best
        return found.best


class DataSets:
    """Keeps the training data and the latest other data, so that neither is read twice."""

    def __init__(self, model: Callable, init_loc_fn: Callable | None, local_sites: Collection[str]) -> None:
        self.model, self.init_loc_fn, self.local_sites = model, init_loc_fn, local_sites
        self.training_arguments: Arguments | None = None
        self.loaded: dict[str, Any] = {}  # what a saved file says of the training data, their roles among it
        self._training: DataSet | None = None
        self._latest: DataSet | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_training": None, "_latest": None}  # jaxprs do not pickle, and are quick to rebuild

    @property
    def training(self) -> DataSet | None:
        if self._training is None and self.training_arguments is not None:
            self._training = self.read(self.training_arguments, self.trace(self.training_arguments))
        return self._training

    @training.setter
    def training(self, data: DataSet) -> None:
        self.training_arguments, self._training = data.arguments, data

    @property
    def known(self) -> DataSet | None:
        return self.training or self._latest

    @property
    def roles(self) -> dict[str, str]:
        """Of the data that the params were trained on, as far as that is known."""
        return self.loaded.get("roles") or (dict(self.known.reading.roles) if self.known else {})

    def resolve(self, arguments: Arguments, *, predicting: bool = False) -> DataSet:
        """The data set in `arguments`, or the training data if they hold no observations."""
        training = self.training
        if not arguments.args and not arguments.kwargs:
            if training:
                return training
            self._require_no_arguments()
        try:
            traced = self.trace(arguments)
        except ShortObservationsError as short:
            # NumPyro's way to forecast: the guide covers the observed steps, and the model continues from them.
            if training and predicting and self._repeats_training(arguments, {short.name: np.shape(short.value)}):
                return training
            raise
        except (TypeError, IndexError, AttributeError):
            # Many models take their length from the observations, and fail without them.
            if training and self._lacks_an_argument(arguments) and self._repeats_training(arguments, {}):
                return training
            raise

        if training:
            trained_on = training.reading.survey.named("observed")
            missing = [name for name in trained_on if name in traced.survey.named("latent")]
            remaining = set(traced.survey.named("observed")) & training.reading.chain.terms.keys()
            shapes = {name: traced.program.graph.output_shapes.values[name].shape for name in remaining}
            if missing and (not remaining or self._repeats_training(arguments, shapes)):
                return training
            if missing:
                raise ModelError(
                    f"Site '{missing[0]}' has no observations, but other sites have new ones. Pass all of them, and "
                    f"mask '{missing[0]}' where it is unknown; or pass none, to answer for the training data."
                )
        if traced.is_concrete:
            for data in (training, self._latest):
                if data and data.digest == traced.digest:
                    return data
        data = self.read(arguments, traced)
        if data.digest:
            self._latest = data
        return data

    def split(self, arguments: Arguments, num_observed: int, features: Features) -> tuple[DataSet, dict[str, tuple]]:
        """The history in `arguments`, and the index of each site's later elements."""
        if not is_concrete((arguments, num_observed)):
            raise ModelError("`forecast` checks its data. Call it outside `jax.jit`, or close over the data.")
        with jax.core.eval_context():
            data = self.read(arguments, self.trace(arguments, has_placeholders=True))
            reading, later = split(self.model, arguments, data.reading, num_observed, features)
        return DataSet(arguments, reading, data.digest), later

    def is_training(self, arguments: Arguments) -> Array | bool:
        """Whether `arguments`, which may be tracers, equal the training data."""
        new, old = jax.tree.leaves(arguments), jax.tree.leaves(self.training_arguments)
        if jax.tree.map(np.shape, arguments) != jax.tree.map(np.shape, self.training_arguments):
            return False
        traced = [isinstance(leaf, jax.core.Tracer) for leaf in new]
        if not any(traced) or not all(is_traced or a is b for is_traced, a, b in zip(traced, new, old)):
            return False
        return jnp.stack([jnp.array_equal(a, b, equal_nan=True) for t, a, b in zip(traced, new, old) if t]).all()

    def trace(self, arguments: Arguments, *, has_placeholders: bool = False) -> TracedModel:
        return trace_model(arguments.bind(self.model), self.init_loc_fn, has_placeholders=has_placeholders)

    def read(self, arguments: Arguments, traced: TracedModel, *, is_made_up: bool = False) -> DataSet:
        earlier = None if arguments is self.training_arguments else self.known
        roles = self.loaded.get("roles") or (earlier.reading.layout.roles if earlier else {})
        known_globals = [name for name, role in roles.items() if role == "global"]
        like = None if earlier is None or is_made_up else earlier.reading
        with at_once(traced.program):
            reading = read_chain(traced, self.local_sites, known_globals, like, is_made_up=is_made_up)
            if self.loaded and not reading.layout.roles.keys() <= roles.keys():
                raise ModelError(
                    f"The loaded guide was trained with the latent sites {list(roles)}, but the model has "
                    f"{list(reading.roles)} with these arguments. Use the model and options that it was trained with."
                )
            if traced.is_concrete and not is_made_up and (self.loaded or like):
                check_supports(reading.support_marks(), like.support_marks() if like else self.loaded["supports"])
        return DataSet(arguments, reading, traced.digest if traced.is_concrete else None)

    def _require_no_arguments(self) -> None:
        try:
            inspect.signature(self.model).bind()
        except TypeError:
            raise ModelError("This guide has seen no data. Pass the model's arguments after `params`.") from None

    def _by_name(self, arguments: Arguments) -> dict[str, Any]:
        return inspect.signature(self.model).bind_partial(*arguments.args, **arguments.kwargs).arguments

    def _argument_pairs(self, arguments: Arguments) -> list[tuple[Any, Any]]:
        assert self.training_arguments is not None
        given = self._by_name(arguments)
        return [(given.get(name), old) for name, old in self._by_name(self.training_arguments).items()]

    def _lacks_an_argument(self, arguments: Arguments) -> bool:
        return any(new is None and old is not None for new, old in self._argument_pairs(arguments))

    def _repeats_training(self, arguments: Arguments, observed_shapes: dict[str, tuple[int, ...]]) -> bool:
        """Whether the observations are the training data's. Covariates may run on into the future."""
        assert self.training is not None
        trained_on = self.training.reading.chain.program.graph.output_shapes.values
        if any(name not in trained_on or trained_on[name].shape != shape for name, shape in observed_shapes.items()):
            return False

        def extends(new: Any, old: Any) -> bool:
            if np.ndim(old) == 0:
                return True
            return is_concrete(new) and np.array_equal(np.asarray(new)[: len(old)], old, equal_nan=True)

        pairs = [pair for pair in self._argument_pairs(arguments) if pair[0] is not None]
        return all(extends(*leaves) for pair in pairs for leaves in zip(*map(jax.tree.leaves, pair)))
