"""Weighs a fit's draws, and says what is wrong with it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from numpyro_vkf.approximation.gaussian import Approximation
from numpyro_vkf.diagnostics.fit import Fit
from numpyro_vkf.diagnostics.importance import BATCH, Latents, weighted_batch
from numpyro_vkf.diagnostics.psis import PSIS, run_psis, standardised
from numpyro_vkf.runtime.progress import with_progress

_KEPT_NUMBERS, _KEPT_STEPS = 2**24, (4, 64)  # of the paths, to see how far the weights move them
_MOST_LOST = 0.02  # of the draws
_LARGEST_WIDENING = 1.45


class WeightDiagnostics(NamedTuple):
    joint: np.ndarray  # (draws,): log weights of all that is inferred from these data
    by_series: np.ndarray  # (draws, series): those given the globals, up to a constant for each series
    elbo: float
    globals_: PSIS | None  # None where they keep their training posterior
    series: PSIS
    globals_problem: str | None
    series_problems: list[str]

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


def _globals_problem(fit: Fit, psis: PSIS, weights: np.ndarray, vectors: np.ndarray) -> str | None:
    shift = weights @ vectors
    widening = np.sqrt(weights @ (vectors - shift) ** 2)
    remedy = "Train for longer, with a decaying learning rate; or call `refine`."
    if psis.is_uneven[0]:
        return f"The weights of the globals are too uneven to vouch for them. {remedy}"
    if psis.is_shifted[0]:
        worst = np.abs(shift).argmax()
        return f"The mean of {fit.global_labels[worst]} is about {abs(shift[worst]):.1f} sd off. {remedy}"
    worst = np.abs(np.log(widening)).argmax()
    if abs(np.log(widening[worst])) > math.log(_LARGEST_WIDENING):
        return f"The sd of {fit.global_labels[worst]} is about {1 / widening[worst]:.2f} of the truth. {remedy}"
    return None


def which_series(indices: np.ndarray, count: int) -> str:
    if count == 1:
        return "the series"
    return f"series {', '.join(map(str, indices[:5]))}" + f" and {len(indices) - 5} more" * (len(indices) > 5)


def _series_problems(fit: Fit, psis: PSIS, lost: float) -> list[str]:
    remedy, count = "Train for longer, or call `refine`.", len(psis.gap)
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


def weigh(
    fit: Fit, approximation: Approximation, key: Array, count: int, keep: Callable[[Latents, Array], Any] | None = None
) -> tuple[WeightDiagnostics, Any]:
    """Draws `count` times or a little more. Also returns what `keep` makes of the first `count` draws."""
    q = fit.q
    steps, series, size = q.ssm.shape
    num_kept = np.clip(_KEPT_NUMBERS // (count * series * size), *_KEPT_STEPS)
    times = np.unique(np.linspace(min(1, steps - 1), steps - 1, num_kept).astype(int))
    batches = []
    for index in with_progress(range(math.ceil(count / BATCH)), " batches of draws"):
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
    of_globals, problem = None, None
    joint, elbo = by_series.sum(1), own.sum(1).mean()
    if not fit.keeps_globals:
        joint = prior + own.sum(1)
        elbo = joint.mean()
    if fit.infers_globals:
        of_globals, weights = run_psis(_centred_by_batch(prior + evidence.sum(1))[:, None], vectors[:, None], None)
        problem = _globals_problem(fit, of_globals, weights[0], vectors)
    is_lost = ~np.isfinite(log_weights.prior[:, None] + log_weights.series)
    joint, by_series = np.where(is_lost.any(1), -np.inf, joint), np.where(is_lost, -np.inf, by_series)
    problems = _series_problems(fit, of_series, is_lost.mean(0).max())
    found = WeightDiagnostics(joint[:count], by_series[:count], float(elbo), of_globals, of_series, problem, problems)
    return found, jax.tree.map(lambda x: x[:count], kept)
