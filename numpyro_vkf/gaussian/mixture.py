"""Summaries of an equal mixture of Gaussians, element by element."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtr
from scipy.special import ndtri


class Mixture(NamedTuple):
    means: Array  # (components, ...)
    sds: Array | None  # None if the components are points

    @property
    def mean(self) -> Array:
        return self.means[0] + jnp.mean(self.means - self.means[0], 0)  # a plain sum rounds a large mean

    @property
    def sd(self) -> Array:
        spread = (self.means - self.mean) ** 2
        return jnp.sqrt(jnp.mean(spread if self.sds is None else spread + self.sds**2, 0))

    def quantiles(self, levels: Sequence[float]) -> dict[float, Array]:
        """By bisection between the components' own quantiles. That is far quicker than a sort."""
        if not levels:
            return {}
        level, score = (jnp.array(x).reshape(-1, *[1] * (self.means.ndim - 1)) for x in (levels, ndtri(levels)))
        own = self.means[:, None] + score * (0.0 if self.sds is None else self.sds[:, None])

        def halve(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = (bracket[0] + bracket[1]) / 2
            gap = middle - self.means[:, None]
            share = gap >= 0 if self.sds is None else ndtr(gap / jnp.maximum(self.sds[:, None], 1e-30))
            is_low = jnp.mean(share, 0, dtype=gap.dtype) < level
            return jnp.where(is_low, middle, bracket[0]), jnp.where(is_low, bracket[1], middle)

        if len(own) == 1:
            return dict(zip(levels, own[0]))
        low, high = lax.fori_loop(0, 20 if self.sds is None else 11, halve, (own.min(0), own.max(0)))
        return dict(zip(levels, (low + high) / 2))
