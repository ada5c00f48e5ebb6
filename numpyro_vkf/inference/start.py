"""The posterior of one data set under some globals, from which draws under nearby globals begin."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from numpyro_vkf.chain import has_one_mode
from numpyro_vkf.compiling import jit_once
from numpyro_vkf.gaussian.fitting import Gaussians
from numpyro_vkf.inference.coefficients import (
    Fit,
    at_every_point,
    between_points,
    fit_coefficients,
    fit_prior,
    score_profile,
    with_coefficients,
)
from numpyro_vkf.inference.expansion import Target
from numpyro_vkf.inference.newton import FROM_SCRATCH, Effort, Reference, settle
from numpyro_vkf.inference.search import search

_CLOSELY = Effort(50, 0.03)


class Start(NamedTuple):
    reference: Reference  # with the coefficients, if there are any, at their means
    coefficients: Gaussians | None = None
    at_points: Reference | None = None  # as in `Fit`
    scores: Array | None = None  # what the coefficients' Gaussian misses

    def complete(self, target: Target) -> Target:
        return target if self.coefficients is None else _at_means(target, self.coefficients)

    def refit(self, target: Target, effort: Effort = _CLOSELY) -> tuple["Start", Fit]:
        """With the coefficients fitted to `target`'s globals. The reference is then only a start."""
        assert self.coefficients is not None
        at_points = self.at_points or at_every_point(self.coefficients, self.reference)
        fit = fit_coefficients(target, self.coefficients, at_points, effort)
        return Start(between_points(fit.references), fit.coefficients, fit.references, self.scores), fit


@jit_once
def _at_means(target: Target, coefficients: Gaussians) -> Target:
    return with_coefficients(target, coefficients.mean)


def find_start(target: Target, also: Start | None = None, *, with_scores: bool = True) -> tuple[Start, Array]:
    """Also returns `Found.disagreement`. `also` is a start for nearby globals."""
    if not target.chain.coefficients:
        best, disagreement = search(target, also.reference if also else None)
        return Start(best), disagreement
    if also is None:
        prior = fit_prior(target)
        narrow = prior._replace(root=0.5 * prior.root)
        also = Start(search(_at_means(target, narrow)).best, narrow)
    start, _ = also.refit(target)
    disagreement = jnp.zeros(target.chain.shape[1])
    if not has_one_mode(target.chain):  # at the fitted coefficients, another mode of the path may be ahead
        best, disagreement = search(start.complete(target), start.reference)
        start, _ = Start(best, start.coefficients).refit(target)
    start = start._replace(reference=settle(start.complete(target), start.reference, FROM_SCRATCH))
    if with_scores and start.coefficients is not None:
        start = start._replace(scores=score_profile(target, start.coefficients, start.reference))
    return start, disagreement
