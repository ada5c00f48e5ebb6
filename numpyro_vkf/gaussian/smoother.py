"""The posterior of a linear-Gaussian chain, as a rule for drawing each step given the one before.

Square roots are carried throughout, so noise scales that differ by many orders of magnitude survive float32.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_vkf.gaussian.factors import HALF_LOG_TWO_PI, Factors, Transition
from numpyro_vkf.gaussian.linalg import (
    invert_upper,
    log_diagonal,
    matmul,
    matvec,
    solve_lower,
    squared_norm,
    triangularise,
    vecmat,
)


class Policy(NamedTuple):
    """w[0] = first_shift + first_scale ε, then u[t] = shift + gain s[t] + scale ε. Scales are upper triangular."""

    first_shift: Array  # (series, d)
    first_scale: Array  # (series, d, d)
    shift: Array  # (steps - 1, series, m)
    gain: Array  # (steps - 1, series, m, n)
    scale: Array  # (steps - 1, series, m, m)

    def offsets(self, noise: Array) -> Array:
        """What the policy adds to each pair before any feedback, for `noise` (steps, series, d)."""
        states = self.gain.shape[-1]
        first = self.first_shift + matvec(self.first_scale, noise[0])
        latents = self.shift + matvec(self.scale, noise[1:, :, states:])
        return jnp.concatenate([first[None], jnp.pad(latents, ((0, 0), (0, 0), (states, 0)))])

    def log_scales(self) -> Array:
        """The log scale of each slot's noise: (steps, series, d), zero where a slot holds a state."""
        later = jnp.pad(log_diagonal(self.scale), ((0, 0), (0, 0), (self.gain.shape[-1], 0)))
        return jnp.concatenate([log_diagonal(self.first_scale)[None], later])


class Smoothed(NamedTuple):
    policy: Policy
    log_evidence: Array  # (series,)
    future: tuple[
        Array, Array
    ]  # v (steps, series, n) and V (steps, series, n, n), of the state that each step hands on


def smooth(factors: Factors, transition: Transition) -> Smoothed:
    """The posterior, by a backward Riccati pass.

    What the later steps say of a state s is v·s - |V s|² / 2. A step stacks its rows on V A and triangularises
    them with u first, to [[U, B], [0, V']]. Then u | s has mean U⁻¹(y - B s), with y = U⁻ᵀ ∂/∂u, and root U⁻¹.
    """
    series, states, size = transition.matrix.shape[1:]
    latents = size - states

    def absorb(later: tuple[Array, Array], step: tuple[Factors, Transition], free: int) -> tuple[tuple, tuple]:
        (slope, root), ((level, gradient, rows), (matrix, defect)) = later, step
        moved = matvec(root, defect)
        gradient = gradient + vecmat(slope - vecmat(moved, root), matrix)
        upper = triangularise(jnp.concatenate([rows, matmul(root, matrix)], -2), free)
        white = solve_lower(upper[..., :free, :free].mT, gradient[..., :free, None])[..., 0]
        earlier = gradient[..., free:] - vecmat(white, upper[..., :free, free:]), upper[..., free:, free:]
        level = level + jnp.sum(slope * defect, -1) - 0.5 * squared_norm(moved)
        return earlier, (upper[..., :free, :], white, level)

    def solve(top: Array, white: Array, level: Array) -> tuple[Array, Array, Array, Array]:
        free = top.shape[-2]
        scale = invert_upper(top[..., :free])
        level = level + 0.5 * squared_norm(white) + jnp.sum(log_diagonal(scale) + HALF_LOG_TWO_PI, -1)
        return matvec(scale, white), -matmul(scale, top[..., free:]), scale, level

    def latents_first(x: Array) -> Array:
        return jnp.roll(x[1:], latents, -1)

    steps = (
        Factors(factors.level[1:], latents_first(factors.gradient), latents_first(factors.rows)),
        Transition(latents_first(transition.matrix), transition.defect[1:]),
    )
    nothing = jnp.zeros((series, states)), jnp.zeros((series, states, states))

    def retreat(later: tuple[Array, Array], step: tuple[Factors, Transition]) -> tuple[tuple, tuple]:
        earlier, absorbed = absorb(later, step, latents)
        return earlier, (absorbed, later)

    later, (absorbed, future) = lax.scan(retreat, nothing, steps, reverse=True)
    future = jax.tree.map(lambda head, tail: jnp.concatenate([head[None], tail]), later, future)
    shift, gain, scale, levels = solve(*absorbed)
    first = jax.tree.map(lambda x: x[0], (factors, transition))
    first_shift, _, first_scale, first_level = solve(*absorb(later, first, size)[1])
    return Smoothed(Policy(first_shift, first_scale, shift, gain, scale), first_level + levels.sum(0), future)


def _closed_loop(transition: Transition, gain: Array) -> tuple[Array, Array]:
    """How the next state responds to the previous one under the policy, and to the step's latent values."""
    states = gain.shape[-1]
    from_state, from_latents = transition.matrix[1:, ..., :states], transition.matrix[1:, ..., states:]
    return from_state + matmul(from_latents, gain), from_latents


def roll_out(transition: Transition, gain: Array, offsets: Array) -> Array:
    """The pairs (steps, series, d) that follow from w[0] = offsets[0] and u[t] = offsets[t] + gain s[t]."""
    states = gain.shape[-1]
    pushes = matvec(transition.matrix, offsets) + transition.defect

    def advance(state: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        return matvec(step[0], state) + step[1], state

    previous = lax.scan(advance, pushes[0], (_closed_loop(transition, gain)[0], pushes[1:]))[1]
    pairs = jnp.concatenate([previous, offsets[1:, :, states:] + matvec(gain, previous)], -1)
    return jnp.concatenate([offsets[:1], pairs])


def pair_roots(transition: Transition, policy: Policy) -> Array:
    """A root L of each pair's covariance L Lᵀ: (steps, series, d, d). Its last m columns are the step's own noise."""
    feedback, from_latents = _closed_loop(transition, policy.gain)

    def advance(root: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        return triangularise(jnp.concatenate([matmul(step[0], root), step[1]], -1).mT).mT, root

    first = triangularise(matmul(transition.matrix[0], policy.first_scale).mT).mT
    previous = lax.scan(advance, first, (feedback, matmul(from_latents, policy.scale)))[1]
    roots = jnp.block([[previous, jnp.zeros_like(policy.gain).mT], [matmul(policy.gain, previous), policy.scale]])
    return jnp.concatenate([policy.first_scale[None], roots])
