"""The guide's filter: a bank of Gaussian filters, mixed."""

import zlib
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_vkf.chain import Chain, Globals
from numpyro_vkf.compiling import jit_for
from numpyro_vkf.gaussian.mixture import Mixture
from numpyro_vkf.gaussian.points import sobol_points
from numpyro_vkf.inference.bank import Bank, Beliefs, coarseness, new_bank, run_group, shared_guess
from numpyro_vkf.inference.posterior import Posterior

_POINTS = 1024  # over all draws, for a site that is not affine in the pair


class FilterState(NamedTuple):
    """All that `update` needs of the past."""

    bank: Bank
    beliefs: Beliefs
    steps: Array  # so far
    signature: Array  # checksums of the pair's layout and of the params

    def typical(self, posterior: Posterior) -> tuple[Globals, Array]:
        """One filter's globals and coefficients, and its last pair (series, d)."""
        coefficients = posterior.chain.named_coefficients(self.bank.coefficients[0, 0])
        return posterior.named(self.bank.globals_[0]) | coefficients, self.beliefs.pair[0, 0]


class Filtered(NamedTuple):
    """What is known at each step from the observations up to and including it. It is a pytree of arrays.

    Time is axis 0 of every array, except in `state`.

    Attributes:
        mean, sd: By site, in the site's own units: each path site, and each deterministic site that follows from
            one step's state.
        quantiles: By site and then by level. The guide's `filter_quantiles` sets the levels.
        log_predictive: log p(y[t] | y[:t]), of shape (time, *series).
        pair_mean, pair_covariance: The Gaussian over (previous state, the step's latent values), unconstrained, of
            shapes (time, *series, d) and (time, *series, d, d). The state is the per-series shifts and then the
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
    coarseness: Array  # of the bank's grid over the coefficients
    surprise: Any = 0.0  # of the smoother's path under the filter, in the worst series: about 1 at most


def signature(posterior: Posterior) -> Array:
    """Tells whether a state was left by this model and these params."""
    numbers = [jnp.asarray(leaf, jnp.float32).ravel() for leaf in jax.tree.leaves(posterior.learned)]
    checksum = sum(lax.bitcast_convert_type(x, jnp.uint32).sum(dtype=jnp.uint32) for x in numbers)
    return jnp.array([np.uint32(zlib.crc32(posterior.chain.slot_names.encode())), checksum], jnp.uint32)


@jit_for(2000, static_argnums=[2])
def filter_chain(
    posterior: Posterior, state: FilterState | None, report: Report, smoothed: Array | None = None
) -> tuple[Filtered, Strain]:
    """Filter from the model's own start, or on from `state`. `smoothed` is a path to hold the filter against."""
    chain, rows = posterior.chain, slice(report.rows.start, report.rows.stop)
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
        return x.reshape(len(x), *report.series_shape, *x.shape[2:])

    def without_padding(x: Array, rank: int) -> Array:
        return x if chain.used_slots().all() else x[..., *np.ix_(*[chain.used_slots()] * rank)]

    pairs = Mixture(groups.pair_mean, None)
    pair_mean, covariance = pairs.mean, pairs.covariance(covariance)
    before = groups.log_predictive[:, : rows.start].sum(1, keepdims=True)
    log_predictive = groups.log_predictive[:, rows] + jnp.where(np.arange(len(report.rows))[:, None] == 0, before, 0.0)
    if count > 1:
        log_predictive = jax.nn.logsumexp(log_predictive, 0, keepdims=True) - np.log(count)
    steps = len(report.rows) + (jnp.int32(0) if state is None else state.steps)
    filtered = Filtered(
        mean={name: site.mean for name, site in sites.items()},
        sd={name: site.sd for name, site in sites.items()},
        quantiles={name: site.quantiles(report.levels) for name, site in sites.items()},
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


def series_axes(filtered: Filtered, chain: Chain) -> Any:
    """For each array of `filtered`, the axis that runs over the first plate of series."""
    blocks = {name: block.axes for name, block, _ in chain.step_sites if name in filtered.mean}
    axes = {name: series[0] + (series[0] < (time or 0)) for name, (time, _, series) in blocks.items()}
    quantiles = {name: dict.fromkeys(filtered.quantiles[name], axis) for name, axis in axes.items()}
    state: Any = FilterState(Bank(None, 2, 2), Beliefs(2, 2, 2, 2), None, None)  # type: ignore[arg-type]
    return Filtered(axes, axes, quantiles, 1, 1, 1, state)  # type: ignore[arg-type]
