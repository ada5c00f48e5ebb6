"""The linear-Gaussian chain that stands in for the model around a reference path."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_vkf.chain import Chain, Evaluation, Globals
from numpyro_vkf.gaussian.factors import HALF_LOG_TWO_PI, Factors, Regression, Transition, multiply, overlay
from numpyro_vkf.gaussian.linalg import largest, matmul, matvec, squared_norm, total, vecmat
from numpyro_vkf.grid import Block
from numpyro_vkf.inference.quadrature import Quadratic, first_spread, fit_quadratic, next_spread

Spreads = dict[str, Array]  # for each term that is not Gaussian, its coordinates' covariance (*elements, k, k)

_FIRST_PADDING, _LATER_PADDING = "the padding of row 0", "the later padding"


class Target(NamedTuple):
    """The density of the path given the globals: the chain's terms, times an encoder's factors if it has any."""

    chain: Chain
    globals_: Globals
    extra: Regression | None = None

    def evaluate(self, path: Array) -> Evaluation:
        return self.chain.evaluate(self.globals_, path)


class Expansion(NamedTuple):
    parts: dict[str, Factors]  # by term
    transition: Transition
    at: Evaluation
    jacobians: dict[str, Array]  # of each term's coordinates in its cell's pair: (*elements, k, d)
    quadratics: dict[str, Quadratic]
    factors: Factors  # the product of the parts


def _transition(chain: Chain, path: Array, following: Array, matrix: Array) -> Transition:
    defect = following[:-1] - path[1:, :, : chain.states]
    return Transition(matrix, jnp.pad(defect, ((0, 1), (0, 0), (0, 0))))


def linearise_transition(target: Target, path: Array) -> Transition:
    def following(shift: Array) -> tuple[Array, Array]:
        return (value := target.evaluate(path + shift).following), value

    matrix, value = jax.jacfwd(following, has_aux=True)(jnp.zeros(path.shape[-1]))
    return _transition(target.chain, path, value, matrix)


def linearise(target: Target, path: Array) -> tuple[Evaluation, Array, dict[str, Array]]:
    """The model at `path`, and the Jacobians of the transition and of each term's coordinates.

    Every element depends on one cell, so shifting one slot of all cells at once gives a whole column of each.
    """
    chain = target.chain

    def moved(shift: Array) -> tuple[tuple, Evaluation]:
        evaluation = target.evaluate(path + shift)
        return evaluation[:2], evaluation

    (matrix, jacobians), at = jax.jacfwd(moved, has_aux=True)(jnp.zeros(path.shape[-1]))
    if slots := chain.constants:
        # The model reads a per-series site from row 0, but a filter holds its own value at every step.
        gap = path[..., :slots] - path[:1, :, :slots]
        shifts = {
            name: matvec(jacobians[name][..., :slots], t.placement.gather(gap)) for name, t in chain.terms.items()
        }
        following = at.following + jnp.pad(matvec(matrix[:, :, slots:, :slots], gap), ((0, 0), (0, 0), (slots, 0)))
        at = at._replace(following=following, coordinates=jax.tree.map(jnp.add, at.coordinates, shifts))
    return at, matrix, jacobians


def expand(target: Target, path: Array, spreads: Spreads) -> Expansion:
    chain, (at, matrix, jacobians) = target.chain, linearise(target, path)
    parts, quadratics = _padding(chain, path), {}
    for name, term in chain.terms.items():
        fit = fit_quadratic(term.family, at.densities[name], at.coordinates[name], spreads.get(name))
        place, jacobian, quadratics[name] = term.placement, jacobians[name], fit
        gradient = place.total(vecmat(fit.gradient, jacobian))
        parts[name] = Factors(place.total(fit.level), gradient, place.rows(matmul(fit.root, jacobian)))
    if target.extra is not None:
        parts["the encoder"] = target.extra.around(path)
    return Expansion(
        parts, _transition(chain, path, at.following, matrix), at, jacobians, quadratics, _product(chain, parts)
    )


def _padding(chain: Chain, path: Array) -> dict[str, Factors]:
    """Standard normal factors on the slots that hold nothing, so that every step has the same shape."""
    is_latent, (steps, _, size) = chain.latent_slots(), path.shape
    is_first, is_own = (np.arange(steps) == 0)[:, None, None], np.arange(size) >= chain.states
    parts = {}
    for name, is_free in {_FIRST_PADDING: is_first, _LATER_PADDING: ~is_first & is_own}.items():
        empty = slots = is_free & ~is_latent
        if chain.live is not None and name == _LATER_PADDING:
            empty, slots = is_free & ~(is_latent & chain.live[..., None]), is_free
        if slots.any():
            weight = jnp.broadcast_to(jnp.asarray(empty, float), path.shape)
            rows = weight[..., None, :] * np.eye(size, dtype=path.dtype)[slots.any((0, 1))]
            parts[name] = Factors(-total(weight * (HALF_LOG_TWO_PI + 0.5 * path**2)), -weight * path, rows)
    return parts


def _product(chain: Chain, parts: dict[str, Factors]) -> Factors:
    """Every row costs time at every step, so the factors of row 0 share theirs with those of the later steps."""
    blocks = {name: term.placement for name, term in chain.terms.items() if isinstance(term.placement, Block)}
    first = {_FIRST_PADDING, *(name for name, block in blocks.items() if not block.has_later_steps)} & parts.keys()
    later = {_LATER_PADDING, *(name for name, block in blocks.items() if block.steps.start)} & parts.keys()
    if not (first and later):
        return multiply(list(parts.values()))
    shared = overlay(*(multiply([parts[name] for name in sorted(names)]) for names in (first, later)))
    return multiply([shared, *(part for name, part in parts.items() if name not in first | later)])


def first_spreads(target: Target, path: Array) -> Spreads:
    at = target.evaluate(path)
    return {
        name: first_spread(term.family, at.densities[name], at.coordinates[name])
        for name, term in target.chain.terms.items()
        if not term.family.is_gaussian
    }


def next_spreads(chain: Chain, expansion: Expansion, spreads: Spreads, roots: Array) -> tuple[Spreads, Array]:
    """The spreads moved towards those that `roots` give, and the squared log distance to them in each cell."""
    moved, distance = {}, jnp.zeros(chain.shape[:2])
    for name, old in spreads.items():
        term, at = chain.terms[name], expansion.at
        loadings = matmul(expansion.jacobians[name], term.placement.gather(roots))
        moved[name], apart = next_spread(term.family, at.densities[name], at.coordinates[name], old, loadings)
        count = term.placement.total(jnp.ones_like(apart))
        distance = jnp.maximum(distance, term.placement.total(apart**2) / jnp.maximum(count, 1))
    return moved, distance


def squared_sds(step: Array, path: Array, roots: Array) -> Array:
    """The largest move of each cell in posterior sds, squared, leaving out what is only rounding."""
    variance = squared_norm(roots)
    step = jnp.maximum(jnp.abs(step) - 8 * jnp.finfo(path.dtype).eps * jnp.abs(path), 0)
    return largest(jnp.where(variance <= 0, 0.0, step**2 / variance))
