"""The forward pass of a linear-Gaussian chain, in square-root form."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_vkf.gaussian.factors import HALF_LOG_TWO_PI, Factors, Transition
from numpyro_vkf.gaussian.linalg import (
    invert_upper,
    joint_root,
    log_determinant,
    matmul,
    matvec,
    squared_norm,
    total,
    triangularise,
    vecmat,
)
from numpyro_vkf.gaussian.parallel import Span, cumulative, either, join_spans, spans


class Belief(NamedTuple):
    """The Gaussian over the state that a step receives."""

    mean: Array  # (series, n)
    root: Array  # (series, n, n)


class Pairs(NamedTuple):
    """The Gaussian over each step's pair, given the factors up to and including that step."""

    mean: Array  # (steps, series, d)
    root: Array  # (steps, series, d, d); the covariance is root rootᵀ
    log_normaliser: Array  # (steps, series); what the step adds to the log evidence


class Tilt(NamedTuple):
    """Turns a pair's mean + root ξ into mean + root (shift + ξ + stretch ξ)."""

    shift: Array  # (steps, series, d)
    stretch: Array  # (steps, series, d, d)
    log_ratio: Array  # (steps, series), added to the log normaliser


def tilted(pairs: Pairs, tilt: Tilt | None) -> Pairs:
    if tilt is None:
        return pairs
    mean, root, log_normaliser = pairs
    return Pairs(mean + matvec(root, tilt.shift), root + matmul(root, tilt.stretch), log_normaliser + tilt.log_ratio)


def absorb(belief: Belief, factors: Factors) -> Pairs:
    """One step, given s = mean + root ξ with ξ standard normal. Solving for (ξ, u) lets `root` be singular."""
    (mean, root), (level, gradient, rows) = belief, factors
    states, size = mean.shape[-1], rows.shape[-1]
    before = jnp.pad(mean, ((0, 0), (0, size - states)))
    basis = jnp.pad(root, ((0, 0), (0, size - states), (0, size - states))) + np.diag(np.arange(size) >= states)
    prior = jnp.broadcast_to(jnp.eye(states, size + 1), (len(mean), states, size + 1))
    data = jnp.concatenate([matmul(rows, basis), -matvec(rows, before)[..., None]], -1)
    upper = triangularise(jnp.concatenate([data, prior], -2), size)
    inverse = invert_upper(upper[:, :size, :size])
    root = matmul(basis, inverse)
    pull, target = vecmat(gradient, root), upper[:, :size, size]
    level = level + total(gradient * before + pull * (target + 0.5 * pull))
    level = level - 0.5 * squared_norm(upper[:, size:, size]) + log_determinant(inverse)
    return Pairs(before + matvec(root, target + pull), root, level + (size - states) * HALF_LOG_TWO_PI)


def hand_on(pair: Pairs, transition: Transition) -> Belief:
    matrix, defect = transition
    return Belief(matvec(matrix, pair.mean) + defect, joint_root(matmul(matrix, pair.root)))


def filter_pairs(
    factors: Factors, transition: Transition, resume: Belief | None = None, tilt: Tilt | None = None
) -> Pairs:
    """With `resume`, step 1 receives that, and step 0 is left at zero. `tilt` changes only what each step hands on."""

    def advance(belief: Belief, step: tuple[Factors, Transition, Tilt | None]) -> tuple[Belief, Pairs]:
        pair = absorb(belief, step[0])
        return hand_on(tilted(pair, step[2]), step[1]), pair

    steps, (length, series, size) = (factors, transition, tilt), factors.gradient.shape
    if resume is None:
        no_state = Belief(jnp.zeros((series, 0)), jnp.zeros((series, 0, 0)))
        resume, first = advance(no_state, jax.tree.map(lambda x: x[0], steps))
    else:
        first = Pairs(jnp.zeros((series, size)), jnp.zeros((series, size, size)), jnp.zeros(series))
    rest = jax.tree.map(lambda x: x[1:], steps)

    def in_turn() -> Pairs:
        return lax.scan(advance, resume, rest)[1]

    def at_once() -> Pairs:
        opening = Span(0 * resume.root, resume.mean, resume.root, 0 * resume.mean, 0 * resume.root)
        each = jax.tree.map(lambda head, tail: jnp.concatenate([head[None], tail[:-1]]), opening, spans(*rest[:2]))
        so_far = cumulative(join_spans, each)
        return jax.vmap(absorb)(Belief(so_far.offset, so_far.noise), rest[0])

    # A tilt depends on the belief that it is applied to, so tilted steps cannot be joined ahead of time.
    later = either(length, series * size**2, in_turn, at_once) if tilt is None else in_turn()
    return jax.tree.map(lambda head, tail: jnp.concatenate([head[None], tail]), first, later)
