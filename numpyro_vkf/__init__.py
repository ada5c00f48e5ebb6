"""Variational Kalman filtering for NumPyro."""

from numpyro_vkf import models, reference
from numpyro_vkf.diagnostics.arviz import to_arviz
from numpyro_vkf.encoders.correction import CorrectionLSTM
from numpyro_vkf.encoders.observation import ObservationLSTM
from numpyro_vkf.errors import InferenceError, ModelError
from numpyro_vkf.guide import AutoVKF
from numpyro_vkf.inference.filtering import Filtered
from numpyro_vkf.objectives import FilterLoss

__all__ = [
    "AutoVKF",
    "CorrectionLSTM",
    "FilterLoss",
    "Filtered",
    "InferenceError",
    "ModelError",
    "ObservationLSTM",
    "models",
    "reference",
    "to_arviz",
]
