"""The state-space model that inference works on, however the NumPyro model was written.

A *path* is an array (steps, series, d). At each time index it holds the two-slice state, or *pair*: the state that
the step receives, and then the step's unconstrained latent values. Time 0 holds the initial sites.

A per-series parameter is *linear* if it only shifts the linear predictors. It is then a constant component of the
state. The *nonlinear* ones, such as scales, are not in the path: the path is conditioned on them.

The log density is a sum of terms. Each element of a term depends on one (time, series) index, or *cell*.
A term that reads earlier steps finds them in the state, in the registers of `lags.py`. Where densities tie all the
steps together, the path is *dense*: it has only time 0, which holds every latent value. A model with no continuous
path has its observations in `hmm`, and a path of nothing but padding.
"""

import dataclasses
import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_vkf.cutting import CutProgram
from numpyro_vkf.densities import log_density, own_log_density
from numpyro_vkf.families import Term
from numpyro_vkf.grid import Block, StateSlice, StepSite
from numpyro_vkf.hmm import DiscreteSite, HiddenMarkovModel
from numpyro_vkf.lags import Register
from numpyro_vkf.outputs import AHEAD, KEY, Evaluation, Globals, Outputs, SiteValues, key_input
from numpyro_vkf.program.program import Interpreter, Program

TRANSITION = "the transition"  # in place of a site's name
_SMALL = 2**14  # numbers in all the pairs' covariances
_STATIC = {"static": True}


class Future(NamedTuple):
    """The steps that are not inferred, but drawn from the model."""

    ahead: dict[str, Array]  # their elements, by site. A latent site's are unconstrained.
    program: Program  # takes `ahead` as one more input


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
    registers: tuple[Register, ...] = field(default=(), metadata=_STATIC)  # they follow the carries in the state
    hmm: HiddenMarkovModel | None = None
    live: Array | None = None  # (steps, series): the cells of the path that are inferred, unless all are
    counted: dict[str, Array] = field(default_factory=dict)  # by term: the elements that count, unless all do
    future: Future | None = None
    is_tied: Array | None = None  # whether traced indices tie cells together. Everything is then NaN.

    @property
    def num_nonlinear_params(self) -> int:
        return max((part.components.stop for part in self.nonlinear_params), default=0)

    @property
    def num_static(self) -> int:
        """How many linear parameters the solvers keep beside the state. A few are quicker to carry along in it."""
        count = min(self.num_linear_params, self.state_dim - 1)
        return count * (count >= max(3, 2 * (self.state_dim - count)))

    @property
    def observed_terms(self) -> dict[str, Term]:
        return {name: term for name, term in self.terms.items() if not term.family.is_latent}

    @property
    def all_terms(self) -> dict[str, Term]:
        """Those of the path, or of the hidden Markov model."""
        return self.terms if self.hmm is None else self.hmm.terms

    @property
    def grid(self) -> tuple[int, int]:
        """(steps, series), on which `all_terms` lie."""
        return self.shape[:2] if self.hmm is None else self.hmm.grid

    @property
    def filtered_shape(self) -> tuple[int, int]:
        """(series, numbers): of the pair, or the regimes' probabilities, that a filter hands on."""
        return self.shape[1], self.shape[2] if self.hmm is None else self.hmm.num_states

    @property
    def is_small(self) -> bool:
        """Whether thousands of passes over it take less time than compiling one."""
        return math.prod(self.grid) * self.shape[2] ** 2 <= _SMALL

    @property
    def is_dense(self) -> bool:
        return self.hmm is None and self.shape[0] == 1

    @property
    def local_sites(self) -> tuple[StateSlice, ...] | tuple[DiscreteSite, ...]:
        """The latent sites that lie on the grid."""
        return self.latents if self.hmm is None else self.hmm.sites

    @property
    def has_priors_as_densities(self) -> bool:
        """Whether some of the path's prior is a factor's summand, so that the model cannot draw a step from it."""
        priors = [name for name, term in self.terms.items() if term.family.is_latent and term.placement.has_later_steps]
        return any(name not in self.program.shapes.values for name in priors)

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
    def has_heavy_tails(self) -> bool:
        """Whether some noise that is added at each step has a density that is not log-concave, as a Student-t has."""
        families = [term.family for term in self.terms.values() if term.placement.has_later_steps]
        return any(family.is_residual == (True,) and not family.is_concave for family in families)

    @property
    def scaled_latents(self) -> list[str]:
        """The latent sites whose noise scale depends on the path."""
        return [name for name, term in self.terms.items() if term.family.is_latent and any(term.family.is_scale)]

    @property
    def component_names(self) -> str:
        """Equal for models whose pairs mean the same. Saved filter states hold its checksum, so it must not change."""
        sites = [f"{part.name} {part.start}" for part in self.latents + self.nonlinear_params]
        sites += [f"{site.name} {site.values}" for site in self.hmm.sites] if self.hmm else []
        return ", ".join([*sites, *(str(part.start) for part in self.carries + self.registers), str(self.shape[2])])

    def latent_components(self) -> np.ndarray:
        """(steps, 1, d): whether a component holds a latent value, and not a state or padding."""
        used = np.zeros((self.shape[0], 1, self.shape[2]), bool)
        for part in self.latents:
            used[part.index] = True
        return used

    def used_components(self) -> np.ndarray:
        """(d,): whether a component is more than padding after time 0."""
        used = self.latent_components()[1:].any((0, 1)) | (np.arange(self.shape[2]) < self.num_linear_params)
        for part in self.carries + self.registers:
            used[part.components] = True
        return used

    def inputs(self, globals_: Globals, path: Array, key: Any = None) -> dict[str, Any]:
        """The inputs of `program`. Any regimes among them are arbitrary."""
        regimes = self.hmm.typical_values() if self.hmm else {}
        return globals_ | key_input(key) | regimes | {part.name: part.read(path) for part in self.latents}

    def _drawn_inputs(self, globals_: Globals, path: Array, key: Array) -> tuple[dict[str, Any], Any]:
        """`inputs` with the regimes drawn from their posterior, and the log probability of those."""
        if self.hmm is None:
            return self.inputs(globals_, path, key), 0.0
        regimes, log_probability = self.hmm.sample(self.program, globals_, jax.random.fold_in(key, 1))
        return self.inputs(globals_, path, key) | regimes, log_probability

    def continued_inputs(self, globals_: Globals, path: Array, key: Array) -> dict[str, Any]:
        """`inputs`, with the regimes and the future as `site_values` draws them."""
        inputs, _ = self._drawn_inputs(globals_, path, key)
        if self.future is None:
            return inputs
        return inputs | self.future.program.run(inputs | {AHEAD: self.future.ahead}, lambda out: out.unconstrained)

    def _cut(self, globals_: Globals, path: Array, uncertain: Collection[str] = ()) -> CutProgram:
        moving = [*uncertain, *(part.name for part in self.latents)]
        return CutProgram(self.program, self.inputs(globals_, path), path, self.carries, self.registers, moving)

    @jax.jit
    def evaluate(self, globals_: Globals, path: Array) -> Evaluation:
        densities, cut, lagged = self._cut(globals_, path).densities(self.terms, self.entry_times)
        # A state passes unchanged through the steps before and after its own recursion, as linear parameters do.
        columns = [path[..., : self.num_linear_params]]
        for part, entry in zip(self.carries, self.entry_times):
            block, own = part.block, path[..., part.components]
            first = block.pack(jnp.broadcast_to(cut.first[part.name], block.shape))[:1]
            before = [jnp.zeros_like(own[:entry]), first, own[entry + 1 : block.steps.start]]
            columns.append(jnp.concatenate([*before, block.pack(cut.next_state[part.name]), own[block.steps.stop :]]))
        next_state = jnp.concatenate(columns + [x.shifted(path, lagged[x.name]) for x in self.registers], -1)
        next_state = jnp.pad(next_state, ((0, 0), (0, 0), (0, self.state_dim - next_state.shape[-1])))
        if self.live is not None:
            next_state = jnp.where(self.live[..., None], next_state, path[..., : self.state_dim])
        for name in self.counted.keys() & self.terms.keys():
            densities[name] = densities[name]._replace(weight=densities[name].weight * self.counted[name])
        if self.is_tied is not None:
            next_state = jnp.where(self.is_tied, jnp.nan, next_state)
        predictors = {name: term.family.predictors(densities[name]) for name, term in self.terms.items()}
        return Evaluation(next_state, predictors, densities)

    def thresholded_arrays(self, globals_: Globals, path: Array) -> dict[str, list[Array]]:
        """For each name in `thresholded`, the arrays in which a jump would show."""
        sites = [name for name in self.thresholded if name != TRANSITION]

        def select(out: Outputs) -> dict[str, tuple]:
            return {name: (out.deciding(name), out.densities[name]) for name in sites}

        found, cut, _ = self._cut(globals_, path, uncertain=globals_).run(select)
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

    def _log_densities(self, globals_: Globals, names: Collection[str]) -> dict[str, Array]:
        """Of sites that do not depend on the path, by element."""
        inputs = self.inputs(globals_, jnp.zeros(self.shape))
        return {
            name: jnp.where(x.weight > 0, x.weight * log_density(x, self.is_latent(name)), 0.0)
            for name, x in self.program.run(inputs, lambda out: {name: out.densities[name] for name in names}).items()
        }

    def other_log_density(self, globals_: Globals) -> Array:
        """The log density of the sites that depend on nothing of a series, scaled as the model has it."""
        globals_ = self.named_nonlinear_params(jnp.zeros((self.shape[1], self.num_nonlinear_params))) | globals_
        total, each = jnp.zeros(()), self._log_densities(globals_, self.other_sites)
        for name in self.other_sites:
            total += each[name].sum() * (1.0 if self.is_latent(name) else self.scale)
        return total

    def pathless_log_evidence(self, globals_: Globals) -> Any:
        """(series,): the log density of the observations of a model with no continuous path. For others, zero."""
        return 0.0 if self.hmm is None else self.hmm.log_evidence(self.program, globals_)

    def series_log_density(self, globals_: Globals) -> Array:
        """(steps, series): that of the sites which depend on the nonlinear parameters alone, as their priors do."""
        total, each = jnp.zeros(self.shape[:2]), self._log_densities(globals_, dict(self.series_sites))
        for name, block in self.series_sites:
            total += block.total(each[name])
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
        taps = dict.fromkeys((register.name for register in self.registers), lambda same: same)
        run = Interpreter(self.program, dict.fromkeys(part.name for part in self.carries), taps=taps)
        run.outputs(self.inputs(globals_, path), lambda _: ())
        path = path.at[:, :, : self.num_linear_params].set(path[0, :, : self.num_linear_params])
        for register in self.registers:
            path = path.at[1:, :, register.components].set(register.history(run.tapped[register.name])[1:])
        for part in self.carries:
            history, steps = part.block.pack(run.previous[part.name]), part.block.steps
            padding = (steps.start - 1, self.shape[0] - steps.stop)  # nothing reads these steps
            path = path.at[1:, :, part.components].set(jnp.pad(history, (padding, (0, 0), (0, 0)), mode="edge"))
        if self.live is None:
            return path
        held = jnp.take_along_axis(path, self.live.sum(0)[None, :, None], 0, mode="clip")
        return jnp.where(self.live[..., None], path, held.at[..., self.state_dim :].set(0))

    def site_values(self, globals_: Globals, path: Array, key: Array) -> SiteValues:
        """The model's sites at `path`. Latent sites that nothing depends on are drawn with `key`."""
        ahead = self.future.ahead if self.future else {}
        continued = [name for name, term in self.terms.items() if term.family.is_latent and name in ahead]

        def select(outputs: Outputs) -> tuple[dict, dict, dict]:
            values = {name: outputs.values[name] for name in self.reported} | outputs.drawn
            return values, outputs.corrections, {name: outputs.densities[name] for name in continued}

        program, (inputs, log_probability) = self.program, self._drawn_inputs(globals_, path, key)
        if self.future is not None:
            program, inputs = self.future.program, inputs | {AHEAD: ahead}
        values, corrections, densities = program.run(inputs, select)
        is_random = any(KEY in sources for sources in jax.tree.leaves(program.sources.values))
        if self.carries and self.future is None and not is_random:
            # The path holds every state, so the latent sites need no pass through time. Training uses only them.
            latents, corrections, _ = self._cut(globals_, path).run(select).selected
            values |= {name: latents[name] for name in corrections}
        correction = sum(corrections.values(), jnp.zeros(())) - self.scale * log_probability
        for name in continued:  # past the live cells, the guide's density is the model's own
            own = log_density(densities[name], is_latent=True)
            correction -= self.scale * jnp.where(self.counted[name], 0.0, own).sum()
        return SiteValues(values, correction)

    def step_values(self, globals_: Globals, path: Array) -> dict[str, Array]:
        """The `step_sites`, with every step taking the previous state that the path gives it."""
        return self._cut(globals_, path).values(self.step_sites)

    def only_at(self, live: Any) -> "StateSpaceModel":
        """With only the `live` cells (steps, series) inferred. The state passes through the others unchanged."""
        counted = {name: term.placement.gather(live) for name, term in self.all_terms.items()}
        return (
            self.counting(counted) if self.hmm else dataclasses.replace(self, live=jnp.asarray(live), counted=counted)
        )

    def counting(self, counted: dict[str, Any]) -> "StateSpaceModel":
        """With the terms that are named limited to these elements."""
        if self.hmm is None:
            return dataclasses.replace(self, counted=self.counted | counted)
        return dataclasses.replace(self, hmm=dataclasses.replace(self.hmm, counted=self.hmm.counted | counted))

    def without_observations(self) -> "StateSpaceModel":
        return dataclasses.replace(self, terms={name: t for name, t in self.terms.items() if t.family.is_latent})

    def without_future(self) -> "StateSpaceModel":
        return dataclasses.replace(self, live=None, counted={}, future=None)
