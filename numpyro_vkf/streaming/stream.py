"""`update`: one compiled step for each form that the model's arguments take."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_vkf.compiling import jit_once
from numpyro_vkf.datasets import DataSets
from numpyro_vkf.eager import is_concrete, is_spread, require
from numpyro_vkf.encoders.base import Encoder
from numpyro_vkf.errors import ModelError
from numpyro_vkf.filtering.mixing import Extent, filter_chain
from numpyro_vkf.filtering.results import Filtered, FilterState, signature
from numpyro_vkf.filtering.strain import Strain, is_sound, raise_for_strain
from numpyro_vkf.inference.posterior import Posterior
from numpyro_vkf.params import Params, posterior_of
from numpyro_vkf.reading.arguments import Arguments
from numpyro_vkf.reading.model import Reading
from numpyro_vkf.reading.pieces import Pieces
from numpyro_vkf.reading.refusals import check_data, inspect_data
from numpyro_vkf.streaming.forms import is_number, with_numbers
from numpyro_vkf.streaming.packed_step import PackedStep


class Stream:
    """Continues a filter with arguments of one form. Raises if the model cannot be read in such pieces."""

    def __init__(
        self,
        data_sets: DataSets,
        encoder: Encoder,
        prefix: str,
        levels: tuple[float, ...],
        example: tuple[Params, FilterState, Arguments],
    ) -> None:
        self.encoder, self.prefix, self.levels = encoder, prefix, levels
        params, state, self.piece = jax.tree.map(_stand_in, example)

        def read(arguments: Arguments) -> Reading:
            return data_sets.read(arguments, data_sets.trace(arguments), is_made_up=True).reading

        with jax.core.eval_context():
            self.pieces = Pieces(self.piece, data_sets.trace, read)
            made_up = posterior_of(self.pieces.arguments, self.pieces.reading, params, encoder, prefix)
            self.observed = made_up.observed
            if (held := state.beliefs.pair.shape[2:]) != (given := made_up.chain.shape[1:]):
                raise ModelError(
                    f"`now` holds {held[0]} series with {held[1]} numbers a step, but these arguments give {given[0]} "
                    f"with {given[1]}. Keep the time axis, as in `y[t : t + 1]`. Pass every series, with a mask for "
                    "those that have no news, to the model that `filter` was given."
                )
            if is_concrete(example):
                _require_same_guide(signature(made_up), state.signature)
            globals_, pair = state.typical(made_up)
            self.pieces.require_same_densities(jax.tree.map(lambda x: x + 1e-3, globals_), pair, encoder.inputs)
        self._compiled = jax.jit(self._advance_numbers)
        self._packed: PackedStep | None = None
        self._is_traceable: bool | None = (
            False if any(np.ndim(x) and not is_number(x) for x in jax.tree.leaves(self.piece)) else None
        )

    def _suits_tracers(self, params: Params, state: FilterState, piece: Arguments, numbers: list[Any]) -> bool:
        """Whether the model does the same with tracers. It may call NumPy on its data, or need their 64 bits."""

        def coordinates(piece: Arguments) -> list[Array]:
            return _coordinates(self._posterior(params, piece)[0], state)

        if not is_concrete((params, state, numbers)) or is_spread(numbers):
            return not is_concrete(numbers) or is_spread(numbers)
        if self._is_traceable is None and all(np.isfinite(x).any() for x in numbers):  # a gap would show nothing
            # These values may happen to fit in 32 bits, where later ones will not.
            numbers = [x * (1 + 2.5e-8) if np.asarray(x).dtype == np.float64 else x for x in numbers]
            piece = with_numbers(piece, numbers)
            try:
                traced = jax.jit(lambda numbers: coordinates(with_numbers(piece, numbers)))(numbers)
            except (TypeError, IndexError, AttributeError):  # JAX's tracer errors are among these
                self._is_traceable = False
            else:
                self._is_traceable = all(np.allclose(*pair, atol=3e-3) for pair in zip(traced, coordinates(piece)))
        return bool(self._is_traceable)

    def _posterior(self, params: Params, piece: Arguments) -> tuple[Posterior, Reading]:
        reading = self.pieces.read(piece)
        posterior = posterior_of(piece, reading, params, self.encoder, self.prefix)
        if posterior.observed is not None and self.observed is not None:  # a few steps may not show every slot
            posterior = dataclasses.replace(posterior, observed=posterior.observed._replace(slots=self.observed.slots))
        return posterior, reading

    def _extent(self, reading: Reading) -> Extent:
        return Extent(range(1, reading.chain.shape[0]), reading.series_shape, self.levels)

    def _advance_numbers(self, params: Params, state: FilterState, numbers: list[Any]) -> tuple[Filtered, Array, Array]:
        posterior, reading = self._posterior(params, with_numbers(self.piece, numbers))
        return _advance(posterior, state, self._extent(reading))[:3]

    def _signature(self, params: Params) -> Array:
        return signature(posterior_of(self.pieces.arguments, self.pieces.reading, params, self.encoder, self.prefix))

    def update(self, params: Params, state: FilterState, piece: Arguments, numbers: list[Any]) -> Filtered:
        if self._is_traceable or self._suits_tracers(params, state, piece, numbers):
            self._packed = self._packed or PackedStep(self._compiled, self._signature, (params, state, numbers))
            if packed := self._packed(params, state, numbers):
                filtered, is_fine = packed
            else:
                filtered, is_fine, is_same = self._compiled(params, state, numbers)
                if not is_concrete(is_fine := is_fine & is_same):
                    require(_require_fine, is_fine)
                    return filtered
            if is_fine:
                return filtered
        # With real data in hand, each check can say what is wrong.
        posterior, reading = self._posterior(params, piece)
        filtered, is_fine, is_same, strain = _advance(posterior, state, self._extent(reading))
        if is_concrete(is_fine := is_fine & is_same) and not is_fine:
            check_data(reading.chain.program, _typical_inputs(posterior, state), reading.survey)
            _require_same_guide(signature(posterior), state.signature)
            raise_for_strain(jax.device_get(strain))
        require(_require_fine, is_fine)
        return filtered


def _stand_in(leaf: Any) -> Any:
    return (
        np.ones(leaf.shape, leaf.dtype)
        if isinstance(leaf, jax.core.Tracer) or (is_spread(leaf) and not leaf.is_fully_replicated)
        else leaf
    )


def _typical_inputs(posterior: Any, state: FilterState) -> dict[str, Any]:
    globals_, pair = state.typical(posterior)
    return posterior.chain.inputs(globals_, jnp.broadcast_to(pair, posterior.chain.shape))


@jit_once
def _coordinates(posterior: Posterior, state: FilterState) -> list[Array]:
    """Each term's coordinates at a typical pair, in units that its density would notice."""
    chain, (globals_, pair) = posterior.chain, state.typical(posterior)
    at = chain.evaluate(globals_, jnp.broadcast_to(pair, chain.shape))
    return [at.coordinates[name] / term.family.units(at.densities[name]) for name, term in chain.terms.items()]


@partial(jax.jit, static_argnums=2)
def _advance(posterior: Any, state: FilterState, extent: Extent) -> tuple[Filtered, Array, Array, Strain]:
    """The results, whether the data and the filter were sound, and whether `state` was left by this guide."""
    filtered, strain = filter_chain(posterior, state, extent)
    finite, in_support, _ = inspect_data(posterior.chain.program, _typical_inputs(posterior, state), {})
    is_fine = jnp.stack([is_sound(strain), *finite.values(), *in_support.values()]).all()
    return filtered, is_fine, (signature(posterior) == state.signature).all(), strain


def _require_same_guide(current: Array, stored: Array) -> None:
    for differs, what in zip(np.asarray(current) != np.asarray(stored), ["another model", "other params"]):
        if differs:
            raise ModelError(
                f"`now` was filtered with {what}. Call `filter` again on the history, and go on from that."
            )


def _require_fine(is_fine: Array) -> None:
    if not is_fine:
        raise ModelError("`update` met data or params that it cannot use. Call it outside `jax.jit` to see which.")
