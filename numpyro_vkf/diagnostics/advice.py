"""What to say of globals whose weights show a fault, and whether more training would mend it."""

import math

import numpy as np
from scipy.special import ndtri

from numpyro_vkf.diagnostics.importance import BATCH
from numpyro_vkf.diagnostics.psis import PSIS
from numpyro_vkf.variational.reweighting import reweigh

CORRECT = "Call `fit` or `refine`, which correct the draws by MCMC."

_LARGEST_WIDENING = 1.45
_LEAST_SLOPE, _SURE = 0.2, 4.0  # of the ELBO in a global's mean or log sd, in nats per sd; and in standard errors
_CHANCE = 1e-3  # that new data from the same globals seem to contradict them
_FAR, _MATTERS = 3.0, 2e-3  # sds, once the new data are counted; and nats a step, about a tenth of a path's sd


def is_loss_falling(vectors: np.ndarray, log_weights: np.ndarray) -> bool:
    """Whether the ELBO has a clear slope in the mean or the sd of one of the standardised `vectors` (draws, p)."""
    scores = np.concatenate([vectors, vectors**2 - 1], 1) * (log_weights - log_weights.mean())[:, None]
    slopes = np.abs(scores.mean(0))
    return bool(np.any((slopes > _LEAST_SLOPE) & (slopes > _SURE * scores.std(0) / math.sqrt(len(scores)))))


def weighted_moments(weights: np.ndarray, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean = weights @ vectors
    return mean, np.sqrt(weights @ (vectors - mean) ** 2)


def globals_problem(
    labels: list[str], psis: PSIS, moments: tuple[np.ndarray, np.ndarray], is_falling: bool
) -> str | None:
    """`moments` are the weighted means and sds of the standardised draws."""
    shift, widening = moments
    remedy = (
        "The loss is still falling: train for longer, at a decaying rate, as `fit` does." if is_falling else CORRECT
    )
    if psis.is_uneven[0]:
        return f"The weights of the globals are too uneven to vouch for them. {remedy}"
    if psis.is_shifted[0]:
        worst = np.abs(shift).argmax()
        return f"The mean of {labels[worst]} is about {abs(shift[worst]):.1f} sd off. {remedy}"
    worst = np.abs(np.log(widening)).argmax()
    if abs(np.log(widening[worst])) > math.log(_LARGEST_WIDENING):
        return f"The sd of {labels[worst]} is about {1 / widening[worst]:.2f} of the truth. {remedy}"
    return None


def contradiction(labels: list[str], vectors: np.ndarray, log_evidence: np.ndarray, cells: int) -> str | None:
    """What to say if new data, with this `log_evidence` at each draw of the globals, call for other globals.

    They do if they move one by more than chance allows. They also do if they are so many that they pin it down far
    from where training left it, unless the paths would hardly notice.
    """
    found = reweigh(vectors, log_evidence, BATCH)
    shift, gained = found.shift.least(), np.maximum(found.precision.value - 1, 0.1)
    is_surprising = (shift > 1) & (shift / np.sqrt(gained) > -ndtri(_CHANCE / 2 / len(labels)))
    is_off = is_surprising | ((shift > _FAR - ndtri(0.5 / len(labels)) / 2) & (0.5 * shift**2 > _MATTERS * cells))
    if not is_off.any():
        return None
    worst = np.argmax(is_off * shift)
    return (
        f"These data contradict the trained globals: counted in, they would put {labels[worst]} about "
        f"{found.shift.value[worst]:.0f} of its new sds from where it is. Train on them too, for instance with "
        "`fit(model, key, model_args=..., init_params=params)`."
    )
