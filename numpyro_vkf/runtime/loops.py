"""The loop that the iterative solvers share."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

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
