"""The forward pass of a linear-Gaussian chain, in square-root form."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_vkf.gaussian.factors import HALF_LOG_TWO_PI, Factors, Transition
from numpyro_vkf.gaussian.linalg import invert_upper, log_diagonal, matmul, matvec, squared_norm, triangularise, vecmat


class Pairs(NamedTuple):
    """The Gaussian over each step's pair, given the factors up to and including that step."""

    mean: Array  # (steps, series, d)
    root: Array  # (steps, series, d, d); the covariance is root rootᵀ
    log_normaliser: Array  # (steps, series); what the step adds to the log evidence


def _condition(mean: Array, root: Array, factors: Factors) -> Pairs:
    """One step, given s = mean + root ξ with ξ standard normal. Solving for (ξ, u) lets `root` be singular."""
    level, gradient, rows = factors
    states, size = mean.shape[-1], rows.shape[-1]
    before = jnp.pad(mean, ((0, 0), (0, size - states)))
    basis = jnp.broadcast_to(jnp.eye(size), (len(mean), size, size)).at[:, :states, :states].set(root)
    prior = jnp.broadcast_to(jnp.eye(states, size + 1), (len(mean), states, size + 1))
    data = jnp.concatenate([matmul(rows, basis), -matvec(rows, before)[..., None]], -1)
    upper = triangularise(jnp.concatenate([data, prior], -2), size)
    inverse = invert_upper(upper[:, :size, :size])
    root = matmul(basis, inverse)
    pull, target = vecmat(gradient, root), upper[:, :size, size]
    level = level + jnp.sum(gradient * before, -1) + jnp.sum(pull * (target + 0.5 * pull), -1)
    level = level - 0.5 * squared_norm(upper[:, size:, size]) + log_diagonal(inverse).sum(-1)
    return Pairs(before + matvec(root, target + pull), root, level + (size - states) * HALF_LOG_TWO_PI)


def filter_pairs(factors: Factors, transition: Transition) -> Pairs:
    def advance(belief: tuple[Array, Array], step: tuple[Factors, Transition]) -> tuple[tuple[Array, Array], Pairs]:
        pair, (matrix, defect) = _condition(*belief, step[0]), step[1]
        return (matvec(matrix, pair.mean) + defect, triangularise(matmul(matrix, pair.root).mT).mT), pair

    series = factors.level.shape[1]
    no_state = jnp.zeros((series, 0)), jnp.zeros((series, 0, 0))
    belief, first = advance(no_state, jax.tree.map(lambda x: x[0], (factors, transition)))
    later = lax.scan(advance, belief, jax.tree.map(lambda x: x[1:], (factors, transition)))[1]
    return jax.tree.map(lambda head, tail: jnp.concatenate([head[None], tail]), first, later)
