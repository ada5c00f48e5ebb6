"""Learned arrays that are stored in natural units but trained in whitened ones.

SVI steps in a param's unconstrained space. Making the whitening the param's constraint lets a stock learning rate
suit data in raw units, while `params` stay meaningful without the guide that made them.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.transforms import Transform, biject_to

from numpyro_vkf.runtime.eager import is_on_host


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Whitening:
    """value = rule(steps, *arrays). The first array is the initial value, which zero steps give."""

    rule: Callable[..., Array] = field(metadata={"static": True})
    arrays: list[Any]

    def __call__(self, steps: Array) -> Array:
        if is_on_host((steps, self.arrays)):  # there is then nothing to compile
            return jax.device_put(self.rule(np.asarray(steps), *map(np.asarray, self.arrays)))
        return self.rule(steps, *self.arrays)

    def no_steps(self) -> np.ndarray:
        return np.zeros(0 if self.rule is _constant else self.arrays[0].shape, self.arrays[0].dtype)


class Weight(NamedTuple):
    value: Any
    whitening: Whitening | None = None

    def steps(self) -> Whitening:
        """Its whitening, or else unit steps."""
        return self.whitening or scaled(self.value, 1.0).steps()

    def constraint(self, on_init: Callable[[], None] | None = None) -> Any:
        """For `numpyro.param`. `on_init` is called if `SVI.init` takes the param up, and by nothing else."""
        return constraints.real if self.whitening is None else _Whitened(_Unwhiten(self.whitening, on_init))


@dataclass(frozen=True)
class _Anchor:
    digest: bytes
    whitening: Whitening = field(compare=False)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Steps:
    """What an `SVIState` holds for a whitened param.

    It carries its own whitening, because the `SVI` object keeps only that of its latest `init`. The whitening is
    static, so no optimiser moves it, and a jitted `svi.update` is traced again for another one.
    """

    steps: Any
    anchor: _Anchor = field(metadata={"static": True})


def whitening_from(unconstrained: Any) -> Whitening:
    """For what a fresh `SVIState` holds of one of the guide's params. Its zero steps give that param."""
    return unconstrained.anchor.whitening if isinstance(unconstrained, _Steps) else Weight(unconstrained).steps()


class _Unwhiten(Transform):
    def __init__(self, whitening: Whitening, on_init: Callable[[], None] | None) -> None:
        self.whitening, self.on_init = whitening, on_init

    def __call__(self, x: _Steps) -> Array:
        return x.anchor.whitening(x.steps)

    def _inverse(self, value: Array) -> _Steps:
        """Only `SVI.init` inverts, and at the initial value."""
        if self.on_init is not None:
            self.on_init()
        digest = hashlib.sha256(b"".join(x.tobytes() for x in self.whitening.arrays)).digest()
        return _Steps(self.whitening.no_steps(), _Anchor(digest, self.whitening))

    def tree_flatten(self) -> tuple:
        return (self.whitening,), (("whitening",), {"on_init": self.on_init})


class _Whitened(constraints.Constraint):
    def __init__(self, transform: _Unwhiten) -> None:
        self.transform = transform

    def __call__(self, value: Array) -> Array:
        return jnp.isfinite(value)

    def tree_flatten(self) -> tuple:
        return (self.transform,), (("transform",), {})


biject_to.register(_Whitened, lambda constraint: constraint.transform)


def _weight(rule: Callable[..., Array], *arrays: Any) -> Weight:
    floats = [np.array(x, jnp.result_type(float)) for x in arrays]
    return Weight(floats[0], Whitening(rule, floats))


def _matmul(a: Any, b: Any) -> Any:
    return jnp.matmul(a, b, precision="highest") if isinstance(a, Array) or isinstance(b, Array) else a @ b


def _constant(no_steps: Any, origin: Any) -> Any:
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
    return _weight(_constant, value)


def scaled(value: Any, step: float) -> Weight:
    """An array whose unit step is `step`."""
    return _weight(_scaled, value, step)


def whitened(value: Any, left: Any, right: Any = ((1.0,),)) -> Weight:
    """A vector or matrix whose unit steps are the columns of `left` and the rows of `right`."""
    return _weight(_mixed, value, left, right)


def whitened_cholesky(value: Any, step: float) -> Weight:
    """A Cholesky factor whose steps are relative to its initial value."""
    return _weight(_triangular, value, step)
