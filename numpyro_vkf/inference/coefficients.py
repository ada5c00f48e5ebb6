"""The posterior of the per-series sites that act as scales or coefficients, with the path integrated out.

Carried as constant state, a scale would collapse to zero. Instead each series gets the best Gaussian over these sites,
from its marginal likelihood at a few points. The path is then drawn given them.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_vkf.chain import Globals, is_linear_gaussian
from numpyro_vkf.compiling import jit_for, jit_once
from numpyro_vkf.gaussian.fitting import Gaussians, fit_gaussians
from numpyro_vkf.gaussian.linalg import squared_norm, vecmat
from numpyro_vkf.gaussian.smoother import smooth
from numpyro_vkf.inference.expansion import Target, expand
from numpyro_vkf.inference.newton import Effort, Reference, settle

_SCORE_NODES = (-2.5, 0.0, 2.5)  # in sds


class Fit(NamedTuple):
    coefficients: Gaussians  # unconstrained
    references: Reference  # the path's posterior at each of the points, which are on axis 0
    log_evidence: Array  # (series,): the ELBO of the coefficients and the path, less a constant
    slope: Globals  # of its sum, in the globals


def with_coefficients(target: Target, values: Array) -> Target:
    return target._replace(globals_=target.globals_ | target.chain.named_coefficients(values))


@jit_once
def at_every_point(coefficients: Gaussians, reference: Reference) -> Reference:
    return jax.tree.map(lambda x: jnp.stack([x] * 2 * coefficients.mean.shape[-1]), reference)


@jit_once
def between_points(references: Reference) -> Reference:
    """A start for the path's posterior at the mean."""
    return jax.tree.map(lambda x: x.mean(0), references)


@jit_once
def fit_prior(target: Target) -> Gaussians:
    """The best Gaussian for each series' prior."""

    def log_prior(values: Array) -> tuple[Array, Array]:
        each = target.chain.series_log_density(with_coefficients(target, values).globals_)[0]
        return each.sum(), each

    def measure(points: Array, _: None) -> tuple[Array, Array, None]:
        scores, log_densities = jax.vmap(jax.grad(log_prior, has_aux=True))(points)
        return log_densities, scores, None

    centre = target.chain.prior_coefficients(target.globals_)
    start = Gaussians(centre, 0.3 * jnp.eye(centre.shape[-1]) * jnp.ones_like(centre)[..., None], centre[:, 0])
    return fit_gaussians(measure, start, jnp.ones_like(centre), None, 40, 0.01)[0]


def _at_point(target: Target, reference: Reference, values: Array, effort: Effort) -> tuple[Reference, Array, Any]:
    """The path's posterior at `values`, the log density there, and its slopes in the globals and in `values`."""

    def log_density(globals_: Globals, values: Array) -> tuple[Array, Array]:
        whole = with_coefficients(target._replace(globals_=globals_), values)
        expansion = expand(whole, reference.path, reference.spreads)
        each = smooth(expansion.factors, expansion.transition).log_evidence
        each += target.chain.series_log_density(whole.globals_).sum(0)
        return each.sum(), each

    # A linear chain needs its one step too: far from the posterior, the score of a small scale is lost in rounding.
    effort = Effort(1, 0.0) if is_linear_gaussian(target.chain) else effort
    reference = settle(with_coefficients(target, values), reference, effort)
    slopes, each = jax.grad(log_density, (0, 1), has_aux=True)(target.globals_, values)
    return reference, each, slopes


@jit_for(10_000)
def fit_coefficients(target: Target, start: Gaussians, references: Reference, effort: Effort) -> Fit:
    """`start` and `references` may have been found under other globals."""
    inner = Effort(25, jnp.maximum(0.3 * effort.tolerance, 0.02))

    def measure(points: Array, last: tuple) -> tuple[Array, Array, tuple]:
        found, each, (slope, scores) = lax.map(
            lambda point: _at_point(target, point[0], point[1], inner), (last[0], points)
        )
        found = jax.tree.map(lambda new, old: jnp.where(jnp.isfinite(new), new, old), found, last[0])
        return each, scores, (found, jax.tree.map(lambda x: x.mean(0), slope))

    extra = references, jax.tree.map(jnp.zeros_like, target.globals_)
    reach = jnp.sqrt(squared_norm(fit_prior(target).root))
    found, log_evidence, (references, slope) = fit_gaussians(measure, start, reach, extra, *effort)
    return Fit(found, references, log_evidence, slope)


@jit_once
def score_profile(target: Target, found: Gaussians, reference: Reference) -> Array:
    """What the Gaussian misses: the score less its own, in sds, along each axis. (nodes, series, q)."""
    size = found.mean.shape[-1]

    def missed(node: tuple[Array, Array]) -> Array:
        noise, axis = node
        score = _at_point(target, reference, found.at(noise), Effort(25, 0.05))[2][1]
        return jnp.sum((vecmat(score, found.root) + noise) * axis, -1)

    axes = np.tile(np.eye(size), (len(_SCORE_NODES), 1))
    nodes = jnp.asarray(np.repeat(_SCORE_NODES, size)[:, None] * axes), jnp.asarray(axes)
    return jnp.nan_to_num(lax.map(missed, nodes), posinf=0, neginf=0).reshape(-1, size, len(found.mean)).mT
