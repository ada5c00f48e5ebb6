"""The training loop of `fit` and `calibrate`: NumPyro's own `SVI`, at a rate that decays whenever the loss stalls."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.svi import SVIState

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
