"""The marginal posterior of the globals, as a function that SciPy can minimise."""

import copy
import math
from collections.abc import Collection, Mapping
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from numpyro_vkf.approximation.gaussian import Approximation, approximate
from numpyro_vkf.approximation.linearisation import Target, linearise
from numpyro_vkf.approximation.newton import LinearisationPoint, followed
from numpyro_vkf.outputs import Globals
from numpyro_vkf.runtime.compiling import jit_for, jit_often, jit_once
from numpyro_vkf.runtime.eager import fetched
from numpyro_vkf.runtime.loops import SolverOptions
from numpyro_vkf.ssm import StateSpaceModel

_OPTIONS = SolverOptions(50, 0.01)
_BATCH, _BATCH_NUMBERS = 32, 2**21  # slopes that are worked out at once, and the most in all their pair covariances


class Unknowns(NamedTuple):
    """What a search over the globals may move, and what it knows of them."""

    sites: Globals  # unconstrained, where the search starts
    scales: Collection[str]  # the sites that are positive
    linear: Collection[str]  # the sites to integrate out
    fixed: Globals  # the model's params that stay as they are
    params: Mapping[str, Any] = {}  # those that are fitted too
    transforms: Mapping[str, Any] = {}  # onto those params' supports

    def mask(self, names: Collection[str]) -> np.ndarray:
        """Over the sites' coordinates."""
        return _ravel({name: np.full(np.shape(value), name in names) for name, value in self.sites.items()}) > 0


@jit_often
def _log_marginal(ssm: StateSpaceModel, globals_: Globals, point: LinearisationPoint) -> tuple[Array, Any, Array]:
    """The log joint density of the globals and the data, with the path's variational Gaussian integrated out.

    Also returns its slope, and how far `point` is from converging.
    """

    def value(globals_: Globals) -> tuple[Array, Array]:
        linearised = linearise(Target(ssm, globals_), point.path, point.covariances)
        of_paths = linearised.linear.smooth().log_evidence
        log_evidence = jnp.sum(of_paths + ssm.pathless_log_evidence(globals_))
        return ssm.scale * log_evidence + ssm.other_log_density(globals_), of_paths

    (total, of_paths), slope = jax.value_and_grad(value, has_aux=True)(globals_)
    # Iterations that ran out may be swinging, and the value may then be anything.
    is_swinging = (point.change > _OPTIONS.tolerance) & (jnp.abs(of_paths - point.log_evidence) > 1)
    return total, slope, jnp.zeros(()) if ssm.is_linear_gaussian else jnp.where(is_swinging, jnp.inf, point.change)


@jit_once
def _with_prior(ssm: StateSpaceModel, globals_: Globals, log_evidence: Array, slope: Globals) -> tuple[Array, Any]:
    prior = jax.value_and_grad(ssm.other_log_density)(globals_)
    return jax.tree.map(lambda own, each: own + ssm.scale * each, prior, (log_evidence.sum(), slope))


def _evaluate(target: Target, nearby: Approximation) -> tuple[Array, Any, Approximation, Any]:
    """The log marginal, its slope, the path's approximation that goes with it, and how far that is from converging."""
    ssm, globals_ = target.ssm, target.globals_
    if nearby.nonlinear_params is not None:
        nearby, fit = nearby.refit(target)
        value, slope = _with_prior(ssm, globals_, fit.log_evidence, fit.slope)
        return value, slope, nearby, fit.nonlinear_params.change
    point = followed(target, nearby.point, _OPTIONS)
    value, slope, change = _log_marginal(ssm, globals_, point)
    return value, slope, Approximation(point), change


@jit_for(3000)
def _slopes(target: Target, nearby: Approximation, moved: Globals) -> Globals:
    """The log marginal's slope at each of a batch of values of some globals."""

    def slope(some: Globals) -> Globals:
        there = target._replace(globals_=target.globals_ | some)
        if target.ssm.is_linear_gaussian and nearby.nonlinear_params is None:
            return _log_marginal(there.ssm, there.globals_, nearby.point)[1]
        return _evaluate(there, nearby)[1]

    return jax.vmap(slope)(moved)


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

    def __init__(self, ssm: StateSpaceModel, unknowns: Unknowns) -> None:
        sites, scales, self._linear, self._fixed, params, transforms = unknowns
        self._parts = sites, {name: transforms[name].inv(value) for name, value in params.items()}
        self.ssm, self.sites, self.initial = ssm, list(sites), _ravel(self._parts)
        self.is_scale, self._transforms = unknowns.mask(scales), dict(transforms)
        self.approximation = approximate(self.target(self.initial), with_scores=False)[0]
        self.lowest = np.inf

    def _unravel(self, vector: np.ndarray) -> tuple[Globals, Globals]:
        leaves, tree = jax.tree.flatten(self._parts)
        parts = np.split(vector.astype(jnp.result_type(float)), np.cumsum([leaf.size for leaf in leaves])[:-1], -1)
        return jax.tree.unflatten(tree, [x.reshape(vector.shape[:-1] + leaf.shape) for x, leaf in zip(parts, leaves)])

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
        log_marginal, slope, approximation, change = _evaluate(self.target(vector), self.approximation)
        value, slope = -float(log_marginal), -self._pull_back(vector, slope)
        if not (fetched(change).max() < 0.5 and np.isfinite(value) and np.isfinite(slope).all()):
            return np.inf, np.zeros_like(slope)
        if value < self.lowest:
            self.lowest, self.approximation = value, approximation
        return value, slope

    def slopes(self, vectors: np.ndarray) -> np.ndarray:
        """At `vectors` near the best so far, which differ from each other only in the linear sites."""
        size = int(np.clip(_BATCH_NUMBERS // (math.prod(self.ssm.shape) * self.ssm.shape[2]), 1, _BATCH))
        target, found = self.target(vectors[0]), []
        nearby = self.approximation._replace(point=self.approximation.point.without_chols())
        for first in range(0, len(vectors), size):
            sites, _ = self._unravel(vectors[np.arange(first, first + size) % len(vectors)])
            slopes = jax.device_get(_slopes(target, nearby, {name: sites[name] for name in self._linear}))
            found += [-self._pull_back(vectors[0], jax.tree.map(itemgetter(i), slopes)) for i in range(size)]
        return np.array(found[: len(vectors)])

    def prior_sd(self) -> np.ndarray:
        """Of each global site at its initial value, or 1 where its prior has no curvature."""
        initial = self.named(self.initial)
        sites = {name: initial.pop(name) for name in self.sites}
        precision = np.asarray(_prior_precision(self.ssm, sites, initial), float)
        return np.where(precision > 0, precision, 1.0) ** -0.5

    def search_again(self, vector: np.ndarray, *, afresh: bool = False) -> None:
        """As the globals move, another mode of the path may overtake the one being followed."""
        if afresh or not self.ssm.is_log_concave:
            nearby = None if afresh else self.approximation
            self.approximation = approximate(self.target(vector), nearby, with_scores=False)[0]

    def fork(self) -> "MarginalPosterior":
        """A copy for a descent from elsewhere."""
        other = copy.copy(self)
        other.lowest = np.inf
        return other
