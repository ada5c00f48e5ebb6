"""The forward algorithm for a discrete Markov chain, and backward sampling.

Each step makes one of K choices. The state is the last L of them, which have M = Kᴸ values. Log potentials are
(steps, series, M, K), and a state and a choice together are a *window*: a number in base K, with the choice last.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

IMPOSSIBLE = -1e30  # a log potential. Minus infinity would make gradients NaN.


class Forward(NamedTuple):
    log_windows: Array  # (steps, series, M, K): given the potentials up to and including each step's
    log_normalisers: Array  # (steps, series): what each step adds to the log evidence


def next_states(log_windows: Array) -> Array:
    """(..., M, K) -> (..., M): the oldest choice summed out."""
    *batch, states, choices = log_windows.shape
    return jax.nn.logsumexp(log_windows.reshape(*batch, choices, states), -2)


def first_states(log_potentials: Array) -> Array:
    """(series, M): before time 0, every choice counts as 0."""
    return jnp.full(log_potentials.shape[1:3], IMPOSSIBLE).at[:, 0].set(0)


def forward(log_potentials: Array, log_states: Array | None = None) -> Forward:
    """`log_states` (series, M) are what the first step receives, where there were steps before it."""
    if log_potentials.shape[2:] == (1, 1):
        return Forward(jnp.zeros_like(log_potentials), log_potentials[..., 0, 0])

    def step(before: Array, potentials: Array) -> tuple[Array, Forward]:
        joint = before[..., None] + potentials
        total = jax.nn.logsumexp(joint, (1, 2))
        joint -= total[:, None, None]
        return next_states(joint), Forward(joint, total)

    return lax.scan(step, first_states(log_potentials) if log_states is None else log_states, log_potentials)[1]


def smooth_windows(log_potentials: Array) -> Array:
    """(steps, series, M, K): each window's probability given all the steps, which is the log evidence's gradient."""
    return jax.grad(lambda x: forward(x).log_normalisers.sum())(log_potentials)


def sample_choices(log_potentials: Array, key: Array) -> tuple[Array, Array]:
    """An exact draw (steps, series), and each series' log probability, which is differentiable in the potentials."""
    steps, series, states, choices = log_potentials.shape
    log_windows, log_normalisers = forward(log_potentials)
    last_key, key = jax.random.split(key)
    log_windows = lax.stop_gradient(log_windows)

    def step_back(state: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        options = jnp.take_along_axis(inputs[0].reshape(series, choices, states), state[:, None, None], 2)[..., 0]
        window = jnp.argmax(options + inputs[1], -1) * states + state
        return window // choices, window

    last = jax.random.categorical(last_key, next_states(log_windows[-1]))
    windows = lax.scan(step_back, last, (log_windows, jax.random.gumbel(key, (steps, series, choices))), reverse=True)[
        1
    ]
    taken = jnp.take_along_axis(log_potentials.reshape(steps, series, -1), windows[..., None], -1)[..., 0]
    return windows % choices, (taken - log_normalisers).sum(0)
