"""The guide's filter: the Gaussian filter given the globals, mixed over fixed draws of them."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_vkf.eager import require
from numpyro_vkf.errors import InferenceError
from numpyro_vkf.gaussian.linalg import matmul, matvec
from numpyro_vkf.gaussian.points import normal_points
from numpyro_vkf.inference.expansion import Target
from numpyro_vkf.inference.likelihood import expected_log_likelihood
from numpyro_vkf.inference.posterior import Posterior, map_in_chunks
from numpyro_vkf.inference.sweeps import run_filter

_GLOBAL_DRAWS = 64
_LARGEST_CHANGE = 0.1  # RMS over a series, in posterior sds


class Filtered(NamedTuple):
    """What is known at each step from the observations up to and including it. Time is axis 0 of every array.

    `mean` and `sd` hold each path site, and each deterministic site that follows from one step's state, in the
    site's own units. `log_predictive` is log p(y[t] | y[:t]), of shape (time, *series).
    """

    mean: dict[str, Array]
    sd: dict[str, Array]
    log_predictive: Array


def _given_globals(posterior: Posterior, vector: Array, rows: range) -> tuple[dict, dict, Array, Array]:
    target = posterior.target(vector)
    chain, globals_ = target.chain, target.globals_
    (mean, root, log_normaliser), _, _, change = run_filter(target, chain.prior_path(globals_))
    size = mean.shape[-1]
    points = jnp.asarray(normal_points(max(32, 2 * size), size), mean.dtype)
    centre = chain.step_values(globals_, mean)

    def add(sums: tuple, point: Array) -> tuple[tuple, None]:
        gaps = jax.tree.map(jnp.subtract, chain.step_values(globals_, mean + matvec(root, point)), centre)
        return jax.tree.map(
            lambda total, x: total + x / len(points), sums, (gaps, jax.tree.map(jnp.square, gaps))
        ), None

    (shift, square), _ = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, (centre, centre)), points)
    variance = jax.tree.map(lambda first, second: jnp.maximum(second - first**2, 0), shift, square)
    if target.extra is not None:  # the encoder's factors are not normalised: score its belief by the likelihood
        log_normaliser += expected_log_likelihood(Target(posterior.chain, globals_), mean, root)
        log_normaliser -= target.extra.around(mean).level - 0.5 * jnp.sum(
            matmul(target.extra.rows, root) ** 2, (-2, -1)
        )
    log_predictive = log_normaliser[rows.start : rows.stop].at[0].add(log_normaliser[: rows.start].sum(0))
    return jax.tree.map(jnp.add, centre, shift), variance, log_predictive, jnp.sqrt(jnp.mean(change**2, 0)).max()


@partial(jax.jit, static_argnums=1)
def _mixture(posterior: Posterior, rows: range) -> tuple[Filtered, Array]:
    vectors, globals_ = posterior.centre[None], posterior.learned.globals_
    if globals_ is not None:
        points = jnp.asarray(normal_points(max(_GLOBAL_DRAWS, 2 * len(globals_.loc)), len(globals_.loc)), float)
        vectors = globals_.loc + jax.vmap(globals_.deviation)(points)
    means, variances, log_predictive, change = map_in_chunks(
        lambda vector: _given_globals(posterior, vector, rows), vectors, posterior.chunk(len(vectors))
    )
    filtered = Filtered(
        mean={name: mean.mean(0) for name, mean in means.items()},
        sd={name: jnp.sqrt(variances[name].mean(0) + mean.var(0)) for name, mean in means.items()},
        log_predictive=jax.nn.logsumexp(log_predictive, 0) - jnp.log(len(vectors)),
    )
    return filtered, change.mean()


def _require_convergence(change: Array) -> None:
    if not change < _LARGEST_CHANGE:
        raise InferenceError(
            "The filter did not settle: at some steps the posterior is far from any Gaussian, or the model gives "
            "NaN. Check the data for gross outliers, and tighten the prior on the initial state."
        )


def filter_chain(posterior: Posterior, observed_rows: range) -> Filtered:
    filtered, change = _mixture(posterior, observed_rows)
    require(_require_convergence, change)
    return filtered
