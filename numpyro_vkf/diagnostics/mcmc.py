"""Tunes the Markov chains, and runs them until they have mixed."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from scipy.special import ndtri

from numpyro_vkf.approximation.gaussian import Approximation
from numpyro_vkf.diagnostics.fit import Fit
from numpyro_vkf.diagnostics.importance import BATCH, Latents
from numpyro_vkf.diagnostics.metropolis import QUARTER_TURN, Steps, Tuning, advance, first_states
from numpyro_vkf.diagnostics.tails import has_long_tail
from numpyro_vkf.errors import InferenceError
from numpyro_vkf.runtime.progress import with_progress

_WARM_UP_BATCHES = 4, 20  # the least and the most
_ACCEPTANCE = Steps(0.35, 0.35, 0.75)
_ORDER = Steps(1, 1, 2)  # of the error in a step's angle
_AXIS_SHARES = 0.15, 0.4  # at first, and once the chains have mixed slowly
_MOST_LEAPFROGS, _MOST_THINNING = 32, 16
_WANTED_SHARE, _LEAST_SHARE = 0.25, 0.1  # of the draws that are effective, in the worst coordinate
_WATCHED = 400  # coordinates of the paths, or two steps of each series
_LEAST_ACCEPTANCE = 0.05
_STRAY = 0.01  # on new data, the chance that a series stays where the last globals left it
_REMEDY = (
    "The guide is too far from the posterior to serve as coordinates. If `fit` did not train it, call that. Otherwise "
    "use NUTS."
)


class Mixing(NamedTuple):
    r_hat: float
    effective_draws: float


def _rate(chances: np.ndarray, default: float) -> np.ndarray:
    count = np.isfinite(chances).sum((0, 1))
    return (np.nansum(chances, (0, 1)) + default) / (count + 1)


def _retuned(tuning: Tuning, noise: np.ndarray, chances: Steps, keeps_globals: bool) -> Tuning:
    """`noise` (chains, draws, p) is that of the globals, over the later half of the warm-up so far."""
    rates = Steps(*map(_rate, chances, _ACCEPTANCE))
    used = tuning.angles._replace(paths=np.minimum(tuning.angles.paths, QUARTER_TURN / tuning.leapfrogs))
    # For a Gaussian error in the log ratio, the rate is 2 Φ(-sd / 2).
    factors = [(ndtri(aim / 2) / ndtri(x / 2)) ** (1 / order) for x, aim, order in zip(rates, _ACCEPTANCE, _ORDER)]
    angles = Steps(*(np.minimum(old * new.clip(0.25, 2), QUARTER_TURN) for old, new in zip(used, factors)))
    leapfrogs = min(_MOST_LEAPFROGS, math.ceil(0.9 * QUARTER_TURN / angles.paths.min()))
    tuning = tuning._replace(angles=angles, leapfrogs=leapfrogs)
    if keeps_globals:
        slowest = min((rate.min() for rate, made in zip(rates, chances) if np.isfinite(made).any()), default=0.9)
        sweeps = math.log(_STRAY) / math.log1p(-max(slowest, _LEAST_ACCEPTANCE))
        return tuning._replace(sweeps=max(2, math.ceil(sweeps)))
    if not (size := noise.shape[-1]):
        return tuning
    # The guide's own centre and shape count for as much as a sample that could estimate them.
    moves, noise = np.any(np.diff(noise, axis=1) != 0, -1).sum(), noise.reshape(-1, size)
    moves *= np.sin(float(angles.globals_)) ** 2
    mean, weight = noise.mean(0), moves / (moves + 10 * size)
    is_off = np.abs(mean).max() > 1.5
    covariance = weight * np.cov(noise.T).reshape(size, size) + (1 - weight) * np.eye(size)
    chol = np.linalg.cholesky(covariance)
    return tuning._replace(centre=mean * (1.0 if is_off else weight), chol=chol, inverse_chol=np.linalg.inv(chol))


def _watched(latents: Latents) -> np.ndarray:
    """(chains, draws, coordinates): the globals, and of every series its parameters and some steps of its path."""
    path = latents.path
    chains, draws, steps, series, size = path.shape
    times = np.unique(np.linspace(min(1, steps - 1), steps - 1, max(2, _WATCHED // (series * size))).astype(int))
    parts = latents.vector, latents.nonlinear_params, path[:, :, 0], path[:, :, times]
    return np.concatenate([x.reshape(chains, draws, x[0, 0].size) for x in parts], -1)


def _mixing(watched: np.ndarray) -> Mixing:
    """NumPyro's diagnostics, on ranks. They take all the coordinates at once, where ArviZ's would loop over them."""
    from scipy.stats import rankdata  # slow to import

    moving = watched[..., np.ptp(watched, (0, 1)) > 1e-5 * np.abs(watched).max((0, 1))].astype(float)
    if not (moving.size and np.isfinite(watched).all()):
        return Mixing(np.inf, 0.0)
    ranks = rankdata(moving.reshape(-1, moving.shape[-1]), axis=0)
    moving = ndtri(ranks / (len(ranks) + 1)).reshape(moving.shape)
    with np.errstate(divide="ignore", invalid="ignore"):
        draws = effective_sample_size(moving)
        # Draws that alternate about their mean can give a negative estimate.
        return Mixing(split_gelman_rubin(moving).max(), np.where(draws < 0, np.inf, draws).min())


def run_chains(
    fit: Fit, approximation: Approximation, key: Array, chains: int, draws: int, keep: Callable[[Latents, Array], Any]
) -> tuple[Any, Mixing]:
    """What `keep` makes of (chains, draws) draws. They are thinned as much as it takes, and raise if none is enough."""
    q, keeps_globals = fit.q, fit.keeps_globals
    size = q.centre.size
    angles = np.full(q.ssm.shape[1], QUARTER_TURN)
    steps = Steps(np.array(1.0), angles, angles)
    tuning = Tuning(steps, 1, 1, _AXIS_SHARES[0], np.zeros(size), np.eye(size), np.eye(size))
    states = first_states(q, approximation, jax.random.split(key, chains))

    def next_batch() -> tuple[Latents, np.ndarray, Steps]:
        nonlocal states, key
        key, own = jax.random.split(key)
        states, found = advance(q, approximation, states, tuning, jax.random.split(own, chains), keeps_globals)
        return jax.device_get(found)

    history = []
    for done in with_progress(range(1, _WARM_UP_BATCHES[1] + 1), "batch"):
        _, noise, chances = next_batch()
        history.append(noise)
        before, tuning = tuning, _retuned(tuning, np.concatenate(history[done // 2 :], 1), chances, keeps_globals)
        is_moving = np.abs(tuning.centre - before.centre).max(initial=0) > 0.5
        is_shrinking = any(np.any(new < 0.5 * old) for new, old in zip(tuning.angles, before.angles))
        if done >= _WARM_UP_BATCHES[0] and not (is_moving or is_shrinking):
            break

    if keeps_globals and _rate(chances.paths, 1.0).min() < _LEAST_ACCEPTANCE:  # fresh globals would hide it from R-hat
        raise InferenceError(f"The chains hardly move in some series. {_REMEDY}")

    def sample() -> Any:
        batches = []
        for _ in with_progress(range(math.ceil(draws / BATCH)), "batch"):
            latents = next_batch()[0]
            batches.append((_watched(latents), jax.device_get(keep(latents, jax.random.fold_in(key, 0)))))
        return jax.tree.map(lambda *parts: np.concatenate(parts, 1)[:, :draws], *batches)

    largest_r_hat = 1 + max(0.01, 10 / draws)  # short chains cannot show more
    found, thinning, had_mixed = sample(), 1, False
    while True:
        mixing = _mixing(found[0])
        share = mixing.effective_draws / (chains * draws) if mixing.r_hat <= largest_r_hat else 0.0
        has_mixed = share >= _WANTED_SHARE
        is_enough = has_mixed and (had_mixed or not has_long_tail(fit))  # ranks cannot show how well that has mixed
        if is_enough or (thinning == _MOST_THINNING and share >= _LEAST_SHARE):
            return found[1], mixing
        if thinning == _MOST_THINNING:
            raise InferenceError(
                f"The chains did not mix in {thinning * draws} sweeps each: R-hat is {mixing.r_hat:.2f}, with "
                f"{mixing.effective_draws:.0f} effective draws. {_REMEDY}"
            )
        tuning = tuning._replace(axis_share=_AXIS_SHARES[1])
        found = jax.tree.map(lambda *parts: np.concatenate(parts, 1)[:, 1::2], found, sample())
        thinning, tuning, had_mixed = 2 * thinning, tuning._replace(sweeps=2 * tuning.sweeps), has_mixed
