"""One step of the backward information filter, which is a Riccati recursion. It takes any leading axes.

What the later steps say of a state s is v·s - |V s|² / 2. A step stacks its rows on V A and triangularises them with u
first, to [[U, B], [0, V']]. Then u | s has mean U⁻¹(y - B s), with y = U⁻ᵀ ∂/∂u, and Cholesky factor U⁻¹.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from numpyro_vkf.solvers.linalg import (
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
from numpyro_vkf.solvers.potentials import HALF_LOG_TWO_PI, Potentials, Transition

Message = tuple[Array, Array]  # v (..., n) and V (..., n, n)


class Eliminated(NamedTuple):
    top: Array  # [U, B]
    white: Array  # y
    constant: Array


class StepConditional(NamedTuple):
    """u = shift + gain s + scale ε."""

    shift: Array
    gain: Array
    scale: Array
    log_evidence: Array  # what the step adds to it


def latents_first(potentials: Potentials, transition: Transition) -> tuple[Potentials, Transition]:
    """From pairs (s, u) to (u, s)."""
    states = transition.matrix.shape[-2]
    gradient, rows, matrix = (jnp.roll(x, -states, -1) for x in (*potentials[1:], transition.matrix))
    return Potentials(potentials.constant, gradient, rows), Transition(matrix, transition.offset)


def backward_step(
    later: Message, potentials: Potentials, transition: Transition, free: int
) -> tuple[Message, Eliminated]:
    """Multiply a step's potentials by the `later` message, and integrate out the first `free` components."""
    (slope, chol), (constant, gradient, rows), (matrix, offset) = later, potentials, transition
    moved = matvec(chol, offset)
    gradient = gradient + vecmat(slope - vecmat(moved, chol), matrix)
    upper = triangularise(jnp.concatenate([rows, matmul(chol, matrix)], -2), free)
    white = solve_lower(upper[..., :free, :free].mT, gradient[..., :free, None])[..., 0]
    earlier = gradient[..., free:] - vecmat(white, upper[..., :free, free:]), upper[..., free:, free:]
    constant = constant + total(slope * offset) - 0.5 * squared_norm(moved)
    return earlier, Eliminated(upper[..., :free, :], white, constant)


def conditional_of(eliminated: Eliminated) -> StepConditional:
    """The forward conditional of the components that `backward_step` integrated out."""
    top, white, constant = eliminated
    free = top.shape[-2]
    scale = invert_upper(top[..., :free])
    constant = constant + 0.5 * squared_norm(white) + total(log_diagonal(scale) + HALF_LOG_TWO_PI)
    return StepConditional(matvec(scale, white), -matmul(scale, top[..., free:]), scale, constant)
