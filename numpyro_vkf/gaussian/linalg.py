"""Batched operations on small matrices. They are elementwise where that beats a library call, and never use TF32."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

_UNROLL_UP_TO = 4


def total(x: Array, axis: int = -1) -> Array:
    """`x.sum(axis)`. A short axis is added up by hand, which fuses where a reduction would call a library."""
    if not 1 < x.shape[axis] <= 2 * _UNROLL_UP_TO:
        return x.sum(axis)
    return reduce(lax.add, (lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])))


@jax.jit
def matmul(a: Array, b: Array) -> Array:
    """(..., i, j) @ (..., j, k)."""
    if a.shape[-1] <= _UNROLL_UP_TO or min(a.shape[-2], b.shape[-1]) == 1:
        return total(a[..., :, :, None] * b[..., None, :, :], -2)
    return jnp.matmul(a, b, precision="highest")


@jax.jit
def matvec(a: Array, x: Array) -> Array:
    """(..., i, j) @ (..., j)."""
    return total(a * x[..., None, :])


@jax.jit
def vecmat(x: Array, a: Array) -> Array:
    """(..., i) @ (..., i, j)."""
    return total(x[..., None] * a, -2)


def squared_norm(x: Array) -> Array:
    return total(x * x)


def log_diagonal(triangle: Array) -> Array:
    return jnp.log(jnp.diagonal(triangle, axis1=-2, axis2=-1))


def solve_lower(lower: Array, b: Array) -> Array:
    """Solve (..., n, n) x = (..., n, k), broadcasting the batch axes."""
    if lower.shape[-1] > _UNROLL_UP_TO:
        batch = jnp.broadcast_shapes(lower.shape[:-2], b.shape[:-2])
        lower, b = (jnp.broadcast_to(x, batch + x.shape[-2:]) for x in (lower, b))
        return lax.linalg.triangular_solve(lower, b, left_side=True, lower=True)
    rows: list[Array] = []
    for i in range(lower.shape[-1]):
        known = sum(lower[..., i, j, None] * row for j, row in enumerate(rows))
        rows.append((b[..., i, :] - known) / lower[..., i, i, None])
    return jnp.stack(rows, -2)


def invert_upper(upper: Array) -> Array:
    return solve_lower(upper.mT, jnp.eye(upper.shape[-1])).mT


def _eliminate(step: Callable[[Any, Array], tuple[Array, Any]], matrix: Array, size: int) -> Any:
    """Run `step` over `size` pivots, and stack what it emits as rows."""
    if size > _UNROLL_UP_TO:
        rows = lax.scan(lambda rest, pivot: step(pivot, rest), matrix, jnp.arange(size))[1]
        return jax.tree.map(lambda row: jnp.moveaxis(row, 0, -2), rows)
    emitted = []
    for pivot in range(size):
        matrix, row = step(pivot, matrix)
        emitted.append(row)
    return jax.tree.map(lambda *row: jnp.stack(row, -2), *emitted)


def _inverse_root(square: Array, floor: Any) -> Array:
    return jnp.where(square <= floor, 0.0, lax.rsqrt(square))


def _gram_schmidt(rows: Array) -> tuple[Array, Array]:
    size = rows.shape[-1]

    def step(pivot: Any, rest: Array) -> tuple[Array, tuple[Array, Array]]:
        column = rest[..., pivot]
        unit = column * _inverse_root(squared_norm(column), 1e6 * jnp.finfo(rows.dtype).tiny)[..., None]
        row = jnp.where(jnp.arange(size) >= pivot, vecmat(unit, rest), 0.0)
        return rest - unit[..., :, None] * row[..., None, :], (unit, row)

    return _eliminate(step, rows, size)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def triangularise(rows: Array, pivots: int = 0) -> Array:
    """An upper triangular R (..., d, d) with RᵀR = MᵀM, for M = `rows` (..., r, d) of any rank.

    Modified Gram-Schmidt keeps small rows accurate beside large ones, whatever their order. The derivative keeps
    the first `pivots` columns triangular, and those need full rank. The others may be used only through RᵀR.
    """
    return _gram_schmidt(rows)[1]


@triangularise.defjvp
def _triangularise_jvp(pivots: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    basis, upper = _gram_schmidt(primals[0])
    change = matmul(basis, tangents[0])
    if pivots:
        below = jnp.tril(matmul(change[..., :pivots], invert_upper(upper[..., :pivots, :pivots])), -1)
        below = jnp.pad(below, [(0, 0)] * (below.ndim - 1) + [(0, upper.shape[-1] - pivots)])
        change = change - matmul(below - below.mT, upper)
    return upper, change


def cholesky_pair(square: Array) -> tuple[Array, Array]:
    """For a semi-definite S (..., d, d): an upper R with RᵀR = S, and X with XS = R, which is R⁻ᵀ at full rank.

    A pivot that is only rounding error gives a row of zeros in both.
    """
    size = square.shape[-1]
    floor = 8 * jnp.finfo(square.dtype).eps * jnp.diagonal(square, axis1=-2, axis2=-1)

    def step(pivot: Any, rest: Array) -> tuple[Array, Array]:
        row = rest[..., pivot, :] * _inverse_root(rest[..., pivot, pivot], floor[..., pivot])[..., None]
        row = jnp.where(jnp.arange(2 * size) >= pivot, row, 0.0)
        return rest - row[..., :size, None] * row[..., None, :], row

    both = _eliminate(step, jnp.concatenate([square, jnp.broadcast_to(jnp.eye(size), square.shape)], -1), size)
    return both[..., :size], both[..., size:]


@jax.custom_jvp
def semidefinite_root(square: Array) -> Array:
    """R with RᵀR = `square`. Its derivative holds at any rank, for uses that go through RᵀR."""
    return cholesky_pair(square)[0]


@semidefinite_root.defjvp
def _semidefinite_root_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    upper, inverse = cholesky_pair(primals[0])
    left = matmul(inverse, tangents[0])
    return upper, left - 0.5 * matmul(matmul(left, inverse.mT), upper)
