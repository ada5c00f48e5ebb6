"""Tells whether two values of the globals describe the same regimes under other labels."""

from typing import cast

import numpy as np
from jax import Array
from scipy.optimize import linear_sum_assignment

from numpyro_vkf.hmm import HiddenMarkovModel
from numpyro_vkf.outputs import Globals
from numpyro_vkf.runtime.compiling import jit_once
from numpyro_vkf.solvers import smooth_windows
from numpyro_vkf.ssm import StateSpaceModel

_LARGEST_MISMATCH = 0.1  # of the cells' probability. A fixed first regime, or an uneven prior, shifts a little.


@jit_once
def _choice_probabilities(ssm: StateSpaceModel, globals_: Globals) -> Array:
    hmm = cast(HiddenMarkovModel, ssm.hmm)
    return smooth_windows(hmm.log_potentials(hmm.enumerate(ssm.program, globals_))).sum(2)[int(hmm.grid[0] > 1) :]


def is_relabelling(ssm: StateSpaceModel, one: Globals, other: Globals) -> bool:
    """Whether some permutation of the labels, other than the identity, makes the regimes' posteriors agree."""
    if ssm.hmm is None or not ssm.hmm.sites:
        return False
    first, second = (np.reshape(_choice_probabilities(ssm, x), (-1, ssm.hmm.choices)) for x in (one, other))
    labels, partners = linear_sum_assignment(first.T @ second, maximize=True)
    return bool(
        (labels != partners).any() and 0.5 * np.abs(first - second[:, partners]).sum(1).mean() < _LARGEST_MISMATCH
    )
