"""The default encoder."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_vkf.variational.encoders.base import Encoder, Scales, Weights
from numpyro_vkf.variational.encoders.lstm import LSTM_WEIGHTS, initial_lstm, run_lstm, with_bias
from numpyro_vkf.variational.misfit import BASIS, FEATURES, Misfit, NoiseShape
from numpyro_vkf.variational.whitening import Weight


@dataclass(frozen=True)
class CorrectionLSTM(Encoder):
    """Learns what the Gaussian variational approximation misses: the skew and the tails of each step.

    It reads, backwards in time, how far each step's densities are from quadratic, and reshapes that step's noise.
    Its outputs are multiplied by the size of that misfit, so on a linear-Gaussian model the guide is exact whatever
    the weights are. Untrained, it leaves the Gaussian as it is. A second LSTM does the same for per-series scales and
    coefficients, from the scores of each series' marginal likelihood.

    Its weights are (11, 4 h), (h, 4 h) and (h + 11, 12) for a `hidden_size` of h, whatever the model and the data.

    Example::

        guide = AutoVKF(model, encoder=CorrectionLSTM(hidden_size=16))
    """

    hidden_size: int = 16

    def weight_names(self, has_nonlinear_params: bool) -> tuple[str, ...]:
        return LSTM_WEIGHTS + tuple(f"series_{name}" for name in LSTM_WEIGHTS if has_nonlinear_params)

    def initial_weights(self, scales: Scales | None, given: Weights) -> dict[str, Weight]:
        size = self.hidden_size
        for_path = [*initial_lstm(FEATURES, size), np.zeros((size + FEATURES + 1, 4 * BASIS))]
        fresh = dict(zip(self.weight_names(True), [*for_path, *initial_lstm(1, size), np.zeros((size + 4, 4))]))
        values = {name: fresh[name] if value is None else value for name, value in given.items()}
        return {name: Weight(np.asarray(value, jnp.result_type(float))) for name, value in values.items()}

    def noise_shape(self, weights: Weights, misfit: Misfit) -> NoiseShape:
        features = jnp.arcsinh(3 * misfit.features)
        # With no input and no bias it stays at rest, so a padded series is read as it would be alone.
        has_begun = lax.cummax(misfit.size, reverse=True)[..., None] > 0
        inputs = jnp.where(has_begun, with_bias(features), 0.0)
        hidden, _ = run_lstm(weights["lstm_input"], weights["lstm_hidden"], inputs, reverse=True)
        read = with_bias(jnp.concatenate([hidden, features], -1))
        outputs = jnp.matmul(read, weights["lstm_output"], precision="highest")
        outputs = 0.1 * outputs * jnp.tanh(3 * misfit.size)[..., None]
        return NoiseShape(jnp.moveaxis(outputs, -1, 0).reshape(4, BASIS, *outputs.shape[:-1]))

    def series_noise_shape(self, weights: Weights, scores: Array) -> NoiseShape:
        features = jnp.arcsinh(scores)
        inputs = with_bias(features[..., None])
        hidden, _ = run_lstm(weights["series_lstm_input"], weights["series_lstm_hidden"], inputs)
        read = with_bias(jnp.concatenate([hidden[-1], jnp.moveaxis(features, 0, -1)], -1))
        outputs = jnp.matmul(read, weights["series_lstm_output"], precision="highest")
        outputs = 0.1 * outputs * jnp.tanh(jnp.linalg.norm(features, axis=0))[..., None]
        return NoiseShape(jnp.moveaxis(outputs, -1, 0)[:, None] * jnp.eye(BASIS)[0, :, None, None])
