"""The bank of Gaussian filters that the guide's filter mixes.

There is one group for each fixed draw of the globals, and groups are never reweighted. A group has one member, unless
the model has per-series coefficients. Then its members are spread over their prior, and each series weighs them by how
well they have predicted it so far. That is causal, where conditioning on the coefficients' posterior would not be.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_vkf.chain import is_linear_gaussian
from numpyro_vkf.filtering.sites import site_mixtures
from numpyro_vkf.gaussian.filter import Belief
from numpyro_vkf.gaussian.linalg import matmul
from numpyro_vkf.gaussian.mixture import Mixture
from numpyro_vkf.gaussian.points import normal_points, sobol_points
from numpyro_vkf.inference.coefficients import fit_prior, with_coefficients
from numpyro_vkf.inference.likelihood import step_objectives
from numpyro_vkf.inference.posterior import Posterior
from numpyro_vkf.inference.sweeps import Handover, resume_filter, run_filter

_GROUPS, _GROUPS_WITH_MEMBERS = 64, 8
_MEMBERS = {1: 64, 2: 128, 3: 256}  # by the number of coefficients
_RULED_OUT = 11.0  # nats below the prior's peak


class Bank(NamedTuple):
    """What sets each filter apart. Axis 0 runs over the groups, and axis 1 over their members."""

    globals_: Array  # (groups, p), unconstrained
    coefficients: Array  # (groups, members, series, q), unconstrained
    log_weights: Array  # (groups, members, series)


class Beliefs(NamedTuple):
    """Where each filter stopped."""

    pair: Array  # (groups, members, series, d): the state after the last step, and that step's latent values
    remainder: Array  # (groups, members, series, n): what rounding left out of that state's mean
    root: Array  # (groups, members, series, n, n), of its covariance
    memory: Array  # (groups, 2, series, hidden): the encoder's


class Group(NamedTuple):
    """One group's results, for every row."""

    sites: dict[str, Mixture]
    log_predictive: Array
    pair_mean: Array
    pair_covariance: Array
    change: Array  # (steps, series), as in `Sweeps`
    rounding: dict[str, Array]
    bank: Bank
    beliefs: Beliefs


def new_bank(posterior: Posterior) -> Bank:
    series, count = posterior.chain.shape[1], posterior.chain.coefficients
    vectors = jnp.zeros((1, 0))
    if size := posterior.centre.size:
        points = normal_points(max(_GROUPS_WITH_MEMBERS if count else _GROUPS, 2 ** (2 * size - 1).bit_length()), size)
        vectors = jax.vmap(posterior.globals_at)(jnp.asarray(points, float))
    if not count:
        return Bank(vectors, jnp.zeros((len(vectors), 1, series, 0)), jnp.zeros((len(vectors), 1, series)))

    def members(vector: Array, noise: Array) -> Bank:
        target = posterior.target(vector)
        # Far-flung members serve a series that lies deep in a long tail, as under a vague half-normal.
        values = (prior := fit_prior(target)).at(jnp.sinh(noise)[:, None])
        log_prior = jax.vmap(lambda x: target.chain.series_log_density(with_coefficients(target, x).globals_)[0])(
            values
        )
        is_possible = log_prior > jnp.nanmax(log_prior, 0) - _RULED_OUT  # the others would only slow the sweeps
        log_weights = log_prior + jnp.sum(0.5 * noise**2 + jnp.log(jnp.cosh(noise)), -1)[:, None]
        log_weights = jax.nn.log_softmax(jnp.where(is_possible, log_weights, -jnp.inf), 0)
        return Bank(vector, jnp.where(is_possible[..., None], values, prior.mean), log_weights)

    points = sobol_points(_MEMBERS[count] * max(len(vectors), _GROUPS_WITH_MEMBERS), count)
    return jax.vmap(members)(vectors, jnp.asarray(points, float).reshape(len(vectors), -1, count))


def coarseness(bank: Bank, steps: Array) -> Array:
    """By how many nats a step the best member predicts better than the next, in the worst series.

    Where that is large, values between them or beyond them would do better still.
    """
    if bank.log_weights.shape[1] == 1:
        return jnp.zeros(())
    best = bank.log_weights.max(1, keepdims=True)
    second = jnp.where(bank.log_weights < best, bank.log_weights, -jnp.inf).max(1)
    return jnp.mean(best[:, 0] - second, 0).max() / (steps + 20)  # the first few steps may differ by chance


def shared_guess(posterior: Posterior, bank: Bank) -> Array | None:
    """A path from which every filter of a linear chain needs only one sweep."""
    target = with_coefficients(posterior.target(posterior.centre), bank.coefficients.mean((0, 1)))
    if bank.log_weights[..., 0].size == 1 or not is_linear_gaussian(target.chain):
        return None
    return run_filter(target, target.chain.prior_path(target.globals_)).pairs.mean


def run_group(posterior: Posterior, bank: Bank, beliefs: Beliefs | None, noise: Array, guess: Array | None) -> Group:
    """One group of `bank`, from the model's start or from its `beliefs`. `noise` is (members, points, d)."""
    shared, memory = posterior.resumed_target(bank.globals_, beliefs and beliefs.memory)
    has_members = len(bank.log_weights) > 1

    def run_member(coefficients: Array, before: Handover | None, noise: Array) -> tuple:
        target = with_coefficients(shared, coefficients)
        if before is None:
            sweeps = run_filter(
                target, target.chain.prior_path(target.globals_) if guess is None else guess, may_give_up=has_members
            )
        else:
            sweeps = resume_filter(target, before, has_members)
        objectives = step_objectives(posterior.chain, target, sweeps.pairs)
        objectives += jnp.pad(target.chain.series_log_density(target.globals_)[1:], ((1, 0), (0, 0)))
        return sweeps, objectives, site_mixtures(target, sweeps.pairs, noise)

    before = beliefs and Handover(beliefs.pair, Belief(beliefs.remainder, beliefs.root))
    sweeps, objectives, sites = jax.vmap(run_member)(bank.coefficients, before, noise)
    weights, log_predictive = None, objectives[0]
    if has_members:
        log_weights, log_predictive = _reweigh(bank.log_weights, objectives)
        weights, bank = len(objectives) * jnp.exp(log_weights), bank._replace(log_weights=log_weights[:, -1])

    def joined(site: Mixture, block: Any) -> Mixture:
        if weights is not None:
            each = jnp.moveaxis(jax.vmap(block.gather)(weights), 1 + block.axes.time, 1)
            site = site._replace(weights=jnp.broadcast_to(each[:, None], site.means.shape))
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), site)

    pairs, (pair, (remainder, root)) = sweeps.pairs, sweeps.handover
    members = Mixture(pairs.mean, None, weights)
    return Group(
        {name: joined(sites[name], block) for name, block, _ in shared.chain.step_sites},
        log_predictive,
        members.mean,
        members.covariance(members.average(matmul(pairs.root, pairs.root.mT))),
        members.average(sweeps.change),
        jax.tree.map(jnp.nanmedian if has_members else jnp.squeeze, sweeps.rounding),
        bank,
        Beliefs(pair, remainder, root, memory),
    )


def _reweigh(log_weights: Array, objectives: Array) -> tuple[Array, Array]:
    """The members' log weights after each step, and the group's log predictive. One that gives NaN drops out."""

    def step(before: Array, objective: Array) -> tuple[Array, tuple[Array, Array]]:
        joint = before + jnp.where(jnp.isfinite(objective), objective, -jnp.inf)
        total = jax.nn.logsumexp(joint, 0)
        return joint - total, (joint - total, total)

    after, log_predictive = jax.lax.scan(step, log_weights, objectives.swapaxes(0, 1))[1]
    return after.swapaxes(0, 1), log_predictive
