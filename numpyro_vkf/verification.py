"""Refuses to draw from params whose importance weights show that training left the globals far off."""

from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from numpyro_vkf.errors import InferenceError
from numpyro_vkf.variational.reweighting import Reweighted, reweigh
from numpyro_vkf.variational.sampling import GROUP, WeightedGlobals

DRAWS, _MOST_ROUNDS = 256, 8  # in a round
_LARGEST_SHIFT, _SURE_SHIFT = 0.5, 0.35  # sds: of the estimate, and of what it surely exceeds
_LARGEST_RATIO = 2.0  # between the guide's sd and the true one, either way
_LEAST_POWER = 1e-3
_MOST_LOST = 0.25


def _fault(found: Reweighted, labels: list[str]) -> str | None:
    shift, precision, power, lost = found
    if lost > _MOST_LOST:
        return f"the model's density overflows, or is lost in rounding, at {lost:.0%} of the draws"
    if (least := precision.least()).max() > _LARGEST_RATIO**2:
        return f"the sd of {labels[least.argmax()]} is over twice the true one"
    if (most := precision.most()).min() < _LARGEST_RATIO**-2:
        return f"the sd of {labels[most.argmin()]} is under half the true one"
    if (is_off := (shift.value > _LARGEST_SHIFT) & (shift.least() > _SURE_SHIFT)).any():
        worst = np.argmax(is_off * shift.value)
        return f"the mean of {labels[worst]} is about {shift.value[worst]:.2g} sd off"
    return "the globals are far from their posterior" if power < _LEAST_POWER else None


def _is_in_doubt(found: Reweighted) -> bool:
    (shift, shift_error), (precision, error), *_ = found
    is_in_range = (precision - error > _LARGEST_RATIO**-2) & (precision + error < _LARGEST_RATIO**2)
    return not (is_in_range & (shift + shift_error < _LARGEST_SHIFT)).all()


def find_fault(weigh: Callable[[Array], WeightedGlobals], labels: list[str]) -> str:
    """What is wrong with the globals, or nothing. `weigh` draws a round. Its keys are fixed, and so is the answer."""
    vectors, log_weights = [], []
    for index in range(_MOST_ROUNDS):
        drawn = weigh(jax.random.key(index))
        vectors.append(drawn.vectors)
        log_weights.append(drawn.prior + drawn.series.sum(1, dtype=float))
        found = reweigh(np.concatenate(vectors), np.concatenate(log_weights), GROUP)
        if (fault := _fault(found, labels)) or not _is_in_doubt(found):
            break
    return fault or ""


def raise_for(fault: str) -> None:
    if fault:
        raise InferenceError(
            f"Training did not reach the posterior of these data: the importance weights show that {fault}. Call "
            "`numpyro_vkf.fit`, which trains until it has converged and corrects what is left, or call `refine`. With "
            "your own SVI, use Adam at a rate of 0.01 or less, for 1,000 steps or more. To see these draws anyway, or "
            "if training saw more data than these, pass `AutoVKF(model, verify=False)`."
        )
