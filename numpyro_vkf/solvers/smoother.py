"""The smoother's backward pass, which is a Riccati recursion.

Square roots are carried throughout, so noise scales that differ by many orders of magnitude survive float32. Each step
must triangularise its latent values' columns. How the rows that are left are kept few depends on the state's shape.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_vkf.solvers.information import Eliminated, Message, backward_step, conditional_of, latents_first
from numpyro_vkf.solvers.linalg import WIDE, eliminate, triangularise
from numpyro_vkf.solvers.parallel import associative_scan, combine, either, scan_elements
from numpyro_vkf.solvers.path import GaussianPath
from numpyro_vkf.solvers.potentials import Potentials, Transition

_FEW_ROWS = 1 / 8  # of the state's size: a step with no more than that does not repay a whole factorisation


class Messages(NamedTuple):
    """What the later steps say of each step's next state s: slope·s - |chol s|² / 2, and the `static` rows of each."""

    slope: Array  # (steps, series, n)
    chol: Array  # (steps, series, rows, n)
    static: Array  # (steps, series, rows, k): what a step adds on the static components alone


class Smoothed(NamedTuple):
    posterior: GaussianPath
    log_evidence: Array  # (series,)
    messages: Messages


_Pass = tuple[Messages, Eliminated]


def _joined(first: Message, later: Message, static: Array | None = None) -> Messages:
    slope, chol = jax.tree.map(lambda head, tail: jnp.concatenate([head[None], tail]), first, later)
    static = jnp.zeros((*later[0].shape[:2], 0, 0)) if static is None else static
    return Messages(slope, chol, jnp.pad(static, ((1, 0), (0, 0), (0, 0), (0, 0))))


def _nothing(transition: Transition, rows: int) -> Message:
    _, series, states = transition.offset.shape
    return jnp.zeros((series, states)), jnp.zeros((series, rows, states))


def _factorising_each_step(potentials: Potentials, transition: Transition) -> _Pass:
    length, series, states, size = transition.matrix.shape
    steps, nothing = latents_first(potentials, transition), _nothing(transition, states)

    def sequential() -> _Pass:
        def step_back(later: Message, step: tuple[Potentials, Transition]) -> tuple[Message, tuple]:
            earlier, eliminated = backward_step(later, *step, size - states)
            return earlier, (later, eliminated)

        first, (later, eliminated) = lax.scan(step_back, nothing, steps, reverse=True)
        return _joined(first, later), eliminated

    def parallel() -> _Pass:
        messages = associative_scan(combine, scan_elements(potentials, transition), reverse=True)[-2:]
        later = jax.tree.map(lambda x, end: jnp.concatenate([x[1:], end[None]]), messages, nothing)
        return _joined(jax.tree.map(lambda x: x[0], messages), later), backward_step(later, *steps, size - states)[1]

    return either(length + 1, series * size**2, sequential, parallel)


def _factorising_now_and_then(potentials: Potentials, transition: Transition) -> _Pass:
    """For a wide state with few rows a step, as in a long season. The rows pile up between factorisations."""
    length, _, states, size = transition.matrix.shape
    growth = potentials.rows.shape[-2] - (size - states)
    period = states // (4 * max(growth, 1))
    room = period * growth

    def compressed(chol: Array) -> Array:
        return jnp.pad(triangularise(chol), ((0, 0), (0, room), (0, 0)))

    @partial(jax.checkpoint, prevent_cse=False)  # to take a step again is quicker than to store all that it made
    def step_back(later: Message, step: tuple) -> tuple[Message, tuple]:
        (slope, chol), eliminated = backward_step(later, step[0], step[1], size - states, eliminate)
        return (slope, lax.cond(step[2], compressed, jnp.asarray, chol[:, : states + room])), (later, eliminated)

    steps = *latents_first(potentials, transition), jnp.arange(length) % period == 0
    first, (later, eliminated) = lax.scan(step_back, _nothing(transition, states + room), steps, reverse=True)
    return _joined(first, later), eliminated


def _setting_static_rows_aside(potentials: Potentials, transition: Transition) -> _Pass:
    """Rows on the static components alone wait for time 0, which factorises them all at once."""
    (*_, moving, size), count = transition.matrix.shape, transition.num_static

    @partial(jax.checkpoint, prevent_cse=False)
    def step_back(later: Message, step: tuple[Potentials, Transition]) -> tuple[Message, tuple]:
        (slope, rows), eliminated = backward_step(later, *step, size - moving - count, eliminate)
        chol, static = eliminate(jnp.roll(rows, -count, -1), moving)
        return (slope, jnp.roll(chol, count, -1)), (later, static, eliminated)

    steps = latents_first(potentials, transition)
    first, (later, static, eliminated) = lax.scan(step_back, _nothing(transition, moving), steps, reverse=True)
    return _joined(first, later, static), eliminated


def smooth(first: Potentials, later: Potentials, transition: Transition) -> Smoothed:
    """`first` are the potentials of time 0, and `later` those of the other steps."""
    (_, series, states), size = transition.offset.shape, transition.matrix.shape[-1]
    start, onwards = (jax.tree.map(lambda x, i=index: x[i], transition) for index in (0, slice(1, None)))
    if count := transition.num_static:
        messages, eliminated = _setting_static_rows_aside(later, onwards)
        static = jnp.pad(
            messages.static[1:].swapaxes(0, 1).reshape(series, -1, count), ((0, 0), (0, 0), (0, size - count))
        )
        first = first._replace(rows=jnp.concatenate([first.rows, static], -2))
    elif size > WIDE and later.rows.shape[-2] <= _FEW_ROWS * states:
        messages, eliminated = _factorising_now_and_then(later, onwards)
    else:
        messages, eliminated = _factorising_each_step(later, onwards)
    each = conditional_of(eliminated)
    opening = conditional_of(backward_step((messages.slope[0], messages.chol[0]), first, start, size)[1])
    posterior = GaussianPath(transition, opening.shift, opening.scale, each.shift, each.gain, each.scale)
    return Smoothed(posterior, opening.log_evidence + each.log_evidence.sum(0), messages)
