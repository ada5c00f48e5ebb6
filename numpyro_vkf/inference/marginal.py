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
from numpyro_vkf.compiling import jit_often, jit_once
from numpyro_vkf.gaussian.smoother import smooth
from numpyro_vkf.inference.expansion import Target, expand
from numpyro_vkf.inference.newton import Effort, Reference, settle
from numpyro_vkf.inference.start import Start, find_start

_EFFORT = Effort(50, 0.01)


@jit_often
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


@jit_once
def _constrained(transforms: dict[str, Any], free: Globals) -> Globals:
    return {name: transforms[name](value) for name, value in free.items()}


@jit_once
def _free_slope(transforms: dict[str, Any], free: Globals, slope: Globals) -> Globals:
    return jax.vjp(lambda free: _constrained(transforms, free), free)[1](slope)[0]


def _ravel(tree: Any) -> np.ndarray:
    """SciPy needs float64, which `ravel_pytree` would not keep. On the host there is nothing to compile, either."""
    return np.concatenate([np.zeros(0), *map(np.ravel, jax.device_get(jax.tree.leaves(tree)))])


class MarginalDensity:
    """The negative log marginal as a function of one vector: the global sites, then the unconstrained params."""

    def __init__(
        self, chain: Chain, sites: Globals, params: Globals, transforms: Mapping[str, Any], fixed: Globals
    ) -> None:
        self._parts = sites, {name: transforms[name].inv(value) for name, value in params.items()}
        self.chain, self.sites, self.start = chain, list(sites), _ravel(self._parts)
        self._transforms, self._fixed = dict(transforms), fixed
        self.posterior = find_start(self.target(self.start), with_scores=False)[0]
        self.lowest = np.inf

    def _unravel(self, vector: np.ndarray) -> tuple[Globals, Globals]:
        leaves, tree = jax.tree.flatten(self._parts)
        parts = np.split(vector.astype(jnp.result_type(float)), np.cumsum([leaf.size for leaf in leaves])[:-1])
        return jax.tree.unflatten(tree, [part.reshape(leaf.shape) for part, leaf in zip(parts, leaves)])

    def named(self, vector: np.ndarray) -> Globals:
        sites, free = self._unravel(vector)
        return sites | self._fixed | (free and _constrained(self._transforms, free))

    def _pull_back(self, vector: np.ndarray, slope: Globals) -> np.ndarray:
        sites, free = self._unravel(vector)
        for_free = free and _free_slope(self._transforms, free, {name: slope[name] for name in free})
        return _ravel(({name: slope[name] for name in sites}, for_free))

    def target(self, vector: np.ndarray) -> Target:
        return Target(self.chain, self.named(vector))

    def __call__(self, vector: np.ndarray) -> tuple[float, np.ndarray]:
        log_marginal, slope, posterior, is_settled = _evaluate(self.target(vector), self.posterior)
        value, slope = -float(log_marginal), -self._pull_back(vector, slope)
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

    def fork(self) -> "MarginalDensity":
        """A copy for a descent from elsewhere."""
        other = copy.copy(self)
        other.lowest = np.inf
        return other
