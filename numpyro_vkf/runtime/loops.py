"""The loops that the solvers and the samplers share."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

State = TypeVar("State")


class SolverOptions(NamedTuple):
    iterations: int
    tolerance: Any


def iterate_until(
    step: Callable[[State], State], state: State, error: Callable[[State], Array], options: SolverOptions
) -> State:
    """Apply `step` until no entry of `error` is above the tolerance, or the iterations run out."""

    def unfinished(counted: tuple[State, Array]) -> Array:
        return (error(counted[0]) > options.tolerance).any() & (counted[1] < options.iterations)

    return lax.while_loop(unfinished, lambda counted: (step(counted[0]), counted[1] + 1), (state, jnp.array(0)))[0]


def map_in_chunks(function: Any, inputs: Any, chunk: int) -> Any:
    """`lax.map` with one compiled shape: the last chunk is filled with repeats.

    The barriers keep the last operations apart from the storing of their results, with which XLA cannot vectorise them.
    """
    if chunk == 1:  # a batch axis would only add copies
        return lax.map(lambda x: lax.optimization_barrier(function(x)), inputs)
    count = len(jax.tree.leaves(inputs)[0])
    index = jnp.arange(math.ceil(count / chunk) * chunk).reshape(-1, chunk) % count
    results = lax.map(
        lambda x: lax.optimization_barrier(jax.vmap(function)(x)), jax.tree.map(lambda x: x[index], inputs)
    )
    return jax.tree.map(lambda x: x.reshape(index.size, *x.shape[2:])[:count], results)
