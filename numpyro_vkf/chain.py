"""What a model is to the inference code, however it was written.

A path is an array (steps, series, d). Row t holds the pair (previous state, step t's unconstrained latent values).
Row 0 holds the initial sites, and the per-series sites that are shifts. The other per-series sites are *coefficients*,
which the path is conditioned on. The log density is a sum of terms, each element of which depends on one cell.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax import Array

from numpyro_vkf.grid import Block, Scatter

# Unconstrained global sites and the model's params, by name. To evaluate a path, the coefficients must be among them.
Globals = dict[str, Any]


class Family(Protocol):
    """A site's log density as a function of k coordinates per element. `density` holds everything else."""

    @property
    def shape(self) -> tuple[int, ...]: ...  # of the elements
    @property
    def is_latent(self) -> bool: ...
    @property
    def is_gaussian(self) -> bool: ...  # a constant less half the square of its one coordinate
    @property
    def is_concave(self) -> bool: ...
    @property
    def is_residual(self) -> tuple[bool, ...]: ...
    @property
    def is_scale(self) -> tuple[bool, ...]: ...
    def coordinates(self, density: Any) -> Array: ...
    def magnitude(self, density: Any) -> Array: ...  # of a residual's two sides, in units of the noise
    def log_density(self, density: Any, coordinates: Array) -> Array: ...
    def redraw(self, density: Any, coordinates: Array, key: Array) -> Array: ...  # a fresh draw less the value
    def units(self, density: Any) -> Array: ...
    def weight(self, density: Any) -> Array: ...


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Term:
    """A site whose density moves with the path."""

    placement: Block | Scatter
    family: Family = field(metadata={"static": True})
    is_affine: bool = field(metadata={"static": True})  # its coordinates are affine in the path, by construction
    is_curved: bool = field(metadata={"static": True})  # they were seen not to be


class StepSite(NamedTuple):
    """A path or deterministic site whose every element follows from one cell."""

    name: str
    block: Block
    is_affine: bool


class Evaluation(NamedTuple):
    """The model at one path, with every step taking the previous state that the path gives it."""

    following: Array  # (steps, series, n): the state that each step hands on
    coordinates: dict[str, Array]  # (*elements, k) for each term
    densities: dict[str, Any]


class Draw(NamedTuple):
    values: dict[str, Array]  # of latent and deterministic sites
    correction: Array  # log q(values) = log q(unconstrained values) - correction


class Chain(Protocol):
    """A pytree, whose leaves are the data."""

    @property
    def terms(self) -> dict[str, Term]: ...
    @property
    def shape(self) -> tuple[int, int, int]: ...  # of a path
    @property
    def states(self) -> int: ...
    @property
    def constants(self) -> int: ...  # leading slots that hold per-series sites, the same at every step
    @property
    def coefficients(self) -> int: ...  # numbers for each series
    @property
    def scale(self) -> float: ...  # how many series each one stands for, in a minibatch
    @property
    def has_affine_transition(self) -> bool: ...
    @property
    def has_initial_sites(self) -> bool: ...
    @property
    def step_sites(self) -> tuple[StepSite, ...]: ...
    @property
    def slot_names(self) -> str: ...  # equal for chains whose pairs mean the same
    @property
    def live(self) -> Array | None: ...  # (steps, series): the cells that are inferred. The model draws later ones.

    def latent_slots(self) -> np.ndarray:
        """(steps, 1, d): whether a slot holds a latent value, and not a state or padding."""

    def used_slots(self) -> np.ndarray:
        """(d,): whether a slot is more than padding after row 0."""

    def evaluate(self, globals_: Globals, path: Array) -> Evaluation: ...

    def move_latents(self, path: Array, moves: dict[str, Array]) -> Array:
        """`path` with each named latent site moved, by an array shaped like its term's values."""

    def other_log_density(self, globals_: Globals) -> Array:
        """The log density of the sites that neither the path nor the coefficients move, scaled as the model has it."""

    def series_log_density(self, globals_: Globals) -> Array:
        """(steps, series): that of the sites which only the coefficients move, their priors among them."""

    def named_coefficients(self, values: Array) -> Globals:
        """From (series, q)."""

    def prior_coefficients(self, globals_: Globals) -> Array:
        """(series, q): the centres of their priors."""

    def prior_path(self, globals_: Globals) -> Array:
        """The path on which each latent value is at the centre of its prior."""

    def replay(self, globals_: Globals, path: Array) -> Array:
        """`path` with the states that the model itself computes from its latent values."""

    def draw(self, globals_: Globals, path: Array, key: Array) -> Draw:
        """The model's sites at `path`. Latent sites that nothing depends on are drawn with `key`."""

    def step_values(self, globals_: Globals, path: Array) -> dict[str, Array]:
        """The `step_sites`, with every step taking the previous state that the path gives it."""

    def without_observations(self) -> "Chain": ...

    def without_future(self) -> "Chain": ...


def is_linear_gaussian(chain: Chain) -> bool:
    return chain.has_affine_transition and all(t.is_affine and t.family.is_gaussian for t in chain.terms.values())


def is_curved(chain: Chain) -> bool:
    return not chain.has_affine_transition or any(term.is_curved for term in chain.terms.values())


def is_plain(chain: Chain) -> bool:
    """Whether only the densities, and not how the path enters them, differ from a linear-Gaussian chain's."""
    return not is_curved(chain) and not any(t.family.is_latent and any(t.family.is_scale) for t in chain.terms.values())


def has_one_mode(chain: Chain) -> bool:
    return not is_curved(chain) and all(term.family.is_concave for term in chain.terms.values())
