"""The Gaussian-sum filter: runs its components, and mixes their results."""

import operator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_vkf.approximation.continuity import find_jumps
from numpyro_vkf.approximation.points import sobol_points
from numpyro_vkf.online.gaussian_sum import (
    Components,
    DrawResults,
    Predictions,
    coarseness,
    filter_given_globals,
    initial_components,
    shared_guess,
)
from numpyro_vkf.online.mixture import Mixture
from numpyro_vkf.online.results import Extent, Filtered, FilterState, next_state
from numpyro_vkf.online.validation import FilterInfo
from numpyro_vkf.runtime.compiling import jit_for
from numpyro_vkf.solvers.linalg import semidefinite_cholesky
from numpyro_vkf.variational.family import Variational, global_directions

_POINTS = 1024  # over all draws, for a site that is not affine in the pair


def _run_all(q: Variational, components: Components, predictions: Predictions | None) -> tuple[DrawResults, Array]:
    """Each draw's results, a chunk of draws at a time. Their pair covariances are large, so only the mean is kept."""
    (count, filters), size = components.log_weights.shape[:2], q.ssm.shape[-1]
    half = sobol_points(max(_POINTS // 2, 4 * count * filters), size).reshape(count, filters, -1, size)
    inputs = components, predictions, jnp.asarray(np.concatenate([half, -half], 2), float)
    guess = shared_guess(q, components) if predictions is None else None
    chunk_size = min(count, 1 << (max(1, q.chunk(64) // filters).bit_length() - 1))

    def add_chunk(covariance: Array, chunk: tuple) -> tuple[Array, Any]:
        results = jax.vmap(partial(filter_given_globals, q, guess=guess))(*chunk)
        covariance += results.pair_covariance.sum(0) / count
        return covariance, results._replace(pair_covariance=jnp.zeros((chunk_size, 0)))

    if count == chunk_size:
        return add_chunk(jnp.zeros(()), inputs)[::-1]
    inputs = jax.tree.map(lambda x: x.reshape(count // chunk_size, chunk_size, *x.shape[1:]), inputs)
    covariance, results = lax.scan(add_chunk, jnp.zeros((*q.ssm.shape, size)), inputs)
    return jax.tree.map(lambda x: x.reshape(count, *x.shape[2:]), results), covariance


@jit_for(2000, static_argnums=[2, 4])
def gaussian_sum_filter(
    q: Variational, state: FilterState | None, extent: Extent, smoothed: Array | None, splits: bool
) -> tuple[Filtered, FilterInfo]:
    """Filter from the model's own start, or on from `state`. `smoothed` is a path to hold the filter against.

    With `splits`, it starts with many Gaussians for each draw of the globals.
    """
    ssm, times = q.ssm, slice(extent.times.start, extent.times.stop)
    # A state that was left in float32 may go on in float64.
    before = jax.tree.map(lambda x: x.astype(float), state[:2]) if state else (initial_components(q, splits), None)
    results, covariance = _run_all(q, *before)
    sites = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), results.sites)
    for name, block, _ in ssm.step_sites if state is not None else ():  # less any idle steps
        idle = len(range(times.start)[block.steps])
        sites[name] = jax.tree.map(operator.itemgetter(np.s_[:, idle:]), sites[name])

    def without_padding(x: Array, rank: int) -> Array:
        return x if ssm.used_components().all() else x[..., *np.ix_(*[ssm.used_components()] * rank)]

    pairs = Mixture(results.pair_mean, None)
    pair_mean, covariance = pairs.mean, pairs.covariance(covariance)
    after = next_state(q, state, extent, results.components, results.predictions)
    filtered = Filtered(
        mean={name: site.mean for name, site in sites.items()},
        sd={name: site.sd for name, site in sites.items()},
        quantiles={name: site.quantiles(extent.levels) for name, site in sites.items()},
        log_predictive=extent.mixed_log_predictive(results.log_predictive),
        pair_mean=extent.by_series(without_padding(pair_mean[times], 1)),
        pair_covariance=extent.by_series(without_padding(covariance[times], 2)),
        state=after,
    )

    is_finite = jnp.isfinite(filtered.log_predictive).all() & jnp.isfinite(filtered.pair_mean).all()
    change, rounding = jax.tree.map(lambda x: x.mean(0), (results.change, results.rounding))
    info = FilterInfo(
        jnp.where(is_finite, change.max(), jnp.nan), rounding, coarseness(results.components, after.steps), {}
    )
    info = info._replace(missed=results.missed.mean(0).max())
    if smoothed is not None:
        variance = jnp.diagonal(covariance, axis1=-2, axis2=-1)
        squared = jnp.where((variance > 0) & ~jnp.isnan(smoothed), (smoothed - pair_mean) ** 2 / variance, 0.0)
        info = info._replace(surprise=squared.clip(max=100).mean(0).max())  # one outlier alone is no sign
    if state is not None and ssm.thresholded:  # new steps may reach a threshold that the history did not
        target = q.target_with(q.centre, None, results.components.nonlinear_params.mean((0, 1)))
        path = pair_mean.at[0].set(pair_mean[1])  # the model reads its linear parameters from time 0
        jumps = find_jumps(target, path, semidefinite_cholesky(covariance).mT, global_directions(q))
        info = info._replace(jumps={name: x._replace(is_flat=jnp.array(False)) for name, x in jumps.items()})
    return filtered, info
