"""The state-space model that inference works on, however the NumPyro model was written.

A *path* is an array (steps, series, d). At each time index it holds the two-slice state, or *pair*: the state that
the step receives, and then the step's unconstrained latent values. Time 0 holds the initial sites.

A per-series parameter is *linear* if it only shifts the linear predictors. It is then a constant component of the
state. The *nonlinear* ones, such as scales, are not in the path: the path is conditioned on them.

The log density is a sum of terms. Each element of a term depends on one (time, series) index, or *cell*.
"""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_vkf.densities import Density, log_density, own_log_density
from numpyro_vkf.families import Family
from numpyro_vkf.grid import Block, Scatter
from numpyro_vkf.program.program import Program

KEY = "random key"  # the input that predicted sites are drawn with
AHEAD = "elements ahead"  # an optional input: by site, a mask of the elements to draw from the model instead
TRANSITION = "the transition"  # in place of a site's name
_STATIC = {"static": True}

# Unconstrained global sites and the model's params, by name. To evaluate a path, the nonlinear per-series parameters
# must be among them.
Globals = dict[str, Any]


class Outputs(NamedTuple):
    """One run of the NumPyro model, by site name."""

    values: dict[str, Any]  # of every site, as the model sees them
    unconstrained: dict[str, Array]
    densities: dict[str, Density]
    in_support: dict[str, Array]  # for observed sites, by element; true where masked
    masks: dict[str, Array]  # they broadcast against the values; for observed sites and masked latent ones
    corrections: dict[str, Array]  # subtract these from log q(unconstrained) for what the guide must report
    drawn: dict[str, Array]  # observed sites, with their elements ahead drawn from the model

    def deciding(self, name: str) -> list[Any]:
        """The arrays that decide a site's density."""
        density = self.densities[name]._replace(magnitude=None)
        return jax.tree.leaves((density, self.in_support.get(name), self.masks.get(name)))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Term:
    """A site whose density depends on the path."""

    placement: Block | Scatter
    family: Family = field(metadata=_STATIC)
    is_affine: bool = field(metadata=_STATIC)  # its distribution's parameters are affine in the path
    is_curved: bool = field(metadata=_STATIC)  # not even their logs or logits, the linear predictors, are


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


class Future(NamedTuple):
    """The steps that are not inferred, but drawn from the model."""

    live: Array  # (steps, series): the other cells
    ahead: dict[str, Array]  # their elements, by site. A latent site's are unconstrained.
    program: Program  # takes `ahead` as one more input


class Evaluation(NamedTuple):
    """The model at one path, with every step taking the previous state that the path gives it."""

    next_state: Array  # (steps, series, n)
    predictors: dict[str, Array]  # each term's linear predictors: (*elements, k)
    densities: dict[str, Density]


class SiteValues(NamedTuple):
    values: dict[str, Array]  # of latent and deterministic sites
    correction: Array  # log q(values) = log q(unconstrained values) - correction


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StateSpaceModel:
    """A pytree whose structure is static, and whose leaves are the data."""

    program: Program  # from every latent value and param to `Outputs`
    centres: Program  # from `Globals` to the other latent values, each at its prior's centre
    nonlinear_centres: Program | None  # the same, with the nonlinear per-series parameters not given
    terms: dict[str, Term]
    shape: tuple[int, int, int] = field(metadata=_STATIC)  # of a path
    state_dim: int = field(metadata=_STATIC)
    num_linear_params: int = field(metadata=_STATIC)  # they are the state's leading components
    latents: tuple[StateSlice, ...] = field(metadata=_STATIC)
    carries: tuple[StateSlice, ...] = field(metadata=_STATIC)
    entry_times: tuple[int, ...] = field(metadata=_STATIC)  # by carry: the time index that gives its first state
    nonlinear_params: tuple[StateSlice, ...] = field(metadata=_STATIC)  # in an array (1, series, q)
    series_sites: tuple[tuple[str, Block], ...] = field(metadata=_STATIC)  # those that depend on them, not on the path
    other_sites: tuple[str, ...] = field(metadata=_STATIC)  # those that depend on nothing of a series
    scale: float = field(metadata=_STATIC)  # how many series each one stands for, in a minibatch
    reported: tuple[str, ...] = field(metadata=_STATIC)  # latent and deterministic sites
    step_sites: tuple[StepSite, ...] = field(metadata=_STATIC)
    has_affine_transition: bool = field(metadata=_STATIC)
    thresholded: tuple[str, ...] = field(metadata=_STATIC)  # the sites, and `TRANSITION`, that may jump
    future: Future | None = None
    is_tied: Array | None = None  # whether traced indices tie cells together. Everything is then NaN.

    @property
    def num_nonlinear_params(self) -> int:
        return max((part.components.stop for part in self.nonlinear_params), default=0)

    @property
    def observed_terms(self) -> dict[str, Term]:
        return {name: term for name, term in self.terms.items() if not term.family.is_latent}

    @property
    def live(self) -> Array | None:
        """(steps, series): the cells that are inferred, unless all are."""
        return None if self.future is None else self.future.live

    @property
    def has_initial_sites(self) -> bool:
        return bool(self.latent_components()[0, 0, self.num_linear_params :].any())

    @property
    def is_linear_gaussian(self) -> bool:
        return self.has_affine_transition and all(t.is_affine and t.family.is_gaussian for t in self.terms.values())

    @property
    def is_curved(self) -> bool:
        """Whether the transition or some linear predictor is nonlinear in the path."""
        return not self.has_affine_transition or any(term.is_curved for term in self.terms.values())

    @property
    def is_log_concave(self) -> bool:
        """If so, the path's posterior has one mode."""
        return not self.is_curved and all(term.family.is_concave for term in self.terms.values())

    @property
    def scaled_latents(self) -> list[str]:
        """The latent sites whose noise scale depends on the path."""
        return [name for name, term in self.terms.items() if term.family.is_latent and any(term.family.is_scale)]

    @property
    def component_names(self) -> str:
        """Equal for models whose pairs mean the same. Saved filter states hold its checksum, so it must not change."""
        sites = [f"{part.name} {part.start}" for part in self.latents + self.nonlinear_params]
        return ", ".join([*sites, *(str(part.start) for part in self.carries), str(self.shape[2])])

    def latent_components(self) -> np.ndarray:
        """(steps, 1, d): whether a component holds a latent value, and not a state or padding."""
        used = np.zeros((self.shape[0], 1, self.shape[2]), bool)
        for part in self.latents:
            used[part.index] = True
        return used

    def used_components(self) -> np.ndarray:
        """(d,): whether a component is more than padding after time 0."""
        used = self.latent_components()[1:].any((0, 1)) | (np.arange(self.shape[2]) < self.num_linear_params)
        for part in self.carries:
            used[part.components] = True
        return used

    def inputs(self, globals_: Globals, path: Array, key: Any = None) -> dict[str, Any]:
        """The inputs of `program`."""
        key = jnp.zeros(2, jnp.uint32) if key is None else jax.random.bits(key, (2,), jnp.uint32)
        return {**globals_, KEY: key} | {part.name: part.read(path) for part in self.latents}

    def continued_inputs(self, globals_: Globals, path: Array, key: Array) -> dict[str, Any]:
        """`inputs`, with the cells that are not live as `site_values` fills them."""
        inputs = self.inputs(globals_, path, key)
        if self.future is None:
            return inputs
        return inputs | self.future.program.run(inputs | {AHEAD: self.future.ahead}, lambda out: out.unconstrained)

    def _run_cut(self, globals_: Globals, path: Array, select: Any) -> tuple[Any, Any]:
        previous = {part.name: part.read(path) for part in self.carries}
        return self.program.run_cut(self.inputs(globals_, path), previous, select)

    @jax.jit
    def evaluate(self, globals_: Globals, path: Array) -> Evaluation:
        densities, cut = self._run_cut(globals_, path, lambda out: {name: out.densities[name] for name in self.terms})
        # A state passes unchanged through the steps before and after its own recursion, as linear parameters do.
        columns = [path[..., : self.num_linear_params]]
        for part, entry in zip(self.carries, self.entry_times):
            block, own = part.block, path[..., part.components]
            first = block.pack(jnp.broadcast_to(cut.first[part.name], block.shape))[:1]
            before = [jnp.zeros_like(own[:entry]), first, own[entry + 1 : block.steps.start]]
            columns.append(jnp.concatenate([*before, block.pack(cut.next_state[part.name]), own[block.steps.stop :]]))
        next_state = jnp.concatenate(columns, -1)
        next_state = jnp.pad(next_state, ((0, 0), (0, 0), (0, self.state_dim - next_state.shape[-1])))
        if self.live is not None:
            next_state = jnp.where(self.live[..., None], next_state, path[..., : self.state_dim])
            for name, term in self.terms.items():
                weight = densities[name].weight * term.placement.gather(self.live)
                densities[name] = densities[name]._replace(weight=weight)
        if self.is_tied is not None:
            next_state = jnp.where(self.is_tied, jnp.nan, next_state)
        predictors = {name: term.family.predictors(densities[name]) for name, term in self.terms.items()}
        return Evaluation(next_state, predictors, densities)

    def thresholded_arrays(self, globals_: Globals, path: Array) -> dict[str, list[Array]]:
        """For each name in `thresholded`, the arrays in which a jump would show."""
        sites = [name for name in self.thresholded if name != TRANSITION]
        found, cut = self._run_cut(globals_, path, lambda out: {n: (out.deciding(n), out.densities[n]) for n in sites})
        arrays = {name: deciding + own_log_density(x, self.is_latent(name)) for name, (deciding, x) in found.items()}
        if TRANSITION in self.thresholded:
            arrays[TRANSITION] = jax.tree.leaves(cut)
        return jax.tree.map(lambda x: jnp.asarray(x, float), arrays)

    def move_latents(self, path: Array, moves: dict[str, Array]) -> Array:
        """`path` with each named latent site moved, by an array shaped like its term's values."""
        for part in (part for part in self.latents if part.name in moves):
            path = path.at[part.index].add(part.block.pack(moves[part.name].reshape(part.block.shape)))
        return path

    def is_latent(self, site: str) -> bool:
        return site in self.program.shapes.unconstrained

    def _log_density(self, globals_: Globals, name: str) -> Array:
        """Of a site that does not depend on the path, by element."""
        density = self.program.run(self.inputs(globals_, jnp.zeros(self.shape)), lambda out: out.densities[name])
        return jnp.where(density.weight > 0, density.weight * log_density(density, self.is_latent(name)), 0.0)

    def other_log_density(self, globals_: Globals) -> Array:
        """The log density of the sites that depend on nothing of a series, scaled as the model has it."""
        globals_ = self.named_nonlinear_params(jnp.zeros((self.shape[1], self.num_nonlinear_params))) | globals_
        total = jnp.zeros(())
        for name in self.other_sites:
            total += self._log_density(globals_, name).sum() * (1.0 if self.is_latent(name) else self.scale)
        return total

    def series_log_density(self, globals_: Globals) -> Array:
        """(steps, series): that of the sites which depend on the nonlinear parameters alone, as their priors do."""
        total = jnp.zeros(self.shape[:2])
        for name, block in self.series_sites:
            total += block.total(self._log_density(globals_, name))
        return total

    def named_nonlinear_params(self, values: Array) -> Globals:
        """By site, from (series, q)."""
        return {part.name: part.read(values[None]) for part in self.nonlinear_params}

    def prior_nonlinear_params(self, globals_: Globals) -> Array:
        """(series, q): the centres of their priors."""
        assert self.nonlinear_centres is not None
        values = self.nonlinear_centres.run(globals_)
        return jnp.concatenate([part.block.pack(values[part.name])[0] for part in self.nonlinear_params], -1)

    def prior_path(self, globals_: Globals) -> Array:
        """The path on which each latent value is at the centre of its prior."""
        values, path = self.centres.run(globals_), jnp.zeros(self.shape)
        for part in self.latents:
            path = path.at[part.index].set(part.block.pack(values[part.name]))
        return self.replay(globals_, path)

    def replay(self, globals_: Globals, path: Array) -> Array:
        """`path` with the states that the model itself computes from its latent values."""
        carries = self.carries
        histories = self.program.histories(self.inputs(globals_, path), [part.name for part in carries])
        path = path.at[:, :, : self.num_linear_params].set(path[0, :, : self.num_linear_params])
        for part in carries:
            history, steps = part.block.pack(histories[part.name]), part.block.steps
            padding = (steps.start - 1, self.shape[0] - steps.stop)  # nothing reads these steps
            path = path.at[1:, :, part.components].set(jnp.pad(history, (padding, (0, 0), (0, 0)), mode="edge"))
        if self.live is None:
            return path
        held = jnp.take_along_axis(path, self.live.sum(0)[None, :, None], 0, mode="clip")
        return jnp.where(self.live[..., None], path, held.at[..., self.state_dim :].set(0))

    def site_values(self, globals_: Globals, path: Array, key: Array) -> SiteValues:
        """The model's sites at `path`. Latent sites that nothing depends on are drawn with `key`."""
        continued = {name: term for name, term in self.terms.items() if term.family.is_latent and self.future}

        def select(outputs: Outputs) -> tuple[dict, dict, dict]:
            values = {name: outputs.values[name] for name in self.reported} | outputs.drawn
            return values, outputs.corrections, {name: outputs.densities[name] for name in continued}

        program, inputs = self.program, self.inputs(globals_, path, key)
        if self.future is not None:
            program, inputs = self.future.program, inputs | {AHEAD: self.future.ahead}
        values, corrections, densities = program.run(inputs, select)
        if self.future is None and not any(KEY in sources for sources in jax.tree.leaves(program.sources.values)):
            # The path holds every state, so the latent sites need no pass through time. Training uses only them.
            (latents, corrections, _), _ = self._run_cut(globals_, path, select)
            values |= {name: latents[name] for name in corrections}
        correction = sum(corrections.values(), jnp.zeros(()))
        for name, term in continued.items():  # past the live cells, the guide's density is the model's own
            assert self.live is not None
            is_live = term.placement.gather(self.live)
            correction -= self.scale * jnp.where(is_live, 0.0, log_density(densities[name], is_latent=True)).sum()
        return SiteValues(values, correction)

    def step_values(self, globals_: Globals, path: Array) -> dict[str, Array]:
        """The `step_sites`, with every step taking the previous state that the path gives it."""
        names = [site.name for site in self.step_sites]
        return self._run_cut(globals_, path, lambda out: {name: out.values[name] for name in names})[0]

    def without_observations(self) -> "StateSpaceModel":
        return dataclasses.replace(self, terms={name: t for name, t in self.terms.items() if t.family.is_latent})

    def without_future(self) -> "StateSpaceModel":
        return dataclasses.replace(self, future=None)
