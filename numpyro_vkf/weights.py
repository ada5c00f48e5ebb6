"""Learned arrays that are stored in natural units but trained in whitened ones.

SVI steps in a param's unconstrained space. Making the whitening the param's constraint lets a stock learning rate
suit data in raw units, while `params` stay meaningful without the guide that made them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.transforms import Transform, biject_to


class Weight(NamedTuple):
    value: Any
    constraint: Any = constraints.real


class _Whitening(Transform):
    """value = rule(steps, *arrays). Zero steps give the starting value."""

    def __init__(self, rule: Callable[..., Array], arrays: list[np.ndarray]) -> None:
        self.rule, self.arrays = rule, arrays

    def __call__(self, steps: Array) -> Array:
        return self.rule(steps, *self.arrays)

    def _inverse(self, value: Array) -> Array:
        """Only `SVI.init` inverts, and at the origin."""
        return np.zeros(value.shape, value.dtype)  # type: ignore[return-value]

    def tree_flatten(self) -> tuple:
        return (self.arrays,), (("arrays",), {"rule": self.rule})


class _Whitened(constraints.Constraint):
    def __init__(self, transform: _Whitening) -> None:
        self.transform = transform

    def __call__(self, value: Array) -> Array:
        return jnp.isfinite(value)

    def tree_flatten(self) -> tuple:
        return (self.transform,), (("transform",), {})


biject_to.register(_Whitened, lambda constraint: constraint.transform)


def _weight(rule: Callable[..., Array], *arrays: Any) -> Weight:
    floats = [np.asarray(x, jnp.result_type(float)) for x in arrays]
    return Weight(floats[0], _Whitened(_Whitening(rule, floats)))


@jax.jit
def _scaled(steps: Array, origin: Array, step: Array) -> Array:
    return origin + step * steps


@jax.jit
def _mixed(steps: Array, origin: Array, left: Array, right: Array) -> Array:
    moved = jnp.matmul(left, steps.reshape(len(steps), -1), precision="highest")
    return origin + jnp.matmul(moved, right, precision="highest").reshape(steps.shape)


@jax.jit
def _triangular(steps: Array, origin: Array, step: Array) -> Array:
    # A row has up to `len` entries, and their jitter adds up.
    factor = jnp.tril(step * steps, -1) / len(steps) ** 0.5 + jnp.diag(jnp.exp(step * jnp.diag(steps)))
    return jnp.matmul(origin, factor, precision="highest")


def scaled(value: Any, step: float) -> Weight:
    """An array whose unit step is `step`. At zero, no optimiser can move it."""
    return _weight(_scaled, value, step)


def whitened(value: Any, left: Any, right: Any = ((1.0,),)) -> Weight:
    """A vector or matrix whose unit steps are the columns of `left` and the rows of `right`."""
    return _weight(_mixed, value, left, right)


def whitened_cholesky(value: Any, step: float) -> Weight:
    """A Cholesky factor whose steps are relative to its starting value."""
    return _weight(_triangular, value, step)
