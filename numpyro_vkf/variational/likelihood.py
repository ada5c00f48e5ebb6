"""The observed terms alone, for an encoder that stands in for them."""

import jax.numpy as jnp
from jax import Array

from numpyro_vkf.approximation.linearisation import Target, differentiate, linearise
from numpyro_vkf.approximation.newton import LinearisationPoint
from numpyro_vkf.approximation.quadrature import expected_log_density, predictor_covariance
from numpyro_vkf.runtime.compiling import jit_once
from numpyro_vkf.solvers import TwoSlice
from numpyro_vkf.solvers.linalg import matmul
from numpyro_vkf.ssm import StateSpaceModel


@jit_once
def observed_potentials(target: Target, point: LinearisationPoint) -> Array:
    """(steps, series, r, d): the square-root precision that the observations give each pair."""
    parts = linearise(target, point.path, point.covariances).parts
    return jnp.concatenate([parts[name].rows for name in target.ssm.observed_terms], -2)


def step_objectives(ssm: StateSpaceModel, target: Target, pairs: TwoSlice) -> Array:
    """(steps, series): each step's ELBO given its prediction, for `pairs` that were filtered from `target`."""
    if target.extra is None:
        return pairs.log_normaliser
    # The encoder's potentials are not normalised: take them out again, and put the likelihood in.
    mean, chol, total = pairs
    total -= target.extra.around(mean).constant - 0.5 * jnp.sum(matmul(target.extra.rows, chol) ** 2, (-2, -1))
    slopes = differentiate(Target(ssm, target.globals_), mean)
    for name, term in ssm.observed_terms.items():
        element = term.family, slopes.at.densities[name], slopes.at.predictors[name]
        covariance = predictor_covariance(*element, slopes.loadings(name, chol))
        total += term.placement.total(expected_log_density(*element, covariance))
    return total
