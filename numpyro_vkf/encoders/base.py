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
    observed_factors: np.ndarray  # (steps, series, r, d): the observations' own factors


class Observed(NamedTuple):
    steps: Array  # (steps, series): the cells that have an observation
    slots: Array  # (d,): the slots that observations depend on


class Encoder:
    """An encoder may stand in for the likelihood, reshape the posterior's noise, or both. It must be hashable."""

    def weight_names(self, has_coefficients: bool) -> tuple[str, ...]:
        raise NotImplementedError

    def initial_weights(self, scales: Scales | None, given: Weights) -> dict[str, Weight]:
        """Weights to train, one for each name in `given`, starting from its value unless that is None."""
        raise NotImplementedError

    def inputs(self, chain: Chain, arguments: tuple[tuple, dict[str, Any]]) -> Array | None:
        """What it reads of the model's arguments."""
        return None

    def observation_factors(
        self, weights: Weights, inputs: Any, globals_: Array, observed: Any, memory: Array | None
    ) -> tuple[Regression | None, Array | None]:
        """Factors to use in place of the model's likelihood, and the memory from which later steps go on."""
        return None, memory

    def noise_shape(self, weights: Weights, misfit: Misfit) -> NoiseShape | None:
        return None

    def coefficient_shape(self, weights: Weights, scores: Array) -> NoiseShape:
        """For the noise of per-series coefficients, from what their Gaussian misses: (nodes, series, q)."""
        raise NotImplementedError
