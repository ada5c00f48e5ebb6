"""The exact Kalman filter and smoother, to check a guide against. Float64 NumPy; no code is shared with the guide.

The model is

    z[0] ~ N(initial_mean, initial_covariance), the state before the first observation,
    z[t] = transition_matrix[t] z[t-1] + transition_offset[t] + N(0, transition_covariance[t]),
    y[t] = observation_matrix[t] z[t] + observation_offset[t] + N(0, observation_covariance[t]),   t = 1..T.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

__all__ = ["KalmanResult", "kalman_filter", "kalman_smoother"]


class KalmanResult(NamedTuple):
    """The Gaussian over z[1..T].

    Attributes:
        mean, sd: (time, *batch, n).
        covariance: (time, *batch, n, n).
        log_predictive: log p(y[t] | y[:t]), of shape (time, *batch). `log_likelihood` is its sum over time.

    Example::

        level = kalman_filter(y[..., None], **system)
        low, high = level.mean - 2 * level.sd, level.mean + 2 * level.sd
    """

    mean: np.ndarray
    covariance: np.ndarray
    log_predictive: np.ndarray

    @property
    def sd(self) -> np.ndarray:
        return np.sqrt(np.diagonal(self.covariance, axis1=-2, axis2=-1))

    @property
    def log_likelihood(self) -> np.ndarray:
        return self.log_predictive.sum(0)


class _Predictions(NamedTuple):
    mean: np.ndarray  # (time, *batch, n, 1)
    covariance: np.ndarray
    transition: np.ndarray


def _forward(
    y: ArrayLike,
    *,
    initial_mean: ArrayLike,
    initial_covariance: ArrayLike,
    transition_matrix: ArrayLike,
    transition_covariance: ArrayLike,
    observation_matrix: ArrayLike,
    observation_covariance: ArrayLike,
    transition_offset: ArrayLike = 0.0,
    observation_offset: ArrayLike = 0.0,
) -> tuple[KalmanResult, _Predictions]:
    y = np.asarray(y, float)
    mean = np.atleast_1d(np.asarray(initial_mean, float))[..., None]
    if y.ndim < 2:
        raise ValueError(f"y must be (time, *batch, outputs), but has shape {y.shape}. For one output pass y[:, None].")
    states, outputs = mean.shape[-2], y.shape[-1]

    def per_step(name: str, value: ArrayLike, *shape: int) -> np.ndarray:
        value = np.asarray(value, float)
        if len(shape) == 2 and value.ndim == 0 and shape[0] == shape[1]:
            value = value * np.eye(shape[0])
        if len(shape) == 2 and value.shape[-2:] != shape:
            raise ValueError(f"{name} must end in shape {shape}, but has shape {value.shape}.")
        if value.ndim not in (0, len(shape), y.ndim - 1 + len(shape)):
            raise ValueError(
                f"{name} must have shape {shape}, or an axis (of size 1, if shared) for time and each batch axis."
            )
        return np.broadcast_to(value, y.shape[:-1] + shape)

    transitions = per_step("transition_matrix", transition_matrix, states, states)
    steps = zip(
        y - per_step("observation_offset", observation_offset, outputs),
        transitions,
        per_step("transition_offset", transition_offset, states),
        per_step("transition_covariance", transition_covariance, states, states),
        per_step("observation_matrix", observation_matrix, outputs, states),
        per_step("observation_covariance", observation_covariance, outputs, outputs),
    )
    covariance = np.asarray(initial_covariance, float)
    covariance = covariance * np.eye(states) if covariance.ndim == 0 else covariance
    history = []
    for observed, A, offset, Q, H, R in steps:
        predicted_mean, predicted = A @ mean + offset[..., None], A @ covariance @ A.mT + Q
        # A missing output becomes an independent standard normal that is observed to be zero.
        seen = ~np.isnan(observed)[..., None]
        H, R = np.where(seen, H, 0.0), np.where(seen & seen.mT, R, np.eye(outputs))
        residual = np.where(seen, observed[..., None], 0.0) - H @ predicted_mean
        S = H @ predicted @ H.mT + R
        gain = np.linalg.solve(S, H @ predicted).mT
        keep = np.eye(states) - gain @ H
        mean = predicted_mean + gain @ residual
        covariance = keep @ predicted @ keep.mT + gain @ R @ gain.mT
        distance = (residual * np.linalg.solve(S, residual)).sum((-2, -1))
        log_predictive = -0.5 * (distance + np.linalg.slogdet(S)[1] + seen.sum((-2, -1)) * np.log(2 * np.pi))
        history.append((mean[..., 0], covariance, log_predictive, predicted_mean, predicted))
    means, covariances, log_predictives, predicted_means, predicteds = map(np.stack, zip(*history))
    return KalmanResult(means, covariances, log_predictives), _Predictions(predicted_means, predicteds, transitions)


def kalman_filter(y: ArrayLike, /, **system: ArrayLike) -> KalmanResult:
    """p(z[t] | y[1..t]) for `y` of shape (time, *batch, outputs), in which NaN marks a gap.

    Keyword arguments, for n states and k outputs: `initial_mean` (n,), `initial_covariance` (n, n),
    `transition_matrix` and `transition_covariance` (n, n), `observation_matrix` (k, n), `observation_covariance`
    (k, k), and optionally `transition_offset` (n,) and `observation_offset` (k,). A number stands for that multiple
    of the identity. Any but the initial ones may vary, with leading axes (time, *batch).

    Example::

        level = kalman_filter(
            y[..., None], initial_mean=0.0, initial_covariance=10.0, transition_matrix=1.0,
            transition_covariance=0.1, observation_matrix=1.0, observation_covariance=1.0,
        )
        level.mean, level.sd, level.log_likelihood
    """
    return _forward(y, **system)[0]


def kalman_smoother(y: ArrayLike, /, **system: ArrayLike) -> KalmanResult:
    """p(z[t] | y[1..T]), by the Rauch-Tung-Striebel recursion. Arguments and shapes are those of `kalman_filter`.

    Example::

        kalman_smoother(y[..., None], **system).mean  # (time, *batch, n)
    """
    (means, covariances, log_predictive), predictions = _forward(y, **system)
    for t in reversed(range(len(means) - 1)):
        predicted_mean, predicted, A = (x[t + 1] for x in predictions)
        gain = covariances[t] @ A.mT @ np.linalg.pinv(predicted, hermitian=True)
        means[t] += (gain @ (means[t + 1][..., None] - predicted_mean))[..., 0]
        covariances[t] += gain @ (covariances[t + 1] - predicted) @ gain.mT
    return KalmanResult(means, covariances, log_predictive)
