"""A plain LSTM. Each weight matrix has its bias as a last row."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_vkf.solvers.linalg import select
from numpyro_vkf.solvers.parallel import either

LSTM_WEIGHTS = ("lstm_input", "lstm_hidden", "lstm_output")
_WINDOW, _PASSES = 128, 3


def with_bias(inputs: Array) -> Array:
    return jnp.concatenate([inputs, jnp.ones((*inputs.shape[:-1], 1), inputs.dtype)], -1)


def initial_lstm(features: int, hidden_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Input weights (features + 1, 4 hidden) and recurrent weights (hidden, 4 hidden)."""
    random = np.random.default_rng(0)
    from_input = random.normal(size=(features + 1, 4 * hidden_size)) / np.sqrt(features + 1)
    from_input[-1] = 0
    return from_input, random.normal(size=(hidden_size, 4 * hidden_size)) / np.sqrt(4 * hidden_size)


def run_lstm(
    from_input: Array, from_hidden: Array, inputs: Array, memory: Array | None = None, *, reverse: bool = False
) -> tuple[Array, Array]:
    """Hidden states (time, ..., hidden) and the last memory (2, ..., hidden), for (time, ..., features + 1)."""

    def step(state: tuple[Array, Array], drive: Array) -> tuple[tuple[Array, Array], Array]:
        hidden, cell = state
        # sigmoid(x) = (1 + tanh(x / 2)) / 2, so one pass of tanh serves all four.
        squashed = jnp.tanh(halves * (drive + jnp.matmul(hidden, from_hidden, precision="highest")))
        write, keep, show, candidate = jnp.split(squashed, 4, -1)
        cell = 0.5 * ((1 + keep) * cell + (1 + write) * candidate)
        hidden = 0.5 * (1 + show) * jnp.tanh(cell)
        return (hidden, cell), hidden

    drives = jnp.matmul(inputs, from_input, precision="highest")
    halves = np.repeat([0.5, 0.5, 0.5, 1.0], len(from_hidden)).astype(drives.dtype)
    memory = jnp.zeros((2, *inputs.shape[1:-1], len(from_hidden)), drives.dtype) if memory is None else memory

    def sequential() -> tuple[Any, Array]:
        return lax.scan(step, (memory[0], memory[1]), drives, reverse=reverse)

    def parallel() -> tuple[Any, Array]:
        last, hidden = _scan_in_windows(step, (memory[0], memory[1]), drives[:: -1 if reverse else 1])
        return last, hidden[:: -1 if reverse else 1]

    is_long = len(drives) > 2 * _PASSES * _WINDOW
    last, hidden = either(len(drives), memory[0].size, sequential, parallel) if is_long else sequential()
    return hidden, jnp.stack(last)


def _scan_in_windows(step: Callable, first: Any, drives: Array) -> tuple[Any, Array]:
    """Runs all windows at once, each from where the one before it ended on the last pass.

    So a step remembers at least (passes - 1) windows before it, and no more than one further.
    """
    count = -(-len(drives) // _WINDOW)
    index = jnp.arange(count * _WINDOW).reshape(count, _WINDOW).T

    def advance(state: Any, index: Array) -> tuple[Any, Array]:
        moved, hidden = step(state, drives[index.clip(max=len(drives) - 1)])
        return select(index < len(drives), moved, state), hidden

    def one_pass(before: tuple[Any, Array], _: None) -> tuple[tuple[Any, Array], None]:
        starts = jax.tree.map(lambda head, ends: jnp.concatenate([head[None], ends[:-1]]), first, before[0])
        return lax.scan(advance, starts, index), None

    nothing = jax.tree.map(lambda x: jnp.zeros((count, *x.shape)), first), jnp.zeros((*index.shape, *first[0].shape))
    ends, hidden = lax.scan(one_pass, nothing, length=_PASSES)[0]
    return jax.tree.map(lambda x: x[-1], ends), hidden.swapaxes(0, 1).reshape(-1, *first[0].shape)[: len(drives)]
