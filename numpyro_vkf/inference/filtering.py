"""The guide's filter: the Gaussian filter given the globals, mixed over fixed draws of them."""

import zlib
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_vkf.gaussian.filter import Belief
from numpyro_vkf.gaussian.linalg import matmul
from numpyro_vkf.gaussian.mixture import Mixture
from numpyro_vkf.gaussian.points import normal_points, sobol_points
from numpyro_vkf.inference.likelihood import step_objectives
from numpyro_vkf.inference.marginals import site_mixtures
from numpyro_vkf.inference.posterior import Posterior
from numpyro_vkf.inference.sweeps import Handover, resume_filter, run_filter

_GLOBAL_DRAWS = 64
_POINTS = 1024  # over all draws, for a site that is not affine in the pair


class FilterState(NamedTuple):
    """All that `update` needs of the past. Axis 0 runs over the draws of the globals, except in `signature`."""

    globals_: Array  # (draws, p), unconstrained
    pair: Array  # (draws, series, d): the state after the last step, and that step's latent values
    remainder: Array  # (draws, series, n): what rounding left out of that state's mean
    root: Array  # (draws, series, n, n), of its covariance
    memory: Array  # the encoder's
    signature: Array  # checksums of the pair's layout and of the params


class Filtered(NamedTuple):
    """What is known at each step from the observations up to and including it. It is a pytree of arrays.

    Time is axis 0 of every array, except in `state`.

    Attributes:
        mean, sd: By site, in the site's own units: each path site, and each deterministic site that follows from
            one step's state.
        quantiles: By site and then by level. The guide's `filter_quantiles` sets the levels.
        log_predictive: log p(y[t] | y[:t]), of shape (time, *series).
        pair_mean, pair_covariance: The Gaussian over (previous state, the step's latent values), unconstrained, of
            shapes (time, *series, d) and (time, *series, d, d). The state is the per-series sites and then the
            carry. Sites are in the order of their names.
        state: What `update` continues from. Its size does not depend on the number of steps.

    Example::

        now = guide.filter(params, x, y)
        now.mean["z"][-1], now.quantiles["z"][0.95][-1], now.log_predictive.sum()
    """

    mean: dict[str, Array]
    sd: dict[str, Array]
    quantiles: dict[str, dict[float, Array]]
    log_predictive: Array
    pair_mean: Array
    pair_covariance: Array
    state: FilterState


class Report(NamedTuple):
    """What a `Filtered` covers."""

    rows: range  # those with observations
    series_shape: tuple[int, ...]
    levels: tuple[float, ...]


class Strain(NamedTuple):
    """What tells whether a filter can be trusted."""

    change: Array  # the most that any step still asked to move, in posterior sds; NaN if a result is not finite
    rounding: dict[str, Array]
    surprise: Any = 0.0  # of the smoother's path under the filter, in the worst series: about 1 at most


def signature(posterior: Posterior) -> Array:
    """Tells whether a state was left by this model and these params."""
    numbers = [jnp.asarray(leaf, jnp.float32).ravel() for leaf in jax.tree.leaves(posterior.learned)]
    checksum = sum(lax.bitcast_convert_type(x, jnp.uint32).sum(dtype=jnp.uint32) for x in numbers)
    return jnp.array([np.uint32(zlib.crc32(posterior.chain.slot_names.encode())), checksum], jnp.uint32)


def _draws_of_globals(posterior: Posterior) -> Array:
    if (globals_ := posterior.learned.globals_) is None:
        return jnp.zeros((1, 0))
    size = len(globals_.loc)
    points = normal_points(max(_GLOBAL_DRAWS, 2 ** (2 * size - 1).bit_length()), size)
    return globals_.loc + jax.vmap(globals_.deviation)(jnp.asarray(points, float))


def _given_globals(posterior: Posterior, vector: Array, noise: Array, state: FilterState | None) -> tuple[Any, Array]:
    target, memory = posterior.resumed_target(vector, None if state is None else state.memory)
    if state is None:
        sweeps = run_filter(target, target.chain.prior_path(target.globals_))
    else:
        sweeps = resume_filter(target, Handover(state.pair, Belief(state.remainder, state.root)))
    pairs, (pair, (remainder, root)) = sweeps.pairs, sweeps.handover
    results = (
        site_mixtures(target, pairs, noise),
        step_objectives(posterior.chain, target, pairs),
        pairs.mean,
        (sweeps.change, sweeps.rounding),
        FilterState(vector, pair, remainder, root, memory, jnp.zeros(0)),
    )
    return results, matmul(pairs.root, pairs.root.mT)


@partial(jax.jit, static_argnums=2)
def filter_chain(
    posterior: Posterior, state: FilterState | None, report: Report, smoothed: Array | None = None
) -> tuple[Filtered, Strain]:
    """Filter from the model's own start, or on from `state`. `smoothed` is a path to hold the filter against."""
    chain, rows = posterior.chain, slice(report.rows.start, report.rows.stop)
    state = jax.tree.map(lambda x: x.astype(float) if x.dtype.kind == "f" else x, state)  # float32 may go on in float64
    vectors = _draws_of_globals(posterior) if state is None else state.globals_
    count, size = len(vectors), chain.shape[-1]
    half = sobol_points(max(_POINTS // 2, count), size).reshape(count, -1, size)
    noise = jnp.asarray(np.concatenate([half, -half], 1), float)
    inputs = vectors, noise, None if state is None else state._replace(signature=jnp.zeros((count, 0)))

    def add_chunk(covariance: Array, chunk: tuple) -> tuple[Array, Any]:
        results, covariances = jax.vmap(partial(_given_globals, posterior))(*chunk)
        return covariance + covariances.sum(0) / count, results

    chunks = count >> (posterior.chunk(count).bit_length() - 1)
    inputs = jax.tree.map(lambda x: x.reshape(chunks, count // chunks, *x.shape[1:]), inputs)
    covariance, results = lax.scan(add_chunk, jnp.zeros((*chain.shape, size)), inputs)
    sites, objectives, means, strain, state = jax.tree.map(lambda x: x.reshape(count, *x.shape[2:]), results)
    sites = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), sites)

    def by_series(x: Array) -> Array:
        return x.reshape(len(x), *report.series_shape, *x.shape[2:])

    pair_mean, used = Mixture(means, None).mean, np.flatnonzero(chain.used_slots())
    apart = jnp.moveaxis(means - pair_mean, 0, -1)
    covariance += matmul(apart, apart.mT) / count
    objectives = objectives[:, rows].at[:, 0].add(objectives[:, : rows.start].sum(1))
    filtered = Filtered(
        mean={name: site.mean for name, site in sites.items()},
        sd={name: site.sd for name, site in sites.items()},
        quantiles={name: site.quantiles(report.levels) for name, site in sites.items()},
        log_predictive=by_series(jax.nn.logsumexp(objectives, 0) - np.log(count)),
        pair_mean=by_series(pair_mean[rows, :, used]),
        pair_covariance=by_series(covariance[rows, :, used[:, None], used]),
        state=state._replace(signature=signature(posterior)),
    )
    is_finite = jnp.isfinite(filtered.log_predictive).all() & jnp.isfinite(filtered.pair_mean).all()
    change, rounding = jax.tree.map(lambda x: x.mean(0), strain)
    strain = Strain(jnp.where(is_finite, change.max(), jnp.nan), rounding)
    if smoothed is not None:
        variance = jnp.diagonal(covariance, axis1=-2, axis2=-1)
        squared = jnp.where(variance > 0, (smoothed - pair_mean) ** 2 / variance, 0.0)
        strain = strain._replace(surprise=squared.clip(max=100).mean(0).max())  # one jump alone is no sign
    return filtered, strain
