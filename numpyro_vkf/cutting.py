"""Runs a model with its recursions cut open, so that each step reads what a path holds for it and nothing else."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_vkf.densities import Density
from numpyro_vkf.families import Term
from numpyro_vkf.grid import StateSlice, StepSite, element_times
from numpyro_vkf.lags import Register, own_colour, period_of
from numpyro_vkf.outputs import Outputs
from numpyro_vkf.program.program import Cut, Interpreter, Program


class CutRun(NamedTuple):
    selected: Any
    cut: Cut
    lagged: dict[str, Array]  # the arrays that have registers


class CutProgram(NamedTuple):
    """A model's program at one path."""

    program: Program
    inputs: dict[str, Any]
    path: Array
    carries: Sequence[StateSlice]
    registers: Sequence[Register]
    moving: Collection[str]  # the inputs in which forward-mode derivatives may be taken

    def run(self, select: Callable[[Outputs], Any], colour: Any = None) -> CutRun:
        """With a `colour`, its steps read their lags from their registers. Otherwise lags come from earlier pairs."""
        previous, period = {part.name: part.read(self.path) for part in self.carries}, period_of(self.registers)
        registers = () if colour is None else self.registers
        taps = {register.name: partial(register.seen_from, colour, period, self.path) for register in registers}
        interpreter = Interpreter(self.program, previous, taps=taps, forward_mode=self.moving)
        return CutRun(interpreter.outputs(self.inputs, select), interpreter.cut, interpreter.tapped)

    def _run_colours(self, select: Callable[[Outputs], Any]) -> CutRun:
        return jax.vmap(partial(self.run, select))(jnp.arange(period_of(self.registers)))

    def densities(self, terms: Mapping[str, Term], entry_times: Sequence[int]) -> CutRun:
        """Selects the terms' densities. Every element of the result is a function of its own cell alone."""

        def select(out: Outputs) -> dict[str, Density]:
            return {name: out.densities[name] for name in terms}

        if not self.registers:
            return self.run(select)
        densities, cut, lagged = self._run_colours(select)
        for name, term in terms.items():
            choose = partial(own_colour, times=element_times(term.placement))
            densities[name] = term.family.pick(densities[name], choose)
        for part, entry in zip(self.carries, entry_times):
            cut.first[part.name] = cut.first[part.name][entry % period_of(self.registers)]
            cut.next_state[part.name] = own_colour(cut.next_state[part.name], element_times(part.block))
        lagged = {x.name: own_colour(lagged[x.name], element_times(x.block)) for x in self.registers}
        return CutRun(densities, cut, lagged)

    def values(self, sites: Sequence[StepSite]) -> dict[str, Array]:
        """The same for these sites' values."""

        def select(out: Outputs) -> dict[str, Array]:
            return {site.name: out.values[site.name] for site in sites}

        if not self.registers:
            return self.run(select).selected
        values = self._run_colours(select).selected
        return {name: own_colour(values[name], element_times(block)) for name, block, _ in sites}
