"""Batched operations on small matrices. They are elementwise where that beats a library call, and never use TF32."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_UNROLL_UP_TO = 4  # pivots
_SHORT_AXIS = 8
WIDE, _TALL = 16, 96  # columns and rows, past which a library's blocked QR is the quicker


def _slices(x: Array, axis: int) -> list[Array]:
    return [lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])]


def leading(x: Any, like: Any) -> Any:
    """`x`, made to broadcast along the leading axes of `like`."""
    return x.reshape(x.shape + (1,) * (like.ndim - x.ndim))


def select(condition: Array, then: Any, otherwise: Any) -> Any:
    """`jnp.where` for pytrees, with `condition` on the leading axes of each array."""
    return jax.tree.map(lambda a, b: jnp.where(leading(condition, a), a, b), then, otherwise)


def total(x: Array, axis: int = -1) -> Array:
    """`x.sum(axis)`. A short axis is added up by hand, which fuses where a reduction would call a library."""
    return reduce(lax.add, _slices(x, axis)) if 0 < x.shape[axis] <= _SHORT_AXIS else x.sum(axis)


def largest(x: Array, axis: int = -1) -> Array:
    """`x.max(axis)`, in the same way."""
    return reduce(lax.max, _slices(x, axis)) if x.shape[axis] <= _SHORT_AXIS else x.max(axis)


def _contract(a: Array, b: Array, axis: int, longest: int = _SHORT_AXIS) -> Array:
    """`total(a * b, axis)`. Slicing comes first, or the whole product would be written to memory."""
    if not 0 < a.shape[axis] == b.shape[axis] <= longest:
        return (a * b).sum(axis)
    return reduce(jnp.add, map(jnp.multiply, _slices(a, axis), _slices(b, axis)))


@jax.jit
def matmul(a: Array, b: Array) -> Array:
    """(..., i, j) @ (..., j, k)."""
    if a.shape[-1] <= _SHORT_AXIS or min(a.shape[-2], b.shape[-1]) == 1:
        return _contract(a[..., :, :, None], b[..., None, :, :], -2)
    return jnp.matmul(a, b, precision="highest")


@jax.jit
def matvec(a: Array, x: Array) -> Array:
    """(..., i, j) @ (..., j)."""
    return _contract(a, x[..., None, :], -1)


@jax.jit
def vecmat(x: Array, a: Array) -> Array:
    """(..., i) @ (..., i, j)."""
    return _contract(x[..., None], a, -2)


def squared_norm(x: Array) -> Array:
    return _contract(x, x, -1)


def diagonal(square: Array) -> Array:
    """A strided slice, which fuses."""
    size = square.shape[-1]
    return lax.slice_in_dim(square.reshape(*square.shape[:-2], size**2), 0, size**2, size + 1, square.ndim - 2)


def log_diagonal(triangle: Array) -> Array:
    return jnp.log(diagonal(triangle))


def log_determinant(triangle: Array) -> Array:
    """A logarithm is slow, so each serves two entries. More than two could leave float32's range."""
    entries = _slices(diagonal(triangle), -1) if triangle.shape[-1] <= _SHORT_AXIS else []
    pairs = [jnp.log(reduce(lax.mul, entries[i : i + 2])) for i in range(0, len(entries), 2)]
    return reduce(lax.add, pairs) if pairs else log_diagonal(triangle).sum(-1)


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


def _sweep(step: Callable[[Any, Array], tuple[Array, Any]], matrix: Array, size: int) -> tuple[Array, Any]:
    """Run `step` over `size` pivots. Returns the matrix that is left, and what `step` emits, stacked as rows.

    It sees the batch axes last, where a CPU's vector instructions can run along them.
    """
    matrix = jnp.moveaxis(matrix, (-2, -1), (0, 1))
    if size > _UNROLL_UP_TO:
        matrix, rows = lax.scan(lambda rest, pivot: step(pivot, rest), matrix, jnp.arange(size))
    else:
        emitted = []
        for pivot in range(size):
            matrix, row = step(pivot, matrix)
            emitted.append(row)
        rows = jax.tree.map(lambda *row: jnp.stack(row), *emitted)
    return jax.tree.map(lambda x: jnp.moveaxis(x, (0, 1), (-2, -1)), (matrix, rows))


def _from_pivot(pivot: Any, row: Array) -> Array:
    return jnp.where(np.arange(len(row)).reshape(-1, *[1] * (row.ndim - 1)) >= pivot, row, 0.0)


def _inverse_root(square: Array, floor: Any) -> Array:
    return jnp.where(square <= floor, 0.0, lax.rsqrt(square))


def _householder(rows: Array, with_basis: bool) -> tuple[Any, Array]:
    """Under a square of zeros, Householder's QR is numerically the same as modified Gram-Schmidt (Björck and Paige)."""
    size = rows.shape[-1]
    padded = jnp.pad(rows, [(0, 0)] * (rows.ndim - 2) + [(size, 0), (0, 0)])
    basis, upper = jnp.linalg.qr(padded) if with_basis else (None, jnp.linalg.qr(padded, mode="r"))
    signs = jnp.where(diagonal(upper) < 0, -1.0, 1.0)[..., None]
    return signs * basis[..., size:, :].mT if basis is not None else None, signs * upper


def _gram_schmidt(rows: Array, with_basis: bool) -> tuple[Array, Array]:
    if rows.shape[-1] > WIDE or rows.shape[-2] > _TALL:
        return _householder(rows, with_basis)

    def step(pivot: Any, rest: Array) -> tuple[Array, tuple[Array, Array]]:
        # Without the barrier, these sums would be taken again for every row.
        products = lax.optimization_barrier(_contract(rest[:, pivot, None], rest, 0, 2 * _SHORT_AXIS))
        scale = _inverse_root(products[pivot], 1e6 * jnp.finfo(rows.dtype).tiny)
        unit, row = rest[:, pivot] * scale, _from_pivot(pivot, products * scale)
        return rest - unit[:, None] * row, (unit, row)

    return _sweep(step, rows, rows.shape[-1])[1]


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def triangularise(rows: Array, pivots: int = 0) -> Array:
    """An upper triangular R (..., d, d) with RᵀR = MᵀM, for M = `rows` (..., r, d) of any rank.

    Modified Gram-Schmidt keeps small rows accurate beside large ones, whatever their order. The derivative keeps
    the first `pivots` columns triangular, and those need full rank. The others may be used only through RᵀR.
    """
    return _gram_schmidt(rows, with_basis=False)[1]


@triangularise.defjvp
def _triangularise_jvp(pivots: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    basis, upper = _gram_schmidt(primals[0], with_basis=True)
    change = matmul(basis, tangents[0])
    if pivots:
        below = jnp.tril(matmul(change[..., :pivots], invert_upper(upper[..., :pivots, :pivots])), -1)
        below = jnp.pad(below, [(0, 0)] * (below.ndim - 1) + [(0, upper.shape[-1] - pivots)])
        change = change - matmul(below - below.mT, upper)
    return upper, change


def eliminate(rows: Array, count: int) -> tuple[Array, Array]:
    """The first `count` rows of the R for `rows` (..., r, d), and (..., r - count, d - count) rows for all the rest.

    Each Householder reflection pivots on the largest row, which keeps small rows accurate beside large ones. Rows of
    zeros at the bottom stay there.
    """
    floors = (8 * jnp.finfo(rows.dtype).eps) ** 2 * squared_norm(rows[..., :count].mT)
    index = np.arange(rows.shape[-2]).reshape(-1, *[1] * (rows.ndim - 2))

    def step(pivot: Any, rest: Array) -> tuple[Array, Array]:
        column = rest[:, pivot]
        is_largest = index == jnp.argmax(jnp.where(index >= pivot, jnp.abs(column), -1), 0)
        own, square = _contract(1.0 * is_largest[:, None], rest, 0), _contract(column, column, 0)
        # The direction of a column that is only rounding error would have a huge derivative.
        sign, is_null = jnp.where(own[pivot] < 0, -1.0, 1.0), square <= floors[..., pivot] + 1e-30
        unit = jnp.where(is_null, sign * is_largest, column * lax.rsqrt(jnp.where(is_null, 1.0, square)))
        row, lead = _contract(unit[:, None], rest, 0), sign * total(jnp.where(is_largest, unit, 0.0), 0)
        reflected = (row + sign * own) / (1 + lead)
        # The largest row is spent, and the row at `pivot` takes its place. Barriers keep that update a plain loop.
        masks = 1.0 * ((index > pivot) & ~is_largest), 1.0 * ((index > pivot) & is_largest)
        parts = unit, reflected, rest[pivot] - unit[pivot] * reflected, *masks
        unit, reflected, moved, stays, receives = lax.optimization_barrier(parts)
        rest = stays[:, None] * (rest - unit[:, None] * reflected) + receives[:, None] * moved
        return lax.optimization_barrier(rest), _from_pivot(pivot, row)

    rest, top = _sweep(step, rows, count)
    return top, rest[..., count:, count:]


def cholesky_of_sum(*chols: Array) -> Array:
    """A lower triangular L (..., n, n) whose LLᵀ is the sum of the others', each (..., n, k)."""
    return triangularise(jnp.concatenate(chols, -1).mT).mT


def cholesky_pair(square: Array) -> tuple[Array, Array]:
    """For a semi-definite S (..., d, d): an upper R with RᵀR = S, and X with XS = R, which is R⁻ᵀ at full rank.

    A pivot that is only rounding error gives a row of zeros in both.
    """
    size = square.shape[-1]
    floor = 8 * jnp.finfo(square.dtype).eps * diagonal(square)

    def step(pivot: Any, rest: Array) -> tuple[Array, Array]:
        row = _from_pivot(pivot, rest[pivot] * _inverse_root(rest[pivot, pivot], floor[..., pivot]))
        return rest - row[:size, None] * row, row

    _, both = _sweep(step, jnp.concatenate([square, jnp.broadcast_to(jnp.eye(size), square.shape)], -1), size)
    return both[..., :size], both[..., size:]


@jax.custom_jvp
def semidefinite_cholesky(square: Array) -> Array:
    """R with RᵀR = `square`. Its derivative holds at any rank, for uses that go through RᵀR."""
    return cholesky_pair(square)[0]


@semidefinite_cholesky.defjvp
def _semidefinite_cholesky_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    upper, inverse = cholesky_pair(primals[0])
    left = matmul(inverse, tangents[0])
    return upper, left - 0.5 * matmul(matmul(left, inverse.mT), upper)
