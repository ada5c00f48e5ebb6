"""Pareto-smoothed importance sampling (PSIS): how even the weights are, and how far they move the draws' means."""

import math
import warnings
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

_CONSTANT = 0.1  # nats between the largest and the smallest of weights that differ by rounding alone
_LEAST_SHARE, _EVEN_SHARE = 0.1, 0.25  # of the draws that are effective
_LARGEST_K = 0.7
_LARGEST_STATIC_SHIFT, _LARGEST_PATH_SHIFT = 0.25, 0.12


class PSIS(NamedTuple):
    """Of some sets of weights, an entry each."""

    pareto_k: np.ndarray
    effective_draws: np.ndarray
    gap: np.ndarray  # the log of the mean weight less the mean log weight: an estimate of KL(q, p)
    shift: np.ndarray  # of the mean that the weights move most, in sds, less twice its Monte Carlo error
    is_uneven: np.ndarray
    is_shifted: np.ndarray


def _smooth(log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pareto-smoothed, normalised weights (sets, draws), and each set's k."""
    import arviz

    weights, k = np.full(log_weights.shape, 1 / log_weights.shape[1]), np.zeros(len(log_weights))
    if (varies := np.ptp(log_weights, 1) > _CONSTANT).any():
        untied = log_weights[varies] + np.linspace(0, 1e-6, log_weights.shape[1])
        untied = np.maximum(untied - untied.max(1, keepdims=True), np.linspace(-301, -300, untied.shape[1]))
        with warnings.catch_warnings(action="ignore"):  # of a large k, which is reported
            if arviz.__version__.startswith("0."):
                smoothed, k[varies] = arviz.psislw(untied)
            else:
                from arviz_stats.base import array_stats

                smoothed, k[varies] = array_stats.psislw(-untied)  # it takes a log likelihood
        weights[varies] = np.exp(smoothed)
    return weights, np.nan_to_num(k, nan=np.inf, posinf=np.inf)


def standardised(draws: np.ndarray) -> np.ndarray:
    """Along axis 0. What varies by rounding alone becomes zero."""
    mean, sd = draws.mean(0, dtype=float), draws.std(0, dtype=float)
    return np.nan_to_num((draws - mean) / np.where(sd > 1e-6 * np.abs(mean), sd, np.inf))


def run_psis(log_weights: np.ndarray, statics: np.ndarray, paths: np.ndarray | None) -> tuple[PSIS, np.ndarray]:
    """For `log_weights` (draws, sets), standardised `statics` (draws, sets, k) and `paths` (draws, steps, sets, d)."""
    weights, k = _smooth(log_weights.T)
    count = len(log_weights)
    effective = 1 / np.sum(weights**2, 1)
    gap = logsumexp(log_weights, 0) - math.log(count) - log_weights.mean(0)
    excess = weights - 1 / count

    def shifts(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shift = np.einsum("sn,n...sk->...sk", excess, draws)
        return shift, np.einsum("sn,n...sk->...sk", excess**2, (draws - shift) ** 2)

    shift, variance = shifts(statics)
    shift = (np.abs(shift) - 2 * np.sqrt(variance)).max(-1, initial=0)
    is_shifted = shift > _LARGEST_STATIC_SHIFT
    if paths is not None:
        moved, variance = shifts(paths)
        along_path = np.sqrt((moved**2 - 2 * variance).mean(0).max(-1, initial=0))
        shift, is_shifted = np.maximum(shift, along_path), is_shifted | (along_path > _LARGEST_PATH_SHIFT)
    # A fitted k ignores scale, so it finds a heavy tail in ripples on even weights. Hill's estimate does not.
    largest = np.sort(log_weights, 0)[-math.ceil(3 * count**0.5) - 1 :]
    k = np.where(effective > _EVEN_SHARE * count, np.minimum(k, largest[1:].mean(0) - largest[0]), k)
    is_uneven = (effective < _LEAST_SHARE * count) | (k > _LARGEST_K)
    return PSIS(k, effective, gap, shift, is_uneven, is_shifted), weights
