"""The Gaussian filter of a chain, given the globals.

A sweep fits every step's terms over that step's own filtered pair, all at once, and then runs a linear filter. At the
fixed point each step has the best Gaussian given its prediction, tilted to its true moments. No step reads a later one.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_vkf.chain import Chain, is_curved, is_linear_gaussian
from numpyro_vkf.gaussian.factors import Regression, Transition, multiply
from numpyro_vkf.gaussian.filter import Belief, Pairs, Tilt, filter_pairs, hand_on, tilted
from numpyro_vkf.gaussian.linalg import matvec, select, squared_norm, total
from numpyro_vkf.inference.expansion import Expansion, Spreads, Target, expand, first_spreads, next_spreads, squared_sds
from numpyro_vkf.inference.precision import rounding
from numpyro_vkf.inference.second_order import second_order
from numpyro_vkf.inference.tilt import find_tilt, tilted_terms

_TOLERANCE = 0.005  # in posterior sds
_LINEAR_TOLERANCE = 30.0  # one sweep is exact there, unless it starts so far away that digits are lost
_PATIENCE = 60  # sweeps that one step may take once all before it have settled
_LONGEST_MOVE = 1.5  # of a log rate, a log scale or a logit in one sweep


class Handover(NamedTuple):
    """Where a filter stopped."""

    pair: Array  # (series, d): the state that the last step hands on, and that step's latent values
    belief: Belief  # about that state, so that a move too small for its last digit is not lost


class Sweeps(NamedTuple):
    pairs: Pairs  # with the means on the path's own scale
    path: Array  # where the last sweep expanded each step
    spreads: Spreads
    change: Array  # (steps, series): what the last sweep still asked for, in posterior sds
    rounding: dict[str, Array]
    handover: Handover


class _Pace(NamedTuple):
    last_step: Array  # (steps, series, d)
    length: Array  # (steps, series): the share of its step that each cell takes


class _Progress(NamedTuple):
    pace: _Pace | None  # None where a full step is exact
    waited: Array  # (steps, series): sweeps since all earlier steps settled
    is_settled: Array  # (steps, series)
    tilt: Tilt | None
    roots: Array | None  # over which the last sweep would average a curved model


def resume_filter(target: Target, handover: Handover, may_give_up: bool) -> Sweeps:
    """Filter the chain's steps as the continuation of earlier ones. Its row 0 is ignored."""
    return run_filter(
        target, jnp.broadcast_to(handover.pair, target.chain.shape), resume=handover.belief, may_give_up=may_give_up
    )


@partial(jax.jit, static_argnames="may_give_up")
def run_filter(
    target: Target,
    prior_path: Array,
    pin: Regression | None = None,
    resume: Belief | None = None,
    may_give_up: bool = False,
) -> Sweeps:
    """Sweep from `prior_path` until every step has settled.

    `pin` is a further factor, with which a search chooses where the filter starts. A search needs only a rough
    filter, with no tilt and no second-order terms.

    `resume` takes the place of row 0, and is about the first state of `prior_path`. A filter that `may_give_up`
    does so after a step that will not settle, and has a log normaliser of NaN from then on.
    """
    chain, grid, states = target.chain, prior_path.shape[:2], target.chain.states
    tolerance = _LINEAR_TOLERANCE if is_linear_gaussian(chain) else _TOLERANCE if pin is None else 2 * _TOLERANCE
    prior_spreads = first_spreads(target, prior_path)

    def by_cell(condition: Array, then: Spreads, otherwise: Spreads) -> Spreads:
        conditions = {name: chain.terms[name].placement.gather(condition)[..., None, None] for name in then}
        return jax.tree.map(jnp.where, conditions, then, otherwise)

    def sweep(state: tuple[Sweeps, _Progress]) -> tuple[Sweeps, _Progress]:
        (_, path, spreads, *_), progress = state
        expansion = expand(target, path, spreads)
        factors = expansion.factors if pin is None else multiply([expansion.factors, pin.around(path)])
        transition = expansion.transition
        if progress.roots is not None:
            pull, drift = second_order(target, expansion, path, progress.roots, None)
            factors = factors._replace(gradient=factors.gradient + pull)
            transition = transition._replace(defect=transition.defect + drift)
        before = resume and resume._replace(mean=(prior_path - path)[1, :, :states] + resume.mean)
        pairs = filter_pairs(factors, transition, before, progress.tilt)
        step = pairs.mean
        moved_spreads, distance = next_spreads(chain, expansion, spreads, pairs.root)
        change, tilt = squared_sds(step, path, pairs.root) + 0.25 * distance, None
        if progress.tilt is not None:
            tilt = find_tilt(chain, expansion, pairs)
            new, old = tilted(pairs, tilt), tilted(pairs, progress.tilt)
            widening = total(jnp.abs(new.root - old.root))
            change += squared_sds(jnp.abs(new.mean - old.mean) + widening, path, new.root)
        change = jnp.sqrt(change if resume is None else change.at[0].set(0))

        step, pace = (step, None) if progress.pace is None else _damped(chain, expansion, pairs, progress.pace)
        is_next = jnp.pad(progress.is_settled[:-1], ((1, 0), (0, 0)), constant_values=True)
        waited = progress.waited + (is_next & ~progress.is_settled)
        is_done = progress.is_settled | (change < tolerance) | (waited > _PATIENCE)
        is_lost = ~jnp.isfinite(change)  # expanded too far from where the filter is: begin again
        is_past_mending = _from_the_first((is_lost | may_give_up) & (waited > _PATIENCE))
        is_settled = ~_from_the_first(~is_done) | is_past_mending

        moved = jnp.where(is_lost[..., None], prior_path, path + step)
        pairs = tilted(pairs, tilt)
        if may_give_up:
            has_given_up = jnp.pad(is_past_mending[:-1], ((1, 0), (0, 0)))
            pairs = pairs._replace(log_normaliser=jnp.where(has_given_up, jnp.nan, pairs.log_normaliser))
        result = Sweeps(
            pairs._replace(mean=path + pairs.mean),
            jnp.where(is_settled[..., None], path, moved),
            by_cell(is_settled, spreads, by_cell(is_lost, prior_spreads, moved_spreads)),
            change * (_TOLERANCE / tolerance),
            lax.cond(is_settled.all(), lambda: rounding(chain, expansion, path), lambda: state[0].rounding),
            _handover(*jax.tree.map(lambda x: x[-1], (path, expansion.at.following, pairs, transition))),
        )
        latest = tilt, None if progress.roots is None else pairs.root
        kept = select(is_settled, progress[-2:], latest)
        return result, _Progress(pace, waited, is_settled, *kept)

    zeros = jnp.zeros(grid)
    pairs = Pairs(prior_path, jnp.zeros((*prior_path.shape, prior_path.shape[-1])), zeros)
    tilt = Tilt(*map(jnp.zeros_like, pairs)) if pin is None and tilted_terms(chain) else None
    roots = pairs.root if pin is None and is_curved(chain) else None
    pace = None if is_linear_gaussian(chain) else _Pace(jnp.zeros_like(prior_path), zeros + 1)
    progress = _Progress(pace, zeros, zeros > 0, tilt, roots)
    handover = Handover(prior_path[0], Belief(prior_path[0, :, :states], pairs.root[0, :, :states, :states]))
    start = Sweeps(pairs, prior_path, prior_spreads, zeros, dict.fromkeys(chain.terms, jnp.zeros(())), handover)
    return lax.while_loop(lambda state: ~state[1].is_settled.all(), sweep, (start, progress))[0]


def _damped(chain: Chain, expansion: Expansion, pairs: Pairs, pace: _Pace) -> tuple[Array, _Pace]:
    """The part of the step to `pairs.mean` that each cell takes. One whose step turns back is overshooting."""
    step, variance, reach = pairs.mean, squared_norm(pairs.root), jnp.zeros_like(pace.length)
    turns_back = total(jnp.where(variance > 0, step * pace.last_step / variance, 0.0)) < 0
    length = jnp.where(turns_back, jnp.maximum(0.5 * pace.length, 0.05), jnp.minimum(1.3 * pace.length, 1.0))
    for name, term in chain.terms.items():
        if not all(term.family.is_residual):
            move = matvec(expansion.jacobians[name], term.placement.gather(step))
            reach += term.placement.total(total(jnp.where(jnp.array(term.family.is_residual), 0.0, move**4)))
    taken = jnp.minimum(length, _LONGEST_MOVE / jnp.sqrt(jnp.sqrt(reach)))
    return taken[..., None] * step, _Pace(jnp.nan_to_num(step), length)


def _from_the_first(flags: Array) -> Array:
    """Whether each series' flag has been set by each step."""
    steps = jnp.arange(len(flags))[:, None]
    return steps >= jnp.where(flags, steps, len(flags)).min(0)


def _handover(reference: Array, state: Array, pair: Pairs, transition: Transition) -> Handover:
    """`pair` is about `reference`, from which the model hands on `state`."""
    belief = hand_on(pair, transition)
    mean, latents = state + belief.mean, (reference + pair.mean)[:, state.shape[-1] :]
    return Handover(jnp.concatenate([mean, latents], -1), belief._replace(mean=(state - mean) + belief.mean))
