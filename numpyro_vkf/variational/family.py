"""The variational family, as pure functions: the globals, then the per-series parameters, then the path."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from numpyro_vkf.approximation.continuity import line_noise
from numpyro_vkf.approximation.gaussian import Approximation
from numpyro_vkf.approximation.linearisation import Target
from numpyro_vkf.approximation.newton import FROM_NEARBY, LinearisationPoint
from numpyro_vkf.approximation.nonlinear_params import with_nonlinear_params
from numpyro_vkf.approximation.response import Response, respond
from numpyro_vkf.outputs import Globals
from numpyro_vkf.runtime.compiling import jit_for, jit_once
from numpyro_vkf.runtime.eager import eagerly
from numpyro_vkf.runtime.loops import SolverOptions
from numpyro_vkf.solvers import HALF_LOG_TWO_PI, PseudoObservations
from numpyro_vkf.solvers.linalg import log_diagonal
from numpyro_vkf.ssm import StateSpaceModel
from numpyro_vkf.variational.encoders.base import Encoder, Observed, Weights
from numpyro_vkf.variational.flow import GlobalPosterior
from numpyro_vkf.variational.misfit import Misfit, NoiseShape
from numpyro_vkf.variational.path import Conditional, DrawnPath, condition, draw_path, refit_gaussian
from numpyro_vkf.variational.stored_gaussian import StoredGaussian, condition_on_stored

_CHUNK_ELEMENTS = 2**18  # of pair covariances held at once
_FOLLOW_GLOBALS = SolverOptions(10, 0.3)


class Learned(NamedTuple):
    """All that training changes in `params`."""

    globals_: GlobalPosterior | None  # None if the model has no global sites
    model_params: dict[str, Any]
    encoder: Weights


class ResamplingPlan(NamedTuple):
    """How each series chooses among several paths."""

    rounds: Array  # (series,): of paths to weigh; none where the proposal is close enough
    blocks: Array  # (series,): how many stretches of time choose apart


class Stored(NamedTuple):
    """What is worked out once for a data set. Each draw refits a part that is None."""

    gaussian: StoredGaussian | None = None  # of the path
    response: Response | None = None  # of the nonlinear per-series parameters to the globals
    shape: NoiseShape | None = None  # for that Gaussian, while the encoder's weights stay as they are


@jit_for(1, static_argnums=[1])
def _unravel(vector: Array, shapes: tuple[tuple[str, tuple[int, ...]], ...]) -> Globals:
    return ravel_pytree({name: jnp.zeros(shape) for name, shape in shapes})[1](vector)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Variational:
    """q, the variational distribution for one data set."""

    ssm: StateSpaceModel
    learned: Learned
    inputs: Array | None  # the encoder's
    observed: Observed | None  # where the encoder has inputs
    encoder: Encoder = field(metadata={"static": True})
    global_shapes: tuple[tuple[str, tuple[int, ...]], ...] = field(metadata={"static": True})
    first_series: Any = 0  # where these series begin, if they are a chunk of more
    plan: ResamplingPlan | None = None  # None for one path to a draw
    stored: Stored = Stored()  # noqa: RUF009

    @property
    def centre(self) -> Array:
        """The globals' median, as one unconstrained vector."""
        return jnp.zeros(0) if self.learned.globals_ is None else self.learned.globals_.loc

    def globals_at(self, noise: Array) -> Array:
        """The vector of globals for standard normal `noise`."""
        globals_ = self.learned.globals_
        return self.centre if globals_ is None else globals_.loc + globals_.transport(noise)[0]

    def sites(self, vector: Array) -> Globals:
        return _unravel(vector, self.global_shapes)

    @property
    def global_labels(self) -> list[str]:
        """One for each unconstrained coordinate."""
        sizes = {name: math.prod(shape) for name, shape in sorted(self.global_shapes)}
        return [f"'{name}'" + f"[{i}]" * (size > 1) for name, size in sizes.items() for i in range(size)]

    def named(self, vector: Array) -> Globals:
        """The global sites in `vector`, and the model's params."""
        return self.sites(vector) | self.learned.model_params

    def at_centre(self) -> Target:
        """The model's own density, at the globals' median."""
        with eagerly(self):
            return Target(self.ssm, self.named(self.centre))

    def target(self, vector: Array) -> Target:
        """The path's density as the encoder sees it."""
        return self.resumed_target(vector, None)[0]

    def resumed_target(self, vector: Array, memory: Array | None) -> tuple[Target, Array]:
        """`target` for an encoder that has read earlier steps, and its memory after these."""
        weights = self.learned.encoder
        extra, memory = self.encoder.observation_potentials(weights, self.inputs, vector, self.observed, memory)
        return self.target_with(vector, extra), jnp.zeros((2, self.ssm.shape[1], 0)) if memory is None else memory

    def target_with(self, vector: Array, extra: PseudoObservations | None, nonlinear: Array | None = None) -> Target:
        """With `extra` in place of the likelihood. Without, it is the model's own density."""
        target = Target(self.ssm if extra is None else self.ssm.without_observations(), self.named(vector), extra)
        return target if nonlinear is None else with_nonlinear_params(target, nonlinear)

    @property
    def bare(self) -> "Variational":
        """For code that needs neither a plan nor what is stored, and is then compiled once whatever they are."""
        return replace(self, plan=None, stored=Stored())

    def for_filter(self) -> "Variational":
        """A filter cannot know that a series has ended."""
        return replace(self, ssm=self.ssm.without_future())

    def chunk(self, count: int) -> int:
        """How many of `count` draws to work on at once."""
        each = self.ssm.hmm.num_patterns if self.ssm.hmm else self.ssm.shape[-1] ** 2
        largest = max(1, min(64, _CHUNK_ELEMENTS // (math.prod(self.ssm.grid) * each)))
        return math.ceil(count / math.ceil(count / largest))


@jit_once
def global_directions(q: Variational) -> Globals:
    """By site, the deviations from the median along which `find_jumps` follows the globals."""
    return jax.vmap(lambda noise: q.sites(q.globals_at(noise) - q.centre))(line_noise(q.centre.shape))


class Noise(NamedTuple):
    """The standard normals that a draw is a function of. Each part is drawn given those before it."""

    globals_: Array  # (p,)
    nonlinear_params: Array  # (series, q)
    path: Array  # (steps, series, d)


class GlobalsDraw(NamedTuple):
    """A draw of the globals, with the encoder's potentials and the Gaussian approximation that go with it."""

    vector: Array
    log_density: Array
    extra: PseudoObservations | None
    approximation: Approximation


class SeriesDraw(NamedTuple):
    """A draw of the nonlinear per-series parameters, and the path's conditional given them and the globals."""

    nonlinear_params: Array  # (series, q)
    log_density: Array  # (series,)
    conditional: Conditional
    shape: NoiseShape | None


class Draw(NamedTuple):
    """One draw, up to the path. `path_of` gives that, so that another path costs only a forward pass."""

    noise: Noise
    shared: GlobalsDraw
    series: SeriesDraw

    def target(self, q: Variational) -> Target:
        """The model's own density of the path, given the rest of this draw."""
        return q.target_with(self.shared.vector, None, self.series.nonlinear_params)

    def with_path(self, noise: Array) -> "Draw":
        return self._replace(noise=self.noise._replace(path=noise))


def own_key(q: Variational, key: Array) -> Array:
    """For what belongs to these series. Other chunks of the data share the draw of the globals, and nothing else."""
    return jax.random.fold_in(key, q.first_series)


def path_noise(q: Variational, normals: Array) -> Array:
    """(steps, series, d), from a row for each series: all of time 0, and then each step's latent components."""
    (steps, series, size), states = q.ssm.shape, q.ssm.state_dim
    later = jnp.pad(normals[:, size:].reshape(series, steps - 1, size - states), ((0, 0), (0, 0), (states, 0)))
    return jnp.concatenate([normals[None, :, :size], later.swapaxes(0, 1)])


@jit_once
def standard_noise(q: Variational, key: Array, sign: Any = 1.0, globals_key: Array | None = None) -> Noise:
    """The globals take `key` too, unless they are given their own."""
    globals_key = key if globals_key is None else globals_key
    (steps, series, size), count = q.ssm.shape, q.ssm.num_nonlinear_params
    latents = size - q.ssm.state_dim
    own = sign * jax.random.normal(own_key(q, key), (series, count + size + (steps - 1) * latents))
    for_globals = sign * jax.random.normal(globals_key, q.centre.shape) if q.centre.size else q.centre
    # Without the barrier, each use would be compiled with its own copy of the sampler.
    for_globals, own = lax.optimization_barrier((for_globals, own))
    return Noise(for_globals, own[:, :count], path_noise(q, own[:, count:]))


@jit_once
def _draw_vector(q: Variational, noise: Array) -> tuple[Array, Array, PseudoObservations | None]:
    globals_ = q.learned.globals_
    vector, log_density = (q.centre, jnp.zeros(())) if globals_ is None else globals_.draw(noise)
    return vector, log_density, q.target(vector).extra


def draw_globals(q: Variational, approximation: Approximation, noise: Array) -> GlobalsDraw:
    vector, log_density, extra = _draw_vector(q.bare, noise)
    if q.stored.response is not None:
        approximation = approximation._replace(nonlinear_params=respond(q.stored.response, vector))
    elif approximation.nonlinear_params is not None and (target := q.target_with(vector, extra)).globals_:
        approximation, _ = approximation.refit(lax.stop_gradient(target), _FOLLOW_GLOBALS)
    return GlobalsDraw(vector, log_density, extra, approximation)


@jit_once
def draw_nonlinear_params(q: Variational, approximation: Approximation, noise: Array) -> tuple[Array, Array]:
    """Their values (series, q), and each series' log density."""
    gaussians, scores = approximation.nonlinear_params, approximation.scores
    if gaussians is None or scores is None:
        return noise, noise.sum(-1)
    shaped, log_slope = q.encoder.series_noise_shape(q.learned.encoder, scores).apply(noise, 0 * noise)
    log_density = -0.5 * noise**2 - HALF_LOG_TWO_PI - log_slope - log_diagonal(gaussians.chol)
    return gaussians.at(shaped), log_density.sum(-1)


@jit_once
def _condition(q: Variational, target: Target, point: LinearisationPoint) -> tuple[Conditional, NoiseShape | None]:
    conditional = condition(target, point)
    misfit = conditional.misfit
    return conditional, None if misfit is None else _noise_shape(q, misfit)


@jit_once
def _noise_shape(q: Variational, misfit: Misfit) -> NoiseShape | None:
    return q.encoder.noise_shape(q.learned.encoder, misfit)


def with_noise_shape(q: Variational) -> Variational:
    """With the encoder's output for a stored Gaussian stored too."""
    if q.stored.gaussian is None or q.stored.shape is not None:
        return q
    return replace(q, stored=q.stored._replace(shape=_noise_shape(q.bare, q.stored.gaussian.misfit)))


def draw_series(q: Variational, shared: GlobalsDraw, noise: Noise, options: SolverOptions = FROM_NEARBY) -> Draw:
    """The draw for `noise`, whose globals are `shared`."""
    nonlinear_params, log_density = draw_nonlinear_params(q.bare, shared.approximation, noise.nonlinear_params)
    target = q.target_with(shared.vector, shared.extra, nonlinear_params)
    if q.stored.gaussian is None:
        conditional, shape = _condition(q.bare, target, refit_gaussian(target, shared.approximation.point, options))
    else:
        conditional, shape = (
            condition_on_stored(target, q.stored.gaussian, nonlinear_params),
            with_noise_shape(q).stored.shape,
        )
    return Draw(noise, shared, SeriesDraw(nonlinear_params, log_density, conditional, shape))


def sampler(
    q: Variational, approximation: Approximation, options: SolverOptions = FROM_NEARBY
) -> Callable[[Noise], Draw]:
    """From noise to a draw. Where there is only a path, its conditional is worked out once, now."""

    def draw(noise: Noise) -> Draw:
        return draw_series(q, draw_globals(q, approximation, noise.globals_), noise, options)

    if q.centre.size or q.ssm.num_nonlinear_params:
        return draw
    once = draw(Noise(q.centre, jnp.zeros((q.ssm.shape[1], 0)), q.centre))
    return lambda noise: once._replace(noise=noise)


@jax.jit
def path_of(q: Variational, draw: Draw) -> DrawnPath:
    """Its log density at time 0 includes that of the nonlinear per-series parameters."""
    drawn = draw_path(draw.target(q), draw.series.conditional, draw.series.shape, draw.noise.path)
    return drawn._replace(log_density=drawn.log_density.at[0].add(draw.series.log_density))
