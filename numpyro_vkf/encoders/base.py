"""What the guide asks of an encoder."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from numpyro_vkf.chain import Chain
from numpyro_vkf.gaussian.factors import Regression
from numpyro_vkf.misfit import Misfit, NoiseShape
from numpyro_vkf.weights import Weight

Weights = Mapping[str, Any]


class Scales(NamedTuple):
    """The training data's units, from which an encoder that has inputs sets up its weights."""

    inputs: np.ndarray  # what `Encoder.inputs` gave
    globals_mean: np.ndarray
    globals_sd: np.ndarray
    path: np.ndarray  # (steps, series, d): the posterior mean
    observed_rows: np.ndarray  # (steps, series, r, d): the observations' own factors


class Encoder:
    """An encoder may stand in for the likelihood, reshape the posterior's noise, or both. It must be hashable."""

    weight_names: tuple[str, ...] = ()

    def initial_weights(self, scales: Scales | None, given: Weights | None) -> dict[str, Weight]:
        """Weights to train, starting from `given` if there are any."""
        raise NotImplementedError

    def inputs(self, chain: Chain, args: tuple, kwargs: dict[str, Any]) -> Array | None:
        """What it reads of the model's arguments."""
        return None

    def observation_factors(self, weights: Weights, inputs: Any, globals_: Array, seen: Any) -> Regression | None:
        """Factors to use in place of the model's likelihood. `seen` (steps, series, d) marks the observed slots."""
        return None

    def noise_shape(self, weights: Weights, misfit: Misfit) -> NoiseShape | None:
        return None
