"""From Gaussian potentials to draws, marginals and the log evidence. Nothing here knows about NumPyro or a model.

The rest of the package reaches the recursions only through the names below. A `LinearGaussianModel` goes in. Its
`smooth` gives a `GaussianPath` to draw from, and its `filter` gives each step's `TwoSlice` marginal. A discrete
chain has `forward`, `smooth_windows` and `sample_choices`.
"""

from numpyro_vkf.solvers.discrete import IMPOSSIBLE, first_states, forward, next_states, sample_choices, smooth_windows
from numpyro_vkf.solvers.kalman import Gaussian, MomentMatch, TwoSlice, predict, update
from numpyro_vkf.solvers.model import LinearGaussianModel
from numpyro_vkf.solvers.path import GaussianPath, sample_forward
from numpyro_vkf.solvers.potentials import HALF_LOG_TWO_PI, Potentials, PseudoObservations, Transition, multiply
from numpyro_vkf.solvers.smoother import Messages, Smoothed

__all__ = [
    "HALF_LOG_TWO_PI",
    "IMPOSSIBLE",
    "Gaussian",
    "GaussianPath",
    "LinearGaussianModel",
    "Messages",
    "MomentMatch",
    "Potentials",
    "PseudoObservations",
    "Smoothed",
    "Transition",
    "TwoSlice",
    "first_states",
    "forward",
    "multiply",
    "next_states",
    "predict",
    "sample_choices",
    "sample_forward",
    "smooth_windows",
    "update",
]
