"""Weighs a fit's draws, and says what is wrong with it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from numpyro_vkf.diagnostics.evenness import Evenness, measure_evenness, standardised
from numpyro_vkf.diagnostics.subject import Subject
from numpyro_vkf.inference.start import Start
from numpyro_vkf.monte_carlo.importance import BATCH, Latents, weighted_batch
from numpyro_vkf.progress import with_progress

_KEPT_NUMBERS, _KEPT_ROWS = 2**24, (4, 64)  # of the paths, to see how far the weights move them
_MOST_LOST = 0.02  # of the draws
_LARGEST_WIDENING = 1.45


class Weighing(NamedTuple):
    joint: np.ndarray  # (draws,): log weights of all that is inferred from these data
    by_series: np.ndarray  # (draws, series): those given the globals, up to a constant for each series
    elbo: float
    globals_: Evenness | None  # None where they keep their training posterior
    series: Evenness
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


def _globals_problem(subject: Subject, evenness: Evenness, weights: np.ndarray, vectors: np.ndarray) -> str | None:
    shift = weights @ vectors
    widening = np.sqrt(weights @ (vectors - shift) ** 2)
    remedy = "Train for longer, with a decaying learning rate; or call `refine`."
    if evenness.is_uneven[0]:
        return f"The weights of the globals are too uneven to vouch for them. {remedy}"
    if evenness.is_shifted[0]:
        worst = np.abs(shift).argmax()
        return f"The mean of {subject.global_labels[worst]} is about {abs(shift[worst]):.1f} sd off. {remedy}"
    if abs(np.log(widening[worst := np.abs(np.log(widening)).argmax()])) > math.log(_LARGEST_WIDENING):
        return f"The sd of {subject.global_labels[worst]} is about {1 / widening[worst]:.2f} of the truth. {remedy}"
    return None


def which_series(indices: np.ndarray, count: int) -> str:
    if count == 1:
        return "the series"
    return f"series {', '.join(map(str, indices[:5]))}" + f" and {len(indices) - 5} more" * (len(indices) > 5)


def _series_problems(subject: Subject, evenness: Evenness, lost: float) -> list[str]:
    remedy, count = "Train for longer, or call `refine`.", len(evenness.gap)
    if subject.posterior.inputs is not None:
        remedy = (
            "An ObservationLSTM knows only data like its training data: train it on such, or use the default encoder."
        )
    problems = []
    if (uneven := np.flatnonzero(evenness.is_uneven)).size:
        problems.append(f"The weights of {which_series(uneven, count)} are too uneven to vouch for the path. {remedy}")
    if (shifted := np.flatnonzero(evenness.is_shifted & ~evenness.is_uneven)).size:
        most = evenness.shift[shifted].max()
        problems.append(f"The means of {which_series(shifted, count)} are {most:.2f} sd off or more. {remedy}")
    if lost > _MOST_LOST:
        problems.append(
            f"The model's density overflows, or is lost in rounding, at {lost:.0%} of the draws. Tighten the priors, "
            "or use float64 with `numpyro.enable_x64()`."
        )
    return problems


def weigh(
    subject: Subject, start: Start, key: Array, count: int, keep: Callable[[Latents, Array], Any] | None = None
) -> tuple[Weighing, Any]:
    """Draws `count` times or a little more. Also returns what `keep` makes of the first `count` draws."""
    posterior, (steps, series, size) = subject.posterior, subject.posterior.chain.shape
    rows = np.clip(_KEPT_NUMBERS // (count * series * size), *_KEPT_ROWS)
    rows = np.unique(np.linspace(1, steps - 1, rows).astype(int))
    batches = []
    for index in with_progress(range(math.ceil(count / BATCH)), " batches of draws"):
        own_key = jax.random.fold_in(key, index)
        latents, log_weights = weighted_batch(posterior, start, own_key)
        kept = keep and keep(latents, own_key)
        (vector, coefficients, path), log_weights, kept = jax.device_get((latents, log_weights, kept))
        batches.append((vector, np.concatenate([coefficients, path[:, 0]], -1), path[:, rows], log_weights, kept))
    *draws, log_weights, kept = jax.tree.map(lambda *parts: np.concatenate(parts), *batches)
    (vectors, heads, paths), (prior, own, evidence) = map(standardised, draws), map(_finite, log_weights)

    by_series = _centred_by_batch(own - evidence) if posterior.centre.size else own
    of_series, of_globals, problem = measure_evenness(by_series, heads, paths)[0], None, None
    joint, elbo = by_series.sum(1), own.sum(1).mean()
    if not subject.keeps_globals:
        joint = prior + own.sum(1)
        elbo = joint.mean()
    if subject.infers_globals:
        of_globals, weights = measure_evenness(
            _centred_by_batch(prior + evidence.sum(1))[:, None], vectors[:, None], None
        )
        problem = _globals_problem(subject, of_globals, weights[0], vectors)
    is_lost = ~np.isfinite(log_weights.prior[:, None] + log_weights.series)
    joint, by_series = np.where(is_lost.any(1), -np.inf, joint), np.where(is_lost, -np.inf, by_series)
    problems = _series_problems(subject, of_series, is_lost.mean(0).max())
    weighing = Weighing(joint[:count], by_series[:count], float(elbo), of_globals, of_series, problem, problems)
    return weighing, jax.tree.map(lambda x: x[:count], kept)
