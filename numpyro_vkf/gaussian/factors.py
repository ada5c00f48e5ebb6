"""A linear-Gaussian chain, in deviations from a reference path.

Arrays are (steps, series, ...). Each step has a pair w = (previous state s, the step's latent values u) of size
d = n + m. Step 0 has no previous state: all d of its slots are free, and they set the state that step 1 receives.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from numpyro_vkf.gaussian.linalg import matvec, squared_norm, vecmat

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class Factors(NamedTuple):
    """Each step's log density: level + gradient·w - |rows w|² / 2."""

    level: Array  # (steps, series)
    gradient: Array  # (steps, series, d)
    rows: Array  # (steps, series, r, d)


class Transition(NamedTuple):
    """The state that each step hands on: matrix w + defect."""

    matrix: Array  # (steps, series, n, d)
    defect: Array  # (steps, series, n)


class Regression(NamedTuple):
    """Factors -|rows w - target|² / 2 on the path itself, and so the same around any reference."""

    rows: Array  # (steps, series, r, d)
    target: Array  # (steps, series, r)

    def around(self, path: Array) -> Factors:
        residual = self.target - matvec(self.rows, path)
        return Factors(-0.5 * squared_norm(residual), vecmat(residual, self.rows), self.rows)


def multiply(parts: Sequence[Factors]) -> Factors:
    levels, gradients, rows = zip(*parts)
    return Factors(sum(levels[1:], levels[0]), sum(gradients[1:], gradients[0]), jnp.concatenate(rows, -2))


def overlay(one: Factors, other: Factors) -> Factors:
    """`multiply` for factors that are never both nonzero at a step, and so can share their rows."""
    count = max(one.rows.shape[-2], other.rows.shape[-2])
    rows = [jnp.pad(x.rows, ((0, 0), (0, 0), (0, count - x.rows.shape[-2]), (0, 0))) for x in (one, other)]
    return Factors(one.level + other.level, one.gradient + other.gradient, rows[0] + rows[1])
