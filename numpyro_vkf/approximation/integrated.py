"""The marginal posterior of some globals, with the linear ones integrated out as the path is.

The joint mode of many coefficients and their scales lies far from the mass: it has too little noise, and it sits in
the neck or the mouth of any funnel. Given the other globals, the linear ones are Gaussian or nearly so, and Laplace's
method removes them.
"""

import copy
from typing import NamedTuple

import numpy as np
import scipy.linalg

from numpyro_vkf.approximation.marginal import MarginalPosterior
from numpyro_vkf.outputs import Globals

_NEWTON_STEPS, _HALVINGS = 10, 8
_REACH = 0.3  # sds, of the differences that give a Hessian
_PROBES = 16  # pairs of opposite points. They give an exact mean of a quadratic in up to as many linear globals.
_DESIGN = 1.5  # sds of the other globals, at which a funnel is measured


class _Conditional(NamedTuple):
    """The linear globals' Gaussian, given the others."""

    point: np.ndarray  # all the globals, with the linear ones at their mode
    root: np.ndarray  # the upper Cholesky factor of their precision
    value: float  # the negative log marginal of the others

    @property
    def chol(self) -> np.ndarray:
        """Its columns are steps of one sd."""
        return scipy.linalg.solve_triangular(self.root, np.eye(len(self.root)))

    @property
    def log_sd(self) -> np.ndarray:
        """Of each, given all the rest."""
        return -np.log(np.linalg.norm(self.root, axis=0))


class Joint(NamedTuple):
    """All the globals' approximate posterior, in the terms of `GlobalPosterior`."""

    point: np.ndarray
    chol: np.ndarray
    funnel: np.ndarray


class IntegratedPosterior:
    """As `MarginalPosterior`, for a vector that lacks the sites' coordinates which `is_linear` marks."""

    def __init__(self, whole: MarginalPosterior, is_linear: np.ndarray) -> None:
        self.ssm, self.lowest, self._whole = whole.ssm, np.inf, whole
        self._is_site, self._linear = ~is_linear, np.flatnonzero(is_linear)
        self._others = np.setdiff1d(np.arange(len(whole.initial)), self._linear)
        self.initial, self.is_scale = whole.initial[self._others], whole.is_scale[self._is_site]
        self._best = _Conditional(whole.initial, np.diag(1 / whole.prior_sd()[is_linear].clip(max=1e3) / 0.1), np.inf)
        columns = scipy.linalg.hadamard(_PROBES)[:, np.arange(len(self._linear)) % _PROBES]
        signs = columns * np.random.default_rng(0).choice([-1, 1], len(self._linear))
        self._probes = np.concatenate([signs, -signs])

    def _completed(self, vector: np.ndarray) -> np.ndarray:
        point = self._best.point.copy()
        point[self._others] = vector
        return point

    def _moved(self, point: np.ndarray, moves: np.ndarray) -> np.ndarray:
        """`point` with each of these (..., linear) `moves`."""
        points = np.broadcast_to(point, (*moves.shape[:-1], len(point))).copy()
        points[..., self._linear] += moves
        return points

    def _conditional(self, vector: np.ndarray) -> tuple[_Conditional, MarginalPosterior]:
        """By Newton's method from the best point so far, where one step is exact if the model is Gaussian."""
        whole, now = self._whole.fork(), self._best._replace(point=self._completed(vector), value=np.inf)
        (value, slope), point = whole(now.point), now.point
        for _ in range(_NEWTON_STEPS if np.isfinite(value) else 0):
            chol = now.chol
            changes = (whole.slopes(self._moved(point, _REACH * chol.T)) - slope)[:, self._linear] @ chol / _REACH
            if not np.isfinite(changes).all():
                now = now._replace(root=10 * now.root)
                continue
            values, vectors = np.linalg.eigh((changes + changes.T) / 2)
            roots = np.sqrt(np.maximum(np.abs(values), 1e-3))
            root = np.linalg.qr(roots[:, None] * vectors.T @ now.root, "r")
            now = _Conditional(point, root * np.sign(np.diag(root))[:, None], np.inf)
            white = now.chol.T @ slope[self._linear]
            for length in 0.5 ** np.arange(_HALVINGS):
                trial = self._moved(point, -length * now.chol @ white)
                if (found := whole(trial))[0] < value + 0.01:
                    point, (value, slope) = trial, found
                    break
            left = np.sum((now.chol.T @ slope[self._linear]) ** 2)
            now = _Conditional(point, now.root, value - 0.5 * left + np.log(np.diag(now.root)).sum())
            if left < 0.01 and np.abs(np.log(roots)).max() < 2:
                break
        return now, whole

    def __call__(self, vector: np.ndarray) -> tuple[float, np.ndarray]:
        found, whole = self._conditional(vector)
        if not np.isfinite(found.value):
            return np.inf, np.zeros_like(vector)
        # By Fisher's identity, the slope is the joint slope's mean over the linear globals.
        slope = whole.slopes(self._moved(found.point, self._probes @ found.chol.T)).mean(0)[self._others]
        if not np.isfinite(slope).all():
            return np.inf, np.zeros_like(vector)
        if found.value < self.lowest:
            self.lowest, self._best, self._whole = found.value, found, whole
        return found.value, slope

    def named(self, vector: np.ndarray) -> Globals:
        return self._whole.named(self._completed(vector))

    def prior_sd(self) -> np.ndarray:
        return self._whole.prior_sd()[self._is_site]

    def search_again(self, vector: np.ndarray, *, afresh: bool = False) -> None:
        self._whole = self._whole.fork()
        self._whole.search_again(self._completed(vector), afresh=afresh)

    def fork(self) -> "IntegratedPosterior":
        other = copy.copy(self)
        other.lowest = np.inf
        return other

    def joint(self, vector: np.ndarray, chol: np.ndarray) -> Joint:
        """With the linear globals put back, for others that have this mode and this `chol` of their covariance.

        A linear global's deviation from some pivot is taken to stretch as its sd does. The pivot is zero for a
        non-centred effect that the data pin down, so that raw = effect / scale.
        """
        centre, size = self._conditional(vector)[0], len(self._is_site)
        stretches, moves = np.zeros((2, 2, len(self._linear), len(chol)))
        for axis, step in enumerate(np.pad(_DESIGN * chol.T, ((0, 0), (0, len(vector) - len(chol))))):
            sides = [self._conditional(vector + sign * step)[0] for sign in (1, -1)]
            if np.isfinite([side.value for side in sides]).all():
                stretches[:, :, axis] = np.outer([1, -1], sides[0].log_sd - sides[1].log_sd) / 2
                moves[:, :, axis] = [(side.point - centre.point)[self._linear] for side in sides]

        # Each move is exp(stretch) (arm ± slope) - arm. The arm fits the curvature first, and then the slopes.
        shrunk, reach = moves * np.exp(-stretches), -np.expm1(-stretches)
        weights = np.array([[1, 1], [0.05, -0.05]])
        seen, by_arm = (np.tensordot(weights, x, 1) for x in (shrunk, reach))
        arm = np.sum(seen * by_arm, (0, 2)) / (np.sum(by_arm**2, (0, 2)) + 1e-6)
        above, below = shrunk - arm[:, None] * reach

        others, funnel = np.flatnonzero(self._is_site), np.zeros((size, 1 + size))
        funnel[self._linear, 0] = arm
        funnel[np.ix_(self._linear, 1 + others)] = np.linalg.solve(chol.T, stretches[0].T / _DESIGN).T
        factor = np.zeros((size, size))
        factor[np.ix_(others, others)] = chol
        factor[np.ix_(self._linear, others)] = (above - below) / (2 * _DESIGN)
        factor[np.ix_(self._linear, self._linear)] = centre.chol
        return Joint(centre.point, factor, funnel)
