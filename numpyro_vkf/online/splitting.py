"""Lets the filter hold several modes: finds when one Gaussian misses some, and splits the initial state among many."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_vkf.approximation.iterated_filter import FilterResult, Handover
from numpyro_vkf.approximation.linearisation import Target, initial_covariances, linearise
from numpyro_vkf.approximation.points import normal_points
from numpyro_vkf.solvers import HALF_LOG_TWO_PI, Gaussian, PseudoObservations, multiply, predict, update
from numpyro_vkf.solvers.linalg import invert_upper, matmul, matvec, squared_norm, vecmat
from numpyro_vkf.ssm import StateSpaceModel

_LATTICES = {1: (32, 0.25), 2: (256, 0.4)}  # by the number of directions: points, and their spacing in prior sds
_WIDTH = 0.65  # of a pin, in spacings. The pins then add up to a constant, within a thousandth.
_PROBES, _FADING = 16, 0.1  # points of the prior that show the directions, and how much less each later step counts
_FAR = 3.5  # sds of a filter, beyond which mass counts as missed


def may_have_modes(ssm: StateSpaceModel) -> bool:
    """Whether an observation can split a Gaussian prediction, as a distance or a square does."""
    return any(term.is_curved for term in ssm.observed_terms.values())


def can_split(ssm: StateSpaceModel) -> bool:
    return ssm.is_curved and ssm.has_initial_sites and not ssm.num_nonlinear_params


def _lattice(ssm: StateSpaceModel) -> tuple[np.ndarray, float]:
    """The points (filters, directions) nearest the origin, and their spacing."""
    directions = min(2, int(ssm.latent_components()[0].sum()))
    count, spacing = _LATTICES[directions]
    points = np.indices((count,) * directions).reshape(directions, -1).T - (count - 1) / 2
    return spacing * points[np.argsort(np.sum(points**2, 1), kind="stable")[:count]], spacing


def pin_log_weights(ssm: StateSpaceModel) -> np.ndarray:
    """(filters,): with these weights the `pins` add up to one, so the filters together have the model's own prior."""
    points, _ = _lattice(ssm)
    return np.full(len(points), -points.shape[1] * (math.log(_WIDTH) + HALF_LOG_TWO_PI))


def pins(target: Target) -> tuple[PseudoObservations, Array]:
    """For each filter, a potential that holds time 0 near its point, and the prior's path from there.

    The points vary in the one or two directions that the first observations depend on most.
    """
    ssm, path = target.ssm, target.ssm.prior_path(target.globals_)
    prior = target._replace(ssm=ssm.without_observations())
    gaussian = linearise(prior, path, initial_covariances(prior, path)).linear.smooth().posterior
    scale = gaussian.first_scale

    def early_log_likelihood(white: Array) -> Array:
        at = target.evaluate(ssm.replay(target.globals_, path.at[0].add(matvec(scale, white))))
        terms = ssm.observed_terms.items()
        cells = sum(t.placement.total(t.family.log_density(at.densities[n], at.predictors[n])) for n, t in terms)
        return jnp.sum(cells * _FADING ** jnp.arange(len(path), dtype=float).clip(max=20)[:, None])

    probes = jnp.broadcast_to(normal_points(_PROBES, path.shape[2])[:, None], (_PROBES, *path.shape[1:]))
    slopes = jnp.nan_to_num(jax.vmap(jax.grad(early_log_likelihood))(probes.astype(float)), posinf=0, neginf=0)
    slopes /= jnp.abs(slopes).max(-1, keepdims=True) + 1e-30
    points, spacing = _lattice(ssm)
    directions = jnp.linalg.svd(slopes.swapaxes(0, 1), full_matrices=False)[2][:, : points.shape[1]]
    rows = matmul(directions, invert_upper(scale)) / (_WIDTH * spacing)
    centres = matvec(rows, path[0]) + points[:, None].astype(path.dtype) / (_WIDTH * spacing)
    noise = jnp.zeros((len(points), *path.shape)).at[:, 0].set(vecmat(points[:, None].astype(path.dtype), directions))
    pinned = PseudoObservations(jnp.broadcast_to(rows, (len(points), *rows.shape))[:, None], centres[:, None])
    return pinned, path + jax.vmap(gaussian.centred().sample)(noise)


def missed_variance(target: Target, result: FilterResult, before: Handover | None, noise: Array) -> Array:
    """(steps, series, d): what each pair's variance lacks, because of mass that lies far from the filter's Gaussian.

    Points are drawn from each step's prediction, at standard normal `noise` (points, d), and weighed by its data.
    """
    ssm, (pairs, path, covariances, *_), states = target.ssm, result, target.ssm.state_dim
    linearised, filtered = linearise(target, path, covariances), pairs._replace(mean=pairs.mean - path)
    mean, chol = jax.tree.map(lambda x: jnp.roll(x, 1, 0), jax.vmap(predict)(filtered, linearised.linear.transition))
    if before is not None:
        mean = mean.at[1].set((before.pair - path[1])[:, :states] + before.prediction.mean)
        chol = chol.at[1].set(before.prediction.chol)
    prior = multiply([part for name, part in linearised.parts.items() if name not in ssm.observed_terms])
    predicted = jax.vmap(update)(Gaussian(mean, chol), prior)
    is_later, variance = np.arange(len(path))[:, None, None] > 0, squared_norm(pairs.chol)

    def add(sums: tuple[Array, Array], point: Array) -> tuple[tuple[Array, Array], None]:
        move = jnp.where(is_later, predicted.mean + vecmat(point, predicted.chol.mT), 0.0)
        at, log_weight = target.evaluate(path + move), predicted.log_normaliser - pairs.log_normaliser
        # The model reads a linear parameter from time 0, but a filter holds its own value at every step.
        gap = (path + move - path[:1]).at[..., ssm.num_linear_params :].set(0)
        for name, term in ssm.observed_terms.items():
            predictors = at.predictors[name] + linearised.slopes.change(name, gap)
            log_weight += term.placement.total(term.family.log_density(at.densities[name], predictors))
        squares = (move - filtered.mean) ** 2
        is_far = ((squares > _FAR**2 * variance) & (variance > 0)).any(-1, keepdims=True) & is_later
        weight = jnp.nan_to_num(jnp.exp(log_weight.clip(max=30)))[..., None] / len(noise)
        return (sums[0] + jnp.where(is_far, weight, 0.0), sums[1] + jnp.where(is_far, weight * squares, 0.0)), None

    mass, moment = jax.lax.scan(add, (jnp.zeros_like(path[..., :1]), jnp.zeros_like(path)), noise)[0]
    return moment / (1 + mass)
