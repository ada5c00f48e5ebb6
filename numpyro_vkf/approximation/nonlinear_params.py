"""The posterior of the nonlinear per-series parameters, such as scales, with the path integrated out.

Carried as constant state, a scale would collapse to zero. Instead each series gets a variational Gaussian over these
parameters, from its marginal likelihood at a few quadrature nodes. The path is then drawn given them.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_vkf.approximation.linearisation import Target, linearise
from numpyro_vkf.approximation.newton import LinearisationPoint, fit_gaussian
from numpyro_vkf.approximation.small_gaussians import Gaussians, fit_small_gaussians
from numpyro_vkf.outputs import Globals
from numpyro_vkf.runtime.compiling import jit_for, jit_once
from numpyro_vkf.runtime.loops import SolverOptions
from numpyro_vkf.solvers.linalg import squared_norm, vecmat

_SCORE_NODES = (-2.5, 0.0, 2.5)  # in sds


class SeriesFit(NamedTuple):
    nonlinear_params: Gaussians  # unconstrained
    at_nodes: LinearisationPoint  # the path's posterior at each of the nodes, which are on axis 0
    log_evidence: Array  # (series,): the ELBO of these parameters and the path, less a constant
    slope: Globals  # of its sum, in the globals


def with_nonlinear_params(target: Target, values: Array) -> Target:
    return target._replace(globals_=target.globals_ | target.ssm.named_nonlinear_params(values))


@jit_once
def at_every_node(nonlinear_params: Gaussians, point: LinearisationPoint) -> LinearisationPoint:
    return jax.tree.map(lambda x: jnp.stack([x] * 2 * nonlinear_params.mean.shape[-1]), point)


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

    # A linear model needs its one step too: far from the posterior, the score of a small scale is lost in rounding.
    options = SolverOptions(1, 0.0) if target.ssm.is_linear_gaussian else options
    point = fit_gaussian(with_nonlinear_params(target, values), point, options)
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
        return each, scores, (found, jax.tree.map(lambda x: x.mean(0), slope))

    extra = at_nodes, jax.tree.map(jnp.zeros_like, target.globals_)
    reach = jnp.sqrt(squared_norm(fit_prior(target).chol))
    found, log_evidence, (at_nodes, slope) = fit_small_gaussians(measure, initial, reach, extra, options)
    return SeriesFit(found, at_nodes, log_evidence, slope)


@jit_once
def score_profile(target: Target, found: Gaussians, point: LinearisationPoint) -> Array:
    """What the Gaussian misses: the score less its own, in sds, along each axis. (nodes, series, q)."""
    size = found.mean.shape[-1]

    def missed(node: tuple[Array, Array]) -> Array:
        noise, axis = node
        score = _at_node(target, point, found.at(noise), SolverOptions(25, 0.05))[2][1]
        return jnp.sum((vecmat(score, found.chol) + noise) * axis, -1)

    axes = np.tile(np.eye(size), (len(_SCORE_NODES), 1))
    nodes = jnp.asarray(np.repeat(_SCORE_NODES, size)[:, None] * axes), jnp.asarray(axes)
    return jnp.nan_to_num(lax.map(missed, nodes), posinf=0, neginf=0).reshape(-1, size, len(found.mean)).mT
