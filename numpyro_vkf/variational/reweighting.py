"""How far the importance weights would move each global, even where they are too uneven to go all the way.

The log weights are regressed on each global and its square. If the guide and the target are Gaussian, the coefficients
give the target's mean and precision. Draws count by a power of their weights that leaves them even, so that a few
hopeless ones cannot decide the fit.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

_EVEN = 0.5  # of the draws that are effective
_POWERS = 0.5 ** np.arange(0, 60, 0.5)
_BOOTSTRAPS = 100
_FALSE_ALARMS = 1e-3  # among all the globals
_LEAST_PRECISION = 0.25


class Estimate(NamedTuple):
    """For each global."""

    value: np.ndarray
    error: np.ndarray  # its standard error

    def least(self) -> np.ndarray:
        """What the value surely exceeds."""
        return self.value + ndtri(_FALSE_ALARMS / len(self.value)) * self.error

    def most(self) -> np.ndarray:
        return 2 * self.value - self.least()


class Reweighted(NamedTuple):
    """The target against the guide, in unconstrained space."""

    shift: Estimate  # how far apart their means are, in the target's sds
    precision: Estimate  # the target's, over the guide's
    power: float  # of the weights, at which they were even
    lost: float  # the share of the draws that have no weight, through overflow or rounding


def reweigh(vectors: np.ndarray, log_weights: np.ndarray, group: int) -> Reweighted:
    """For `vectors` (draws, p) in runs of `group`. Each group's log weights may have an error in common."""
    is_kept = (np.isfinite(log_weights) & np.isfinite(vectors).all(1)).reshape(-1, group)
    masked = np.ma.masked_array(log_weights.astype(float).reshape(-1, group), ~is_kept)
    groups = np.ma.filled(masked - np.ma.median(masked, 1, keepdims=True), 0.0)
    for power in _POWERS:
        weights = is_kept * np.exp(power * (groups - groups.max()))
        if weights.sum() ** 2 >= _EVEN * is_kept.sum() * np.sum(weights**2):
            break
    vectors = np.nan_to_num(vectors.astype(float))
    sd = vectors.std(0)
    points = ((vectors - vectors.mean(0)) / np.where(sd > 0, sd, 1.0)).reshape(*groups.shape, -1)
    basis = points[..., None] ** np.arange(3)

    counts = np.random.default_rng(0).multinomial(len(groups), np.full(len(groups), 1 / len(groups)), _BOOTSTRAPS)
    counts = np.vstack([np.ones(len(groups)), counts])  # the sample itself, and then its groups drawn again
    gram = np.tensordot(counts, np.einsum("gn,gnpi,gnpj->gpij", weights, basis, basis, optimize=True), 1)
    moments = np.tensordot(counts, np.einsum("gn,gnpi->gpi", weights * groups, basis), 1)
    _, slope, curvature = np.moveaxis(np.linalg.solve(gram + 1e-6 * np.eye(3), moments[..., None])[..., 0], -1, 0)

    precision = Estimate(np.where(sd > 0, 1 - 2 * curvature[0], 0.0), 2 * curvature[1:].std(0))
    # A precision within its error of the guide's would only add noise to the shift.
    likely = np.clip(1, precision.value - 2 * precision.error, precision.value + 2 * precision.error)
    root = np.sqrt(likely.clip(_LEAST_PRECISION))
    return Reweighted(Estimate(np.abs(slope[0]) / root, slope[1:].std(0) / root), precision, power, 1 - is_kept.mean())
