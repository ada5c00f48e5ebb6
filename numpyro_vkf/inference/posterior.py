"""The whole guide as pure functions: globals, then the path given them."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from numpyro_vkf.chain import Chain, Globals
from numpyro_vkf.eager import jit_once, require
from numpyro_vkf.encoders.base import Encoder, Observed, Weights
from numpyro_vkf.errors import InferenceError
from numpyro_vkf.gaussian.factors import HALF_LOG_TWO_PI
from numpyro_vkf.gaussian.linalg import log_diagonal
from numpyro_vkf.inference.coefficients import with_coefficients
from numpyro_vkf.inference.conditional import Conditional, condition, draw_path, settle_nearby
from numpyro_vkf.inference.expansion import Target
from numpyro_vkf.inference.globals import GlobalPosterior
from numpyro_vkf.inference.newton import Effort, Reference
from numpyro_vkf.inference.start import Start
from numpyro_vkf.misfit import NoiseShape

_CHUNK_ELEMENTS = 2**18  # of pair covariances held at once
_FOLLOW_GLOBALS = Effort(10, 0.3)


class Learned(NamedTuple):
    """All that `params` hold."""

    globals_: GlobalPosterior | None  # None if the model has no global sites
    model_params: dict[str, Any]
    encoder: Weights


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

    def named(self, vector: Array) -> Globals:
        unravel = ravel_pytree({name: jnp.zeros(shape) for name, shape in self.global_shapes})[1]
        return unravel(vector) | self.learned.model_params

    def target(self, vector: Array) -> Target:
        """The path's density as the encoder sees it."""
        return self.resumed_target(vector, None)[0]

    def resumed_target(self, vector: Array, memory: Array | None) -> tuple[Target, Array]:
        """`target` for an encoder that has read earlier steps, and its memory after these."""
        extra, memory = self.encoder.observation_factors(
            self.learned.encoder, self.inputs, vector, self.observed, memory
        )
        chain = self.chain if extra is None else self.chain.without_observations()
        return Target(chain, self.named(vector), extra), jnp.zeros((2, chain.shape[1], 0)) if memory is None else memory

    def for_filter(self) -> "Posterior":
        """A filter cannot know that a series has ended."""
        return replace(self, chain=self.chain.without_future())

    def chunk(self, count: int) -> int:
        """How many of `count` draws to work on at once."""
        largest = max(1, min(64, _CHUNK_ELEMENTS // (math.prod(self.chain.shape) * self.chain.shape[-1])))
        return math.ceil(count / math.ceil(count / largest))


class _Given(NamedTuple):
    """What follows from one draw of the globals."""

    target: Target
    conditional: Conditional
    shape: NoiseShape | None


def _own_key(posterior: Posterior, key: Array) -> Array:
    """For what belongs to these series. Other chunks of the data share the draw of the globals, and nothing else."""
    return jax.random.fold_in(key, posterior.first_series)


def _noise(posterior: Posterior, key: Array, sign: Any) -> tuple[Array, Array]:
    """For the coefficients, and for the path."""
    (steps, series, size), count = posterior.chain.shape, posterior.chain.coefficients
    noise = sign * jax.random.normal(_own_key(posterior, key), (series, count + steps * size))
    return noise[:, :count], noise[:, count:].reshape(series, steps, size).swapaxes(0, 1)


@jax.jit
def _draw_globals(posterior: Posterior, key: Array, sign: Any) -> tuple[Target, Array, tuple[Array, Array]]:
    """The path's target, the globals' log density, and the rest of the noise."""
    vector, log_density = posterior.centre, jnp.zeros(())
    if (globals_ := posterior.learned.globals_) is not None:
        vector, log_density = globals_.draw(sign * jax.random.normal(key, vector.shape))
    return posterior.target(vector), log_density, _noise(posterior, key, sign)


@jax.jit
def _draw_coefficients(posterior: Posterior, target: Target, start: Start, noise: Array) -> tuple[Target, Array]:
    assert start.coefficients is not None and start.scores is not None
    shaped, log_slope = posterior.encoder.coefficient_shape(posterior.learned.encoder, start.scores).apply(
        noise, 0 * noise
    )
    log_density = -0.5 * noise**2 - HALF_LOG_TWO_PI - log_slope - log_diagonal(start.coefficients.root)
    return with_coefficients(target, start.coefficients.at(shaped)), posterior.chain.scale * log_density.sum()


def _given_globals(posterior: Posterior, target: Target, reference: Reference) -> _Given:
    conditional = condition(target, reference)
    misfit = conditional.misfit
    shape = None if misfit is None else posterior.encoder.noise_shape(posterior.learned.encoder, misfit)
    return _Given(target, conditional, shape)


def _finish(given: _Given, noise: Array, key: Array) -> tuple[dict[str, Array], Array]:
    path, log_density = draw_path(*given, noise)
    values, correction = given.target.chain.draw(given.target.globals_, path, jax.random.fold_in(key, 1))
    return values, given.target.chain.scale * log_density.sum() - correction


@jax.jit
def _draw_given(posterior: Posterior, target: Target, reference: Reference, noise: Array, key: Array) -> tuple:
    return _finish(_given_globals(posterior, target, reference), noise, _own_key(posterior, key))


def draw(posterior: Posterior, start: Start, key: Array, sign: Any = 1.0) -> tuple[dict[str, Array], Array]:
    """One draw of the latent and deterministic sites, and its log density. `sign=-1` gives its mirror image.

    It is compiled in parts, so that `SVI.init` can reuse the `settle` that the search compiled.
    """
    target, log_density, (for_coefficients, noise) = _draw_globals(posterior, key, sign)
    if start.coefficients is not None:
        if target.globals_:
            start, _ = start.refit(lax.stop_gradient(target), _FOLLOW_GLOBALS)
        target, log_coefficients = _draw_coefficients(posterior, target, start, for_coefficients)
        log_density += log_coefficients
    values, log_path = _draw_given(posterior, target, settle_nearby(target, start.reference), noise, key)
    return values, log_density + log_path


def map_in_chunks(function: Any, inputs: Any, chunk: int) -> Any:
    """`lax.map` with one compiled shape: the last chunk is filled with repeats."""
    count = len(jax.tree.leaves(inputs)[0])
    index = jnp.arange(math.ceil(count / chunk) * chunk).reshape(-1, chunk) % count
    results = lax.map(jax.vmap(function), jax.tree.map(lambda x: x[index], inputs))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], results)


@partial(jax.jit, static_argnums=(3, 4))
def _draw_many(posterior: Posterior, start: Start, key: Array, count: int, mirrored: bool) -> dict[str, Array]:
    index = jnp.arange(count)
    keys = jax.random.split(key, count)[index // 2 if mirrored else index]
    signs = jnp.where(mirrored & (index % 2 == 1), -1.0, 1.0)
    shared = None
    if posterior.learned.globals_ is None and start.coefficients is None:
        target = posterior.target(posterior.centre)
        shared = _given_globals(posterior, target, settle_nearby(target, start.reference))

    def one(key_and_sign: tuple[Array, Array]) -> dict[str, Array]:
        key, sign = key_and_sign
        if shared is None:
            return draw(posterior, start, key, sign)[0]
        return _finish(shared, _noise(posterior, key, sign)[1], _own_key(posterior, key))[0]

    return map_in_chunks(one, (keys, signs), posterior.chunk(count))


@jit_once
def _count_nans(draws: dict[str, Array]) -> dict[str, Array]:
    return {name: jnp.isnan(x).any(range(1, x.ndim)).sum() for name, x in draws.items()}


def _require_numbers(counts: dict[str, Array]) -> None:
    for name, count in counts.items():
        if count:
            raise InferenceError(
                f"{count} draws of site '{name}' are NaN: the model is unstable at some plausible values of its "
                "globals. Rule those out with tighter priors, or use float64 with `numpyro.enable_x64()`."
            )


def finite_draws(
    posterior: Posterior, start: Start, key: Array, count: int, *, mirrored: bool = False
) -> dict[str, Array]:
    """Independent draws, or pairs of mirror images, which pin a median down far better."""
    draws = _draw_many(posterior, start, key, count, mirrored)
    latent = [name for name, term in posterior.chain.terms.items() if term.family.is_latent and name in draws]
    require(_require_numbers, _count_nans({name: draws[name] for name in latent}))
    return draws
