"""The default encoder."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from numpyro_vkf.encoders.base import Encoder, Scales, Weights
from numpyro_vkf.encoders.lstm import initial_lstm, run_lstm, with_bias
from numpyro_vkf.misfit import BASIS, FEATURES, Misfit, NoiseShape
from numpyro_vkf.weights import Weight


@dataclass(frozen=True)
class CorrectionLSTM(Encoder):
    """Learns what the best Gaussian posterior misses: the skew and the tails of each step.

    It reads, backwards in time, how far each step's densities are from quadratic, and reshapes that step's noise.
    Its outputs are multiplied by the size of that misfit, so on a linear-Gaussian model the guide is exact whatever
    the weights are. Untrained, it leaves the Gaussian as it is.

    Example::

        guide = AutoVKF(model, encoder=CorrectionLSTM(hidden_size=16))
    """

    hidden_size: int = 16
    weight_names = ("lstm_input", "lstm_hidden", "lstm_output")

    def initial_weights(self, scales: Scales | None, given: Weights | None) -> dict[str, Weight]:
        output = np.zeros((self.hidden_size + FEATURES + 1, 4 * BASIS))
        values = given or dict(zip(self.weight_names, [*initial_lstm(FEATURES, self.hidden_size), output]))
        return {name: Weight(np.asarray(value, jnp.result_type(float))) for name, value in values.items()}

    def noise_shape(self, weights: Weights, misfit: Misfit) -> NoiseShape:
        features = jnp.arcsinh(3 * misfit.features)
        hidden, _ = run_lstm(weights["lstm_input"], weights["lstm_hidden"], features, reverse=True)
        read = with_bias(jnp.concatenate([hidden, features], -1))
        outputs = jnp.matmul(read, weights["lstm_output"], precision="highest")
        outputs = 0.1 * outputs * jnp.tanh(3 * misfit.size)[..., None]
        return NoiseShape(outputs.reshape(*outputs.shape[:-1], 4, BASIS))
