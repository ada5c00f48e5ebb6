"""`update`: continues a filter with the new steps alone."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_vkf.errors import ModelError
from numpyro_vkf.frontend.arguments import Arguments
from numpyro_vkf.frontend.audit import check_data, inspect_data
from numpyro_vkf.frontend.parser import DataSet, Parser
from numpyro_vkf.frontend.parsing import Hints
from numpyro_vkf.frontend.pieces import Pieces
from numpyro_vkf.online.filtering import gaussian_sum_filter
from numpyro_vkf.online.forms import Form, is_number
from numpyro_vkf.online.packed_step import PackedStep
from numpyro_vkf.online.regimes import regime_filter
from numpyro_vkf.online.results import Extent, Filtered, FilterState, signature
from numpyro_vkf.online.validation import FilterInfo, is_sound, validate_filter
from numpyro_vkf.runtime.compiling import jit_once
from numpyro_vkf.runtime.eager import is_concrete, is_on_host, is_sharded, require
from numpyro_vkf.variational.family import Variational
from numpyro_vkf.variational.params import ParamNames, Params, from_params


class Updater:
    """Continues a filter with arguments of one form. Raises if the model cannot be read in such pieces.

    There is one step, `_advance`. Where the model takes tracers, the step is compiled together with the model.
    Otherwise the model is traced on each call's data, as it also is to say what is wrong after a failure.
    """

    def __init__(
        self,
        parser: Parser,
        names: ParamNames,
        hints: Hints,
        levels: tuple[float, ...],
        form: Form,
        example: tuple[Params, FilterState, Arguments],
    ) -> None:
        self._names, self._levels, self._constants = names, levels, form.constants
        params, state = jax.tree.map(_stand_in, example[:2])
        self._piece, self._components = Arguments.of(*example[2].map(_stand_in)), None
        with jax.core.eval_context():
            self._pieces = Pieces(self._piece, parser, hints, state.predictions.pair.shape[-1])
            q = self._variational(self._pieces.made_up, params)
            self._components = q.observed and q.observed.components
            if q.inputs is not None and self._pieces.idle_steps:
                raise ModelError("`update` cannot serve windows with an ObservationLSTM. Use the default encoder.")
            if (held := state.predictions.pair.shape[2:]) != (given := q.ssm.filtered_shape):
                raise ModelError(
                    f"`now` holds {held[0]} series with {held[1]} numbers a step, but these arguments give {given[0]} "
                    f"with {given[1]}. Keep the time axis, as in `y[t : t + 1]`. Pass every series, with a mask for "
                    "those that have no news, to the model that `filter` was given. If its densities read earlier "
                    "steps, `filter` must have been given more steps than they reach back."
                )
            if is_concrete(example):
                _require_same_guide(signature(q), state.signature)
            globals_, pair = state.typical(q)
            self._pieces.require_same_densities(jax.tree.map(lambda x: x + 1e-3, globals_), pair, names.encoder.inputs)
        self._compiled = jax.jit(lambda params, state, numbers: self._step(params, state, self._with(numbers))[1][:2])
        self._packed: PackedStep | None = None
        is_table = (np.ndim(x) and not is_number(x) for x in jax.tree.leaves(self._piece))
        self._takes_tracers: bool | None = False if any(is_table) else None

    def _with(self, numbers: list[Any]) -> Arguments:
        return self._piece.with_leaves(is_number, numbers)

    def _variational(self, data: DataSet, params: Params) -> Variational:
        return from_params(data, params, self._names, self._components)

    def _step(self, params: Params, state: FilterState, piece: Arguments) -> tuple[tuple[DataSet, Variational], tuple]:
        data = self._pieces.read(piece)
        q = self._variational(data, params)
        times = range(1 + self._pieces.idle_steps, q.ssm.grid[0])
        return (data, q), _advance(q, state, Extent(times, data.parsed.series_shape, self._levels))

    def _can_compile(self, params: Params, state: FilterState, form: Form) -> bool:
        """Whether the model does the same with tracers. It may call NumPy on its data, or need their 64 bits."""

        def predictors(numbers: list[Any]) -> list[Array]:
            return _predictors(self._variational(self._pieces.read(self._with(numbers)), params), state)

        if form.constants != self._constants:
            return False
        if self._takes_tracers is not None:
            return self._takes_tracers
        if not is_on_host((params, state, form.numbers)):
            return not is_on_host(form.numbers)
        if all(np.isfinite(x).any() for x in form.numbers):  # a gap would show nothing
            # These values may happen to fit in 32 bits, where later ones will not.
            numbers = [x * (1 + 2.5e-8) if np.asarray(x).dtype == np.float64 else x for x in form.numbers]
            try:
                pairs = zip(jax.jit(predictors)(numbers), predictors(numbers))
            except (TypeError, IndexError, AttributeError):  # JAX's tracer errors are among these
                self._takes_tracers = False
            else:
                self._takes_tracers = all(np.allclose(*pair, atol=3e-3) for pair in pairs)
        return bool(self._takes_tracers)

    def __call__(self, params: Params, state: FilterState, piece: Arguments, form: Form) -> Filtered:
        if self._can_compile(params, state, form):
            if self._packed is None:
                self._packed = PackedStep(self._compiled, self._signature, (params, state, form.numbers))
            filtered, is_fine = self._packed(params, state, form.numbers)
            if not is_concrete(is_fine) or is_fine:
                return _checked(filtered, is_fine)
        (data, q), (filtered, (is_fine, is_same), info) = self._step(params, state, Arguments.of(*piece))
        is_fine &= is_same
        if is_concrete(is_fine) and not is_fine:  # with real data, each check can name its cause
            check_data(data.traced, _typical_inputs(q, state))
            _require_same_guide(signature(q), state.signature)
            validate_filter(jax.device_get(info))
        return _checked(filtered, is_fine)

    def _signature(self, params: Params) -> Array:
        return signature(self._variational(self._pieces.made_up, params))


def _checked(filtered: Filtered, is_fine: Any) -> Filtered:
    def validate(is_fine: Any) -> None:
        if not is_fine:
            raise ModelError("`update` met data or params that it cannot use. Call it outside `jax.jit` to see which.")

    if not (is_concrete(is_fine) and is_fine):
        require(validate, is_fine)
    return filtered


def _stand_in(leaf: Any) -> Any:
    is_hidden = isinstance(leaf, jax.core.Tracer) or (is_sharded(leaf) and not leaf.is_fully_replicated)
    return np.ones(leaf.shape, leaf.dtype) if is_hidden else leaf


def _typical_inputs(q: Variational, state: FilterState) -> dict[str, Any]:
    globals_, pair = state.typical(q)
    return q.ssm.inputs(globals_, jnp.broadcast_to(pair, q.ssm.shape))


@jit_once
def _predictors(q: Variational, state: FilterState) -> list[Array]:
    """Each term's linear predictors at a typical pair, in units that its density would notice."""
    globals_, pair = state.typical(q)
    if hmm := q.ssm.hmm:
        return [hmm.log_potentials(hmm.enumerate(q.ssm.program, globals_))]
    at = q.ssm.evaluate(globals_, jnp.broadcast_to(pair, q.ssm.shape))
    return [at.predictors[name] / term.family.units(at.densities[name]) for name, term in q.ssm.terms.items()]


@partial(jax.jit, static_argnums=2)
def _advance(q: Variational, state: FilterState, extent: Extent) -> tuple[Filtered, tuple[Array, Array], FilterInfo]:
    """The results; whether the data and the filter were sound, and whether this guide left `state`; and more."""
    filtered, info = (
        regime_filter(q, state, extent) if q.ssm.hmm else gaussian_sum_filter(q, state, extent, None, False)
    )
    data = inspect_data(q.ssm.program.run(_typical_inputs(q, state)), {}).values()
    is_fine = jnp.stack([is_sound(info), *(site.is_finite & site.is_in_support for site in data)]).all()
    return filtered, (is_fine, (signature(q) == state.signature).all()), info


def _require_same_guide(current: Array, stored: Array) -> None:
    for differs, what in zip(np.asarray(current) != np.asarray(stored), ["another model", "other params"]):
        if differs:
            raise ModelError(
                f"`now` was filtered with {what}. Call `filter` again on the history, and go on from that."
            )
