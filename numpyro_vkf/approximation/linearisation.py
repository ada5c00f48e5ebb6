"""Statistical linearisation: the linear-Gaussian model that stands in for the real one around a path."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_vkf.approximation.quadrature import Quadratic, fit_quadratic, initial_covariance, next_covariance
from numpyro_vkf.families import Term
from numpyro_vkf.grid import Block
from numpyro_vkf.outputs import Evaluation, Globals
from numpyro_vkf.solvers import (
    HALF_LOG_TWO_PI,
    LinearGaussianModel,
    Potentials,
    PseudoObservations,
    Transition,
    multiply,
)
from numpyro_vkf.solvers.linalg import largest, matmul, matvec, squared_norm, total, vecmat
from numpyro_vkf.ssm import StateSpaceModel

Covariances = dict[str, Array]  # for each term that is not Gaussian, that of its linear predictors: (*elements, k, k)

_FIRST_PADDING, _LATER_PADDING = "the padding of time 0", "the later padding"


class Target(NamedTuple):
    """The density of the path given the globals: the model's terms, times an encoder's potentials if it has any."""

    ssm: StateSpaceModel
    globals_: Globals
    extra: PseudoObservations | None = None

    def evaluate(self, path: Array) -> Evaluation:
        return self.ssm.evaluate(self.globals_, path)


class Slopes(NamedTuple):
    """The model at a path, and how its linear predictors and its next states change from there."""

    terms: dict[str, Term]
    at: Evaluation
    transition: Transition
    jacobians: dict[str, Array]  # of each term's linear predictors in its cell's pair: (*elements, k, d)

    def change(self, name: str, move: Array) -> Array:
        """(*elements, k): of a term's linear predictors, for a `move` (steps, series, d) of the path."""
        return matvec(self.jacobians[name], self.terms[name].placement.gather(move))

    def loadings(self, name: str, chols: Array) -> Array:
        """(*elements, k, r): of its linear predictors on standard normals, given the pairs' (steps, series, d, r)."""
        return self.terms[name].placement.product(self.jacobians[name], chols)

    def rows(self, name: str, chol: Array) -> Array:
        """A square-root precision (*elements, k, k) on its linear predictors, as one on the pairs."""
        return self.terms[name].placement.rows(matmul(chol, self.jacobians[name]))


class LinearisedModel(NamedTuple):
    slopes: Slopes
    quadratics: dict[str, Quadratic]  # by term
    parts: dict[str, Potentials]  # by term, and for the padding and the encoder
    linear: LinearGaussianModel  # with the product of the parts


def _transition(ssm: StateSpaceModel, path: Array, next_state: Array, matrix: Array) -> Transition:
    offset = next_state[:-1] - path[1:, :, : ssm.state_dim]
    return Transition(matrix, jnp.pad(offset, ((0, 1), (0, 0), (0, 0))))


def linearise_transition(target: Target, path: Array) -> Transition:
    def next_state(shift: Array) -> tuple[Array, Array]:
        value = target.evaluate(path + shift).next_state
        return value[..., target.ssm.num_static :], value

    matrix, value = jax.jacfwd(next_state, has_aux=True)(jnp.zeros(path.shape[-1]))
    return _transition(target.ssm, path, value, matrix)


def differentiate(target: Target, path: Array) -> Slopes:
    """Every element depends on one cell, so shifting a component of all cells gives a column of every Jacobian."""
    ssm = target.ssm

    def moved(shift: Array) -> tuple[tuple, Evaluation]:
        evaluation = target.evaluate(path + shift)
        return (evaluation.next_state[..., ssm.num_static :], evaluation.predictors), evaluation

    (matrix, jacobians), at = jax.jacfwd(moved, has_aux=True)(jnp.zeros(path.shape[-1]))
    if count := ssm.num_linear_params:
        # The model reads a linear parameter from time 0, but a filter holds its own value at every step.
        gap = path[..., :count] - path[:1, :, :count]
        shifts = {name: matvec(jacobians[name][..., :count], t.placement.gather(gap)) for name, t in ssm.terms.items()}
        moved_by = matvec(matrix[:, :, count - ssm.num_static :, :count], gap)
        next_state = at.next_state + jnp.pad(moved_by, ((0, 0), (0, 0), (count, 0)))
        at = at._replace(next_state=next_state, predictors=jax.tree.map(jnp.add, at.predictors, shifts))
    return Slopes(ssm.terms, at, _transition(ssm, path, at.next_state, matrix), jacobians)


def linearise(
    target: Target, path: Array, covariances: Covariances, known: Mapping[str, Quadratic] = {}
) -> LinearisedModel:
    """Each term becomes the Gaussian potential that fits it best, given the `covariances` of its predictors.

    The `known` ones are not fitted again.
    """
    ssm, slopes = target.ssm, differentiate(target, path)
    parts, quadratics = _padding(ssm, path), {}
    for name, term in ssm.terms.items():
        element = term.family, slopes.at.densities[name], slopes.at.predictors[name]
        fit = known.get(name) or fit_quadratic(*element, covariances.get(name))
        gradient = term.placement.total(vecmat(fit.gradient, slopes.jacobians[name]))
        parts[name] = Potentials(term.placement.total(fit.constant), gradient, slopes.rows(name, fit.chol))
        quadratics[name] = fit
    if target.extra is not None:
        parts["the encoder"] = target.extra.around(path)
    return LinearisedModel(slopes, quadratics, parts, product(slopes, parts))


def _padding(ssm: StateSpaceModel, path: Array) -> dict[str, Potentials]:
    """Standard normal potentials on the components that hold nothing, so that every step has the same shape."""
    is_latent, (steps, _, size) = ssm.latent_components(), path.shape
    is_first, is_own = (np.arange(steps) == 0)[:, None, None], np.arange(size) >= ssm.state_dim
    parts = {}
    for name, is_free in {_FIRST_PADDING: is_first, _LATER_PADDING: ~is_first & is_own}.items():
        is_empty = may_be_empty = is_free & ~is_latent
        if ssm.live is not None and name == _LATER_PADDING:
            is_empty, may_be_empty = is_free & ~(is_latent & ssm.live[..., None]), is_free
        if may_be_empty.any():
            weight = jnp.broadcast_to(jnp.asarray(is_empty, float), path.shape)
            rows = weight[..., None, :] * np.eye(size, dtype=path.dtype)[may_be_empty.any((0, 1))]
            parts[name] = Potentials(-total(weight * (HALF_LOG_TWO_PI + 0.5 * path**2)), -weight * path, rows)
    return parts


def product(slopes: Slopes, parts: dict[str, Potentials]) -> LinearGaussianModel:
    """Every row costs time at every step that holds it, so time 0 and the later steps each get only their own."""
    blocks = {name: term.placement for name, term in slopes.terms.items() if isinstance(term.placement, Block)}
    only_first = {_FIRST_PADDING, *(name for name, block in blocks.items() if not block.has_later_steps)}
    only_later = {_LATER_PADDING, *(name for name, block in blocks.items() if block.steps.start)}
    first = [part.rows[0] for name, part in parts.items() if name not in only_later]
    later = [part.rows for name, part in parts.items() if name not in only_first]
    whole = multiply(list(parts.values()))
    if not (first and later):
        return LinearGaussianModel(whole, slopes.transition)
    rows, first_rows = (jnp.concatenate(x, -2) for x in (later, first))
    return LinearGaussianModel(whole._replace(rows=rows), slopes.transition, first_rows)


def initial_covariances(target: Target, path: Array) -> Covariances:
    at = target.evaluate(path)
    return {
        name: initial_covariance(term.family, at.densities[name], at.predictors[name])
        for name, term in target.ssm.terms.items()
        if not term.family.is_gaussian
    }


def next_covariances(linearised: LinearisedModel, covariances: Covariances, chols: Array) -> tuple[Covariances, Array]:
    """Those moved towards the ones that the pairs' `chols` give, and the squared log distance to them in each cell."""
    moved, distance, slopes = {}, jnp.zeros(chols.shape[:2]), linearised.slopes
    for name, old in covariances.items():
        term, loadings = slopes.terms[name], slopes.loadings(name, chols)
        element = term.family, slopes.at.densities[name], slopes.at.predictors[name]
        moved[name], apart = next_covariance(*element, old, loadings, linearised.quadratics[name].hermite)
        count = term.placement.total(jnp.ones_like(apart))
        distance = jnp.maximum(distance, term.placement.total(apart**2) / jnp.maximum(count, 1))
    return moved, distance


def squared_sds(step: Array, path: Array, chols: Array) -> Array:
    """The largest move of each cell in posterior sds, squared, leaving out what is only rounding."""
    variance = squared_norm(chols)
    step = jnp.maximum(jnp.abs(step) - 8 * jnp.finfo(path.dtype).eps * jnp.abs(path), 0)
    return largest(jnp.where(variance <= 0, 0.0, step**2 / variance))
