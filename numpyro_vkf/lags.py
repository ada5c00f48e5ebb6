"""Shift registers, which let a density read a window of earlier steps and still depend on one cell.

An array that is read with a lag has its recent values in the state. To evaluate the model from those, the steps are
given colours that repeat with a period longer than any lag. The windows of one colour's steps do not overlap, so one
run of the model serves them all, with each window filled from its own step's register.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_vkf.grid import Block
from numpyro_vkf.solvers.linalg import leading


class Register(NamedTuple):
    """Where a path holds the lagged values of a latent site, or of a recursion's output."""

    name: str
    block: Block  # of that array
    lags: tuple[int, ...]  # how many are held, for each of a cell's elements
    start: int

    @property
    def components(self) -> slice:
        return slice(self.start, self.start + sum(self.lags))

    @property
    def _slots(self) -> tuple[np.ndarray, np.ndarray]:
        """The element and the lag that each component holds."""
        return np.repeat(np.arange(len(self.lags)), self.lags), np.concatenate([1 + np.arange(n) for n in self.lags])

    def _on_grid(self, value: Array) -> Array:
        return self.block.pad(self.block.pack(value))

    def history(self, value: Array) -> Array:
        """(steps, series, components): what it holds at each step, if the array has this value."""
        (elements, lags), steps = self._slots, self.block.grid[0]
        return self._on_grid(value)[(jnp.arange(steps)[:, None] - lags).clip(0), :, elements].mT

    def shifted(self, path: Array, value: Array) -> Array:
        """(steps, series, components): what each step hands on, having added its own `value`."""
        elements, lags = self._slots
        older = jnp.roll(path[..., self.components], 1, -1).at[0].set(0)  # time 0 holds other things there
        return jnp.where(lags == 1, self._on_grid(value)[..., elements], older)

    def seen_from(self, colour: Array, period: int, path: Array, value: Array) -> Array:
        """`value`, with the window of each step of this colour as that step's register has it."""
        times, sizes = jnp.arange(self.block.steps.start, self.block.steps.stop), np.array(self.lags)
        lag = ((colour - times) % period)[:, None]
        is_held = (lag > 0) & (lag <= sizes) & (times[:, None] + lag < len(path))
        component = self.start + np.cumsum(sizes) - sizes + lag - 1
        held = path.at[times[:, None] + lag, :, component].get(mode="clip").mT
        return self.block.unpack(jnp.where(is_held[:, None], held, self.block.pack(value)))


def period_of(registers: Sequence[Register]) -> int:
    """The number of colours."""
    return 1 + max((max(register.lags) for register in registers), default=0)


def own_colour(by_colour: Array, times: Array) -> Array:
    """From (colours, *elements, ...), each element in the colour of its own time index."""
    return jnp.take_along_axis(by_colour, leading(times[None] % len(by_colour), by_colour), 0, mode="clip")[0]
