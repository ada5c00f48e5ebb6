"""A path's importance weight, and the choice of one path among several by that weight.

The encoder sees how far each density is from quadratic in its linear predictors, but not how those predictors bend. If
they do, the path's KL divergence varies with the globals, and the ELBO would pull the globals to where it is small.
Keeping one of K paths, with the mean weight in its place, is sampling importance resampling. The ELBO then becomes the
importance-weighted bound (Burda, Grosse and Salakhutdinov, 2016), and most of that pull goes.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_vkf.runtime.compiling import jit_once
from numpyro_vkf.runtime.loops import map_in_chunks
from numpyro_vkf.solvers.linalg import largest
from numpyro_vkf.variational.family import Draw, Variational, own_key, path_of

_FEWEST_PATHS, _MOST_PATHS = 16, 128
_NUMBERS = 2**15  # in all the paths of a draw, between those limits
_LARGEST_SPACING = 0.5  # of floats, in sds of a step


class Resampled(NamedTuple):
    draw: Draw
    log_share: Any  # (series,): the log of its path's weight over the mean weight


def count_paths(q: Variational) -> int:
    """For each draw. Under a nonlinear transition each path would take a solve of its own, so there is only one."""
    ssm = q.ssm
    is_needed = ssm.is_curved or (ssm.is_dense and not ssm.is_linear_gaussian)  # there a path is nearly free
    affordable = min(max(_NUMBERS // math.prod(ssm.shape), _FEWEST_PATHS), _MOST_PATHS)
    return affordable if is_needed and ssm.has_affine_transition and q.inputs is None else 1


@jax.jit
def series_log_weights(q: Variational, draw: Draw) -> tuple[Array, Array]:
    """Each series' log weight at the draw's path, and that path.

    As a noise scale nears zero, rounding erases the path's steps, and with them their cost: a false mode of great
    weight. So affine terms are measured from the linearisation point. The weight is NaN where even that fails.
    """
    path, log_density, move = path_of(q, draw)
    (ssm, globals_, _), conditional = draw.target(q), draw.series.conditional
    at, cells = ssm.evaluate(globals_, path), ssm.series_log_density(globals_)
    origin, change = jax.jvp(lambda path: ssm.evaluate(globals_, path).predictors, (conditional.origin,), (move,))
    is_measured = {name: term.is_affine and ssm.has_affine_transition for name, term in ssm.terms.items()}
    for name, term in ssm.terms.items():
        predictors = origin[name] + change[name] if is_measured[name] else at.predictors[name]
        cells += term.placement.total(term.family.log_density(at.densities[name], predictors))
    rounded = move if all(is_measured[name] for name, t in ssm.terms.items() if t.family.is_latent) else path
    spacing = jnp.finfo(path.dtype).eps * rounded * jnp.exp(-conditional.gaussian.log_scales())
    is_sound = largest(jnp.mean((spacing * ssm.latent_components()) ** 2, 0)) < _LARGEST_SPACING**2
    if not ssm.has_affine_transition:  # the search for the path's states may have given up
        states = path[1:, :, : ssm.state_dim]
        defect = jnp.abs(at.next_state[:-1] - states) - 1e-3 * (jnp.abs(states) + jnp.abs(states).mean(0))
        is_sound &= largest(defect.max(0)) <= 0
    log_joint = cells.sum(0) + ssm.pathless_log_evidence(globals_)
    return jnp.where(is_sound, log_joint - log_density, jnp.nan), path


def resample(q: Variational, draw: Draw, key: Array, sign: Any = 1.0) -> Resampled:
    """Each series keeps one of several paths. `key` and `sign` are as `standard_noise` takes them."""
    if (count := count_paths(q)) == 1:
        return Resampled(draw, 0.0)
    key, choice_key = jax.random.split(own_key(q, jax.random.fold_in(key, 2**21)))
    steps, series, size = q.ssm.shape

    def with_paths(numbers: Array) -> Draw:
        """Each series has its own numbered paths, so that those which are kept can be made again."""
        keys = jax.vmap(jax.random.fold_in)(jax.random.split(key, series), jnp.broadcast_to(numbers, series))
        noise = jax.vmap(lambda key: jax.random.normal(key, (steps, size)), out_axes=1)(keys)
        return draw.with_path(lax.optimization_barrier(sign * noise))

    def weigh(number: Array) -> Array:
        return series_log_weights(q, with_paths(number))[0]

    chunk = q.chunk(count)  # where they do not all fit at once, a gradient must not keep them all either
    log_weights = map_in_chunks(weigh if chunk == count else jax.checkpoint(weigh), jnp.arange(count), chunk)
    log_shares = jax.nn.log_softmax(jnp.where(jnp.isfinite(log_weights), log_weights, -1e30), 0) + math.log(count)
    chosen = jax.random.categorical(choice_key, log_shares, 0)
    return Resampled(with_paths(chosen), jnp.take_along_axis(log_shares, chosen[None], 0)[0])


def resampled_log_weights(q: Variational, draw: Draw, key: Array) -> tuple[Array, Array]:
    """As `series_log_weights`, for the path that `resample` keeps."""
    draw, log_share = resample(q, draw, key)
    log_weights, path = series_log_weights(q, draw)
    return log_weights - log_share, path


@jit_once
def sites_of(q: Variational, draw: Draw, key: Array, sign: Any = 1.0) -> tuple[dict[str, Array], Array]:
    """The latent and deterministic sites, and log q of the former. Sites that follow their prior use `key`."""
    draw, log_share = resample(q, draw, key, sign)
    path, log_density, _ = path_of(q, draw)
    values, correction = q.ssm.site_values(draw.target(q).globals_, path, jax.random.fold_in(own_key(q, key), 1))
    return values, draw.shared.log_density + q.ssm.scale * jnp.sum(log_density + log_share) - correction
