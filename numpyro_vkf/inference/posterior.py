"""The whole guide as pure functions: globals, then the path given them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from numpyro_vkf.chain import Chain, Globals
from numpyro_vkf.compiling import jit_for, jit_once
from numpyro_vkf.eager import at_once
from numpyro_vkf.encoders.base import Encoder, Observed, Weights
from numpyro_vkf.gaussian.factors import HALF_LOG_TWO_PI, Regression
from numpyro_vkf.gaussian.linalg import log_diagonal
from numpyro_vkf.inference.coefficients import with_coefficients
from numpyro_vkf.inference.conditional import Conditional, DrawnPath, condition, draw_path, settle_nearby
from numpyro_vkf.inference.expansion import Target
from numpyro_vkf.inference.globals import GlobalPosterior
from numpyro_vkf.inference.newton import FROM_NEARBY, Effort, Reference
from numpyro_vkf.inference.start import Start
from numpyro_vkf.misfit import NoiseShape

_CHUNK_ELEMENTS = 2**18  # of pair covariances held at once
_FOLLOW_GLOBALS = Effort(10, 0.3)


class Learned(NamedTuple):
    """All that `params` hold."""

    globals_: GlobalPosterior | None  # None if the model has no global sites
    model_params: dict[str, Any]
    encoder: Weights


@jit_for(1, static_argnums=[1])
def _unravel(vector: Array, shapes: tuple[tuple[str, tuple[int, ...]], ...]) -> Globals:
    return ravel_pytree({name: jnp.zeros(shape) for name, shape in shapes})[1](vector)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Posterior:
    """The guide for one data set."""

    chain: Chain
    learned: Learned
    inputs: Array | None  # the encoder's
    observed: Observed | None  # where the encoder has inputs
    encoder: Encoder = field(metadata={"static": True})
    global_shapes: tuple[tuple[str, tuple[int, ...]], ...] = field(metadata={"static": True})
    first_series: Any = 0  # where these series begin, if they are a chunk of more

    @property
    def centre(self) -> Array:
        return jnp.zeros(0) if self.learned.globals_ is None else self.learned.globals_.loc

    def globals_at(self, noise: Array) -> Array:
        """The vector of globals for standard normal `noise`."""
        globals_ = self.learned.globals_
        return self.centre if globals_ is None else globals_.loc + globals_.transport(noise)[0]

    def at_centre(self) -> Target:
        """The model's own density, at the globals' median."""
        with at_once(self):
            return Target(self.chain, self.named(self.centre))

    def named(self, vector: Array) -> Globals:
        return _unravel(vector, self.global_shapes) | self.learned.model_params

    def target(self, vector: Array) -> Target:
        """The path's density as the encoder sees it."""
        return self.resumed_target(vector, None)[0]

    def resumed_target(self, vector: Array, memory: Array | None) -> tuple[Target, Array]:
        """`target` for an encoder that has read earlier steps, and its memory after these."""
        extra, memory = self.encoder.observation_factors(
            self.learned.encoder, self.inputs, vector, self.observed, memory
        )
        return self.target_with(vector, extra), jnp.zeros((2, self.chain.shape[1], 0)) if memory is None else memory

    def target_with(self, vector: Array, extra: Regression | None, coefficients: Array | None = None) -> Target:
        """With `extra` in place of the likelihood. Without, it is the model's own density."""
        target = Target(self.chain if extra is None else self.chain.without_observations(), self.named(vector), extra)
        return target if coefficients is None else with_coefficients(target, coefficients)

    def for_filter(self) -> "Posterior":
        """A filter cannot know that a series has ended."""
        return replace(self, chain=self.chain.without_future())

    def chunk(self, count: int) -> int:
        """How many of `count` draws to work on at once."""
        largest = max(1, min(64, _CHUNK_ELEMENTS // (math.prod(self.chain.shape) * self.chain.shape[-1])))
        return math.ceil(count / math.ceil(count / largest))


class Noise(NamedTuple):
    """The guide's own coordinates. They are standard normal, and each part is drawn given those before it."""

    globals_: Array  # (p,)
    coefficients: Array  # (series, q)
    path: Array  # (steps, series, d)


class Shared(NamedTuple):
    """What follows from the globals' noise."""

    vector: Array
    log_density: Array
    extra: Regression | None
    start: Start


class Given(NamedTuple):
    """What follows from the coefficients' noise too."""

    coefficients: Array  # (series, q)
    log_density: Array  # (series,)
    conditional: Conditional
    shape: NoiseShape | None


def _own_key(posterior: Posterior, key: Array) -> Array:
    """For what belongs to these series. Other chunks of the data share the draw of the globals, and nothing else."""
    return jax.random.fold_in(key, posterior.first_series)


@jit_once
def standard_noise(posterior: Posterior, key: Array, sign: Any = 1.0) -> Noise:
    (steps, series, size), count = posterior.chain.shape, posterior.chain.coefficients
    latents = size - posterior.chain.states
    own = sign * jax.random.normal(_own_key(posterior, key), (series, count + size + (steps - 1) * latents))
    for_globals = sign * jax.random.normal(key, posterior.centre.shape) if posterior.centre.size else posterior.centre
    # Without the barrier, each use would be compiled with its own copy of the sampler.
    for_globals, own = lax.optimization_barrier((for_globals, own))
    later = jnp.pad(own[:, count + size :].reshape(series, -1, latents), ((0, 0), (0, 0), (size - latents, 0)))
    return Noise(
        for_globals, own[:, :count], jnp.concatenate([own[None, :, count : count + size], later.swapaxes(0, 1)])
    )


@jit_once
def _draw_vector(posterior: Posterior, noise: Array) -> tuple[Array, Array, Regression | None]:
    globals_ = posterior.learned.globals_
    vector, log_density = (posterior.centre, jnp.zeros(())) if globals_ is None else globals_.draw(noise)
    return vector, log_density, posterior.target(vector).extra


def draw_globals(posterior: Posterior, start: Start, noise: Array) -> Shared:
    vector, log_density, extra = _draw_vector(posterior, noise)
    if start.coefficients is not None and (target := posterior.target_with(vector, extra)).globals_:
        start, _ = start.refit(lax.stop_gradient(target), _FOLLOW_GLOBALS)
    return Shared(vector, log_density, extra, start)


@jit_once
def draw_coefficients(posterior: Posterior, start: Start, noise: Array) -> tuple[Array, Array]:
    """Their values (series, q), and each series' log density."""
    if start.coefficients is None or start.scores is None:
        return noise, noise.sum(-1)
    shape = posterior.encoder.coefficient_shape(posterior.learned.encoder, start.scores)
    shaped, log_slope = shape.apply(noise, 0 * noise)
    log_density = -0.5 * noise**2 - HALF_LOG_TWO_PI - log_slope - log_diagonal(start.coefficients.root)
    return start.coefficients.at(shaped), log_density.sum(-1)


@jit_once
def _condition(posterior: Posterior, target: Target, reference: Reference) -> tuple[Conditional, NoiseShape | None]:
    conditional = condition(target, reference)
    misfit = conditional.misfit
    return conditional, None if misfit is None else posterior.encoder.noise_shape(posterior.learned.encoder, misfit)


def condition_on(posterior: Posterior, shared: Shared, noise: Array, effort: Effort = FROM_NEARBY) -> Given:
    """The path's distribution, for the coefficients that `noise` gives."""
    coefficients, log_density = draw_coefficients(posterior, shared.start, noise)
    target = posterior.target_with(shared.vector, shared.extra, coefficients)
    reference = settle_nearby(target, shared.start.reference, effort)
    return Given(coefficients, log_density, *_condition(posterior, target, reference))


@jax.jit
def path_given(posterior: Posterior, shared: Shared, given: Given, noise: Array) -> DrawnPath:
    """Its log density includes the coefficients'."""
    target = posterior.target_with(shared.vector, shared.extra, given.coefficients)
    drawn = draw_path(target, given.conditional, given.shape, noise)
    return drawn._replace(log_density=given.log_density + drawn.log_density)


@jit_once
def finish_draw(posterior: Posterior, shared: Shared, given: Given, noise: Array, key: Array) -> tuple[dict, Array]:
    chain, globals_, _ = posterior.target_with(shared.vector, shared.extra, given.coefficients)
    path, log_density, _ = path_given(posterior, shared, given, noise)
    values, correction = chain.draw(globals_, path, jax.random.fold_in(_own_key(posterior, key), 1))
    return values, shared.log_density + chain.scale * log_density.sum() - correction


def conditioner(posterior: Posterior, start: Start) -> Callable[[Noise], tuple[Shared, Given]]:
    """All that comes before the path's own noise. Where there is only a path, that is worked out once, now."""

    def before_path(noise: Noise) -> tuple[Shared, Given]:
        shared = draw_globals(posterior, start, noise.globals_)
        return shared, condition_on(posterior, shared, noise.coefficients)

    if posterior.centre.size or posterior.chain.coefficients:
        return before_path
    once = before_path(Noise(posterior.centre, jnp.zeros((posterior.chain.shape[1], 0)), posterior.centre))
    return lambda _: once


def draw(posterior: Posterior, start: Start, key: Array) -> tuple[dict[str, Array], Array]:
    """One draw of the latent and deterministic sites, and its log density.

    It is compiled in parts, so that `SVI.init` can reuse the `settle` that the search compiled.
    """
    noise = standard_noise(posterior, key)
    return finish_draw(posterior, *conditioner(posterior, start)(noise), noise.path, key)
