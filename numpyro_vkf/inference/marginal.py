"""The marginal posterior of the globals, as a function that SciPy can minimise."""

import copy
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from numpyro_vkf.chain import Chain, Globals, has_one_mode, is_linear_gaussian
from numpyro_vkf.eager import jit_once
from numpyro_vkf.gaussian.smoother import smooth
from numpyro_vkf.inference.expansion import Target, expand
from numpyro_vkf.inference.newton import Effort, Reference, settle
from numpyro_vkf.inference.start import Start, find_start

_EFFORT = Effort(50, 0.01)


@jax.jit
def _log_marginal(chain: Chain, globals_: Globals, reference: Reference) -> tuple[Array, Any]:
    """The log joint density of the globals and the data, with the path's best Gaussian integrated out."""

    def value(globals_: Globals) -> Array:
        expansion = expand(Target(chain, globals_), reference.path, reference.spreads)
        log_evidence = smooth(expansion.factors, expansion.transition).log_evidence.sum()
        return chain.scale * log_evidence + chain.other_log_density(globals_)

    return jax.value_and_grad(value)(globals_)


@jit_once
def _with_prior(chain: Chain, globals_: Globals, log_evidence: Array, slope: Globals) -> tuple[Array, Any]:
    prior = jax.value_and_grad(chain.other_log_density)(globals_)
    return jax.tree.map(lambda own, each: own + chain.scale * each, prior, (log_evidence.sum(), slope))


def _evaluate(target: Target, start: Start) -> tuple[Array, Any, Start, bool]:
    """The log marginal, its slope, the posterior that goes with it, and whether that has settled."""
    chain, globals_ = target.chain, target.globals_
    if start.coefficients is not None:
        start, fit = start.refit(target)
        value, slope = _with_prior(chain, globals_, fit.log_evidence, fit.slope)
        return value, slope, start, bool(fit.coefficients.change.max() < 0.5)
    reference = settle(target, start.reference, Effort(1, 0.0) if is_linear_gaussian(chain) else _EFFORT)
    is_settled = is_linear_gaussian(chain) or bool(reference.change.max() < 0.5)
    value, slope = _log_marginal(chain, globals_, reference)
    return value, slope, Start(reference), is_settled


@jit_once
def _prior_precision(chain: Chain, sites: Globals, others: Globals) -> Array:
    start, unravel = ravel_pytree(sites)
    return -jnp.diag(jax.hessian(lambda vector: chain.other_log_density(unravel(vector) | others))(start))


class Marginal:
    """The negative log marginal as a function of one vector: the global sites, then the unconstrained params."""

    def __init__(
        self, chain: Chain, sites: Globals, params: Globals, transforms: Mapping[str, Any], fixed: Globals
    ) -> None:
        free = {name: transforms[name].inv(value) for name, value in params.items()}
        start, unravel = ravel_pytree((sites, free))
        self.chain, self.sites, self.start = chain, list(sites), np.asarray(start, float)

        def named(vector: Array) -> Globals:
            sites, free = unravel(vector)
            return sites | fixed | {name: transforms[name](value) for name, value in free.items()}

        self.named = jax.jit(lambda vector: named(vector.astype(start.dtype)))
        self._pull_back = jax.jit(lambda vector, slope: jax.vjp(named, vector.astype(start.dtype))[1](slope)[0])
        self.posterior = find_start(self.target(self.start), with_scores=False)[0]
        self.lowest = np.inf

    def target(self, vector: np.ndarray) -> Target:
        return Target(self.chain, self.named(vector))

    def __call__(self, vector: np.ndarray) -> tuple[float, np.ndarray]:
        log_marginal, slope, posterior, is_settled = _evaluate(self.target(vector), self.posterior)
        value, slope = -float(log_marginal), -np.asarray(self._pull_back(vector, slope), float)
        if not (is_settled and np.isfinite(value) and np.isfinite(slope).all()):
            return np.inf, np.zeros_like(slope)
        if value < self.lowest:
            self.lowest, self.posterior = value, posterior
        return value, slope

    def prior_sd(self) -> np.ndarray:
        """Of each global site at the start, or 1 where its prior has no curvature."""
        start = self.named(self.start)
        sites = {name: start.pop(name) for name in self.sites}
        precision = np.asarray(_prior_precision(self.chain, sites, start), float)
        return np.where(precision > 0, precision, 1.0) ** -0.5

    def search_again(self, vector: np.ndarray) -> None:
        """As the globals move, another mode of the path may overtake the one being followed."""
        if not has_one_mode(self.chain):
            self.posterior = find_start(self.target(vector), self.posterior, with_scores=False)[0]

    def fork(self) -> "Marginal":
        """A copy for a descent from elsewhere."""
        other = copy.copy(self)
        other.lowest = np.inf
        return other
