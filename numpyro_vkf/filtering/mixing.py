"""Runs the bank of filters, and mixes their results."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_vkf.compiling import jit_for
from numpyro_vkf.filtering.bank import coarseness, new_bank, run_group, shared_guess
from numpyro_vkf.filtering.results import Filtered, FilterState, signature
from numpyro_vkf.filtering.strain import Strain
from numpyro_vkf.gaussian.mixture import Mixture
from numpyro_vkf.gaussian.points import sobol_points
from numpyro_vkf.inference.posterior import Posterior

_POINTS = 1024  # over all draws, for a site that is not affine in the pair


class Extent(NamedTuple):
    """What a `Filtered` covers."""

    rows: range  # those with observations
    series_shape: tuple[int, ...]
    levels: tuple[float, ...]


@jit_for(2000, static_argnums=[2])
def filter_chain(
    posterior: Posterior, state: FilterState | None, extent: Extent, smoothed: Array | None = None
) -> tuple[Filtered, Strain]:
    """Filter from the model's own start, or on from `state`. `smoothed` is a path to hold the filter against."""
    chain, rows = posterior.chain, slice(extent.rows.start, extent.rows.stop)
    # A state that was left in float32 may go on in float64.
    bank, beliefs = (new_bank(posterior), None) if state is None else jax.tree.map(lambda x: x.astype(float), state[:2])
    (count, members), size = bank.log_weights.shape[:2], chain.shape[-1]
    half = sobol_points(max(_POINTS // 2, 4 * count * members), size).reshape(count, members, -1, size)
    inputs = bank, beliefs, jnp.asarray(np.concatenate([half, -half], 2), float)
    guess = shared_guess(posterior, bank) if state is None else None

    def add_chunk(covariance: Array, chunk: tuple) -> tuple[Array, Any]:
        groups = jax.vmap(partial(run_group, posterior, guess=guess))(*chunk)
        return covariance + groups.pair_covariance.sum(0) / count, groups._replace(
            pair_covariance=jnp.zeros((at_once, 0))
        )

    at_once = min(count, 1 << (max(1, posterior.chunk(64) // members).bit_length() - 1))
    inputs = jax.tree.map(lambda x: x.reshape(count // at_once, at_once, *x.shape[1:]), inputs)
    if count == at_once:
        covariance, groups = add_chunk(jnp.zeros(()), jax.tree.map(lambda x: x[0], inputs))
    else:
        covariance, groups = lax.scan(add_chunk, jnp.zeros((*chain.shape, size)), inputs)
        groups = jax.tree.map(lambda x: x.reshape(count, *x.shape[2:]), groups)
    sites = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), groups.sites)

    def by_series(x: Array) -> Array:
        return x.reshape(len(x), *extent.series_shape, *x.shape[2:])

    def without_padding(x: Array, rank: int) -> Array:
        return x if chain.used_slots().all() else x[..., *np.ix_(*[chain.used_slots()] * rank)]

    pairs = Mixture(groups.pair_mean, None)
    pair_mean, covariance = pairs.mean, pairs.covariance(covariance)
    before = groups.log_predictive[:, : rows.start].sum(1, keepdims=True)
    log_predictive = groups.log_predictive[:, rows] + jnp.where(np.arange(len(extent.rows))[:, None] == 0, before, 0.0)
    if count > 1:
        log_predictive = jax.nn.logsumexp(log_predictive, 0, keepdims=True) - np.log(count)
    steps = len(extent.rows) + (jnp.int32(0) if state is None else state.steps)
    filtered = Filtered(
        mean={name: site.mean for name, site in sites.items()},
        sd={name: site.sd for name, site in sites.items()},
        quantiles={name: site.quantiles(extent.levels) for name, site in sites.items()},
        log_predictive=by_series(log_predictive[0]),
        pair_mean=by_series(without_padding(pair_mean[rows], 1)),
        pair_covariance=by_series(without_padding(covariance[rows], 2)),
        state=FilterState(
            groups.bank, groups.beliefs, steps, signature(posterior) if state is None else state.signature
        ),
    )
    is_finite = jnp.isfinite(filtered.log_predictive).all() & jnp.isfinite(filtered.pair_mean).all()
    change, rounding = jax.tree.map(lambda x: x.mean(0), (groups.change, groups.rounding))
    strain = Strain(jnp.where(is_finite, change.max(), jnp.nan), rounding, coarseness(groups.bank, steps))
    if smoothed is not None:
        variance = jnp.diagonal(covariance, axis1=-2, axis2=-1)
        squared = jnp.where((variance > 0) & ~jnp.isnan(smoothed), (smoothed - pair_mean) ** 2 / variance, 0.0)
        strain = strain._replace(surprise=squared.clip(max=100).mean(0).max())  # one jump alone is no sign
    return filtered, strain
