"""What `svi.init` leaves in a guide: its training data. Also tells when a call means those data."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_vkf.approximation.gaussian import Approximation
from numpyro_vkf.errors import ModelError
from numpyro_vkf.frontend.arguments import Arguments
from numpyro_vkf.frontend.data_hash import content, has_hash
from numpyro_vkf.frontend.layout import Layout
from numpyro_vkf.frontend.limits import MAX_LAG
from numpyro_vkf.frontend.observations import ShortObservationsError
from numpyro_vkf.frontend.parser import Batch, DataSet, Parser
from numpyro_vkf.frontend.snapshot import Snapshot
from numpyro_vkf.frontend.tracing import TracedModel
from numpyro_vkf.runtime.eager import is_concrete, is_sharded, require
from numpyro_vkf.variational.family import Stored


class Prototype(NamedTuple):
    """The model as `svi.init` read it. With a subsampled plate, it was read on the first batch."""

    arguments: Arguments
    digest: str | None  # of the traced model
    roles: dict[str, str]
    layout: Layout
    param_names: list[str]  # those that its params must hold
    observed: dict[str, tuple[int, ...]]  # each observed site's shape
    terms: tuple[str, ...]  # the sites that depend on the path
    is_handed_batches: bool  # so that the arguments are only the first of them
    approximation: Approximation  # each training step's Newton iterations start from it
    stored: Stored  # what they need not refit

    @staticmethod
    def of(data: DataSet, param_names: list[str], approximation: Approximation, stored: Stored) -> "Prototype":
        traced, parsed = data.traced, data.parsed
        observed = {name: traced.program.shapes.values[name].shape for name in traced.metadata.named("observed")}
        is_handed_batches = data.ssm.scale != 1 and not traced.is_subsample
        terms = tuple(map(traced.metadata.site_name, data.ssm.all_terms))
        facts = parsed.roles, parsed.layout, param_names, observed, terms, is_handed_batches
        return Prototype(traced.arguments, traced.digest, *facts, approximation, stored)

    def has_data_of(self, parser: Parser, traced: TracedModel) -> Array | bool:
        """Whether `traced`, whose arguments may be tracers, is the same model on the same data."""
        if traced.is_concrete:
            return traced.digest == self.digest
        if self.is_handed_batches or traced.is_subsample or is_sharded(self.arguments) or is_concrete(traced.arguments):
            return False
        if jax.tree.structure(traced.arguments) != jax.tree.structure(self.arguments):  # type: ignore[operator]
            return False
        new, old = jax.tree.leaves(traced.arguments), jax.tree.leaves(self.arguments)
        if any(np.shape(a) != np.shape(b) or (is_concrete(a) and content(a) != content(b)) for a, b in zip(new, old)):
            return False
        if parser.trace(self.arguments).digest != self.digest:  # what the model closes over has changed
            return False
        return jnp.stack([jnp.array_equal(a, b, equal_nan=True) for a, b in zip(new, old) if not is_concrete(a)]).all()

    def trace(
        self, parser: Parser, arguments: Arguments, batch: Batch | None, data_hash: np.ndarray | None, predicting: bool
    ) -> TracedModel:
        """The model on `arguments`, or on the training data if they hold no observations.

        `data_hash` is that of the params which will answer. `Predictive` runs the model itself on the covariates and
        options that it is given, so while it is `predicting` they may differ from those of the training data.
        """
        if any(arguments) and (traced := self._trace_if_observed(parser, arguments, batch, predicting)):
            return traced
        if self.is_handed_batches and any(arguments):
            raise ModelError(
                "The guide was trained on minibatches, so it cannot tell which series these are. Pass their "
                "observations. To predict, give the draws of `sample_posterior` to `Predictive`."
            )
        if any(arguments) and not predicting:
            self._require_same_covariates(parser.model, arguments, with_options=True)
        return self._trace_training(parser, batch, data_hash)

    def _trace_training(self, parser: Parser, batch: Batch | None, data_hash: np.ndarray | None) -> TracedModel:
        traced = parser.trace(self.arguments, batch)
        if data_hash is not None and not has_hash(traced, data_hash) and any(self.arguments):
            raise ModelError(
                "This guide holds other data or options than `params` were trained on, as when it has been fitted "
                "again. Pass the model's arguments with their observations, or use one guide for each fit."
            )
        return traced

    def _trace_if_observed(
        self, parser: Parser, arguments: Arguments, batch: Batch | None, predicting: bool
    ) -> TracedModel | None:
        repeats = partial(self.repeats_training, parser.model, arguments)
        try:
            traced = parser.trace(arguments, batch)
        except ShortObservationsError as short:
            # NumPyro's way to forecast: the guide covers the observed steps, and the model continues from them.
            if predicting and self.observed.get(short.name) == np.shape(short.value) and repeats():
                return None
            raise
        except (TypeError, IndexError, AttributeError):
            # Many models take their length from the observations, and fail without them.
            if self._left_out(parser.model, arguments) and repeats():
                return None
            raise

        missing = [name for name in self.observed if name in traced.metadata.named("latent")]
        remaining = set(traced.metadata.named("observed")) & set(self.terms)
        has_same_shapes = all(self.observed.get(name) == traced.program.shapes.values[name].shape for name in remaining)
        if missing and remaining and not (has_same_shapes and repeats()):
            raise ModelError(
                f"Site '{missing[0]}' has no observations, but other sites have new ones. Pass all of them, and "
                f"mask '{missing[0]}' where it is unknown; or pass none, to answer for the training data."
            )
        return None if missing else traced

    def with_history(
        self, parser: Parser, arguments: Arguments, data_hash: np.ndarray | None, num_observed: int
    ) -> Arguments:
        """A forecast's `arguments`, with any observations that they leave out taken from training and padded."""
        if not (left_out := self._left_out(parser.model, arguments)) or self.is_handed_batches:
            return arguments
        try:
            traced = parser.trace(arguments, has_placeholders=True)
        except (TypeError, IndexError, AttributeError) as error:
            raise ModelError(
                f"The model fails without {left_out} ({error}), so `forecast` cannot tell how far to go. Pass the "
                "observations, padded to the end of the forecast with any value."
            ) from error
        if not (missing := [name for name in self.observed if name in traced.metadata.named("latent")]):
            return arguments
        self._require_same_covariates(parser.model, arguments, with_options=False)
        self._trace_training(parser, None, data_hash)

        old, new = self.observed[missing[0]], traced.program.shapes.values[missing[0]].shape
        axis = next((axis for axis in range(len(old)) if old[axis] != new[axis]), None)

        def padded(leaf: Any) -> Any:
            sizes = np.shape(leaf)
            own = [i for i, size in enumerate(sizes) if axis is not None and 0 <= size - old[axis] <= MAX_LAG]
            if axis is None or not own:
                return leaf
            chosen = axis if axis in own else own[0]
            if num_observed > sizes[chosen]:
                raise ModelError(
                    f"num_observed is {num_observed}, but with no observations the history is the training data, "
                    f"which have {sizes[chosen]}. Pass the observations, padded to the end of the forecast."
                )
            return leaf.take(np.arange(sizes[chosen] + new[axis] - old[axis]).clip(max=sizes[chosen] - 1), axis=chosen)

        training = self.arguments.by_name(parser.model)
        filled = {name: jax.tree.map(padded, training[name]) for name in left_out}
        for name, value in filled.items():
            alone = parser.trace(arguments.replace(parser.model, {name: value}), has_placeholders=True)
            if set(missing) <= set(alone.metadata.named("latent")):
                raise ModelError(f"`forecast` needs the argument '{name}', for the history and for the later steps.")
        return arguments.replace(parser.model, filled)

    def _pairs(self, model: Callable, arguments: Arguments) -> dict[str, tuple[Any, Any]]:
        given = arguments.by_name(model)
        return {name: (given.get(name), old) for name, old in self.arguments.by_name(model).items()}

    def _left_out(self, model: Callable, arguments: Arguments) -> list[str]:
        """The arguments that held data in training, and are now None."""
        pairs = self._pairs(model, arguments)
        return [name for name, (new, old) in pairs.items() if new is None and not _is_option(old)]

    def _changed(self, model: Callable, arguments: Arguments, with_options: bool) -> list[str]:
        """The arguments that are given, and are not those of training. Covariates may run on into the future."""
        pairs = self._pairs(model, arguments)
        return [name for name, pair in pairs.items() if not _extends(*pair, with_options)]

    def repeats_training(self, model: Callable, arguments: Arguments) -> bool:
        return not self._changed(model, arguments, with_options=False)

    def _require_same_covariates(self, model: Callable, arguments: Arguments, with_options: bool) -> None:
        def validate(values: list[Any]) -> None:
            known = arguments.with_leaves(lambda leaf: not is_concrete(leaf), values)
            if changed := self._changed(model, known, with_options):
                raise ModelError(
                    "With no observations the guide answers for its training data, but the other arguments are not "
                    f"theirs: {changed} differ. Pass the observations too. For later steps, use `forecast`."
                )

        require(validate, [leaf for leaf in jax.tree.leaves(arguments) if not is_concrete(leaf)])


def _is_option(value: Any) -> bool:
    return value is None or isinstance(value, bool | int | float | str) or getattr(value, "shape", None) == ()


def _extends(new: Any, old: Any, with_options: bool) -> bool:
    """Whether `new` begins with `old` along every axis, or is data that are left out."""
    if _is_option(old):
        return not with_options or content(new) == content(old)
    if isinstance(old, dict) and isinstance(new, dict):
        return all(_extends(new.get(key), old.get(key), with_options) for key in new | old)
    if callable(old) and jax.tree_util.all_leaves([old]):
        return not with_options or Snapshot(new) == Snapshot(old)
    if isinstance(old, tuple) and isinstance(new, tuple):
        return len(old) == len(new) and all(_extends(*pair, with_options) for pair in zip(new, old))
    if new is None or not is_concrete(new):
        return new is None
    if hasattr(old, "ndim") and getattr(new, "ndim", None) == old.ndim:
        new = getattr(new, "iloc", new)[tuple(map(slice, old.shape))]
    return content(new) == content(old)
