"""Chooses how many paths a draw weighs, and in how many blocks of time, from the spread of their weights."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_vkf.approximation.gaussian import Approximation
from numpyro_vkf.runtime.compiling import jit_once
from numpyro_vkf.runtime.eager import eagerly, fetched, is_concrete, is_on_host
from numpyro_vkf.variational.family import Draw, ResamplingPlan, Variational, sampler, standard_noise
from numpyro_vkf.variational.resampling import ROUND, SHORTEST_BLOCK, random_round, weigh_round

_MOST_PATHS, _AFFORDABLE = (64, 512), 2**15  # the limit lies between those, so that all the paths hold so many numbers
_MOST_BUDGETS = 4  # times that many numbers
_MOST_PILOTS, _PILOT_NUMBERS = 16, 2**15  # rounds that a plan is made from; and the numbers in one path of each, in all
_LONGEST_BLOCK = 2048  # steps
_BLOCK_VARIANCE = 1.0  # of a block's log weight
_TOLERATED = 0.005  # variance of a series' log weight, over the root of its length
_DENSE_SHARE = 0.25  # of that, for a dense path, whose draws cost little beside its factorisation
_WORTHWHILE = 8.0  # times that variance, below which one path will do
_BY_CHANCE = 0.25  # what the largest of many pilots' variances gains, for each unit of the log of their number
# How the variance changes in training. The start lies where it is small, but an LSTM that sees all the misfit cuts it.
_GROWTH, _LEFT_BY_LSTM = 2.5, 0.12
_WIDE = 2.0  # variance of a log rate or log scale, beyond which a few Hermite coefficients do not describe its misfit
_UNSEEN = 3  # times that the variance and the budget count under heavy tails, where a pilot misses rare large weights
_PULL = 3.0  # on the globals, in sds, for each unit of variance over the root of the length
_HOPELESS = 6.0  # nats below the best path
_INHERITED = 0.15  # of a shortest block's variance, that may come from the blocks before it


class _Spread(NamedTuple):
    """Of a path's log weight."""

    variance: Any  # (series,)
    inherited: Any  # the share of a shortest block's variance that is due to the noise before it


class TrainingPlan(NamedTuple):
    """How a training step resamples. Where it need not, `record` is a plain zero, which a traced step can tell too."""

    record: np.ndarray = np.zeros(())  # kept among the params: a step's share of the variance, and the inherited share
    distance: float = 0.0  # about how many sds the Gaussian's misfit has pulled the start of the globals


@jit_once
def _pilot(q: Variational, draw: Draw, key: Array) -> Array:
    """(3, series): the variance of the runs' log weights; that of all but the first; and how much of it they inherit.

    Each run is weighed again with its own noise, after another path's history.
    """
    (noises, _), (run, within) = random_round(q, key, ROUND, 0), np.divmod(np.arange(q.ssm.shape[0]), SHORTEST_BLOCK)
    spliced = jnp.where((run % 2 == 0)[:, None, None], noises, noises[::-1])
    runs = weigh_round(q, draw, jnp.concatenate([noises, spliced]), SHORTEST_BLOCK, (within == 0)[:, None])
    own, again = (runs - runs[:ROUND].max(0)).clip(-_HOPELESS).reshape(2, ROUND, *runs.shape[1:])
    again = jnp.where((np.arange(run[-1] + 1) % 2 == 0)[:, None], again, again[::-1])
    variance, inherited = own.var(0, ddof=1), 0.5 * (own - again).var(0, ddof=1)
    return jnp.stack([variance.sum(0), variance[1:].sum(0), inherited[1:].sum(0)])


def _spread(q: Variational, approximation: Approximation) -> _Spread | None:
    """From pilot paths. They are never kept, so they bias no weight.

    None where the proposal is exact, or where an `ObservationLSTM` is meant to answer alone.
    """
    if q.ssm.is_linear_gaussian or q.inputs is not None:
        return None
    sample, count = sampler(q, approximation), np.clip(_PILOT_NUMBERS // math.prod(q.ssm.shape), 1, _MOST_PILOTS)

    def pilot(seed: Any) -> Array:
        key = jax.random.key(2**30 + seed)
        return _pilot(q.bare, sample(standard_noise(q.bare, key)), key)

    if is_concrete((q, approximation)):  # a loop in Python reuses what `svi.init` compiled
        total: Any = sum(fetched(pilot(seed)) for seed in range(count))
    else:
        total = lax.map(pilot, jnp.arange(count)).sum(0)
    return _Spread(total[0] / count, total[2].sum() / (total[1].sum() + 1e-12))


def _has_shared_unknowns(q: Variational) -> bool:
    return bool(q.centre.size or q.learned.model_params)


def _plan(q: Variational, spread: _Spread, is_new_data: bool = False) -> ResamplingPlan:
    (_, series, size), xp = q.ssm.shape, np if is_on_host((spread, q.ssm.live)) else jnp
    steps = q.ssm.shape[0] if q.ssm.live is None else xp.asarray(q.ssm.live).sum(0)  # by series, less any padding
    variance = xp.broadcast_to(xp.asarray(spread.variance), series)
    caution = _UNSEEN if q.ssm.has_heavy_tails else 1
    # A block is judged after one history and kept after another, so it must outlast the posterior's memory.
    shortest = SHORTEST_BLOCK * xp.maximum(1, xp.asarray(spread.inherited) / _INHERITED) ** 2
    blocks = xp.round(caution * variance / _BLOCK_VARIANCE).clip(-(-steps // _LONGEST_BLOCK), 1 + steps // shortest)
    # The pull on the globals grows with the divergence of all the series, and their sds shrink as the root of the data.
    sharing = series * q.ssm.scale if _has_shared_unknowns(q) and not is_new_data else 1
    tolerated = _TOLERATED * ((size * _DENSE_SHARE**2 if q.ssm.is_dense else steps) / sharing) ** 0.5
    paths = blocks * xp.expm1((caution * variance / blocks).clip(max=10)) / tolerated
    # What blocks cannot split up takes more paths.
    budget = _AFFORDABLE * xp.clip(shortest / SHORTEST_BLOCK, caution, _MOST_BUDGETS)
    most = xp.clip(budget // (steps * series * size), *_MOST_PATHS)
    # Among many series some pilot is high by chance, and every series would wait for that one's rounds.
    worthwhile = _WORTHWHILE * (1 + _BY_CHANCE * math.log(series) * is_new_data)
    rounds = xp.where(variance > worthwhile * tolerated, xp.ceil(paths.clip(max=most) / ROUND), 0)
    return ResamplingPlan(rounds.astype("int32"), blocks)


def planned(q: Variational, approximation: Approximation, is_new_data: bool = False) -> Variational:
    """q with a plan for these data. It has none if no series needs one, so that nothing more is compiled."""
    with eagerly((q, approximation)):
        if (spread := _spread(q, approximation)) is None:
            return q
        plan = _plan(q, spread, is_new_data)
    return q if is_on_host(plan) and not plan.rounds.any() else replace(q, plan=plan)


def _lstm_sees_all(q: Variational, approximation: Approximation) -> bool:
    """Whether its inputs, which take one linear predictor at a time, describe all the misfit."""
    families = {name: term.family for name, term in q.ssm.terms.items()}
    variances = [x for name, x in approximation.point.covariances.items() if any(families[name].is_linked)]
    is_wide = any(fetched(x).max() > _WIDE for x in jax.tree.leaves(variances))
    return not (q.ssm.is_curved or is_wide) and all(len(family.is_residual) == 1 for family in families.values())


def plan_training(q: Variational, approximation: Approximation) -> TrainingPlan:
    """From where training starts."""
    # With nothing shared there is no bias to remove, and a panel teaches the LSTM enough from one path a series.
    is_needless = not _has_shared_unknowns(q) and q.ssm.shape[1] > 1
    if is_needless or (spread := _spread(q, approximation)) is None:
        return TrainingPlan()
    (steps, series, _), variance = q.ssm.shape, float(spread.variance.mean())
    will_learn = _lstm_sees_all(q, approximation) and not np.any(q.learned.encoder["lstm_output"])
    expected = _Spread(variance * _GROWTH * (_LEFT_BY_LSTM if will_learn else 1), float(spread.inherited))
    if not _plan(q, expected).rounds.any():
        return TrainingPlan()
    record = np.array([expected.variance / steps, expected.inherited])
    return TrainingPlan(record, _PULL * variance * math.sqrt(series / steps))


def planned_for_training(q: Variational, record: Any) -> Variational:
    """q with the plan for a `TrainingPlan.record`, which may be None."""
    if not np.ndim(record) or q.ssm.is_linear_gaussian:
        return q
    return replace(q, plan=_plan(q, _Spread(record[0] * q.ssm.shape[0], record[1])))
