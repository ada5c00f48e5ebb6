"""One step of the backward information filter, which is a Riccati recursion. It takes any leading axes.

What the later steps say of a state s is v·s - |V s|² / 2. A step stacks its rows on V A and triangularises them with u
first, to [[U, B], [0, V']]. Then u | s has mean U⁻¹(y - B s), with y = U⁻ᵀ ∂/∂u, and Cholesky factor U⁻¹.
"""

from collections.abc import Callable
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

Message = tuple[Array, Array]  # v (..., n) and V (..., rows, n)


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
    states = transition.offset.shape[-1]
    gradient, rows, matrix = (jnp.roll(x, -states, -1) for x in (*potentials[1:], transition.matrix))
    return Potentials(potentials.constant, gradient, rows), Transition(matrix, transition.offset)


def factorised(rows: Array, free: int) -> tuple[Array, Array]:
    """[U, B] and V', by a whole QR factorisation."""
    upper = triangularise(rows, free)
    return upper[..., :free, :], upper[..., free:, free:]


def _through(rows: Array, transition: Transition, start: int) -> Array:
    """Rows on the next state as rows on the pair, in which the state begins at `start`."""
    if not (count := transition.num_static):
        return matmul(rows, transition.matrix)
    around = [(0, 0)] * (rows.ndim - 1) + [(start, transition.matrix.shape[-1] - start - count)]
    return matmul(rows[..., count:], transition.matrix) + jnp.pad(rows[..., :count], around)


def backward_step(
    later: Message, potentials: Potentials, transition: Transition, free: int, split: Callable = factorised
) -> tuple[Message, Eliminated]:
    """Multiply a step's potentials by the `later` message, and integrate out the first `free` components.

    `split` gives [U, B] and V', which need be neither square nor triangular.
    """
    (slope, chol), (constant, gradient, rows), offset = later, potentials, transition.offset
    moved, start = matvec(chol, offset), free % gradient.shape[-1]  # time 0 is all free, and has its state first
    gradient = gradient + _through((slope - vecmat(moved, chol))[..., None, :], transition, start)[..., 0, :]
    top, rest = split(jnp.concatenate([rows, _through(chol, transition, start)], -2), free)
    white = solve_lower(top[..., :free].mT, gradient[..., :free, None])[..., 0]
    earlier = gradient[..., free:] - vecmat(white, top[..., free:]), rest
    return earlier, Eliminated(top, white, constant + total(slope * offset) - 0.5 * squared_norm(moved))


def conditional_of(eliminated: Eliminated) -> StepConditional:
    """The forward conditional of the components that `backward_step` integrated out."""
    top, white, constant = eliminated
    free = top.shape[-2]
    scale = invert_upper(top[..., :free])
    constant = constant + 0.5 * squared_norm(white) + total(log_diagonal(scale) + HALF_LOG_TWO_PI)
    return StepConditional(matvec(scale, white), -matmul(scale, top[..., free:]), scale, constant)
