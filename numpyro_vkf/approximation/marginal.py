"""The marginal posterior of the globals, as a function that SciPy can minimise."""

import copy
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from numpyro_vkf.approximation.gaussian import Approximation, approximate
from numpyro_vkf.approximation.linearisation import Target, linearise
from numpyro_vkf.approximation.newton import LinearisationPoint, fit_gaussian
from numpyro_vkf.outputs import Globals
from numpyro_vkf.runtime.compiling import jit_often, jit_once
from numpyro_vkf.runtime.loops import SolverOptions
from numpyro_vkf.ssm import StateSpaceModel

_OPTIONS = SolverOptions(50, 0.01)


@jit_often
def _log_marginal(ssm: StateSpaceModel, globals_: Globals, point: LinearisationPoint) -> tuple[Array, Any]:
    """The log joint density of the globals and the data, with the path's variational Gaussian integrated out."""

    def value(globals_: Globals) -> Array:
        linearised = linearise(Target(ssm, globals_), point.path, point.covariances)
        log_evidence = jnp.sum(linearised.linear.smooth().log_evidence + ssm.pathless_log_evidence(globals_))
        return ssm.scale * log_evidence + ssm.other_log_density(globals_)

    return jax.value_and_grad(value)(globals_)


@jit_once
def _with_prior(ssm: StateSpaceModel, globals_: Globals, log_evidence: Array, slope: Globals) -> tuple[Array, Any]:
    prior = jax.value_and_grad(ssm.other_log_density)(globals_)
    return jax.tree.map(lambda own, each: own + ssm.scale * each, prior, (log_evidence.sum(), slope))


def _evaluate(target: Target, nearby: Approximation) -> tuple[Array, Any, Approximation, bool]:
    """The log marginal, its slope, the path's approximation that goes with it, and whether that has converged."""
    ssm, globals_ = target.ssm, target.globals_
    if nearby.nonlinear_params is not None:
        nearby, fit = nearby.refit(target)
        value, slope = _with_prior(ssm, globals_, fit.log_evidence, fit.slope)
        return value, slope, nearby, bool(fit.nonlinear_params.change.max() < 0.5)
    point = fit_gaussian(target, nearby.point, SolverOptions(1, 0.0) if ssm.is_linear_gaussian else _OPTIONS)
    has_converged = ssm.is_linear_gaussian or bool(point.change.max() < 0.5)
    value, slope = _log_marginal(ssm, globals_, point)
    return value, slope, Approximation(point), has_converged


@jit_once
def _prior_precision(ssm: StateSpaceModel, sites: Globals, others: Globals) -> Array:
    initial, unravel = ravel_pytree(sites)
    # Both in reverse mode, which is all that `odeint` has.
    return -jnp.diag(jax.jacrev(jax.grad(lambda vector: ssm.other_log_density(unravel(vector) | others)))(initial))


@jit_once
def _constrained(transforms: dict[str, Any], free: Globals) -> Globals:
    return {name: transforms[name](value) for name, value in free.items()}


@jit_once
def _free_slope(transforms: dict[str, Any], free: Globals, slope: Globals) -> Globals:
    return jax.vjp(lambda free: _constrained(transforms, free), free)[1](slope)[0]


def _ravel(tree: Any) -> np.ndarray:
    """SciPy needs float64, which `ravel_pytree` would not keep. On the host there is nothing to compile, either."""
    return np.concatenate([np.zeros(0), *map(np.ravel, jax.device_get(jax.tree.leaves(tree)))])


class MarginalPosterior:
    """The negative log marginal as a function of one vector: the global sites, then the unconstrained params."""

    def __init__(
        self, ssm: StateSpaceModel, sites: Globals, params: Globals, transforms: Mapping[str, Any], fixed: Globals
    ) -> None:
        self._parts = sites, {name: transforms[name].inv(value) for name, value in params.items()}
        self.ssm, self.sites, self.initial = ssm, list(sites), _ravel(self._parts)
        self._transforms, self._fixed = dict(transforms), fixed
        self.approximation = approximate(self.target(self.initial), with_scores=False)[0]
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
        return Target(self.ssm, self.named(vector))

    def __call__(self, vector: np.ndarray) -> tuple[float, np.ndarray]:
        log_marginal, slope, approximation, has_converged = _evaluate(self.target(vector), self.approximation)
        value, slope = -float(log_marginal), -self._pull_back(vector, slope)
        if not (has_converged and np.isfinite(value) and np.isfinite(slope).all()):
            return np.inf, np.zeros_like(slope)
        if value < self.lowest:
            self.lowest, self.approximation = value, approximation
        return value, slope

    def prior_sd(self) -> np.ndarray:
        """Of each global site at its initial value, or 1 where its prior has no curvature."""
        initial = self.named(self.initial)
        sites = {name: initial.pop(name) for name in self.sites}
        precision = np.asarray(_prior_precision(self.ssm, sites, initial), float)
        return np.where(precision > 0, precision, 1.0) ** -0.5

    def search_again(self, vector: np.ndarray) -> None:
        """As the globals move, another mode of the path may overtake the one being followed."""
        if not self.ssm.is_log_concave:
            self.approximation = approximate(self.target(vector), self.approximation, with_scores=False)[0]

    def fork(self) -> "MarginalPosterior":
        """A copy for a descent from elsewhere."""
        other = copy.copy(self)
        other.lowest = np.inf
        return other
