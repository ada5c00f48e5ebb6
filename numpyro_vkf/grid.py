"""Moves a model's arrays to and from the grid of (steps, series) that inference works on."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_vkf.runtime.eager import is_on_host
from numpyro_vkf.solvers.linalg import WIDE, matmul, select, semidefinite_cholesky, total, triangularise

_MOST_SLOTS = 8  # for each element of ragged data


class Axes(NamedTuple):
    """Which axes of an array run over time and over series. With no time axis it belongs to `first_step` alone."""

    time: int | None
    first_step: int
    series: tuple[int, ...] = ()
    stride: int = 1  # steps from one entry to the next, as from one quarter to the next on a grid of months


@jax.tree_util.register_static
@dataclass(frozen=True)
class Block:
    """An array of `shape` whose elements sit on the grid along its own axes."""

    shape: tuple[int, ...]
    axes: Axes
    grid: tuple[int, int]

    @property
    def steps(self) -> slice:
        first, stride = self.axes.first_step, self.axes.stride
        return slice(first, first + stride * (self._length - 1) + 1, stride if stride > 1 else None)

    @property
    def _length(self) -> int:
        return 1 if self.axes.time is None else self.shape[self.axes.time]

    @property
    def has_later_steps(self) -> bool:
        """Whether it reaches past time 0."""
        return self.steps.stop > 1

    @property
    def packed_shape(self) -> tuple[int, int, int]:
        """(its steps, series, elements in each cell)."""
        return self._length, self.grid[1], math.prod(self.shape) // (self._length * self.grid[1])

    @property
    def _order(self) -> list[int]:
        leading = [*([] if self.axes.time is None else [self.axes.time]), *self.axes.series]
        return leading + [axis for axis in range(len(self.shape)) if axis not in leading]

    def pack(self, x: Array) -> Array:
        """(*shape, ...) -> (*packed_shape, ...)."""
        rank = len(self.shape)
        return x.transpose(*self._order, *range(rank, x.ndim)).reshape(self.packed_shape + x.shape[rank:])

    def unpack(self, x: Array) -> Array:
        x = x.reshape(tuple(self.shape[axis] for axis in self._order) + x.shape[3:])
        return x.transpose(*np.argsort(self._order).tolist(), *range(len(self.shape), x.ndim))

    def pad(self, x: Array) -> Array:
        """From its own steps to all steps."""
        in_time = self.steps.start, self.grid[0] - self.steps.stop, self.axes.stride - 1
        return lax.pad(x, np.zeros((), x.dtype), [in_time] + [(0, 0, 0)] * (x.ndim - 1))

    def gather(self, cells: Array) -> Array:
        """Each element's cell: (steps, series, ...) -> (*shape, ...)."""
        return self.unpack(jnp.broadcast_to(cells[self.steps, :, None], self.packed_shape + cells.shape[2:]))

    def product(self, matrices: Array, cells: Array) -> Array:
        """Each element's matrix times its cell's: (*shape, k, d) and (steps, series, d, r) -> (*shape, k, r)."""
        if self.packed_shape[2] == 1:
            return matmul(matrices, self.gather(cells))
        stacked = matmul(self.pack(matrices).reshape(*self.packed_shape[:2], -1, matrices.shape[-1]), cells[self.steps])
        return self.unpack(stacked.reshape(*self.packed_shape, matrices.shape[-2], cells.shape[-1]))

    def total(self, x: Array) -> Array:
        """The sum over each cell's elements: (*shape, ...) -> (steps, series, ...)."""
        return self.pad(total(self.pack(x), 2))

    def rows(self, rows: Array) -> Array:
        """At most d rows per cell with the same RᵀR as its elements' rows: (*shape, k, d) -> (steps, series, r, d)."""
        return self.pad(_no_more_than_square(self.pack(rows).reshape(*self.packed_shape[:2], -1, rows.shape[-1])))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scatter:
    """An array whose elements each name their cell, as ragged data do. Its methods are those of `Block`."""

    cell: Array  # step * series + series index
    grid: tuple[int, int] = field(metadata={"static": True})
    members: Array | None = None  # (steps, series, most): each cell's elements by their flat index, and then -1
    slot: Array | None = None  # each element's flat index in `members`

    @staticmethod
    def of(cell: Any, grid: tuple[int, int], size: int) -> "Scatter":
        """For pairs of this `size`. Where they are wide, the elements are grouped by cell, unless that wastes room."""
        plain = Scatter(jax.device_put(cell), grid)
        if size <= WIDE or not is_on_host(cell):
            return plain
        flat = np.ravel(cell)
        order, counts = np.argsort(flat, kind="stable"), np.bincount(flat, minlength=math.prod(grid))
        if counts.size * counts.max() > _MOST_SLOTS * flat.size:
            return plain
        slot, members = np.empty_like(order), np.full((*grid, counts.max()), -1)
        slot[order] = flat[order] * counts.max() + np.arange(flat.size) - (counts.cumsum() - counts)[flat[order]]
        members.flat[slot] = np.arange(flat.size)
        return Scatter(plain.cell, grid, *jax.device_put((members, slot.reshape(np.shape(cell)))))

    def _stacked(self, matrices: Array, members: Array) -> Array:
        """(*shape, k, d) -> (steps, series, most k, d), with zeros where a cell has fewer."""
        each = matrices.reshape(-1, *matrices.shape[-2:])[members]
        return select(members >= 0, each, 0.0).reshape(*self.grid, -1, matrices.shape[-1])

    @property
    def has_later_steps(self) -> bool:
        return True

    def gather(self, cells: Array) -> Array:
        return cells.reshape(-1, *cells.shape[2:])[self.cell]

    def product(self, matrices: Array, cells: Array) -> Array:
        if self.members is None:
            return matmul(matrices, self.gather(cells))
        stacked = matmul(self._stacked(matrices, self.members), cells)
        return stacked.reshape(-1, matrices.shape[-2], cells.shape[-1])[self.slot]

    def total(self, x: Array) -> Array:
        trailing = x.shape[self.cell.ndim :]
        return jnp.zeros((math.prod(self.grid), *trailing), x.dtype).at[self.cell].add(x).reshape(self.grid + trailing)

    def rows(self, rows: Array) -> Array:
        if self.members is None:
            return semidefinite_cholesky(self.total(matmul(rows.mT, rows)))
        return _no_more_than_square(self._stacked(rows, self.members))


def _no_more_than_square(rows: Array) -> Array:
    return triangularise(rows) if rows.shape[-2] > rows.shape[-1] else rows


def element_times(placement: Block | Scatter) -> Array:
    """The time index of each element."""
    return placement.gather(jnp.broadcast_to(jnp.arange(placement.grid[0])[:, None], placement.grid))


class StepSite(NamedTuple):
    """A path or deterministic site whose every element follows from one cell."""

    name: str
    block: Block
    is_affine: bool


class StateSlice(NamedTuple):
    """Where a site or a carry lies in a path."""

    name: str
    block: Block
    start: int

    @property
    def components(self) -> slice:
        return slice(self.start, self.start + self.block.packed_shape[2])

    @property
    def index(self) -> tuple[slice, slice, slice]:  # type: ignore[override]
        return self.block.steps, slice(None), self.components

    def read(self, path: Any) -> Array:
        return self.block.unpack(path[self.index])
