"""A model with no continuous path: a hidden Markov model, whose regimes are summed out exactly given the globals.

A cell's discrete latent values are coded as one *choice* among K, and its density depends on a *window* of L + 1
choices. The model is run on every pattern of choices that repeats after L + 1 steps. Each cell meets each window in
exactly one of those runs, so nothing needs to be known of how the model carries its regimes.

A model with no latent chain at all is the case K = 1.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_vkf.densities import Density, log_density
from numpyro_vkf.families import Term
from numpyro_vkf.grid import Block
from numpyro_vkf.outputs import Globals, Outputs, key_input
from numpyro_vkf.program.program import Interpreter, Program
from numpyro_vkf.solvers import IMPOSSIBLE, forward, sample_choices

_STATIC = {"static": True}


class DiscreteSite(NamedTuple):
    name: str
    block: Block
    values: range  # that each element can take

    @property
    def choices(self) -> int:
        return len(self.values) ** self.block.packed_shape[2]


class Enumerated(NamedTuple):
    """The model on every pattern. Each array has the patterns on axis 0."""

    densities: dict[str, Density]
    values: dict[str, Array]  # of the sites that were asked for
    carries: dict[str, Array]  # after the last step


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class HiddenMarkovModel:
    """Its methods take the model's `Program`, and its `Globals`."""

    terms: dict[str, Term]  # the densities of the observed and the discrete sites
    sites: tuple[DiscreteSite, ...] = field(metadata=_STATIC)
    order: int = field(metadata=_STATIC)  # L
    grid: tuple[int, int] = field(metadata=_STATIC)
    carries: tuple[str, ...] = field(metadata=_STATIC)  # those that a filter hands on to later steps
    counted: dict[str, Array] = field(default_factory=dict)  # by term: the elements that count, unless all do

    def choices_at(self, *, later: bool) -> int:
        """At time 0, or at each later step."""
        return math.prod(site.choices for site in self.sites if site.block.has_later_steps == later)

    @property
    def choices(self) -> int:
        return max(self.choices_at(later=False), self.choices_at(later=True))

    @property
    def num_states(self) -> int:
        return self.choices**self.order

    @property
    def num_patterns(self) -> int:
        return self.num_states * self.choices

    def _strides(self) -> Iterator[tuple[DiscreteSite, np.ndarray]]:
        strides = {False: 1, True: 1}
        for site in self.sites:
            yield site, strides[site.block.has_later_steps] * len(site.values) ** np.arange(site.block.packed_shape[2])
            strides[site.block.has_later_steps] *= site.choices

    def decode(self, choices: Array) -> dict[str, Array]:
        """Each site's value, for `choices` (steps, series)."""
        return {
            site.name: site.block.unpack(choices[site.block.steps, :, None] // strides % len(site.values))
            + site.values.start
            for site, strides in self._strides()
        }

    def typical_values(self) -> dict[str, Array]:
        """Values that go through every choice in turn."""
        return self.decode(jnp.broadcast_to(jnp.arange(self.grid[0])[:, None] % self.choices, self.grid))

    def _windows(self) -> Array:
        """(patterns, steps): the window that each pattern gives each step."""
        period = self.order + 1
        digits = np.arange(self.num_patterns)[:, None] // self.choices ** np.arange(period) % self.choices
        by_phase = sum(np.roll(digits, lag, 1) * self.choices**lag for lag in range(period))
        return jnp.asarray(by_phase)[:, jnp.arange(self.grid[0]) % period]

    def patterns(self) -> Array:
        """(steps, M, K): the pattern in which each step meets each window."""
        period = self.order + 1
        lags = np.arange(self.num_patterns)[:, None] // self.choices ** np.arange(period) % self.choices
        by_phase = np.stack([lags @ self.choices ** ((phase - np.arange(period)) % period) for phase in range(period)])
        return jnp.asarray(by_phase)[jnp.arange(self.grid[0]) % period].reshape(self.grid[0], -1, self.choices)

    def by_window(self, cells: Array) -> Array:
        """(patterns, steps, series) -> (steps, series, M, K)."""
        return jnp.moveaxis(cells[self.patterns(), jnp.arange(self.grid[0])[:, None, None]], -1, 1)

    def by_pattern(self, windows: Array) -> Array:
        """The inverse of `by_window`."""
        return windows.reshape(*self.grid, -1)[jnp.arange(self.grid[0]), :, self._windows()]

    def last_carries(self, enumerated: Enumerated) -> dict[str, Array]:
        """(M, ...): the carries after the last step, for each state that it may leave."""
        patterns = self.patterns()[-1].ravel()[: self.num_states]
        return {name: x[patterns] for name, x in enumerated.carries.items()}

    def enumerate(
        self,
        program: Program,
        globals_: Globals,
        sites: tuple[str, ...] = (),
        carries: Mapping[str, Array] | None = None,
    ) -> Enumerated:
        """With `carries`, as `last_carries` gave them for earlier steps, the model goes on from those."""

        def select(out: Outputs) -> tuple[dict, dict]:
            return {name: out.densities[name] for name in self.terms}, {name: out.values[name] for name in sites}

        def run(windows: Array) -> Enumerated:
            regimes = self.decode(jnp.broadcast_to(windows[:, None] % self.choices, self.grid))
            starts = {name: x[windows[0] % len(x)] for name, x in (carries or {}).items()}
            inputs, interpreter = globals_ | regimes | key_input(None), Interpreter(program, {}, starts=starts)
            (densities, values), last = interpreter.outputs_and_carries(inputs, select, self.carries)
            return Enumerated(densities, values, last)

        return each_pattern(run, self._windows())

    def log_potentials(self, enumerated: Enumerated, *, with_observations: bool = True) -> Array:
        """(steps, series, M, K)."""
        options = {site.name: len(site.values) for site in self.sites}

        def cells(densities: dict[str, Density]) -> Array:
            total = jnp.zeros(self.grid)
            for name, term in self.terms.items():
                if with_observations or term.family.is_latent:
                    weight = term.family.weight(densities[name]) * self.counted.get(name, 1.0)
                    each = weight * jnp.maximum(log_density(densities[name], term.family.is_latent), IMPOSSIBLE)
                    # A masked regime has no density of its own, and must add nothing to the evidence.
                    total += term.placement.total(jnp.where(weight > 0, each, -math.log(options.get(name, 1))))
            return total

        choices = jnp.full(self.grid[0], self.choices_at(later=True)).at[0].set(self.choices_at(later=False))
        is_choice = jnp.arange(self.choices) < choices[:, None, None, None]
        return jnp.where(is_choice, self.by_window(each_pattern(cells, enumerated.densities)), IMPOSSIBLE)

    def log_evidence(self, program: Program, globals_: Globals) -> Array:
        """(series,): the log density of the observations given the globals."""
        return forward(self.log_potentials(self.enumerate(program, globals_))).log_normalisers.sum(0)

    def sample(self, program: Program, globals_: Globals, key: Array) -> tuple[dict[str, Array], Array]:
        """The discrete sites, drawn from their exact posterior given the globals, and their log probability."""
        if not self.sites:
            return {}, jnp.zeros(())
        choices, log_probability = sample_choices(self.log_potentials(self.enumerate(program, globals_)), key)
        return self.decode(choices), log_probability.sum()


def each_pattern(function: Callable[[Any], Any], inputs: Any) -> Any:
    """`jax.vmap(function)(inputs)`. A batch of one would only add copies."""
    if len(jax.tree.leaves(inputs)[0]) > 1:
        return jax.vmap(function)(inputs)
    return jax.tree.map(lambda x: jnp.asarray(x)[None], function(jax.tree.map(lambda x: x[0], inputs)))
