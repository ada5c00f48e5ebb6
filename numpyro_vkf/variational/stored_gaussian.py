"""The path's Gaussian as it was fitted at the globals' median, from which a draw takes one Riccati pass."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_vkf.approximation.gaussian import Approximation
from numpyro_vkf.approximation.linearisation import Covariances, Target, linearise
from numpyro_vkf.approximation.newton import LinearisationPoint
from numpyro_vkf.approximation.quadrature import Quadratic
from numpyro_vkf.approximation.small_gaussians import Gaussians
from numpyro_vkf.program.sources import joined
from numpyro_vkf.runtime.compiling import jit_once
from numpyro_vkf.solvers.linalg import diagonal, leading, solve_lower, total
from numpyro_vkf.ssm import StateSpaceModel
from numpyro_vkf.variational.misfit import Misfit
from numpyro_vkf.variational.path import Conditional, measure_misfit

_FARTHEST = 3.0  # sds of a series' nonlinear parameters, to which its linearisation follows them


class _Slopes(NamedTuple):
    """How the linearisation point moves for each sd of its series' nonlinear parameters. Axis 0 runs over those."""

    nonlinear_params: Gaussians
    path: Array
    log_variances: dict[str, Array]  # by term, of its linear predictors together


class StoredGaussian(NamedTuple):
    path: Array
    covariances: Covariances
    quadratics: dict[str, Quadratic]  # of the terms that are the same at every draw
    misfit: Misfit
    slopes: _Slopes | None  # a series' own parameters are far less certain than globals, so the point follows them


def _slopes(own: Gaussians, at_nodes: LinearisationPoint) -> _Slopes:
    size, variances = (
        own.mean.shape[-1],
        {name: jnp.log(total(diagonal(x))) for name, x in at_nodes.covariances.items()},
    )
    return _Slopes(own, *jax.tree.map(lambda x: (x[:size] - x[size:]) / (2 * size**0.5), (at_nodes.path, variances)))


@jit_once
def store(target: Target, approximation: Approximation) -> StoredGaussian:
    """For a model that is not curved."""
    (point, own, at_nodes, _), target = approximation, approximation.complete(target)
    linearised, sources = linearise(target, point.path, point.covariances), target.ssm.program.sources.densities
    fixed = [name for name in point.covariances if own is None and joined(sources[name]).isdisjoint(target.globals_)]
    return StoredGaussian(
        point.path,
        point.covariances,
        {name: linearised.quadratics[name] for name in fixed},
        measure_misfit(target, linearised, point, jnp.zeros_like(point.path)),
        own and at_nodes and _slopes(own, at_nodes),
    )


@jit_once
def point_at(ssm: StateSpaceModel, stored: StoredGaussian, nonlinear_params: Array) -> tuple[Array, Covariances]:
    """Where to linearise the model for these values (series, q)."""
    if stored.slopes is None:
        return stored.path, stored.covariances
    own, path, log_variances = stored.slopes
    white = solve_lower(own.chol, (nonlinear_params - own.mean)[..., None])[..., 0].clip(-_FARTHEST, _FARTHEST)
    cells = jnp.broadcast_to(white, (ssm.shape[0], *white.shape))

    def change(slope: Array, white: Array) -> Array:
        return total(leading(jnp.moveaxis(white, -1, 0), slope) * slope, 0)

    factors = {name: jnp.exp(change(x, ssm.terms[name].placement.gather(cells))) for name, x in log_variances.items()}
    covariances = {name: x * factors[name][..., None, None] for name, x in stored.covariances.items()}
    return stored.path + change(path, cells), covariances


@jit_once
def condition_on_stored(target: Target, stored: StoredGaussian, nonlinear_params: Array) -> Conditional:
    """As `condition`. `target` holds those `nonlinear_params`."""
    path, covariances = point_at(target.ssm, stored, nonlinear_params)
    posterior, _, messages = linearise(target, path, covariances, stored.quadratics).linear.smooth()
    return Conditional(path, posterior, stored.misfit, None if target.ssm.is_dense else messages)
