"""`update`: one compiled step for each form that the model's arguments take."""

import dataclasses
import operator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_vkf.compiling import jit_once
from numpyro_vkf.datasets import DataSets
from numpyro_vkf.eager import is_at_hand, is_concrete, is_spread, require
from numpyro_vkf.encoders.base import Encoder
from numpyro_vkf.errors import ModelError
from numpyro_vkf.inference.filtering import Filtered, FilterState, Report, Strain, filter_chain, signature
from numpyro_vkf.inference.posterior import Posterior
from numpyro_vkf.inference.trust import is_sound, raise_for_strain
from numpyro_vkf.packing import Packing
from numpyro_vkf.params import Params, posterior_of
from numpyro_vkf.reading.arguments import Arguments
from numpyro_vkf.reading.model import Reading
from numpyro_vkf.reading.pieces import Pieces
from numpyro_vkf.reading.refusals import check_data, inspect_data

_MOST_PACKED = 2**18  # bytes of results. Larger ones stay on their device.


def _is_number(leaf: Any) -> bool:
    return isinstance(leaf, float | np.floating | jax.Array) or (
        isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf"
    )


def form_of(arguments: Arguments) -> tuple[tuple, list[Any]]:
    """What one compiled step serves, and the leaves that may change from call to call."""
    leaves, tree = jax.tree.flatten(arguments)
    return (tree, *map(_form_of_leaf, leaves)), [leaf for leaf in leaves if _is_number(leaf)]


def _form_of_leaf(leaf: Any) -> Any:
    if (is_number := _is_number(leaf)) or getattr(leaf, "shape", None):
        return getattr(leaf, "shape", ()), is_number
    return leaf if leaf.__hash__ else id(leaf)


def _with_numbers(arguments: Arguments, numbers: list[Any]) -> Arguments:
    leaves, tree = jax.tree.flatten(arguments)
    remaining = iter(numbers)
    return jax.tree.unflatten(tree, [next(remaining) if _is_number(leaf) else leaf for leaf in leaves])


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
                    f"with {given[1]}. Pass every series, with a mask for those that have no news, to the model that "
                    "`filter` was given."
                )
            if is_concrete(example):
                _require_same_guide(signature(made_up), state.signature)
            globals_, pair = state.typical(made_up)
            self.pieces.require_same_densities(jax.tree.map(lambda x: x + 1e-3, globals_), pair, encoder.inputs)
        self._compiled, self._sign = jax.jit(self._advance_numbers), jax.jit(self._signature)
        self._packed: _PackedStep | None = None
        self._signed: tuple[list[Any], bytes] = [], b""
        self._is_traceable: bool | None = (
            False if any(np.ndim(x) and not _is_number(x) for x in jax.tree.leaves(self.piece)) else None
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
            piece = _with_numbers(piece, numbers)
            try:
                traced = jax.jit(lambda numbers: coordinates(_with_numbers(piece, numbers)))(numbers)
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

    def _report(self, reading: Reading) -> Report:
        return Report(range(1, reading.chain.shape[0]), reading.series_shape, self.levels)

    def _advance_numbers(self, params: Params, state: FilterState, numbers: list[Any]) -> tuple[Filtered, Array, Array]:
        posterior, reading = self._posterior(params, _with_numbers(self.piece, numbers))
        return _advance(posterior, state, self._report(reading))[:3]

    def _signature(self, params: Params) -> Array:
        return signature(posterior_of(self.pieces.arguments, self.pieces.reading, params, self.encoder, self.prefix))

    def _signature_on_host(self, params: Params) -> bytes | None:
        """Of params at hand. A checksum takes as long as a step, so that of arrays which cannot change is kept."""
        leaves, (known, found) = jax.tree.leaves(params), self._signed
        if known and len(known) == len(leaves) and all(map(operator.is_, leaves, known)):
            return found
        if not is_at_hand(leaves) or not is_concrete(signed := self._sign(params)):
            return None
        self._signed = leaves if all(isinstance(x, Array) for x in leaves) else [], (found := signed.tobytes())
        return found

    def _try_packed(self, params: Params, state: FilterState, numbers: list[Any]) -> Filtered | None:
        """The quickest way, for a small step outside any trace. None if that does not apply, or something is wrong."""
        if self._packed is None:
            self._packed = _PackedStep(self._compiled, params, state, numbers)
        leaves = jax.tree.leaves(state)
        if self._packed.results.bytes > _MOST_PACKED or not is_at_hand(leaves + numbers):
            return None
        is_same = self._signature_on_host(params) == state.signature.tobytes()
        return self._packed(params, leaves, numbers) if is_same else None

    def update(self, params: Params, state: FilterState, piece: Arguments, numbers: list[Any]) -> Filtered:
        if self._is_traceable or self._suits_tracers(params, state, piece, numbers):
            if filtered := self._try_packed(params, state, numbers):
                return filtered
            filtered, is_fine, is_same = self._compiled(params, state, numbers)
            if not is_concrete(is_fine := is_fine & is_same):
                require(_require_fine, is_fine)
                return filtered
            if is_fine:
                return filtered
        # With real data in hand, each check can say what is wrong.
        posterior, reading = self._posterior(params, piece)
        filtered, is_fine, is_same, strain = _advance(posterior, state, self._report(reading))
        if is_concrete(is_fine := is_fine & is_same) and not is_fine:
            check_data(reading.chain.program, _typical_inputs(posterior, state), reading.survey)
            _require_same_guide(signature(posterior), state.signature)
            raise_for_strain(jax.device_get(strain))
        require(_require_fine, is_fine)
        return filtered


class _PackedStep:
    """A step whose state goes in, and whose results come out, as one array. Those results are NumPy's."""

    def __init__(self, step: Any, *example: Any) -> None:
        like = step.eval_shape(*example)[0]
        self.state, self.results = Packing(like.state), Packing(like)

        def packed(params: Params, words: Array, numbers: list[Any]) -> Array:
            filtered, is_fine, _ = step(params, self.state.unpack(words), numbers)
            return self.results.pack((filtered, is_fine.astype(jnp.uint32)))

        self._compiled = jax.jit(packed)

    def __call__(self, params: Params, state: list[Any], numbers: list[Any]) -> Filtered | None:
        words = self._compiled(params, self.state.pack_on_host(state), numbers)
        if isinstance(words, jax.core.Tracer) or not (words := np.asarray(words))[-1]:
            return None
        return self.results.unpack_on_host(words)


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
def _advance(posterior: Any, state: FilterState, report: Report) -> tuple[Filtered, Array, Array, Strain]:
    """The results, whether the data and the filter were sound, and whether `state` was left by this guide."""
    filtered, strain = filter_chain(posterior, state, report)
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
