"""The training loop of `fit` and `calibrate`: NumPyro's own `SVI`, at a rate that decays whenever the loss stalls."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
from jax import Array, lax
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.svi import SVIState

from numpyro_vkf.approximation.gaussian import Approximation
from numpyro_vkf.frontend.parser import DataSet
from numpyro_vkf.guide import add_log_density
from numpyro_vkf.ssm import StateSpaceModel
from numpyro_vkf.variational.family import Learned, Stored, Variational, sampler, standard_noise
from numpyro_vkf.variational.params import ParamNames, Params, from_params
from numpyro_vkf.variational.planning import planned_for_training
from numpyro_vkf.variational.resampling import resampled_log_weights
from numpyro_vkf.variational.weighting import prior_log_weight
from numpyro_vkf.variational.whitening import Whitening

ADAM = optax.adam(0.01)

_STAGE, _MOST_STAGES = 200, 25  # steps, and stages at any one rate
_RATES = 1.0, 0.3, 0.1, 0.03  # times the optimiser's own
_LEAST_GAIN = 0.02  # nats from one stage to the next, beyond their noise
_TAIL = 0.02  # of a stage's losses at either end, which are clipped so that one wild draw cannot hide a trend


def is_falling(before: np.ndarray, after: np.ndarray) -> bool:
    """Whether the losses of one stage are clearly below those of the stage before."""
    stages = [x[np.isfinite(x)].astype(float) for x in (before, after)]
    if min(map(len, stages)) < 2:
        return False
    before, after = (x.clip(*np.quantile(x, [_TAIL, 1 - _TAIL])) for x in stages)
    error = np.sqrt(before.var() / len(before) + after.var() / len(after))
    return bool(before.mean() - after.mean() > _LEAST_GAIN + error)


class Trainer:
    """An `SVI` with `Trace_ELBO`. Its steps are compiled once for all traced arguments of the same shapes.

    Args:
        args, kwargs: The arguments that are not traced, and come first.
    """

    def __init__(
        self, model: Callable, guide: Callable, optimiser: Any = ADAM, args: tuple = (), kwargs: Any = None
    ) -> None:
        scaled = optax.chain(optimiser, optax.inject_hyperparams(optax.scale)(step_size=1.0))
        self.svi = SVI(model, guide, scaled, Trace_ELBO())

        def run_stage(state: SVIState, rate: Array, count: Array, traced: tuple) -> tuple[SVIState, Array]:
            def step(index: Array, carry: tuple[SVIState, Array]) -> tuple[SVIState, Array]:
                state, loss = self.svi.stable_update(carry[0], *args, *traced, **(kwargs or {}))
                return state, carry[1].at[index].set(loss)

            return lax.fori_loop(0, count, step, (optax.tree_utils.tree_set(state, step_size=rate), jnp.zeros(_STAGE)))

        self._run_stage = jax.jit(run_stage)

    def stages(self, state: SVIState, *traced: Any, num_steps: int | None = None) -> Iterator[tuple[SVIState, Any]]:
        """The state after each stage, and its losses: until they have converged, or for `num_steps` at one rate."""

        def run(rate: float, count: int) -> np.ndarray:
            nonlocal state
            state, losses = self._run_stage(state, np.array(rate, jnp.result_type(float)), count, traced)
            return np.asarray(losses)[:count]

        before = None
        for done in range(0, num_steps or 0, _STAGE):
            losses = run(1.0, min(_STAGE, (num_steps or 0) - done))
            yield state, losses
        for rate in _RATES if num_steps is None else ():
            for _ in range(_MOST_STAGES):
                losses = run(rate, _STAGE)
                yield state, losses
                has_stalled, before = before is not None and not is_falling(before, losses), losses
                if has_stalled:
                    break


class Start(NamedTuple):
    """Where training begins on one data set, for a model that has no params of its own and takes no minibatches."""

    data: DataSet
    names: ParamNames
    params: Params
    whitenings: Mapping[str, Whitening]  # by param
    approximation: Approximation
    stored: Stored


def is_worth_storing(ssm: StateSpaceModel) -> bool:
    """Whether the data decide what draws share. On small data they never do, so that a later fit has the same code."""
    return bool(ssm.num_nonlinear_params) or not ssm.is_small


def _is_whitening(x: Any) -> bool:
    return isinstance(x, Whitening)


def _learned(whitenings: Learned, steps: Learned) -> Learned:
    return jax.tree.map(Whitening.__call__, whitenings, steps, is_leaf=_is_whitening)


def _parsed_guide(q: Variational | None, approximation: Approximation, whitenings: Learned) -> None:
    """The guide and the model in one. With no q it only declares its params, which is all that `svi.init` needs."""
    steps = numpyro.param("steps", jax.tree.map(Whitening.no_steps, whitenings, is_leaf=_is_whitening))
    if q is None:
        return
    q, key = replace(q, learned=_learned(whitenings, steps)), numpyro.prng_key()
    draw = sampler(q, approximation)(standard_noise(q.bare, key))
    add_log_density("log_ratio", -prior_log_weight(q, draw) - resampled_log_weights(q, draw, key)[0].sum())


@lru_cache(maxsize=4)
def _parsed_trainer(optimiser: optax.GradientTransformation, structure: Hashable) -> Trainer:
    """One for each `structure`, so that the compiled steps of only a few are kept."""
    return Trainer(lambda *_: None, _parsed_guide, optimiser)


def train_parsed(
    start: Start, key: Array, optimiser: Any = ADAM, num_steps: int | None = None
) -> Iterator[tuple[dict[str, Any], np.ndarray]]:
    """The params after each of `Trainer.stages`, and its losses.

    The data, the priors' numbers and the start are all arguments of the step, so others of the same shapes share it.
    """
    data, names, params, by_name, approximation, stored = start
    stored = stored if is_worth_storing(data.ssm) else Stored()
    q = planned_for_training(replace(from_params(data, params, names), stored=stored), params[names.variance])
    whitenings = names.learned(data.parsed, {name: x for name, x in by_name.items() if np.ndim(params[name])})
    trainer = _parsed_trainer(optimiser, jax.tree.structure(q))
    first = trainer.svi.init(key, None, approximation, whitenings)
    for state, losses in trainer.stages(first, q, approximation, whitenings, num_steps=num_steps):
        learned = _learned(whitenings, trainer.svi.get_params(state)["steps"])
        yield {**params, **names.params(data.parsed, learned)}, losses
