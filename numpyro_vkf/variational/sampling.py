"""Many draws at a time. They come in batches of one shape, so the program that draws them also verifies them."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_vkf.approximation.gaussian import Approximation
from numpyro_vkf.errors import InferenceError
from numpyro_vkf.runtime.compiling import jit_for
from numpyro_vkf.runtime.eager import all_of, is_on_host, require
from numpyro_vkf.runtime.loops import map_in_chunks
from numpyro_vkf.runtime.progress import with_progress
from numpyro_vkf.variational.family import Variational, path_of, sampler, standard_noise
from numpyro_vkf.variational.resampling import resample, sites_of
from numpyro_vkf.variational.weighting import log_weights_of, prior_log_weight

Sites = dict[str, Any]

GROUP = 16  # draws of the globals that share the rest of their noise, so that its errors cancel between their weights
_LARGEST_BATCH = 512
_NUMBERS_ON_DEVICE = 2**26  # in a batch, and in all the draws; more stay on the host


class Seeds(NamedTuple):
    """What each draw is a function of."""

    globals_key: Array
    key: Array  # for all the rest
    sign: Array  # of the noise


class WeightedGlobals(NamedTuple):
    vectors: Any  # (draws, p)
    prior: Any  # (draws,): log p(θ) - log q(θ)
    series: Any  # (draws, series): log p(y, path | θ) - log q(path | θ)


class _Batch(NamedTuple):
    sites: Sites
    weighted: WeightedGlobals | None  # None with no globals
    has_nan: dict[str, Array]  # by latent site


def _runs(q: Variational, approximation: Approximation, seeds: Seeds, job: int, weighs: bool) -> float:
    return job * (0.1 if q.ssm.is_linear_gaussian else 1.0)


@jit_for(_runs)
def _draw_batch(q: Variational, approximation: Approximation, seeds: Seeds, job: int, weighs: bool) -> _Batch:
    """The number of draws in the whole `job` says how much optimisation will pay. Unless it `weighs`, weights are 0."""
    sample = sampler(q, approximation)

    def one(seed: Seeds) -> _Batch:
        resampled = resample(q, sample(standard_noise(q, seed.key, seed.sign, seed.globals_key)), seed.key)
        draw, drawn, weighted = resampled.draw, path_of(q, resampled.draw), None
        sites = sites_of(q, resampled, drawn, seed.key)[0]
        if q.centre.size:
            series = lax.cond(weighs, lambda: log_weights_of(q, draw, drawn), lambda: jnp.zeros(q.ssm.shape[1]))
            weighted = WeightedGlobals(draw.shared.vector, prior_log_weight(q, draw), series - resampled.log_share)
        return _Batch(sites, weighted, {part.name: jnp.isnan(sites[part.name]).any() for part in q.ssm.latents})

    return map_in_chunks(one, seeds, q.chunk(len(seeds.sign)))


@jit_for(1, static_argnums=[1, 2, 3, 4])
def _seeds(key: Array, count: int, size: int, antithetic: bool, group: int) -> Seeds:
    """(batches, size). The last batch is filled with repeats."""
    index = jnp.arange(math.ceil(count / size) * size).reshape(-1, size) % count
    keys, own = jax.random.split(key, count), index // 2 if antithetic else index
    return Seeds(keys[own], keys[own - own % group], jnp.where(antithetic & (index % 2 == 1), -1.0, 1.0))


@jit_for(1)
def _row(seeds: Seeds, index: int) -> Seeds:
    return jax.tree.map(lambda x: x[index], seeds)


def _batch_size(q: Variational, count: int) -> int:
    shapes = q.ssm.program.shapes.values
    numbers = sum(x.size for x in jax.tree.leaves([shapes[name] for name in q.ssm.reported]))
    largest = min(_LARGEST_BATCH, max(1, _NUMBERS_ON_DEVICE // max(numbers, 1)))
    return math.ceil(count / math.ceil(count / largest))


def _batches(q: Variational, approximation: Approximation, seeds: Seeds, job: int, weighs: bool) -> Iterator[_Batch]:
    for index in with_progress(range(len(seeds.sign)), "batch"):
        yield _draw_batch(q, approximation, _row(seeds, index), job, weighs)


def _gathered(batches: Iterator[Any], count: int) -> Any:
    """The first `count` draws of the batches, on the host."""
    whole, done = None, 0
    for batch in map(jax.device_get, batches):
        whole = whole or jax.tree.map(lambda x: np.empty((count, *x.shape[1:]), x.dtype), batch)
        for all_draws, some in zip(jax.tree.leaves(whole), jax.tree.leaves(batch)):
            all_draws[done : done + len(some)] = some[: count - done]
        done += len(jax.tree.leaves(batch)[0])
    return whole


def count_nans(draws: Sites, sample_axes: int = 1) -> dict[str, Any]:
    """How many draws of each site hold NaN. Arrays on the host stay there."""
    return {name: (x != x).any(tuple(range(sample_axes, x.ndim))).sum() for name, x in draws.items()}


def require_numbers(counts: dict[str, Array]) -> None:
    for name, count in counts.items():
        if np.any(count):
            raise InferenceError(
                f"{np.sum(count)} draws of site '{name}' are NaN: the model is unstable at some plausible values of "
                "its globals. Rule those out with tighter priors, or use float64 with `numpyro.enable_x64()`."
            )


def finite_draws(
    q: Variational,
    approximation: Approximation,
    key: Array,
    count: int,
    keep: Callable[[Sites], Sites],
    *,
    antithetic: bool = False,
) -> Sites:
    """What `keep` takes from independent draws, or from antithetic pairs, which pin a median down far better."""
    seeds = _seeds(key, count, _batch_size(q, count), antithetic, 1)
    if len(seeds.sign) == 1:
        draws, _, has_nan = _draw_batch(q, approximation, _row(seeds, 0), count, False)
        draws = keep(draws)
    elif is_on_host((q, approximation, seeds)):
        batches = _batches(q, approximation, seeds, count, False)
        draws, has_nan = _gathered(((keep(jax.device_get(x.sites)), x.has_nan) for x in batches), count)
        if sum(x.size for x in jax.tree.leaves(draws)) <= _NUMBERS_ON_DEVICE:
            with jax.core.eval_context():
                draws = jax.device_put(draws)
    else:  # traced, or sharded
        stacked = lax.map(lambda batch: _draw_batch(q, approximation, batch, count, False), seeds)
        draws, _, has_nan = jax.tree.map(lambda x: x.reshape(seeds.sign.size, *x.shape[2:])[:count], stacked)
        draws = keep(draws)
    require(require_numbers, has_nan)
    return draws


def weighted_globals(q: Variational, approximation: Approximation, key: Array, count: int, job: int) -> WeightedGlobals:
    """`count` draws in groups of `GROUP`, by the compiled program that a `job` of so many draws uses."""
    seeds = _seeds(key, count, _batch_size(q, job), False, GROUP)
    batches = _batches(q, approximation, seeds, job, True)
    return _gathered((jax.tree.map(all_of, batch.weighted) for batch in batches), count)
