"""Fixed points that stand in for a standard normal."""

from functools import cache

import numpy as np
from scipy.special import ndtri


@cache
def normal_points(count: int, size: int) -> np.ndarray:
    """(count, size) evenly spread points in opposite pairs. With count ≥ 2 size, their covariance is exactly I."""
    from scipy.stats import qmc  # slow to import

    half = ndtri(qmc.LatinHypercube(size, scramble=False, seed=0).random(count // 2) / 2 + 0.5)
    half[:, 1:] *= np.random.default_rng(0).permuted(np.resize([1, -1], half[:, 1:].T.shape), axis=1).T
    half = _whiten(half)
    return np.concatenate([half, -half])


@cache
def sobol_points(count: int, size: int) -> np.ndarray:
    """(count, size) points, for a count that is a large power of two. Each aligned run of them is evenly spread too."""
    from scipy.stats import qmc

    return _whiten(ndtri(qmc.Sobol(size, seed=0).random(count)))


def _whiten(points: np.ndarray) -> np.ndarray:
    if len(points) < points.shape[1]:
        return points
    left, _, right = np.linalg.svd(points, full_matrices=False)
    return left @ right * np.sqrt(len(points))
