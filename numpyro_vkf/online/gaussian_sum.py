"""The components of the Gaussian-sum filter.

There are fixed draws of the globals, which are never reweighted. Each has one Gaussian filter, unless the model has
nonlinear per-series parameters. It then has many, spread over their prior, and each series weighs those by how well
they have predicted it so far. That is causal, where conditioning on the parameters' posterior would not be.

Where one Gaussian would miss a mode, each draw instead has many that start from points spread over the initial state's
prior, and are weighed in the same way.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_vkf.approximation.iterated_filter import Handover, iterated_filter, resume_filter
from numpyro_vkf.approximation.nonlinear_params import fit_prior, with_nonlinear_params
from numpyro_vkf.approximation.points import normal_points, sobol_points
from numpyro_vkf.online.mixture import Mixture, site_mixtures
from numpyro_vkf.online.splitting import may_have_modes, missed_variance, pin_log_weights, pins
from numpyro_vkf.solvers import Gaussian
from numpyro_vkf.solvers.linalg import diagonal, largest, matmul
from numpyro_vkf.variational.family import Variational
from numpyro_vkf.variational.likelihood import step_objectives

_DRAWS, _DRAWS_OF_MANY_FILTERS = 64, 8
_FILTERS = {1: 64, 2: 128, 3: 256}  # for each draw, by the number of nonlinear per-series parameters
_RULED_OUT = 11.0  # nats below the prior's peak


class Components(NamedTuple):
    """What sets each filter apart."""

    globals_: Array  # (draws, p), unconstrained
    nonlinear_params: Array  # (draws, filters, series, q), unconstrained
    log_weights: Array  # (draws, filters, series)


class Predictions(NamedTuple):
    """Where each filter stopped."""

    pair: Array  # (draws, filters, series, d): the state after the last step, and that step's latent values
    remainder: Array  # (draws, filters, series, n): what rounding left out of that state's mean
    chol: Array  # (draws, filters, series, n, n), of its covariance
    memory: Array  # (draws, 2, series, hidden): the encoder's


class DrawResults(NamedTuple):
    """The results for one draw of the globals, at every time index."""

    sites: dict[str, Mixture]
    log_predictive: Array
    pair_mean: Array
    pair_covariance: Array
    change: Array  # (steps, series), as in `FilterResult`
    rounding: dict[str, Array]
    missed: Array  # (steps, series): the most that a variance lacks through missed modes, as a share of itself
    components: Components
    predictions: Predictions


def initial_components(q: Variational, splits: bool = False) -> Components:
    """With `splits`, the filters share out the initial state's prior."""
    series, count = q.ssm.shape[1], q.ssm.num_nonlinear_params
    vectors = jnp.zeros((1, 0))
    if size := q.centre.size:
        draws = max(_DRAWS_OF_MANY_FILTERS if count or splits else _DRAWS, 2 ** (2 * size - 1).bit_length())
        vectors = jax.vmap(q.globals_at)(jnp.asarray(normal_points(draws, size), float))
    if not count:
        each = pin_log_weights(q.ssm) if splits else np.zeros(1)
        log_weights = jnp.broadcast_to(jnp.asarray(each, float)[:, None], (len(vectors), len(each), series))
        return Components(vectors, jnp.zeros((*log_weights.shape, 0)), log_weights)

    def over_the_prior(vector: Array, noise: Array) -> Components:
        target = q.target(vector)
        prior = fit_prior(target)
        # Far-flung values serve a series that lies deep in a long tail, as under a vague half-normal.
        values = prior.at(jnp.sinh(noise)[:, None])
        log_prior = jax.vmap(lambda x: q.ssm.series_log_density(with_nonlinear_params(target, x).globals_)[0])(values)
        is_possible = log_prior > jnp.nanmax(log_prior, 0) - _RULED_OUT  # the others would only slow the iterations
        log_weights = log_prior + jnp.sum(0.5 * noise**2 + jnp.log(jnp.cosh(noise)), -1)[:, None]
        log_weights = jax.nn.log_softmax(jnp.where(is_possible, log_weights, -jnp.inf), 0)
        return Components(vector, jnp.where(is_possible[..., None], values, prior.mean), log_weights)

    points = sobol_points(_FILTERS[count] * max(len(vectors), _DRAWS_OF_MANY_FILTERS), count)
    return jax.vmap(over_the_prior)(vectors, jnp.asarray(points, float).reshape(len(vectors), -1, count))


def coarseness(components: Components, steps: Array) -> Array:
    """By how many nats a step the best filter predicts better than the next, in the worst series.

    Where that is large, values between them or beyond them would do better still.
    """
    if (log_weights := components.log_weights).shape[1] == 1 or not components.nonlinear_params.size:
        return jnp.zeros(())
    best = log_weights.max(1, keepdims=True)
    second = jnp.where(log_weights < best, log_weights, -jnp.inf).max(1)
    return jnp.mean(best[:, 0] - second, 0).max() / (steps + 20)  # the first few steps may differ by chance


def shared_guess(q: Variational, components: Components) -> Array | None:
    """A path from which every filter of a linear model needs only one iteration."""
    target = with_nonlinear_params(q.target(q.centre), components.nonlinear_params.mean((0, 1)))
    if components.log_weights[..., 0].size == 1 or not target.ssm.is_linear_gaussian:
        return None
    return iterated_filter(target, target.ssm.prior_path(target.globals_)).pairs.mean


def filter_given_globals(
    q: Variational, components: Components, predictions: Predictions | None, noise: Array, guess: Array | None
) -> DrawResults:
    """The filters of one draw, from the model's start or from their `predictions`. `noise` is (filters, points, d)."""
    shared, memory = q.resumed_target(components.globals_, predictions and predictions.memory)
    are_many, may_give_up = len(components.log_weights) > 1, bool(q.ssm.num_nonlinear_params)
    starts = pins(shared) if are_many and predictions is None and not q.ssm.num_nonlinear_params else None

    def run_one(nonlinear_params: Array, start: Any, before: Handover | None, noise: Array) -> tuple:
        target = with_nonlinear_params(shared, nonlinear_params)
        if before is None:
            pin, path = start or (None, target.ssm.prior_path(target.globals_) if guess is None else guess)
            result = iterated_filter(target, path, pin, may_give_up=may_give_up)
        else:
            result = resume_filter(target, before, may_give_up)
        objectives = step_objectives(q.ssm, target, result.pairs)
        objectives += jnp.pad(target.ssm.series_log_density(target.globals_)[1:], ((1, 0), (0, 0)))
        missed = missed_variance(target, result, before, noise) if may_have_modes(target.ssm) else 0 * result.path
        return result, objectives, site_mixtures(target, result.pairs, noise), missed

    before = predictions and Handover(predictions.pair, Gaussian(predictions.remainder, predictions.chol))
    results, objectives, sites, missed = jax.vmap(run_one)(components.nonlinear_params, starts, before, noise)
    weights, log_predictive = None, objectives[0]
    if are_many:
        log_weights, log_predictive = _reweigh(components.log_weights, objectives)
        weights = len(objectives) * jnp.exp(log_weights)
        components = components._replace(log_weights=log_weights[:, -1])

    def joined(site: Mixture, block: Any) -> Mixture:
        if weights is not None:
            each = jnp.moveaxis(jax.vmap(block.gather)(weights), 1 + block.axes.time, 1)
            site = site._replace(weights=jnp.broadcast_to(each[:, None], site.means.shape))
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), site)

    pairs, (pair, (remainder, chol)) = results.pairs, results.handover
    mixture = Mixture(pairs.mean, None, weights)
    covariance = mixture.covariance(mixture.average(matmul(pairs.chol, pairs.chol.mT)))
    variance = diagonal(covariance)
    return DrawResults(
        {name: joined(sites[name], block) for name, block, _ in shared.ssm.step_sites},
        log_predictive,
        mixture.mean,
        covariance,
        mixture.average(results.change),
        jax.tree.map(jnp.nanmedian if are_many else jnp.squeeze, results.rounding),
        largest(jnp.where(variance > 0, mixture.average(missed) / variance, 0.0)),
        components,
        Predictions(pair, remainder, chol, memory),
    )


def _reweigh(log_weights: Array, objectives: Array) -> tuple[Array, Array]:
    """The filters' log weights after each step, and their joint log predictive. One that gives NaN drops out."""

    def step(before: Array, objective: Array) -> tuple[Array, tuple[Array, Array]]:
        joint = before + jnp.where(jnp.isfinite(objective), objective, -jnp.inf)
        total = jax.nn.logsumexp(joint, 0)
        return joint - total, (joint - total, total)

    after, log_predictive = jax.lax.scan(step, log_weights, objectives.swapaxes(0, 1))[1]
    return after.swapaxes(0, 1), log_predictive
