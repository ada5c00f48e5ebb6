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
    """Each step's next state: matrix w + offset.

    The state's first k components may be *static*. They pass on unchanged, so they need no rows in the matrix. A
    smoother takes their offsets to be zero.
    """

    matrix: Array  # (steps, series, n - k, d)
    offset: Array  # (steps, series, n)

    @property
    def num_static(self) -> int:
        return self.offset.shape[-1] - self.matrix.shape[-2]

    def dense(self) -> "Transition":
        """With a row for every component."""
        *batch, _, size = self.matrix.shape
        copies = jnp.broadcast_to(jnp.eye(self.num_static, size), (*batch, self.num_static, size))
        return Transition(jnp.concatenate([copies, self.matrix], -2), self.offset) if self.num_static else self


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
