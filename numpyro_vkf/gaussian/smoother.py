"""The posterior of a linear-Gaussian chain, as a rule for drawing each step given the one before.

Square roots are carried throughout, so noise scales that differ by many orders of magnitude survive float32.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_vkf.gaussian.factors import Factors, Transition
from numpyro_vkf.gaussian.linalg import joint_root, log_diagonal, matmul, matvec
from numpyro_vkf.gaussian.parallel import cumulative, either, join_spans, spans
from numpyro_vkf.gaussian.riccati import Eliminated, Message, latents_first, retreat, solve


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
    future: Message  # (steps, series, ...): of the state that each step hands on


def smooth(factors: Factors, transition: Transition) -> Smoothed:
    """The posterior, by a backward Riccati pass."""
    length, series, states, size = transition.matrix.shape
    first, rest = (jax.tree.map(lambda x, part=part: x[part], (factors, transition)) for part in (0, slice(1, None)))
    steps, nothing = latents_first(*rest), (jnp.zeros((series, states)), jnp.zeros((series, states, states)))

    def in_turn() -> tuple[Message, Message, Eliminated]:
        def step_back(later: Message, step: tuple[Factors, Transition]) -> tuple[Message, tuple]:
            earlier, eliminated = retreat(later, *step, size - states)
            return earlier, (later, eliminated)

        last, (later, eliminated) = lax.scan(step_back, nothing, steps, reverse=True)
        return last, later, eliminated

    def at_once() -> tuple[Message, Message, Eliminated]:
        messages = cumulative(join_spans, spans(*rest), reverse=True)[-2:]
        later = jax.tree.map(lambda x, end: jnp.concatenate([x[1:], end[None]]), messages, nothing)
        return jax.tree.map(lambda x: x[0], messages), later, retreat(later, *steps, size - states)[1]

    last, later, eliminated = either(length, series * size**2, in_turn, at_once)
    future = jax.tree.map(lambda head, tail: jnp.concatenate([head[None], tail]), last, later)
    rule, opening = solve(eliminated), solve(retreat(last, first[0], first[1], size)[1])
    policy = Policy(opening.shift, opening.scale, rule.shift, rule.gain, rule.scale)
    return Smoothed(policy, opening.log_evidence + rule.log_evidence.sum(0), future)


def _propagate(move: Callable[[Array, Array, Array], Array], first: Array, feedback: Array, pushes: Array) -> Array:
    """x[0] = first and x[t + 1] = move(feedback[t], x[t], pushes[t]), for a linear `move`. The last is left out."""

    def in_turn() -> Array:
        return lax.scan(lambda x, step: (move(step[0], x, step[1]), x), first, (feedback, pushes))[1]

    def at_once() -> Array:
        def join(earlier: tuple[Array, Array], later: tuple[Array, Array]) -> tuple[Array, Array]:
            return matmul(later[0], earlier[0]), move(later[0], earlier[1], later[1])

        added = move(0 * feedback[:-1], first, pushes[:-1])  # each push in the shape of x
        return cumulative(join, (jnp.roll(feedback, 1, 0).at[0].set(0), jnp.concatenate([first[None], added])))[1]

    return either(len(feedback), 4 * feedback[0].size, in_turn, at_once)


def _closed_loop(transition: Transition, gain: Array) -> tuple[Array, Array]:
    """How the next state responds to the previous one under the policy, and to the step's latent values."""
    states = gain.shape[-1]
    from_state, from_latents = transition.matrix[1:, ..., :states], transition.matrix[1:, ..., states:]
    return from_state + matmul(from_latents, gain), from_latents


def roll_out(transition: Transition, gain: Array, offsets: Array) -> Array:
    """The pairs (steps, series, d) that follow from w[0] = offsets[0] and u[t] = offsets[t] + gain s[t]."""
    states = gain.shape[-1]
    pushes = matvec(transition.matrix, offsets) + transition.defect
    feedback = _closed_loop(transition, gain)[0]
    previous = _propagate(lambda matrix, state, push: matvec(matrix, state) + push, pushes[0], feedback, pushes[1:])
    pairs = jnp.concatenate([previous, offsets[1:, :, states:] + matvec(gain, previous)], -1)
    return jnp.concatenate([offsets[:1], pairs])


def pair_roots(transition: Transition, policy: Policy) -> Array:
    """A root L of each pair's covariance L Lᵀ: (steps, series, d, d). Its last m columns are the step's own noise."""
    feedback, from_latents = _closed_loop(transition, policy.gain)
    first, own = joint_root(matmul(transition.matrix[0], policy.first_scale)), matmul(from_latents, policy.scale)
    previous = _propagate(lambda matrix, root, noise: joint_root(matmul(matrix, root), noise), first, feedback, own)
    roots = jnp.block([[previous, jnp.zeros_like(policy.gain).mT], [matmul(policy.gain, previous), policy.scale]])
    return jnp.concatenate([policy.first_scale[None], roots])
