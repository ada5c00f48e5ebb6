"""Learned arrays that are stored in natural units but trained in whitened ones.

SVI steps in a param's unconstrained space. Making the whitening the param's constraint lets a stock learning rate
suit data in raw units, while `params` stay meaningful without the guide that made them.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.transforms import Transform, biject_to


class Weight(NamedTuple):
    value: Any
    constraint: Any = constraints.real


class _Whitening(Transform):
    """value = origin + left @ steps @ right, or left @ (a Cholesky factor made from origin * steps)."""

    def __init__(self, origin: np.ndarray, left: np.ndarray, right: np.ndarray | None) -> None:
        self.origin, self.left, self.right = origin, left, right

    def __call__(self, steps: Array) -> Array:
        if self.right is None:
            steps = self.origin * steps
            # A row has up to `len` entries, and their jitter adds up.
            factor = jnp.tril(steps, -1) / len(steps) ** 0.5 + jnp.diag(jnp.exp(jnp.diag(steps)))
            return jnp.matmul(self.left, factor, precision="highest")
        moved = jnp.matmul(self.left, steps.reshape(len(steps), -1), precision="highest")
        return self.origin + jnp.matmul(moved, self.right, precision="highest").reshape(steps.shape)

    def _inverse(self, value: Array) -> Array:
        """Only `SVI.init` inverts, and at the origin."""
        return jnp.zeros_like(value)

    def tree_flatten(self) -> tuple:
        return (self.origin, self.left, self.right), (("origin", "left", "right"), {})


class _Whitened(constraints.Constraint):
    def __init__(self, transform: _Whitening) -> None:
        self.transform = transform

    def __call__(self, value: Array) -> Array:
        return jnp.isfinite(value)

    def tree_flatten(self) -> tuple:
        return (self.transform,), (("transform",), {})


biject_to.register(_Whitened, lambda constraint: constraint.transform)


def whitened(value: Any, left: Any, right: Any = ((1.0,),)) -> Weight:
    """A vector or matrix whose unit steps are the columns of `left` and the rows of `right`."""
    value = np.asarray(value, jnp.result_type(float))
    return Weight(value, _Whitened(_Whitening(value, np.asarray(left, value.dtype), np.asarray(right, value.dtype))))


def whitened_cholesky(value: Any, step: float) -> Weight:
    """A Cholesky factor whose steps are relative to its starting value."""
    value = np.asarray(value, jnp.result_type(float))
    return Weight(value, _Whitened(_Whitening(np.asarray(step, value.dtype), value, None)))
