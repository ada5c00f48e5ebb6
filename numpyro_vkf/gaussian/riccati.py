"""One step of the backward Riccati pass, on any leading axes.

What the later steps say of a state s is v·s - |V s|² / 2. A step stacks its rows on V A and triangularises them with u
first, to [[U, B], [0, V']]. Then u | s has mean U⁻¹(y - B s), with y = U⁻ᵀ ∂/∂u, and root U⁻¹.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from numpyro_vkf.gaussian.factors import HALF_LOG_TWO_PI, Factors, Transition
from numpyro_vkf.gaussian.linalg import (
    invert_upper,
    log_diagonal,
    matmul,
    matvec,
    solve_lower,
    squared_norm,
    total,
    triangularise,
    vecmat,
)

Message = tuple[Array, Array]  # v (..., n) and V (..., n, n)


class Eliminated(NamedTuple):
    top: Array  # [U, B]
    white: Array  # y
    level: Array


class Rule(NamedTuple):
    """u = shift + gain s + scale ε."""

    shift: Array
    gain: Array
    scale: Array
    log_evidence: Array  # what the step adds to it


def latents_first(factors: Factors, transition: Transition) -> tuple[Factors, Transition]:
    """From pairs (s, u) to (u, s)."""
    states = transition.matrix.shape[-2]
    gradient, rows, matrix = (jnp.roll(x, -states, -1) for x in (*factors[1:], transition.matrix))
    return Factors(factors.level, gradient, rows), Transition(matrix, transition.defect)


def retreat(later: Message, factors: Factors, transition: Transition, free: int) -> tuple[Message, Eliminated]:
    """Integrate out the first `free` slots."""
    (slope, root), (level, gradient, rows), (matrix, defect) = later, factors, transition
    moved = matvec(root, defect)
    gradient = gradient + vecmat(slope - vecmat(moved, root), matrix)
    upper = triangularise(jnp.concatenate([rows, matmul(root, matrix)], -2), free)
    white = solve_lower(upper[..., :free, :free].mT, gradient[..., :free, None])[..., 0]
    earlier = gradient[..., free:] - vecmat(white, upper[..., :free, free:]), upper[..., free:, free:]
    return earlier, Eliminated(upper[..., :free, :], white, level + total(slope * defect) - 0.5 * squared_norm(moved))


def solve(eliminated: Eliminated) -> Rule:
    top, white, level = eliminated
    free = top.shape[-2]
    scale = invert_upper(top[..., :free])
    level = level + 0.5 * squared_norm(white) + total(log_diagonal(scale) + HALF_LOG_TWO_PI)
    return Rule(matvec(scale, white), -matmul(scale, top[..., free:]), scale, level)
