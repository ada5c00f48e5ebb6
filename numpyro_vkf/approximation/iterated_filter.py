"""The Gaussian filter of a nonlinear model given the globals, by iterated posterior linearisation.

An iteration linearises every step over that step's own filtered pair, all at once, and then runs a Kalman filter. At
the fixed point each step has the variational Gaussian given its prediction, with its moments matched to the true ones.
No step reads a later one.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_vkf.approximation.linearisation import (
    Covariances,
    LinearisedModel,
    Target,
    initial_covariances,
    linearise,
    next_covariances,
    squared_sds,
)
from numpyro_vkf.approximation.moment_matching import match_moments, matched_terms
from numpyro_vkf.approximation.rounding import rounding
from numpyro_vkf.approximation.second_order import second_order
from numpyro_vkf.solvers import Gaussian, MomentMatch, PseudoObservations, Transition, TwoSlice, predict
from numpyro_vkf.solvers.linalg import select, squared_norm, total
from numpyro_vkf.ssm import StateSpaceModel

_TOLERANCE = 0.005  # in posterior sds
_LINEAR_TOLERANCE = 30.0  # one iteration is exact there, unless it starts so far away that digits are lost
_PATIENCE = 60  # iterations that one step may take once all before it have settled
_LONGEST_MOVE = 1.5  # of a log rate, a log scale or a logit in one iteration


class Handover(NamedTuple):
    """Where a filter stopped."""

    pair: Array  # (series, d): the next state after the last step, and that step's latent values
    prediction: Gaussian  # about that state, so that a move too small for its last digit is not lost


class FilterResult(NamedTuple):
    pairs: TwoSlice  # with the means on the path's own scale
    path: Array  # where the last iteration linearised each step
    covariances: Covariances
    change: Array  # (steps, series): what the last iteration still asked for, in posterior sds
    rounding: dict[str, Array]
    handover: Handover


class _Pace(NamedTuple):
    last_step: Array  # (steps, series, d)
    length: Array  # (steps, series): the share of its step that each cell takes


class _Progress(NamedTuple):
    pace: _Pace | None  # None where a full step is exact
    waited: Array  # (steps, series): iterations since all earlier steps settled
    is_settled: Array  # (steps, series)
    match: MomentMatch | None
    chols: Array | None  # over which the last iteration would average a curved model


def resume_filter(target: Target, handover: Handover, may_give_up: bool) -> FilterResult:
    """Filter the model's steps as the continuation of earlier ones. Its time 0 is ignored."""
    path = jnp.broadcast_to(handover.pair, target.ssm.shape)
    return iterated_filter(target, path, resume=handover.prediction, may_give_up=may_give_up)


@partial(jax.jit, static_argnames=["may_give_up", "is_rough"])
def iterated_filter(
    target: Target,
    prior_path: Array,
    pin: PseudoObservations | None = None,
    resume: Gaussian | None = None,
    may_give_up: bool = False,
    is_rough: bool = False,
) -> FilterResult:
    """Iterate from `prior_path` until every step has settled.

    `pin` is a further potential on time 0, which chooses where the filter starts. One that `is_rough`, as a search
    needs, has no moment matching and no second-order terms.

    `resume` takes the place of time 0, and is about the first state of `prior_path`. A filter that `may_give_up`
    does so after a step that will not settle, and has a log normaliser of NaN from then on.
    """
    ssm, grid, states = target.ssm, prior_path.shape[:2], target.ssm.state_dim
    tolerance = _LINEAR_TOLERANCE if ssm.is_linear_gaussian else 2 * _TOLERANCE if is_rough else _TOLERANCE
    pin = jax.tree.map(lambda x: jnp.pad(x, [(0, grid[0] - 1)] + [(0, 0)] * (x.ndim - 1)), pin)
    prior_covariances = initial_covariances(target, prior_path)

    def by_cell(condition: Array, then: Covariances, otherwise: Covariances) -> Covariances:
        conditions = {name: ssm.terms[name].placement.gather(condition)[..., None, None] for name in then}
        return jax.tree.map(jnp.where, conditions, then, otherwise)

    def iterate(state: tuple[FilterResult, _Progress]) -> tuple[FilterResult, _Progress]:
        (_, path, covariances, *_), progress = state
        linearised = linearise(target, path, covariances)
        linear = linearised.linear if pin is None else linearised.linear.times(pin.around(path))
        if progress.chols is not None:
            linear = linear.shifted(*second_order(target, linearised, path, progress.chols, None))
        before = resume and resume._replace(mean=(prior_path - path)[1, :, :states] + resume.mean)
        pairs = linear.filter(before, progress.match)
        step = pairs.mean
        moved_covariances, distance = next_covariances(linearised, covariances, pairs.chol)
        change, match = squared_sds(step, path, pairs.chol) + 0.25 * distance, None
        if progress.match is not None:
            match = match_moments(ssm, linearised, pairs)
            new, old = pairs.matched(match), pairs.matched(progress.match)
            widening = total(jnp.abs(new.chol - old.chol))
            change += squared_sds(jnp.abs(new.mean - old.mean) + widening, path, new.chol)
        change = jnp.sqrt(change if resume is None else change.at[0].set(0))

        step, pace = (step, None) if progress.pace is None else _damped(ssm, linearised, pairs, progress.pace)
        is_next = jnp.pad(progress.is_settled[:-1], ((1, 0), (0, 0)), constant_values=True)
        waited = progress.waited + (is_next & ~progress.is_settled)
        is_done = progress.is_settled | (change < tolerance) | (waited > _PATIENCE)
        is_lost = ~jnp.isfinite(change)  # linearised too far from where the filter is: begin again
        is_past_mending = _from_the_first((is_lost | may_give_up) & (waited > _PATIENCE))
        is_settled = ~_from_the_first(~is_done) | is_past_mending

        moved = jnp.where(is_lost[..., None], prior_path, path + step)
        pairs = pairs.matched(match)
        if may_give_up:
            has_given_up = jnp.pad(is_past_mending[:-1], ((1, 0), (0, 0)))
            pairs = pairs._replace(log_normaliser=jnp.where(has_given_up, jnp.nan, pairs.log_normaliser))
        last = jax.tree.map(lambda x: x[-1], (path, linearised.slopes.at.next_state, pairs, linear.transition))
        result = FilterResult(
            pairs._replace(mean=path + pairs.mean),
            jnp.where(is_settled[..., None], path, moved),
            by_cell(is_settled, covariances, by_cell(is_lost, prior_covariances, moved_covariances)),
            change * (_TOLERANCE / tolerance),
            lax.cond(is_settled.all(), lambda: rounding(linearised, path), lambda: state[0].rounding),
            _handover(*last),
        )
        latest = match, None if progress.chols is None else pairs.chol
        kept = select(is_settled, progress[-2:], latest)
        return result, _Progress(pace, waited, is_settled, *kept)

    zeros = jnp.zeros(grid)
    pairs = TwoSlice(prior_path, jnp.zeros((*prior_path.shape, prior_path.shape[-1])), zeros)
    match = MomentMatch(*map(jnp.zeros_like, pairs)) if not is_rough and matched_terms(ssm) else None
    chols = pairs.chol if not is_rough and ssm.is_curved else None
    pace = None if ssm.is_linear_gaussian else _Pace(jnp.zeros_like(prior_path), zeros + 1)
    progress = _Progress(pace, zeros, zeros > 0, match, chols)
    handover = Handover(prior_path[0], Gaussian(prior_path[0, :, :states], pairs.chol[0, :, :states, :states]))
    no_rounding = dict.fromkeys(ssm.terms, jnp.zeros(()))
    initial = FilterResult(pairs, prior_path, prior_covariances, zeros, no_rounding, handover)
    return lax.while_loop(lambda state: ~state[1].is_settled.all(), iterate, (initial, progress))[0]


def _damped(ssm: StateSpaceModel, linearised: LinearisedModel, pairs: TwoSlice, pace: _Pace) -> tuple[Array, _Pace]:
    """The part of the step to `pairs.mean` that each cell takes. One whose step turns back is overshooting."""
    step, variance, reach = pairs.mean, squared_norm(pairs.chol), jnp.zeros_like(pace.length)
    turns_back = total(jnp.where(variance > 0, step * pace.last_step / variance, 0.0)) < 0
    length = jnp.where(turns_back, jnp.maximum(0.5 * pace.length, 0.05), jnp.minimum(1.3 * pace.length, 1.0))
    for name, term in ssm.terms.items():
        if not all(term.family.is_residual):
            move = linearised.slopes.change(name, step)
            reach += term.placement.total(total(jnp.where(jnp.array(term.family.is_residual), 0.0, move**4)))
    taken = jnp.minimum(length, _LONGEST_MOVE / jnp.sqrt(jnp.sqrt(reach)))
    return taken[..., None] * step, _Pace(jnp.nan_to_num(step), length)


def _from_the_first(flags: Array) -> Array:
    """Whether each series' flag has been set by each step."""
    steps = jnp.arange(len(flags))[:, None]
    return steps >= jnp.where(flags, steps, len(flags)).min(0)


def _handover(point: Array, state: Array, pair: TwoSlice, transition: Transition) -> Handover:
    """`pair` is in deviations from `point`, at which the model's next state is `state`."""
    prediction = predict(pair, transition)
    mean, latents = state + prediction.mean, (point + pair.mean)[:, state.shape[-1] :]
    return Handover(jnp.concatenate([mean, latents], -1), prediction._replace(mean=(state - mean) + prediction.mean))
