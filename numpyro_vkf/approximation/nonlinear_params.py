"""The posterior of the nonlinear per-series parameters, such as scales, with the path integrated out.

Carried as constant state, a scale would collapse to zero. Instead each series gets a variational Gaussian over these
parameters, from its marginal likelihood at a few quadrature nodes. The path is then drawn given them.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_vkf.approximation.linearisation import Target, linearise
from numpyro_vkf.approximation.newton import LinearisationPoint, followed
from numpyro_vkf.approximation.small_gaussians import Gaussians, fit_small_gaussians
from numpyro_vkf.outputs import Globals
from numpyro_vkf.runtime.compiling import jit_for, jit_once
from numpyro_vkf.runtime.loops import SolverOptions
from numpyro_vkf.solvers.linalg import squared_norm, vecmat

_SCORE_REACH = 2.5  # sds to either side


class SeriesFit(NamedTuple):
    nonlinear_params: Gaussians  # unconstrained
    at_nodes: LinearisationPoint  # the path's posterior at each of the nodes, which are on axis 0
    log_evidence: Array  # (series,): the ELBO of these parameters and the path, less a constant
    slope: Globals  # of its sum, in the globals
    scores: Array  # (2q, series, q): at the nodes of the last iteration


def with_nonlinear_params(target: Target, values: Array) -> Target:
    return target._replace(globals_=target.globals_ | target.ssm.named_nonlinear_params(values))


@jit_once
def at_every_node(nonlinear_params: Gaussians, point: LinearisationPoint) -> LinearisationPoint:
    return jax.tree.map(lambda x: jnp.stack([x] * 2 * nonlinear_params.mean.shape[-1]), point.without_chols())


@jit_once
def between_nodes(at_nodes: LinearisationPoint) -> LinearisationPoint:
    """A first guess at the path's posterior at the mean."""
    return jax.tree.map(lambda x: x.mean(0), at_nodes)


@jit_once
def fit_prior(target: Target) -> Gaussians:
    """The variational Gaussian for each series' prior."""

    def log_prior(values: Array) -> tuple[Array, Array]:
        each = target.ssm.series_log_density(with_nonlinear_params(target, values).globals_)[0]
        return each.sum(), each

    def measure(points: Array, _: None) -> tuple[Array, Array, None]:
        scores, log_densities = jax.vmap(jax.grad(log_prior, has_aux=True))(points)
        return log_densities, scores, None

    centre = target.ssm.prior_nonlinear_params(target.globals_)
    initial = Gaussians(centre, 0.3 * jnp.eye(centre.shape[-1]) * jnp.ones_like(centre)[..., None], centre[:, 0])
    return fit_small_gaussians(measure, initial, jnp.ones_like(centre), None, SolverOptions(40, 0.01))[0]


def _at_node(
    target: Target, point: LinearisationPoint, values: Array, options: SolverOptions
) -> tuple[LinearisationPoint, Array, Any]:
    """The path's posterior at `values`, the log density there, and its slopes in the globals and in `values`."""

    def log_density(globals_: Globals, values: Array) -> tuple[Array, Array]:
        whole = with_nonlinear_params(target._replace(globals_=globals_), values)
        each = linearise(whole, point.path, point.covariances).linear.smooth().log_evidence
        each += target.ssm.series_log_density(whole.globals_).sum(0)
        return each.sum(), each

    point = followed(with_nonlinear_params(target, values), point, options)
    slopes, each = jax.grad(log_density, (0, 1), has_aux=True)(target.globals_, values)
    return point, each, slopes


@jit_for(10_000)
def fit_nonlinear_params(
    target: Target, initial: Gaussians, at_nodes: LinearisationPoint, options: SolverOptions
) -> SeriesFit:
    """`initial` and `at_nodes` may have been found under other globals."""
    inner = SolverOptions(25, jnp.maximum(0.3 * options.tolerance, 0.02))

    def measure(points: Array, last: tuple) -> tuple[Array, Array, tuple]:
        found, each, (slope, scores) = lax.map(lambda x: _at_node(target, x[0], x[1], inner), (last[0], points))
        found = jax.tree.map(lambda new, old: jnp.where(jnp.isfinite(new), new, old), found, last[0])
        return each, scores, (found, jax.tree.map(lambda x: x.mean(0), slope), scores)

    no_scores = jnp.zeros((len(at_nodes.path), *initial.mean.shape))
    extra = at_nodes, jax.tree.map(jnp.zeros_like, target.globals_), no_scores
    reach = jnp.sqrt(squared_norm(fit_prior(target).chol))
    found, log_evidence, (at_nodes, slope, scores) = fit_small_gaussians(measure, initial, reach, extra, options)
    return SeriesFit(found, at_nodes, log_evidence, slope, scores)


def score_profile(target: Target, found: Gaussians, point: LinearisationPoint) -> Array:
    """What the Gaussian misses: the score less its own, in sds, along each axis. (nodes, series, q).

    One iteration of a fit takes the scores at its nodes, so that program serves here too.
    """
    at_nodes, options = at_every_node(found, point), SolverOptions(1, 0.15)
    wide, narrow = (fit_nonlinear_params(target, x, at_nodes, options).scores for x in _for_score_nodes(found))
    return _missed_scores(found, wide, narrow)


@jit_once
def _for_score_nodes(found: Gaussians) -> list[Gaussians]:
    return [found._replace(chol=found.chol * reach / found.mean.shape[-1] ** 0.5) for reach in (_SCORE_REACH, 0.0)]


@jit_once
def _missed_scores(found: Gaussians, wide: Array, narrow: Array) -> Array:
    above, below = jnp.split(wide, 2)
    along_axes = jnp.diagonal(vecmat(jnp.stack([below, narrow[: len(below)], above]), found.chol), axis1=1, axis2=3)
    return jnp.nan_to_num(along_axes + _SCORE_REACH * jnp.arange(-1, 2)[:, None, None], posinf=0, neginf=0)
