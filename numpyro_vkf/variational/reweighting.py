"""How far the importance weights would move each global, even where they are too uneven to go all the way.

The log weights are regressed on each global and its square. If the guide and the target are Gaussian, the coefficients
give the target's mean and precision. Draws count by a power of their weights that leaves them even, so that a few
hopeless ones cannot decide the fit.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

_EVEN = 0.5  # of the draws that are effective
_POWERS = 0.5 ** np.arange(0, 60, 0.5)
_BOOTSTRAPS = 100
_FALSE_ALARMS = 1e-3  # among all the globals
_LEAST_PRECISION, _LEAST_CURVATURE = 0.25, 0.1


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


def _log_marginals(points: np.ndarray) -> np.ndarray:
    """Each column's log density at its own draws, up to a constant, from their spacing beside a normal's."""
    count, order = len(points), np.argsort(points, 0)
    index, ordered = np.arange(count), np.take_along_axis(points, order, 0)
    above, below = ((index + sign * math.isqrt(count) // 2).clip(0, count - 1) for sign in (1, -1))
    normal = ndtri((index + 0.5) / count)[:, None]
    log_densities = np.log((normal[above] - normal[below]) / (ordered[above] - ordered[below] + 1e-9)) - normal**2 / 2
    return np.take_along_axis(log_densities, np.argsort(order, 0), 0)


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

    def regression(values: np.ndarray) -> np.ndarray:
        moments = np.tensordot(counts, np.einsum("gnp,gnpi->gpi", weights[..., None] * values, basis), 1)
        return np.moveaxis(np.linalg.solve(gram + 1e-6 * np.eye(3), moments[..., None])[..., 0], -1, 0)

    _, slope, curvature = regression(np.broadcast_to(groups[..., None], points.shape))
    # A flat target's weights just undo the guide's own curvature, which is less than a Gaussian's if it has an edge.
    own = -regression(_log_marginals(points.reshape(groups.size, -1)).reshape(points.shape))[2]
    ratios = 1 - curvature / np.where(curvature > 0, own.clip(_LEAST_CURVATURE, 0.5), 0.5)
    precision = Estimate(np.where(sd > 0, ratios[0], 0.0), ratios[1:].std(0))
    # A precision within its error of the guide's would only add noise to the shift.
    likely = np.clip(1, precision.value - 2 * precision.error, precision.value + 2 * precision.error)
    root = np.sqrt(likely.clip(_LEAST_PRECISION))
    return Reweighted(Estimate(np.abs(slope[0]) / root, slope[1:].std(0) / root), precision, power, 1 - is_kept.mean())
