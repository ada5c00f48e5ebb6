"""From a point to the nearest mode of the globals' marginal posterior, and the curvature there."""

from typing import NamedTuple

import numpy as np
import scipy.optimize

from numpyro_vkf.approximation.integrated import IntegratedPosterior
from numpyro_vkf.approximation.marginal import MarginalPosterior
from numpyro_vkf.outputs import Globals

Marginal = MarginalPosterior | IntegratedPosterior

_ROUNDS = 12


class Mode(NamedTuple):
    point: np.ndarray
    chol: np.ndarray  # of the sites' covariance
    value: float
    is_converged: bool
    marginal: Marginal  # as the climb left it, with the path's approximation at this mode

    @property
    def named(self) -> Globals:
        return self.marginal.named(self.point)

    @property
    def log_mass(self) -> float:
        return np.linalg.slogdet(self.chol)[1] - self.value

    def distance(self, point: np.ndarray) -> float:
        """The most that any site differs, in its sds."""
        return np.max(np.abs(point - self.point)[: len(self.chol)] / np.linalg.norm(self.chol, axis=1))


def descend(marginal: Marginal, point: np.ndarray, chol: np.ndarray, tolerance: float = 0.02) -> np.ndarray:
    """L-BFGS, with the sites moving along the columns of `chol`."""
    first, (size, free) = marginal(point)[0], chol.shape

    def unwhiten(x: np.ndarray) -> np.ndarray:
        return point + np.concatenate([chol @ x[:free], 0.1 * x[free:]])

    def objective(x: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = marginal(unwhiten(x))
        # SciPy's line search cannot back away from infinity.
        return min(value - first, 1e3 + abs(first)), np.concatenate([chol.T @ slope[:size], 0.1 * slope[size:]])

    if not np.isfinite(first):
        return point
    start, options = np.zeros(len(point) - size + free), {"maxiter": 60, "maxls": 12, "gtol": tolerance, "ftol": 1e-7}
    return unwhiten(scipy.optimize.minimize(objective, start, jac=True, method="L-BFGS-B", options=options).x)


def _curvature(marginal: Marginal, point: np.ndarray, chol: np.ndarray) -> np.ndarray:
    """The Hessian in whitened coordinates, from gradients half an sd to either side."""
    size = len(chol)

    def column(direction: np.ndarray) -> np.ndarray:
        for reach in 0.5 * 0.1 ** np.arange(6):
            step = reach * np.pad(direction, (0, len(point) - size))
            (above, ahead), (below, behind) = marginal(point + step), marginal(point - step)
            if np.isfinite(above + below):
                return chol.T @ (ahead - behind)[:size] / (2 * reach)
        return 1e4 * np.linalg.solve(chol, direction)

    hessian = np.array([column(direction) for direction in chol.T]).reshape(size, size)
    return (hessian + hessian.T) / 2


def _leave_saddle(marginal: Marginal, point: np.ndarray, direction: np.ndarray) -> np.ndarray:
    """A loading whose prior is centred on zero starts where the gradient vanishes."""
    step = np.pad(direction, (0, len(point) - len(direction)))
    return min([point, point + step, point - step], key=lambda trial: marginal(trial)[0])


def _polish(marginal: Marginal, point: np.ndarray, chol: np.ndarray) -> np.ndarray:
    """A Newton step, judged by gradients: with large counts, rounding hides the last gains from a line search."""
    size, (value, slope) = len(chol), marginal(point)
    trial = point - np.pad(chol @ chol.T @ slope[:size], (0, len(point) - size))
    new_value, new_slope = marginal(trial)
    is_flatter = np.linalg.norm(chol.T @ new_slope[:size]) < 0.5 * np.linalg.norm(chol.T @ slope[:size])
    return trial if is_flatter and new_value < value + 30 else point


def climb(marginal: Marginal, point: np.ndarray, chol: np.ndarray) -> Mode:
    """Alternate descent and whitening until neither changes much."""
    for _ in range(_ROUNDS):
        before = marginal.lowest
        point = descend(marginal, point, chol)
        values, vectors = np.linalg.eigh(_curvature(marginal, point, chol))
        widths = np.maximum(np.abs(values), 1e-2) ** -0.5
        chol = chol @ vectors * widths
        point = _leave_saddle(marginal, point, chol[:, 0]) if (values < 0).any() else _polish(marginal, point, chol)
        if is_improving := before - marginal.lowest > 1:
            marginal.search_again(point)
        elif (np.abs(np.log(widths)) < 0.75).all():
            break
    return Mode(point, chol, marginal(point)[0], not is_improving, marginal)
