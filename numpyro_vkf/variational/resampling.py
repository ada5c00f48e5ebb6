"""Sampling importance resampling of the path: each block of time keeps the noise of one path among several.

The KL divergence of the encoder's proposal varies with the globals, so the ELBO would pull them to where it is small.
Keeping one of K paths by its weight makes the ELBO the importance-weighted bound (Burda, Grosse and Salakhutdinov,
2016), and most of that pull goes. One weight for a long series would be degenerate, so its blocks choose apart.

However a block chooses, the weight stays unbiased if log q gains the log of K times the chance of that choice. The
gradient in the globals is that of the kept path alone, which on average is the bound's own.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_vkf.runtime.compiling import jit_once
from numpyro_vkf.runtime.loops import map_in_chunks
from numpyro_vkf.variational.family import Draw, ResamplingPlan, Variational, own_key, path_noise, path_of
from numpyro_vkf.variational.path import DrawnPath
from numpyro_vkf.variational.weighting import incremental_log_weights, series_log_weights

ROUND = 8  # paths that are weighed at a time
SHORTEST_BLOCK, _SEGMENT = 32, 4  # steps. A block is made of whole segments.
_TAIL, _TAIL_STRETCH = 2.25, 2.0  # where defensive noise leaves the normal, and how much further it reaches from there


class Resampled(NamedTuple):
    draw: Draw
    log_share: Any  # (series,): the log of its path's weight over the mean weight, summed over the blocks


class _Choice(NamedTuple):
    """The best so far in each block, by the Gumbel-max trick. The first three are (blocks, series)."""

    score: Array
    log_weight: Array
    log_total: Array
    noise: Array  # (steps, series, d)


def _summed_in_runs(cells: Array, length: int) -> Array:
    """(paths, steps, series) -> (paths, ⌈steps / length⌉, series)."""
    cells = jnp.pad(cells, ((0, 0), (0, -cells.shape[1] % length), (0, 0)))
    return cells.reshape(len(cells), -1, length, cells.shape[2]).sum(2)


def weigh_round(q: Variational, draw: Draw, noises: Array, length: int, is_first: Any) -> Array:
    """(paths, ⌈steps / length⌉, series): the log weights of runs of steps, with a path that is lost far below."""

    def weigh(noise: Array) -> Array:
        return incremental_log_weights(q, draw.with_path(noise), is_first)

    runs = _summed_in_runs(map_in_chunks(weigh, noises, q.chunk(len(noises))), length)
    return jnp.where(jnp.isfinite(runs), runs, -1e6)


def random_round(q: Variational, key: Array, paths: int, extra: int) -> tuple[Array, Array]:
    """The noise of so many paths, and (extra, series) more normals. Each call of a sampler is slow to compile."""
    steps, series, size = q.ssm.shape
    each = size + (steps - 1) * (size - q.ssm.state_dim)
    normals = lax.optimization_barrier(jax.random.normal(key, (series, paths * each + extra)))
    noises = jax.vmap(lambda x: path_noise(q, x), 1)(normals[:, : paths * each].reshape(series, paths, each))
    return noises, normals[:, paths * each :].T


def _defensive(q: Variational, normals: Array) -> tuple[Array, Array]:
    """Noise with longer tails, and for each segment the log of the normal density over its own.

    Under heavy tails a break or an outlier may belong at another step than the Gaussian's. Only a far draw finds that.
    """
    if not q.ssm.has_heavy_tails:
        return normals, _summed_in_runs(0 * normals[..., 0], _SEGMENT)
    excess = normals - normals.clip(-_TAIL, _TAIL)
    noises = normals + (_TAIL_STRETCH - 1) * excess
    log_ratios = 0.5 * (normals**2 - noises**2) + math.log(_TAIL_STRETCH) * (excess != 0)
    return noises, _summed_in_runs(log_ratios.sum(-1), _SEGMENT)


def _choose(choice: _Choice, blocks: Array, segments: Array, noises: Array, gumbels: Array) -> _Choice:
    """`choice`, once it has seen one more round of paths.

    `segments` (2, paths, segments, series) are their log weights and the log ratios of `_defensive`. `blocks` says
    which block each segment belongs to.
    """
    series = jnp.arange(blocks.shape[1])
    log_weights, log_ratios = jnp.zeros((2, *gumbels.shape)).at[..., blocks, series].add(segments)
    scores = log_weights + log_ratios + gumbels
    winner, is_better = scores.argmax(0), scores.max(0) > choice.score
    by_step = jnp.repeat(jnp.where(is_better, winner, -1)[blocks, series], _SEGMENT, 0)[: noises.shape[1], :, None]
    return _Choice(
        jnp.maximum(choice.score, scores.max(0)),
        jnp.where(is_better, jnp.take_along_axis(log_weights, winner[None], 0)[0], choice.log_weight),
        jnp.logaddexp(choice.log_total, jax.nn.logsumexp(log_weights + log_ratios, 0)),
        jnp.where(by_step < 0, choice.noise, jnp.take_along_axis(noises, by_step[None].clip(0), 0)[0]),
    )


def _resampled_noise(q: Variational, plan: ResamplingPlan, draw: Draw, key: Array) -> tuple[Array, Array]:
    """The noise that is kept, and its log share."""
    (steps, series, _), segments = q.ssm.shape, math.ceil(q.ssm.shape[0] / _SEGMENT)
    nothing = jnp.full((steps // SHORTEST_BLOCK + 2, series), -jnp.inf, float)
    # Resampling does least where two blocks meet, so those places move from draw to draw, by noise that is not kept.
    phase = jnp.abs(10 * draw.noise.path[0, :, 0]) % 1 * (plan.blocks > 1)
    live = segments if q.ssm.live is None else -(-q.ssm.live.sum(0) // _SEGMENT)  # padding joins the last block
    blocks = (jnp.minimum(jnp.arange(segments)[:, None], live - 1) / live * plan.blocks + phase).astype(int)
    is_first = jnp.diff(jnp.repeat(blocks, _SEGMENT, 0)[:steps], axis=0, prepend=0) > 0

    def run_round(index: Array, choice: _Choice) -> _Choice:
        half, normals = random_round(q, jax.random.fold_in(key, index), ROUND // 2, 2 * ROUND * len(nothing))
        noises, log_ratios = _defensive(q, jnp.concatenate([half, -half]))
        gumbels = -jnp.log(0.5 * jnp.sum(normals.reshape(2, ROUND, *nothing.shape) ** 2, 0))
        new = _choose(
            choice, blocks, jnp.stack([weigh_round(q, draw, noises, _SEGMENT, is_first), log_ratios]), noises, gumbels
        )
        is_wanted = index < plan.rounds
        return jax.tree.map(jnp.where, _Choice(is_wanted, is_wanted, is_wanted, is_wanted[:, None]), new, choice)

    choice = lax.fori_loop(0, plan.rounds.max(), run_round, _Choice(nothing, nothing, nothing, draw.noise.path))
    log_shares = choice.log_weight - choice.log_total + jnp.log(ROUND * plan.rounds)
    return choice.noise, jnp.where(plan.rounds > 0, log_shares.sum(0), 0.0)


def resample(q: Variational, draw: Draw, key: Array) -> Resampled:
    """The draw with the path that each series keeps."""
    if q.plan is None:
        return Resampled(draw, 0.0)
    key = jax.random.fold_in(key, 2**30 + q.first_series)
    noise, log_share = _resampled_noise(*lax.stop_gradient((q, q.plan, draw)), key)
    if (shape := draw.series.shape) is not None:
        draw = draw._replace(series=draw.series._replace(shape=shape._replace(is_resampled=q.plan.rounds > 0)))
    return Resampled(draw.with_path(noise), log_share)


def resampled_log_weights(q: Variational, draw: Draw, key: Array) -> tuple[Array, Array]:
    """As `series_log_weights`, for the path that `resample` keeps."""
    draw, log_share = resample(q, draw, key)
    log_weights, path = series_log_weights(q, draw)
    return log_weights - log_share, path


def sites_of(q: Variational, resampled: Resampled, drawn: DrawnPath, key: Array) -> tuple[dict[str, Array], Array]:
    """The latent and deterministic sites, and log q of the former. Sites that follow their prior use `key`."""
    (draw, log_share), (path, log_density, _) = resampled, drawn
    values, correction = q.ssm.site_values(draw.target(q).globals_, path, jax.random.fold_in(own_key(q, key), 1))
    return values, draw.shared.log_density + q.ssm.scale * (log_density.sum() + jnp.sum(log_share)) - correction


@jit_once
def resampled_sites(q: Variational, draw: Draw, key: Array) -> tuple[dict[str, Array], Array]:
    """`sites_of` the path that `resample` keeps."""
    resampled = resample(q, draw, key)
    return sites_of(q, resampled, path_of(q, resampled.draw), key)
