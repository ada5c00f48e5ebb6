"""The exact posterior of a scalar chain, by summing over a grid. Float64 NumPy; the tests use it too."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Moments(NamedTuple):
    mean: np.ndarray
    sd: np.ndarray


class OnAGrid(NamedTuple):
    filtered: Moments
    smoothed: Moments
    log_evidence: float


def grid_posterior(
    grid: np.ndarray, log_initial: Callable, log_transition: Callable, log_likelihood: np.ndarray
) -> OnAGrid:
    """Forward-backward for a scalar state. `log_transition(before, after)`; `log_likelihood` is (time, grid)."""
    spacing = grid[1] - grid[0]
    transition = np.exp(log_transition(grid[:, None], grid[None])) * spacing
    peak = log_likelihood.max(1, keepdims=True)
    likelihood, log_evidence = np.exp(log_likelihood - peak), peak.sum()
    belief, filtered = np.exp(log_initial(grid)) * spacing, []
    for row in likelihood:
        belief = belief @ transition * row
        log_evidence += np.log(belief.sum())
        belief = belief / belief.sum()
        filtered.append(belief)
    future, smoothed = np.ones_like(grid), []
    for belief, row in zip(filtered[::-1], likelihood[::-1]):
        smoothed.append(belief * future / (belief @ future))
        future = transition @ (row * future)
        future /= future.max()

    def moments(weights: np.ndarray) -> Moments:
        mean = weights @ grid
        return Moments(mean, np.sqrt((weights * (grid - mean[:, None]) ** 2).sum(1)))

    return OnAGrid(moments(np.array(filtered)), moments(np.array(smoothed[::-1])), log_evidence)
