"""The `Chain` of a traced model: packs its sites and carries into a path, and runs the model on one."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_vkf.chain import Draw, Evaluation, Globals, StepSite, Term
from numpyro_vkf.grid import Block
from numpyro_vkf.reading.densities import log_density
from numpyro_vkf.reading.program import Program
from numpyro_vkf.reading.survey import AHEAD, KEY, Outputs


class Slots(NamedTuple):
    """Where a site or a carry lies in a path."""

    name: str
    block: Block
    start: int

    @property
    def cells(self) -> tuple[slice, slice, slice]:
        return self.block.steps, slice(None), slice(self.start, self.start + self.block.packed_shape[2])

    def read(self, path: Array) -> Array:
        return self.block.unpack(path[self.cells])


class Structure(NamedTuple):
    shape: tuple[int, int, int]
    states: int
    constants: int
    latents: tuple[Slots, ...]
    carries: tuple[Slots, ...]
    entry_rows: tuple[int, ...]  # for each carry, the row whose pair gives its first state
    coefficients: tuple[Slots, ...]  # in an array (1, series, q)
    series_sites: tuple[tuple[str, bool, Block], ...]  # those that only the coefficients move, and whether latent
    other_sites: tuple[tuple[str, bool], ...]  # those that nothing of a series moves, and whether latent
    scale: float
    reported: tuple[str, ...]  # latent and deterministic sites
    step_sites: tuple[StepSite, ...]
    has_affine_transition: bool


class Future(NamedTuple):
    """The part of a chain that is not inferred, but drawn from the model."""

    live: Array  # (steps, series): the other cells
    ahead: dict[str, Array]  # its elements, by site. A latent site's are unconstrained.
    program: Program  # takes `ahead` as one more input


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TracedChain:
    """Implements `chain.Chain`."""

    program: Program  # from every latent value and param to `Outputs`
    centres: Program  # from the globals and coefficients to the other latent values, each at its prior's centre
    coefficient_centres: Program | None  # the same from the globals alone
    terms: dict[str, Term]
    structure: Structure = field(metadata={"static": True})
    future: Future | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.structure.shape

    @property
    def states(self) -> int:
        return self.structure.states

    @property
    def constants(self) -> int:
        return self.structure.constants

    @property
    def coefficients(self) -> int:
        return max((slots.cells[2].stop for slots in self.structure.coefficients), default=0)

    @property
    def scale(self) -> float:
        return self.structure.scale

    @property
    def has_affine_transition(self) -> bool:
        return self.structure.has_affine_transition

    @property
    def has_initial_sites(self) -> bool:
        return bool(self.latent_slots()[0, 0, self.constants :].any())

    @property
    def live(self) -> Array | None:
        return None if self.future is None else self.future.live

    @property
    def step_sites(self) -> tuple[StepSite, ...]:
        return self.structure.step_sites

    @property
    def slot_names(self) -> str:
        sites = [f"{slots.name} {slots.start}" for slots in self.structure.latents + self.structure.coefficients]
        return ", ".join([*sites, *(str(slots.start) for slots in self.structure.carries), str(self.shape[2])])

    def used_slots(self) -> np.ndarray:
        used = self.latent_slots()[1:].any((0, 1)) | (np.arange(self.shape[2]) < self.constants)
        for slots in self.structure.carries:
            used[slots.cells[2]] = True
        return used

    def latent_slots(self) -> np.ndarray:
        used = np.zeros((self.shape[0], 1, self.shape[2]), bool)
        for slots in self.structure.latents:
            used[slots.cells] = True
        return used

    def inputs(self, globals_: Globals, path: Array, key: Any = None) -> dict[str, Any]:
        key = jnp.zeros(2, jnp.uint32) if key is None else jax.random.bits(key, (2,), jnp.uint32)
        return {**globals_, KEY: key} | {slots.name: slots.read(path) for slots in self.structure.latents}

    def continued_inputs(self, globals_: Globals, path: Array, key: Array) -> dict[str, Any]:
        """`inputs`, with the cells that are not live as `draw` fills them."""
        inputs = self.inputs(globals_, path, key)
        if self.future is None:
            return inputs
        return inputs | self.future.program.run(inputs | {AHEAD: self.future.ahead}, lambda out: out.unconstrained)

    def _previous(self, path: Array) -> dict[str, Array]:
        return {slots.name: slots.read(path) for slots in self.structure.carries}

    @jax.jit
    def evaluate(self, globals_: Globals, path: Array) -> Evaluation:
        densities, cut = self.program.run_cut(
            self.inputs(globals_, path),
            self._previous(path),
            lambda outputs: {name: outputs.densities[name] for name in self.terms},
        )
        # A state is handed on unchanged by the steps before and after its own chain, and so are per-series sites.
        columns = [path[..., : self.constants]]
        for slots, entry in zip(self.structure.carries, self.structure.entry_rows):
            block, own = slots.block, path[..., slots.cells[2]]
            first = block.pack(jnp.broadcast_to(cut.first[slots.name], block.shape))[:1]
            before = [jnp.zeros_like(own[:entry]), first, own[entry + 1 : block.steps.start]]
            columns.append(jnp.concatenate([*before, block.pack(cut.following[slots.name]), own[block.steps.stop :]]))
        following = jnp.concatenate(columns, -1)
        following = jnp.pad(following, ((0, 0), (0, 0), (0, self.states - following.shape[-1])))
        if self.live is not None:
            following = jnp.where(self.live[..., None], following, path[..., : self.states])
            for name, term in self.terms.items():
                weight = densities[name].weight * term.placement.gather(self.live)
                densities[name] = densities[name]._replace(weight=weight)
        coordinates = {name: term.family.coordinates(densities[name]) for name, term in self.terms.items()}
        return Evaluation(following, coordinates, densities)

    def move_latents(self, path: Array, moves: dict[str, Array]) -> Array:
        for slots in (slots for slots in self.structure.latents if slots.name in moves):
            path = path.at[slots.cells].add(slots.block.pack(moves[slots.name].reshape(slots.block.shape)))
        return path

    def _log_density(self, globals_: Globals, name: str, is_latent: bool) -> Array:
        """Of a site that the path does not move, by element."""
        density = self.program.run(self.inputs(globals_, jnp.zeros(self.shape)), lambda out: out.densities[name])
        return jnp.where(density.weight > 0, density.weight * log_density(density, is_latent), 0.0)

    def other_log_density(self, globals_: Globals) -> Array:
        globals_ = self.named_coefficients(jnp.zeros((self.shape[1], self.coefficients))) | globals_
        total = jnp.zeros(())
        for name, is_latent in self.structure.other_sites:
            total += self._log_density(globals_, name, is_latent).sum() * (1.0 if is_latent else self.scale)
        return total

    def series_log_density(self, globals_: Globals) -> Array:
        parts = [
            b.total(self._log_density(globals_, name, is_latent)) for name, is_latent, b in self.structure.series_sites
        ]
        return sum(parts, jnp.zeros(self.shape[:2]))

    def named_coefficients(self, values: Array) -> Globals:
        return {slots.name: slots.read(values[None]) for slots in self.structure.coefficients}

    def prior_coefficients(self, globals_: Globals) -> Array:
        assert self.coefficient_centres is not None
        values = self.coefficient_centres.run(globals_, lambda outputs: outputs)
        return jnp.concatenate([slots.block.pack(values[slots.name])[0] for slots in self.structure.coefficients], -1)

    def prior_path(self, globals_: Globals) -> Array:
        values = self.centres.run(globals_, lambda outputs: outputs)
        path = jnp.zeros(self.shape)
        for slots in self.structure.latents:
            path = path.at[slots.cells].set(slots.block.pack(values[slots.name]))
        return self.replay(globals_, path)

    def replay(self, globals_: Globals, path: Array) -> Array:
        carries = self.structure.carries
        histories = self.program.histories(self.inputs(globals_, path), [slots.name for slots in carries])
        path = path.at[:, :, : self.constants].set(path[0, :, : self.constants])
        for slots in carries:
            history, steps = slots.block.pack(histories[slots.name]), slots.block.steps
            padding = (steps.start - 1, self.shape[0] - steps.stop)  # nothing reads these rows
            path = path.at[1:, :, slots.cells[2]].set(jnp.pad(history, (padding, (0, 0), (0, 0)), mode="edge"))
        if self.live is None:
            return path
        held = jnp.take_along_axis(path, self.live.sum(0)[None, :, None], 0, mode="clip").at[..., self.states :].set(0)
        return jnp.where(self.live[..., None], path, held)

    def draw(self, globals_: Globals, path: Array, key: Array) -> Draw:
        continued = {name: term for name, term in self.terms.items() if term.family.is_latent and self.future}

        def select(outputs: Outputs) -> tuple[dict, dict, dict]:
            values = {name: outputs.values[name] for name in self.structure.reported} | outputs.drawn
            return values, outputs.corrections, {name: outputs.densities[name] for name in continued}

        program, inputs = self.program, self.inputs(globals_, path, key)
        if self.future is not None:
            program, inputs = self.future.program, inputs | {AHEAD: self.future.ahead}
        values, corrections, densities = program.run(inputs, select)
        draws_any = any(KEY in sources for sources in jax.tree.leaves(program.graph.output_sources.values))
        if self.future is None and not draws_any:
            # The path holds every state, so the latent sites need no pass through time. Training uses only them.
            (latents, corrections, _), _ = program.run_cut(inputs, self._previous(path), select)
            values |= {name: latents[name] for name in corrections}
        correction = sum(corrections.values(), jnp.zeros(()))
        for name, term in continued.items():  # past the live cells, the guide's density is the model's own
            assert self.live is not None
            is_live = term.placement.gather(self.live)
            correction -= self.scale * jnp.where(is_live, 0.0, log_density(densities[name], is_latent=True)).sum()
        return Draw(values, correction)

    def step_values(self, globals_: Globals, path: Array) -> dict[str, Array]:
        def select(outputs: Outputs) -> dict[str, Array]:
            return {site.name: outputs.values[site.name] for site in self.step_sites}

        return self.program.run_cut(self.inputs(globals_, path), self._previous(path), select)[0]

    def without_observations(self) -> "TracedChain":
        return dataclasses.replace(self, terms={name: t for name, t in self.terms.items() if t.family.is_latent})

    def without_future(self) -> "TracedChain":
        return dataclasses.replace(self, future=None)
