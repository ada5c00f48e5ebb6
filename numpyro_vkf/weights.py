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

from numpyro_vkf.eager import is_concrete, is_spread


class Weight(NamedTuple):
    value: Any
    constraint: Any = constraints.real


class _Whitening(Transform):
    """value = rule(steps, *arrays). Zero steps give the starting value."""

    def __init__(self, rule: Callable[..., Array], arrays: list[np.ndarray]) -> None:
        self.rule, self.arrays = rule, arrays

    def __call__(self, steps: Array) -> Array:
        if is_concrete((steps, self.arrays)) and not is_spread(steps):  # on the host, there is nothing to compile
            return jax.device_put(self.rule(np.asarray(steps), *map(np.asarray, self.arrays)))
        return self.rule(steps, *self.arrays)

    def _inverse(self, value: Array) -> Array:
        """Only `SVI.init` inverts, and at the origin."""
        return np.zeros(value.shape, value.dtype)  # type: ignore[return-value]

    def tree_flatten(self) -> tuple:
        return (self.arrays,), (("arrays",), {"rule": self.rule})


class _Fixing(_Whitening):
    def _inverse(self, value: Array) -> Array:
        return np.zeros(0, value.dtype)  # type: ignore[return-value]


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


def _matmul(a: Any, b: Any) -> Any:
    return jnp.matmul(a, b, precision="highest") if isinstance(a, Array) or isinstance(b, Array) else a @ b


def _origin(no_steps: Any, origin: Any) -> Any:
    return origin + no_steps.sum()  # adds zero, and puts it on the same devices as the other params


def _scaled(steps: Any, origin: Any, step: Any) -> Any:
    return origin + step * steps


def _mixed(steps: Any, origin: Any, left: Any, right: Any) -> Any:
    return origin + _matmul(_matmul(left, steps.reshape(len(steps), -1)), right).reshape(steps.shape)


def _triangular(steps: Any, origin: Any, step: Any) -> Any:
    diagonal = steps.__array_namespace__().exp(step * steps.diagonal())
    # A row has up to `len` entries, and their jitter adds up.
    below = np.tri(len(steps), k=-1, dtype=steps.dtype) / len(steps) ** 0.5
    return _matmul(origin, below * step * steps + np.eye(len(steps), dtype=steps.dtype) * diagonal)


def constant(value: Any) -> Weight:
    """An array that `params` carry. It has no steps, so no optimiser moves it or spends time on it."""
    value = np.asarray(value, jnp.result_type(float))
    return Weight(value, _Whitened(_Fixing(_origin, [value])))


def scaled(value: Any, step: float) -> Weight:
    """An array whose unit step is `step`."""
    return _weight(_scaled, value, step)


def whitened(value: Any, left: Any, right: Any = ((1.0,),)) -> Weight:
    """A vector or matrix whose unit steps are the columns of `left` and the rows of `right`."""
    return _weight(_mixed, value, left, right)


def whitened_cholesky(value: Any, step: float) -> Weight:
    """A Cholesky factor whose steps are relative to its starting value."""
    return _weight(_triangular, value, step)
