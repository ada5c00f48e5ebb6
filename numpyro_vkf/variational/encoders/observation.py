"""The encoder that learns the likelihood from raw inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.linalg import block_diag

from numpyro_vkf.errors import ModelError
from numpyro_vkf.solvers import PseudoObservations
from numpyro_vkf.ssm import StateSpaceModel
from numpyro_vkf.variational.encoders.base import Encoder, Observed, Scales, Weights
from numpyro_vkf.variational.encoders.lstm import LSTM_WEIGHTS, initial_lstm, run_lstm, with_bias
from numpyro_vkf.variational.whitening import Weight, whitened

_SKIP_STEP = 3.0


@jax.custom_vjp
def _calm_gradient(outputs: Array) -> Array:
    """The identity, with its gradient scaled down while the potentials are far off.

    The first gradients are thousands of times the later ones, and Adam would remember them for most of a run.
    Near the optimum the gradient of each target z is about standard normal, and the scale is 1.
    """
    return outputs


_calm_gradient.defvjp(lambda outputs: (outputs, None), lambda _, g: (g / jnp.maximum(1.0, jnp.mean(g[..., -1] ** 2)),))


@dataclass(frozen=True)
class ObservationLSTM(Encoder):
    """Reads raw inputs and the globals, and emits each step's observation potential in place of the likelihood.

    The model's own transition does the rest. The potential is in square-root form, -|R w - z|² / 2, and R and z have a
    linear skip from the inputs. Its answers are only as good as its training, and only on data like those it saw.

    `features` takes the model's arguments and returns (time, [series,] features).

    Example::

        encoder = ObservationLSTM(lambda x, y: jnp.stack([y, x], -1), hidden_size=24)
    """

    features: Callable[..., Any]
    hidden_size: int = 24

    def weight_names(self, has_nonlinear_params: bool) -> tuple[str, ...]:
        if has_nonlinear_params:
            raise ModelError(
                "ObservationLSTM cannot see a per-series scale or coefficient. Use the default encoder, or share that "
                "site among the series."
            )
        return LSTM_WEIGHTS

    def inputs(self, ssm: StateSpaceModel, arguments: tuple[tuple, dict[str, Any]]) -> Array:
        if ssm.shape[0] == 1 or not ssm.observed_terms:
            raise ModelError(
                "ObservationLSTM stands in for the likelihood of each step of a continuous path, and this model has "
                "none that it could stand in for. Use the default encoder."
            )
        args, kwargs = arguments
        features, (steps, series, _) = jnp.asarray(self.features(*args, **kwargs), float), ssm.shape
        if features.ndim < 2 or len(features) != steps - 1 or np.prod(features.shape[1:-1]) != series:
            expected = f"({steps - 1}, {series}, features)" if series > 1 else f"({steps - 1}, features)"
            raise ModelError(
                f"ObservationLSTM's features have shape {features.shape}, but the model needs {expected}: time "
                "first, then the series, then the features. `jnp.stack([y, x], -1)` gives that form."
            )
        return jnp.where(jnp.isfinite(features), features, 0.0).reshape(steps - 1, series, -1)

    def initial_weights(self, scales: Scales | None, given: Weights) -> dict[str, Weight]:
        assert scales is not None
        size, hidden = scales.path.shape[-1], self.hidden_size
        mean = np.concatenate([scales.inputs.mean((0, 1)), scales.globals_mean])
        # A global's range matters little next to the data's, so it enters at a tenth of their weight.
        sd = np.concatenate([scales.inputs.std((0, 1)), 10 * scales.globals_sd])
        sd = np.where(sd > 0, sd, 1.0)
        standardise = np.block([[np.diag(1 / sd), np.zeros((len(sd), 1))], [-mean / sd, 1.0]])

        # One unit of an output is a typical row of the likelihood, or one sd of its residual about the mean path.
        information = np.sqrt((scales.observed_potentials**2).sum(2).mean((0, 1)))
        information = np.where(information > 0, information, 1.0)
        centre, sway = scales.path[1:].mean((0, 1)), scales.path[1:].std((0, 1))
        residual = np.sqrt(1 + np.max(information * sway * (scales.observed_potentials != 0).any((0, 1, 2))) ** 2)
        row_units = np.block([[np.diag(information), (information * centre)[:, None]], [np.zeros(size), residual]])
        units = np.kron(np.eye(scales.observed_potentials.shape[2]), row_units)

        # The skip takes long steps and the LSTM short ones, so that the LSTM learns only what is not linear.
        read = block_diag(np.eye(hidden) / hidden, _SKIP_STEP * standardise)
        from_input, from_hidden = initial_lstm(len(sd), hidden)
        output = 0.03 * np.random.default_rng(1).normal(size=(len(read), len(units)))
        output[:hidden] = 0
        # R and -R are equally good, and a start at zero can settle on each for a part of the inputs' range.
        typical = scales.observed_potentials.mean((0, 1)) / information
        output[-1] += np.pad(typical, ((0, 0), (0, 1))).ravel() / _SKIP_STEP
        fresh = dict(zip(LSTM_WEIGHTS, [standardise @ from_input, from_hidden, read @ output @ units]))
        values = {name: fresh[name] if value is None else value for name, value in given.items()}
        return {
            "lstm_input": whitened(values["lstm_input"], standardise, np.eye(4 * hidden)),
            "lstm_hidden": Weight(np.asarray(values["lstm_hidden"], jnp.result_type(float))),
            "lstm_output": whitened(values["lstm_output"], read, units),
        }

    def observation_potentials(
        self, weights: Weights, inputs: Array, globals_: Array, observed: Observed, memory: Array | None
    ) -> tuple[PseudoObservations, Array]:
        seen = observed.steps[..., None]
        inputs = jnp.where(seen[1:], inputs, 0.0)  # a gap's filler must change nothing
        inputs = jnp.concatenate([inputs, jnp.broadcast_to(globals_, (*inputs.shape[:2], len(globals_)))], -1)
        hidden, memory = run_lstm(weights["lstm_input"], weights["lstm_hidden"], with_bias(inputs), memory)
        read = with_bias(jnp.concatenate([hidden, inputs], -1))
        outputs = jnp.matmul(read, weights["lstm_output"], precision="highest")
        outputs = _calm_gradient(outputs.reshape(*inputs.shape[:2], -1, len(observed.components) + 1))
        outputs = jnp.pad(outputs, ((1, 0), (0, 0), (0, 0), (0, 0)))
        # On other components a potential could report an observation a step late, which would mislead a filter.
        rows = outputs[..., :-1] * (seen & observed.components)[:, :, None]
        return PseudoObservations(rows, outputs[..., -1] * seen), memory
