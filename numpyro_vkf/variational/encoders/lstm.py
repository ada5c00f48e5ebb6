"""A plain LSTM. Each weight matrix has its bias as a last row."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

LSTM_WEIGHTS = ("lstm_input", "lstm_hidden", "lstm_output")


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
    last, hidden = lax.scan(step, (memory[0], memory[1]), drives, reverse=reverse)
    return hidden, jnp.stack(last)
