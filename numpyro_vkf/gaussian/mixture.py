"""Summaries of a mixture of Gaussians, element by element."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtr
from scipy.special import ndtri

from numpyro_vkf.gaussian.linalg import leading

_HALVINGS = 20


class Mixture(NamedTuple):
    means: Array  # (components, ...)
    sds: Array | None  # None if the components are points
    weights: Array | None = None  # on the leading axes, with a mean of 1 over the components; None if equal

    def average(self, values: Array) -> Array:
        """A component with no weight may be NaN."""
        if self.weights is not None:
            weights = leading(self.weights, values)
            values = jnp.where(weights > 0, weights * values, 0.0)
        return jnp.mean(values, 0)

    @property
    def mean(self) -> Array:
        if len(self.means) == 1:
            return self.means[0]
        rough = self.average(self.means)  # a plain sum rounds a large mean
        return rough + self.average(self.means - rough)

    @property
    def sd(self) -> Array:
        if len(self.means) == 1 and self.sds is not None:
            return self.sds[0]
        spread = (self.means - self.mean) ** 2
        return jnp.sqrt(self.average(spread if self.sds is None else spread + self.sds**2))

    def covariance(self, within: Array) -> Array:
        """Over the last axis of `means`, given the average `within` of the components' own covariances."""
        if len(self.means) == 1:
            return within
        apart = (self.means - self.mean)[..., None]
        return within + self.average(apart * apart.mT)

    def quantiles(self, levels: Sequence[float]) -> dict[float, Array]:
        """By bisection between the components' own quantiles. That is far quicker than a sort."""
        return {level: self._quantile(level) for level in levels}

    def _quantile(self, level: float) -> Array:
        own = self.means if self.sds is None else self.means + float(ndtri(level)) * self.sds
        if len(own) == 1:
            return own[0]
        tolerance = 0.0 if self.sds is None else 0.004 * self.sd  # points may be far closer than their sd suggests

        def halve(state: tuple[Array, Array, int]) -> tuple[Array, Array, int]:
            low, high, count = state
            gap = (middle := (low + high) / 2) - self.means
            is_low = self.average(1.0 * (gap >= 0) if self.sds is None else ndtr(gap / self.sds.clip(1e-30))) < level
            is_open = high - low > tolerance  # so that no element's result depends on another's
            return jnp.where(is_open & is_low, middle, low), jnp.where(is_open & ~is_low, middle, high), count + 1

        counts = None if self.weights is None else leading(self.weights, own) > 1e-6
        start = own.min(0, initial=jnp.inf, where=counts), own.max(0, initial=-jnp.inf, where=counts), 0
        low, high, _ = lax.while_loop(lambda s: (s[1] - s[0] > tolerance).any() & (s[2] < _HALVINGS), halve, start)
        return (low + high) / 2
