"""The Gaussian approximation for one data set under some globals, from which draws under nearby globals begin."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from numpyro_vkf.approximation.linearisation import Target
from numpyro_vkf.approximation.newton import FROM_SCRATCH, LinearisationPoint, fit_gaussian
from numpyro_vkf.approximation.nonlinear_params import (
    SeriesFit,
    at_every_node,
    between_nodes,
    fit_nonlinear_params,
    fit_prior,
    score_profile,
    with_nonlinear_params,
)
from numpyro_vkf.approximation.search import search
from numpyro_vkf.approximation.small_gaussians import Gaussians
from numpyro_vkf.runtime.compiling import jit_once
from numpyro_vkf.runtime.loops import SolverOptions

_CLOSELY = SolverOptions(50, 0.03)


class Approximation(NamedTuple):
    point: LinearisationPoint  # with the nonlinear per-series parameters, if there are any, at their means
    nonlinear_params: Gaussians | None = None
    at_nodes: LinearisationPoint | None = None  # as in `SeriesFit`
    scores: Array | None = None  # what the Gaussians of those parameters miss

    def complete(self, target: Target) -> Target:
        """`target` with the nonlinear per-series parameters at their means."""
        return target if self.nonlinear_params is None else _at_means(target, self.nonlinear_params)

    def refit(self, target: Target, options: SolverOptions = _CLOSELY) -> tuple["Approximation", SeriesFit]:
        """With those parameters fitted to `target`'s globals. Its `point` is then only somewhere to iterate from."""
        assert self.nonlinear_params is not None
        at_nodes = self.at_nodes or at_every_node(self.nonlinear_params, self.point)
        fit = fit_nonlinear_params(target, self.nonlinear_params, at_nodes, options)
        return Approximation(between_nodes(fit.at_nodes), fit.nonlinear_params, fit.at_nodes, self.scores), fit


@jit_once
def _at_means(target: Target, nonlinear_params: Gaussians) -> Target:
    return with_nonlinear_params(target, nonlinear_params.mean)


def approximate(
    target: Target, nearby: Approximation | None = None, *, with_scores: bool = True
) -> tuple[Approximation, Array]:
    """Also returns `Found.disagreement`. `nearby` is one for nearby globals, from which the search starts too."""
    if not target.ssm.num_nonlinear_params:
        best, disagreement = search(target, nearby.point if nearby else None)
        return Approximation(best), disagreement
    if nearby is None:
        prior = fit_prior(target)
        narrow = prior._replace(chol=0.5 * prior.chol)
        nearby = Approximation(search(_at_means(target, narrow)).best, narrow)
    found, _ = nearby.refit(target)
    disagreement = jnp.zeros(target.ssm.shape[1])
    if not target.ssm.is_log_concave:  # at the fitted parameters, another mode of the path may be ahead
        best, disagreement = search(found.complete(target), found.point)
        found, _ = Approximation(best, found.nonlinear_params).refit(target)
    found = found._replace(point=fit_gaussian(found.complete(target), found.point, FROM_SCRATCH))
    if with_scores and found.nonlinear_params is not None:
        found = found._replace(scores=score_profile(target, found.nonlinear_params, found.point))
    return found, disagreement
