"""What importance weights say of a fit, and which of that is a problem."""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from numpyro_vkf.chunks import with_progress
from numpyro_vkf.diagnostics.subject import Subject
from numpyro_vkf.inference.importance import BATCH, Latents, weighted_batch
from numpyro_vkf.inference.start import Start

_CONSTANT = 0.1  # nats between the largest and the smallest of weights that differ by rounding alone
_KEPT_NUMBERS, _KEPT_ROWS = 2**24, (4, 64)  # of the paths, to see how far the weights move them
_LEAST_SHARE, _MOST_LOST = 0.1, 0.02  # of the draws
_LARGEST_K, _EVEN_SHARE = 0.7, 0.25
_LARGEST_STATIC_SHIFT, _LARGEST_PATH_SHIFT, _LARGEST_WIDENING = 0.25, 0.12, 1.45


class Evenness(NamedTuple):
    """Of some sets of weights, an entry each."""

    pareto_k: np.ndarray
    effective_draws: np.ndarray
    gap: np.ndarray  # the log of the mean weight less the mean log weight: an estimate of KL(q, p)
    shift: np.ndarray  # of the mean that the weights move most, in sds, less twice its Monte Carlo error
    is_uneven: np.ndarray
    is_shifted: np.ndarray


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


def _smooth(log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pareto-smoothed, normalised weights (sets, draws), and each set's k."""
    import arviz

    weights, k = np.full(log_weights.shape, 1 / log_weights.shape[1]), np.zeros(len(log_weights))
    if (varies := np.ptp(log_weights, 1) > _CONSTANT).any():
        untied = log_weights[varies] + np.linspace(0, 1e-6, log_weights.shape[1])
        untied = np.maximum(untied - untied.max(1, keepdims=True), np.linspace(-301, -300, untied.shape[1]))
        with warnings.catch_warnings(action="ignore"):  # of a large k, which is reported
            if arviz.__version__.startswith("0."):
                smoothed, k[varies] = arviz.psislw(untied)
            else:
                from arviz_stats.base import array_stats

                smoothed, k[varies] = array_stats.psislw(-untied)  # it takes a log likelihood
        weights[varies] = np.exp(smoothed)
    return weights, np.nan_to_num(k, nan=np.inf, posinf=np.inf)


def _standardised(draws: np.ndarray) -> np.ndarray:
    """Along axis 0. What varies by rounding alone becomes zero."""
    mean, sd = draws.mean(0, dtype=float), draws.std(0, dtype=float)
    return np.nan_to_num((draws - mean) / np.where(sd > 1e-6 * np.abs(mean), sd, np.inf))


def _evenness(log_weights: np.ndarray, statics: np.ndarray, rows: np.ndarray | None) -> tuple[Evenness, np.ndarray]:
    """For `log_weights` (draws, sets), standardised `statics` (draws, sets, k) and `rows` (draws, rows, sets, d)."""
    (weights, k), count = _smooth(log_weights.T), len(log_weights)
    effective, top = 1 / np.sum(weights**2, 1), log_weights.max(0)
    gap = np.log(np.exp(log_weights - top).mean(0)) + top - log_weights.mean(0)
    excess = weights - 1 / count

    def shifts(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shift = np.einsum("sn,n...sk->...sk", excess, draws)
        return shift, np.einsum("sn,n...sk->...sk", excess**2, (draws - shift) ** 2)

    shift, variance = shifts(statics)
    shift = (np.abs(shift) - 2 * np.sqrt(variance)).max(-1, initial=0)
    is_shifted = shift > _LARGEST_STATIC_SHIFT
    if rows is not None:
        moved, variance = shifts(rows)
        along_path = np.sqrt((moved**2 - 2 * variance).mean(0).max(-1, initial=0))
        shift, is_shifted = np.maximum(shift, along_path), is_shifted | (along_path > _LARGEST_PATH_SHIFT)
    # A fitted k ignores scale, so it finds a heavy tail in ripples on even weights. Hill's estimate does not.
    largest = np.sort(log_weights, 0)[-math.ceil(3 * count**0.5) - 1 :]
    k = np.where(effective > _EVEN_SHARE * count, np.minimum(k, largest[1:].mean(0) - largest[0]), k)
    is_uneven = (effective < _LEAST_SHARE * count) | (k > _LARGEST_K)
    return Evenness(k, effective, gap, shift, is_uneven, is_shifted), weights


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


def _series_problems(subject: Subject, evenness: Evenness) -> list[str]:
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
    (vectors, heads, paths), (prior, own, evidence) = map(_standardised, draws), map(_finite, log_weights)

    by_series = _centred_by_batch(own - evidence) if posterior.centre.size else own
    of_series, of_globals, problem = _evenness(by_series, heads, paths)[0], None, None
    joint, elbo = by_series.sum(1), own.sum(1).mean()
    if not subject.keeps_globals:
        joint = prior + own.sum(1)
        elbo = joint.mean()
    if subject.infers_globals:
        of_globals, weights = _evenness(_centred_by_batch(prior + evidence.sum(1))[:, None], vectors[:, None], None)
        problem = _globals_problem(subject, of_globals, weights[0], vectors)
    problems = problem, _series_problems(subject, of_series)
    if (lost := np.mean(~np.isfinite(log_weights.prior[:, None] + log_weights.series), 0).max()) > _MOST_LOST:
        problems[1].append(
            f"The model's density overflows, or is lost in rounding, at {lost:.0%} of the draws. Tighten the priors, "
            "or use float64 with `numpyro.enable_x64()`."
        )
    is_lost = ~np.isfinite(log_weights.prior[:, None] + log_weights.series)
    joint, by_series = np.where(is_lost.any(1), -np.inf, joint), np.where(is_lost, -np.inf, by_series)
    weighing = Weighing(joint[:count], by_series[:count], float(elbo), of_globals, of_series, *problems)
    return weighing, jax.tree.map(lambda x: x[:count], kept)
