"""The Kalman filter, in square-root form: `update` and `predict` for one step, and a driver over all steps."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_vkf.solvers.linalg import (
    cholesky_of_sum,
    invert_upper,
    log_determinant,
    matmul,
    matvec,
    squared_norm,
    total,
    triangularise,
    vecmat,
)
from numpyro_vkf.solvers.parallel import ScanElement, associative_scan, combine, either, scan_elements
from numpyro_vkf.solvers.potentials import HALF_LOG_TWO_PI, Potentials, Transition


class Gaussian(NamedTuple):
    """The prediction of the state that a step receives."""

    mean: Array  # (series, n)
    chol: Array  # (series, n, n); the covariance is chol cholᵀ


class MomentMatch(NamedTuple):
    """Turns a marginal's mean + chol ξ into mean + chol (shift + ξ + stretch ξ), as in assumed-density filtering."""

    shift: Array  # (steps, series, d)
    stretch: Array  # (steps, series, d, d)
    log_ratio: Array  # (steps, series), added to the log normaliser


class TwoSlice(NamedTuple):
    """The Gaussian over each step's pair, given the potentials up to and including that step."""

    mean: Array  # (steps, series, d)
    chol: Array  # (steps, series, d, d): a square root of the covariance, which need not be triangular
    log_normaliser: Array  # (steps, series): what the step adds to the log evidence

    def matched(self, match: MomentMatch | None) -> "TwoSlice":
        if match is None:
            return self
        mean, chol = self.mean + matvec(self.chol, match.shift), self.chol + matmul(self.chol, match.stretch)
        return TwoSlice(mean, chol, self.log_normaliser + match.log_ratio)


def update(prediction: Gaussian, potentials: Potentials) -> TwoSlice:
    """Condition on one step's potentials.

    The state is s = mean + chol ξ, with ξ standard normal. Solving for (ξ, u) lets `chol` be singular.
    """
    (mean, chol), (constant, gradient, rows) = prediction, potentials
    states, size = mean.shape[-1], rows.shape[-1]
    before = jnp.pad(mean, ((0, 0), (0, size - states)))
    basis = jnp.pad(chol, ((0, 0), (0, size - states), (0, size - states))) + np.diag(np.arange(size) >= states)
    prior = jnp.broadcast_to(jnp.eye(states, size + 1), (len(mean), states, size + 1))
    data = jnp.concatenate([matmul(rows, basis), -matvec(rows, before)[..., None]], -1)
    upper = triangularise(jnp.concatenate([data, prior], -2), size)
    inverse = invert_upper(upper[:, :size, :size])
    chol = matmul(basis, inverse)
    pull, target = vecmat(gradient, chol), upper[:, :size, size]
    constant = constant + total(gradient * before + pull * (target + 0.5 * pull))
    constant = constant - 0.5 * squared_norm(upper[:, size:, size]) + log_determinant(inverse)
    return TwoSlice(before + matvec(chol, target + pull), chol, constant + (size - states) * HALF_LOG_TWO_PI)


def predict(filtered: TwoSlice, transition: Transition) -> Gaussian:
    """The next state. Its noise is among the pair's latent values, so the transition adds none."""
    matrix, offset = transition.dense()
    return Gaussian(matvec(matrix, filtered.mean) + offset, cholesky_of_sum(matmul(matrix, filtered.chol)))


def kalman_filter(
    first: Potentials, later: Potentials, transition: Transition, resume: Gaussian | None, match: MomentMatch | None
) -> TwoSlice:
    """With `resume`, time 1 receives that, and time 0 is left at zero. `match` changes only the predictions."""

    def advance(prediction: Gaussian, step: tuple) -> tuple[Gaussian, TwoSlice]:
        filtered = update(prediction, step[0])
        return predict(filtered.matched(step[2]), step[1]), filtered

    (length, series, size), onwards = later.gradient.shape, (transition, match)
    if resume is None:
        no_state = Gaussian(jnp.zeros((series, 0)), jnp.zeros((series, 0, 0)))
        resume, start = advance(no_state, (first, *jax.tree.map(lambda x: x[0], onwards)))
    else:
        start = TwoSlice(jnp.zeros((series, size)), jnp.zeros((series, size, size)), jnp.zeros(series))
    rest = later, *jax.tree.map(lambda x: x[1:], onwards)

    def sequential() -> TwoSlice:
        return lax.scan(advance, resume, rest)[1]

    def parallel() -> TwoSlice:
        opening = ScanElement(0 * resume.chol, resume.mean, resume.chol, 0 * resume.mean, 0 * resume.chol)
        elements = scan_elements(later, jax.tree.map(lambda x: x[1:], transition))
        each = jax.tree.map(lambda head, tail: jnp.concatenate([head[None], tail[:-1]]), opening, elements)
        so_far = associative_scan(combine, each)
        return jax.vmap(update)(Gaussian(so_far.offset, so_far.noise), later)

    # A moment match depends on the prediction that it is applied to, so such steps cannot be combined ahead of time.
    pairs = either(length, series * size**2, sequential, parallel) if match is None else sequential()
    return jax.tree.map(lambda head, tail: jnp.concatenate([head[None], tail]), start, pairs)
