"""Summaries of a mixture of Gaussians, element by element."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtr
from scipy.special import ndtri


class Mixture(NamedTuple):
    means: Array  # (components, ...)
    sds: Array | None  # None if the components are points
    weights: Array | None = None  # with a mean of 1 over the components; None if they are equal

    def average(self, values: Array) -> Array:
        """A component with no weight may be NaN."""
        if self.weights is not None:
            values = jnp.where(self.weights > 0, self.weights * values, 0.0)
        return jnp.mean(values, 0)

    @property
    def mean(self) -> Array:
        rough = self.average(self.means)  # a plain sum rounds a large mean
        return rough + self.average(self.means - rough)

    @property
    def sd(self) -> Array:
        spread = (self.means - self.mean) ** 2
        return jnp.sqrt(self.average(spread if self.sds is None else spread + self.sds**2))

    def quantiles(self, levels: Sequence[float]) -> dict[float, Array]:
        """By bisection between the components' own quantiles. That is far quicker than a sort."""
        return {level: self._quantile(level) for level in levels}

    def _quantile(self, level: float) -> Array:
        def halve(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = (bracket[0] + bracket[1]) / 2
            gap = middle - self.means
            is_low = self.average(1.0 * (gap >= 0) if self.sds is None else ndtr(gap / self.sds.clip(1e-30))) < level
            return jnp.where(is_low, middle, bracket[0]), jnp.where(is_low, bracket[1], middle)

        own = self.means if self.sds is None else self.means + float(ndtri(level)) * self.sds
        if len(own) == 1:
            return own[0]
        counts = None if self.weights is None else self.weights > 1e-6
        bracket = own.min(0, initial=jnp.inf, where=counts), own.max(0, initial=-jnp.inf, where=counts)
        low, high = lax.fori_loop(0, 20 if self.sds is None else 12, halve, bracket)
        return (low + high) / 2
