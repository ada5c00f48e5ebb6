"""Weighs a fit's draws, and says what is wrong with it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from numpyro_vkf.diagnostics.advice import CORRECT, contradiction, globals_problem, is_loss_falling, weighted_moments
from numpyro_vkf.diagnostics.fit import Fit
from numpyro_vkf.diagnostics.importance import BATCH, Latents, weighted_batch
from numpyro_vkf.diagnostics.psis import PSIS, run_psis, standardised
from numpyro_vkf.runtime.progress import with_progress

_KEPT_NUMBERS, _KEPT_STEPS = 2**24, (4, 64)  # of the paths, to see how far the weights move them
_MOST_LOST = 0.02  # of the draws
# What `fit` asks of the guide's own draws: the effective share, Pareto k, and how far the weights move a mean or an sd.
_TIGHT_SHARE, _TIGHT_K, _TIGHT_SHIFT, _TIGHT_WIDENING = 0.85, 0.5, 0.03, 1.08


class WeightDiagnostics(NamedTuple):
    joint: np.ndarray  # (draws,): log weights of all that is inferred from these data
    by_series: np.ndarray  # (draws, series): those given the globals, up to a constant for each series
    elbo: float
    globals_: PSIS | None  # None where they keep their training posterior
    series: PSIS
    globals_problem: str | None  # on new data, that they contradict the globals
    series_problems: list[str]
    is_tight: bool  # whether the draws are about as good as exact ones

    @property
    def problems(self) -> list[str]:
        return ([self.globals_problem] if self.globals_problem else []) + self.series_problems


def _centred_by_batch(log_weights: np.ndarray) -> np.ndarray:
    batches = log_weights.reshape(-1, BATCH, *log_weights.shape[1:])
    return (batches - batches.mean(1, keepdims=True)).reshape(log_weights.shape)


def _finite(log_weights: np.ndarray) -> np.ndarray:
    """A draw at which the model overflows or rounds badly says nothing, so it gets a typical weight."""
    masked = np.ma.masked_invalid(log_weights.astype(float))
    return np.where(masked.mask, np.ma.filled(np.ma.median(masked, 0), 0.0), masked.data)


def which_series(indices: np.ndarray, count: int) -> str:
    if count == 1:
        return "the series"
    return f"series {', '.join(map(str, indices[:5]))}" + f" and {len(indices) - 5} more" * (len(indices) > 5)


def _series_problems(fit: Fit, psis: PSIS, lost: float) -> list[str]:
    remedy, count = CORRECT, len(psis.gap)
    if fit.q.inputs is not None:
        remedy = (
            "An ObservationLSTM knows only data like its training data: train it on such, or use the default encoder."
        )
    problems = []
    if (uneven := np.flatnonzero(psis.is_uneven)).size:
        problems.append(f"The weights of {which_series(uneven, count)} are too uneven to vouch for the path. {remedy}")
    if (shifted := np.flatnonzero(psis.is_shifted & ~psis.is_uneven)).size:
        most = psis.shift[shifted].max()
        problems.append(f"The means of {which_series(shifted, count)} are {most:.2f} sd off or more. {remedy}")
    if lost > _MOST_LOST:
        problems.append(
            f"The model's density overflows, or is lost in rounding, at {lost:.0%} of the draws. Tighten the priors, "
            "or use float64 with `numpyro.enable_x64()`."
        )
    return problems


def _is_tight(psis: PSIS, count: int) -> bool:
    is_even = (psis.effective_draws > _TIGHT_SHARE * count) & (psis.pareto_k < _TIGHT_K)
    return bool(np.all(is_even & (psis.shift < _TIGHT_SHIFT)))


def weigh(
    fit: Fit, key: Array, count: int, keep: Callable[[Latents, Array], Any] | None = None
) -> tuple[WeightDiagnostics, Any]:
    """Draws `count` times or a little more. Also returns what `keep` makes of the first `count` draws."""
    q, approximation = fit.posterior.proposal
    steps, series, size = q.ssm.shape
    num_kept = np.clip(_KEPT_NUMBERS // (count * series * size), *_KEPT_STEPS)
    times = np.unique(np.linspace(min(1, steps - 1), steps - 1, num_kept).astype(int))
    batches = []
    for index in with_progress(range(math.ceil(count / BATCH)), "batch"):
        own_key = jax.random.fold_in(key, index)
        latents, log_weights = weighted_batch(q, approximation, own_key)
        kept = keep and keep(latents, own_key)
        (vector, nonlinear_params, path), log_weights, kept = jax.device_get((latents, log_weights, kept))
        batches.append((vector, np.concatenate([nonlinear_params, path[:, 0]], -1), path[:, times], log_weights, kept))
    *draws, log_weights, kept = jax.tree.map(lambda *parts: np.concatenate(parts), *batches)
    vectors, series_params, paths = map(standardised, draws)
    prior, own, evidence = map(_finite, log_weights)

    by_series = _centred_by_batch(own - evidence) if q.centre.size else own
    of_series, _ = run_psis(by_series, series_params, paths)
    of_globals, problem, is_tight = None, None, _is_tight(of_series, len(own))
    joint, elbo = by_series.sum(1), own.sum(1).mean()
    if not fit.keeps_globals:
        joint = prior + own.sum(1)
        elbo = joint.mean()
    if fit.infers_globals:
        of_globals, weights = run_psis(_centred_by_batch(prior + evidence.sum(1))[:, None], vectors[:, None], None)
        moments = weighted_moments(weights[0], vectors)
        problem = globals_problem(q.global_labels, of_globals, moments, is_loss_falling(vectors, joint))
        is_tight &= _is_tight(of_globals, len(own)) and np.abs(np.log(moments[1])).max() < math.log(_TIGHT_WIDENING)
    elif q.centre.size:
        problem = contradiction(q.global_labels, vectors, evidence.sum(1), math.prod(q.ssm.grid))
    is_lost = ~np.isfinite(log_weights.prior[:, None] + log_weights.series)
    joint, by_series = np.where(is_lost.any(1), -np.inf, joint), np.where(is_lost, -np.inf, by_series)
    problems = _series_problems(fit, of_series, is_lost.mean(0).max())
    judged = of_globals, of_series, problem, problems, bool(is_tight and not (problem or problems))
    found = WeightDiagnostics(joint[:count], by_series[:count], float(elbo), *judged)
    return found, jax.tree.map(lambda x: x[:count], kept)
