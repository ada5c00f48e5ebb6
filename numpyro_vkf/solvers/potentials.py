"""Gaussian potentials and linear transitions, in deviations from a linearisation point.

Arrays are (steps, series, ...). Each step has a two-slice state, or pair, w = (previous state s, latent values u) of
size d = n + m. Time 0 has no previous state: all d of its components are free, and they set the state of time 1.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from numpyro_vkf.solvers.linalg import matvec, squared_norm, vecmat

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class Potentials(NamedTuple):
    """Each step's log potential in square-root information form: constant + gradient·w - |rows w|² / 2."""

    constant: Array  # (steps, series)
    gradient: Array  # (steps, series, d)
    rows: Array  # (steps, series, r, d): the precision is rowsᵀ rows


class Transition(NamedTuple):
    """Each step's next state: matrix w + offset."""

    matrix: Array  # (steps, series, n, d)
    offset: Array  # (steps, series, n)


class PseudoObservations(NamedTuple):
    """Potentials -|rows w - target|² / 2 on the path itself, and so the same around any linearisation point."""

    rows: Array  # (steps, series, r, d)
    target: Array  # (steps, series, r)

    def around(self, path: Array) -> Potentials:
        residual = self.target - matvec(self.rows, path)
        return Potentials(-0.5 * squared_norm(residual), vecmat(residual, self.rows), self.rows)


def multiply(parts: Sequence[Potentials]) -> Potentials:
    constants, gradients, rows = zip(*parts)
    return Potentials(sum(constants[1:], constants[0]), sum(gradients[1:], gradients[0]), jnp.concatenate(rows, -2))


def overlay(one: Potentials, other: Potentials) -> Potentials:
    """`multiply` for potentials that are never both nonzero at a step, and so can share their rows."""
    count = max(one.rows.shape[-2], other.rows.shape[-2])
    rows = [jnp.pad(x.rows, ((0, 0), (0, 0), (0, count - x.rows.shape[-2]), (0, 0))) for x in (one, other)]
    return Potentials(one.constant + other.constant, one.gradient + other.gradient, rows[0] + rows[1])
