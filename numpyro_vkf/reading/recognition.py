"""Tells when a call means the training data: it has no arguments, or leaves the observations out."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_vkf.eager import is_concrete, is_spread
from numpyro_vkf.errors import ModelError
from numpyro_vkf.reading.arguments import Arguments
from numpyro_vkf.reading.model import Reading
from numpyro_vkf.reading.sites import ShortObservationsError
from numpyro_vkf.reading.tracing import TracedModel


def require_same_mark(mark: Any, own: np.ndarray | None) -> None:
    """A `mark` of zeros is from an old file, and one of fractions was spoiled by arithmetic on all the params."""
    if mark is None or own is None or not is_concrete(mark):
        return
    if (mark := np.asarray(mark)).any() and not (mark % 1).any() and not np.array_equal(mark, own):
        raise ModelError(
            "This guide holds other data than `params` were trained on, as when it has been fitted again. Pass the "
            "model's arguments with their observations, or use one guide for each fit."
        )


class Recogniser(NamedTuple):
    model: Callable
    arguments: Arguments | None  # of the training data, if there are any
    reading: Reading | None

    def trace_unless_training(
        self, arguments: Arguments, trace: Callable[[], TracedModel], predicting: bool
    ) -> TracedModel | None:
        """`trace` traces the model on `arguments`."""
        if self.reading is None:
            if not any(arguments):
                self._require_no_arguments()
            return trace()
        if not any(arguments):
            return None
        try:
            traced = trace()
        except ShortObservationsError as short:
            # NumPyro's way to forecast: the guide covers the observed steps, and the model continues from them.
            if predicting and self._repeats_training(arguments, {short.name: np.shape(short.value)}):
                return None
            raise
        except (TypeError, IndexError, AttributeError):
            # Many models take their length from the observations, and fail without them.
            if self._lacks_an_argument(arguments) and self._repeats_training(arguments, {}):
                return None
            raise

        missing = [name for name in self.reading.survey.named("observed") if name in traced.survey.named("latent")]
        remaining = set(traced.survey.named("observed")) & self.reading.chain.terms.keys()
        shapes = {name: traced.program.graph.output_shapes.values[name].shape for name in remaining}
        if missing and remaining and not self._repeats_training(arguments, shapes):
            raise ModelError(
                f"Site '{missing[0]}' has no observations, but other sites have new ones. Pass all of them, and "
                f"mask '{missing[0]}' where it is unknown; or pass none, to answer for the training data."
            )
        return None if missing else traced

    def require_same_covariates(self, arguments: Arguments) -> None:
        if is_concrete(arguments) and not self._repeats_training(arguments, {}):
            raise ModelError(
                "With no observations the guide answers for its training data, but the other arguments are not "
                "theirs. Pass these series' observations too. For steps that have none yet, use `forecast`."
            )

    def equals_training(self, arguments: Arguments) -> Array | bool:
        """For arguments of which some are tracers."""
        new, old = jax.tree.leaves(arguments), jax.tree.leaves(self.arguments)
        if self.reading is None or self.reading.chain.scale != 1:
            return False
        if jax.tree.map(np.shape, arguments) != jax.tree.map(np.shape, self.arguments) or is_spread(old):
            return False
        traced = [isinstance(leaf, jax.core.Tracer) for leaf in new]
        if not any(traced) or not all(is_traced or a is b for is_traced, a, b in zip(traced, new, old)):
            return False
        return jnp.stack([jnp.array_equal(a, b, equal_nan=True) for t, a, b in zip(traced, new, old) if t]).all()

    def _require_no_arguments(self) -> None:
        try:
            inspect.signature(self.model).bind()
        except TypeError:
            raise ModelError("This guide has seen no data. Pass the model's arguments after `params`.") from None

    def _by_name(self, arguments: Arguments) -> dict[str, Any]:
        return inspect.signature(self.model).bind_partial(*arguments.args, **arguments.kwargs).arguments

    def _argument_pairs(self, arguments: Arguments) -> list[tuple[Any, Any]]:
        assert self.arguments is not None
        given = self._by_name(arguments)
        return [(given.get(name), old) for name, old in self._by_name(self.arguments).items()]

    def _lacks_an_argument(self, arguments: Arguments) -> bool:
        return any(new is None and old is not None for new, old in self._argument_pairs(arguments))

    def _repeats_training(self, arguments: Arguments, observed_shapes: dict[str, tuple[int, ...]]) -> bool:
        """Whether the observations are the training data's. Covariates may run on into the future."""
        assert self.reading is not None
        trained_on = self.reading.chain.program.graph.output_shapes.values
        if any(name not in trained_on or trained_on[name].shape != shape for name, shape in observed_shapes.items()):
            return False

        def extends(new: Any, old: Any) -> bool:
            if new is old or np.ndim(old) == 0:
                return True
            if not is_concrete(new):
                return False
            new, old = np.atleast_1d(new)[: len(old)], np.asarray(old)
            if {new.dtype.name, old.dtype.name} == {"float32", "float64"}:
                new, old = new.astype(np.float32), old.astype(np.float32)
            return new.shape == old.shape and bool(((new == old) | ((new != new) & (old != old))).all())

        pairs = [pair for pair in self._argument_pairs(arguments) if pair[0] is not None]
        return all(extends(*leaves) for pair in pairs for leaves in zip(*map(jax.tree.leaves, pair)))
