"""Variational Kalman filtering for NumPyro."""

from numpyro_vkf import models, plots, reference
from numpyro_vkf.diagnostics.arviz import to_arviz
from numpyro_vkf.diagnostics.calibration import calibrate
from numpyro_vkf.diagnostics.checking import check
from numpyro_vkf.diagnostics.comparison import compare
from numpyro_vkf.diagnostics.refining import refine
from numpyro_vkf.diagnostics.report import Report
from numpyro_vkf.errors import InferenceError, ModelError, PoorFitWarning, StorageError
from numpyro_vkf.fitting import FitResult, fit
from numpyro_vkf.guide import AutoVKF
from numpyro_vkf.online.results import Filtered
from numpyro_vkf.storage.files import load, load_filtered, save, save_filtered
from numpyro_vkf.variational.encoders.correction import CorrectionLSTM
from numpyro_vkf.variational.encoders.observation import ObservationLSTM
from numpyro_vkf.variational.filter_loss import FilterLoss

__all__ = [
    "AutoVKF",
    "CorrectionLSTM",
    "FilterLoss",
    "Filtered",
    "FitResult",
    "InferenceError",
    "ModelError",
    "ObservationLSTM",
    "PoorFitWarning",
    "Report",
    "StorageError",
    "calibrate",
    "check",
    "compare",
    "fit",
    "load",
    "load_filtered",
    "models",
    "plots",
    "reference",
    "refine",
    "save",
    "save_filtered",
    "to_arviz",
]
