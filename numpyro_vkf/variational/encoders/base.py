"""What the guide asks of an encoder."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from numpyro_vkf.solvers import PseudoObservations
from numpyro_vkf.ssm import StateSpaceModel
from numpyro_vkf.variational.misfit import Misfit, NoiseShape
from numpyro_vkf.variational.whitening import Weight

Weights = Mapping[str, Any]


class Scales(NamedTuple):
    """The training data's units, from which an encoder that has inputs sets up its weights."""

    inputs: np.ndarray  # what `Encoder.inputs` gave
    globals_mean: np.ndarray
    globals_sd: np.ndarray
    path: np.ndarray  # (steps, series, d): the posterior mean
    observed_potentials: np.ndarray  # (steps, series, r, d): the observations' square-root precision


class Observed(NamedTuple):
    steps: Array  # (steps, series): the cells that have an observation
    components: Array  # (d,): those of the pair that observations depend on


class Encoder:
    """An encoder may stand in for the likelihood, reshape the posterior's noise, or both. It must be hashable."""

    def weight_names(self, has_nonlinear_params: bool) -> tuple[str, ...]:
        raise NotImplementedError

    def initial_weights(self, scales: Scales | None, given: Weights) -> dict[str, Weight]:
        """Weights to train, one for each name in `given`, starting from its value unless that is None."""
        raise NotImplementedError

    def inputs(self, ssm: StateSpaceModel, arguments: tuple[tuple, dict[str, Any]]) -> Array | None:
        """What it reads of the model's arguments."""
        return None

    def observation_potentials(
        self, weights: Weights, inputs: Any, globals_: Array, observed: Any, memory: Array | None
    ) -> tuple[PseudoObservations | None, Array | None]:
        """Potentials to use in place of the model's likelihood, and the memory from which later steps go on."""
        return None, memory

    def noise_shape(self, weights: Weights, misfit: Misfit) -> NoiseShape | None:
        return None

    def series_noise_shape(self, weights: Weights, scores: Array) -> NoiseShape:
        """For the noise of nonlinear per-series parameters, from what their Gaussian misses: (nodes, series, q)."""
        raise NotImplementedError
