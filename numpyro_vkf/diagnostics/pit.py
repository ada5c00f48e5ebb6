"""Probability integral transform (PIT) values: where observations fall among their one-step predictions."""

from functools import partial
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.special import bdtr, bdtrc

from numpyro_vkf.approximation.gaussian import Approximation
from numpyro_vkf.approximation.iterated_filter import iterated_filter
from numpyro_vkf.approximation.linearisation import Target, differentiate
from numpyro_vkf.hmm import HiddenMarkovModel, each_pattern
from numpyro_vkf.outputs import Globals
from numpyro_vkf.runtime.compiling import jit_for
from numpyro_vkf.solvers import TwoSlice, first_states, forward, next_states
from numpyro_vkf.solvers.linalg import leading, matvec, select
from numpyro_vkf.ssm import StateSpaceModel
from numpyro_vkf.variational.family import Variational, draw_globals, draw_nonlinear_params, standard_noise

_EVENTS = {"in the 50% interval": (0.25, 0.75), "in the 90% interval": (0.05, 0.95), "below the median": (0.0, 0.5)}
_ALLOWED = np.array([0.2, 0.06, 0.15])  # no model is true, and these are departures that a user would not mind
_FALSE_ALARMS = 0.002  # the chance of each, over all the series
_FILTERS, _DRAWS_EACH = 8, 16


def _redraw(target: Target, path: Array, key: Array, of_latents: bool) -> dict[str, Array]:
    at = differentiate(target, path).at
    return {
        name: term.family.redraw(at.densities[name], at.predictors[name], jax.random.fold_in(key, index))
        for index, (name, term) in enumerate(target.ssm.terms.items())
        if term.family.is_latent == of_latents and term.placement.has_later_steps and term.has_sampler
    }


def _predict(target: Target, pairs: TwoSlice, key: Array) -> dict[str, Array]:
    """How far a prediction lies above each observation. All steps are drawn at once, each from the filter before it."""
    ssm, (pair_key, key) = target.ssm, jax.random.split(key)
    path = pairs.mean + matvec(pairs.chol, jax.random.normal(pair_key, pairs.mean.shape))
    path = path.at[1:, :, : ssm.state_dim].set(differentiate(target, path).at.next_state[:-1])
    # The same random numbers each time, so every pass settles one more of a step's latent values.
    passes = ssm.shape[2] - ssm.state_dim
    path = lax.fori_loop(0, passes, lambda _, path: ssm.move_latents(path, _redraw(target, path, key, True)), path)
    return _redraw(target, path, key, False)


def _predict_without_a_path(ssm: StateSpaceModel, globals_: Globals, keys: Array) -> dict[str, Array]:
    """As `_predict`, for each key. Each cell draws its window of regimes from the filter before it."""
    hmm = cast(HiddenMarkovModel, ssm.hmm)
    enumerated = hmm.enumerate(ssm.program, globals_)
    potentials = hmm.log_potentials(enumerated)
    before = jnp.concatenate([first_states(potentials)[None], next_states(forward(potentials).log_windows[:-1])])
    predicted = hmm.by_pattern(before[..., None] + hmm.log_potentials(enumerated, with_observations=False))
    terms = {name: x for name, x in hmm.terms.items() if x.has_sampler and x.placement.has_later_steps}

    def predict(key: Array) -> dict[str, Array]:
        chosen, above = jax.random.categorical(key, predicted, 0), {}
        for index, (name, term) in enumerate(terms.items(), 1):
            if not term.family.is_latent:
                redraw = partial(term.family.redraw, predictors=None, key=jax.random.fold_in(key, index))
                each = each_pattern(redraw, enumerated.densities[name])
                above[name] = jnp.take_along_axis(each, leading(term.placement.gather(chosen)[None], each), 0)[0]
        return above

    return lax.map(predict, keys)


def can_predict(ssm: StateSpaceModel) -> bool:
    """Whether the model has steps, and can draw each from those before it."""
    later = [part.name for part in ssm.latents if part.block.has_later_steps]
    has_samplers = all(name in ssm.terms and ssm.terms[name].has_sampler for name in later)
    return ssm.grid[0] > 1 and has_samplers and not ssm.has_priors_as_densities


@jit_for(200)
def pit_values(q: Variational, approximation: Approximation, key: Array) -> dict[str, Array]:
    """By observed site, (*elements, *event): uniform on (0, 1) if the predictions are calibrated. NaN where masked."""
    q, (key, tie_key) = q.for_filter(), jax.random.split(key)

    def count(key: Array) -> dict[str, Array]:
        noise = standard_noise(q, key)
        shared = draw_globals(q, approximation, noise.globals_)
        nonlinear_params, _ = draw_nonlinear_params(q, shared.approximation, noise.nonlinear_params)
        seen, own = (q.target_with(shared.vector, extra, nonlinear_params) for extra in (shared.extra, None))
        if q.ssm.hmm is None:
            pairs = iterated_filter(seen, seen.ssm.prior_path(seen.globals_)).pairs
            above = lax.map(lambda key: _predict(own, pairs, key), jax.random.split(key, _DRAWS_EACH))
        else:
            above = _predict_without_a_path(q.ssm, own.globals_, jax.random.split(key, _DRAWS_EACH))
        return {name: jnp.stack([(x < 0).sum(0), (x == 0).sum(0)]) for name, x in above.items()}

    ssm, ranks = q.ssm, {}
    typical = ssm.inputs(approximation.complete(q.at_centre()).globals_, approximation.point.path)
    weights = ssm.program.run(typical, lambda out: {name: out.densities[name].weight for name in ssm.all_terms})
    for name, counts in lax.map(count, jax.random.split(key, _FILTERS)).items():
        (below, ties), term = counts.sum(0), ssm.all_terms[name]
        rank = (below + jax.random.uniform(tie_key, ties.shape) * (ties + 1)) / (_FILTERS * _DRAWS_EACH + 1)
        is_later = term.placement.gather(jnp.ones(ssm.grid, bool).at[0].set(False))
        counts = is_later & (weights[name] > 0)
        ranks[name] = select(counts, rank, jnp.nan)
    return ranks


class Coverage(NamedTuple):
    shares: dict[str, float]  # of all the site's observations
    is_off: bool
    is_series_off: np.ndarray


def _is_off(hits: np.ndarray, counts: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """A step's observations share its state, so only `steps` of the `counts` are independent."""
    claimed, tail = np.array([high - low for low, high in _EVENTS.values()]), _FALSE_ALARMS / len(counts)
    share, steps = hits / np.maximum(counts, 1)[:, None], steps[:, None]
    too_few = bdtr(np.ceil(share * steps), steps, claimed - _ALLOWED) < tail
    too_many = bdtrc(np.floor(share * steps) - 1, steps, np.minimum(claimed + _ALLOWED, 1)) < tail
    return (too_few | too_many).any(1)


def measure_coverage(ssm: StateSpaceModel, name: str, ranks: np.ndarray) -> Coverage:
    """Whether a site's predictive intervals cover its data as often as they claim, from its `pit_values`."""
    term, (steps, series) = ssm.all_terms[name], ssm.grid
    cells = np.asarray(term.placement.gather(np.arange(steps * series).reshape(steps, series)))  # type: ignore[arg-type]
    cells = np.broadcast_to(leading(cells, ranks), ranks.shape)
    cells, ranks = cells[np.isfinite(ranks)], ranks[np.isfinite(ranks)]
    events = [(low <= ranks) & (ranks < high) for low, high in _EVENTS.values()]
    hits = np.stack([np.bincount(cells % series, event, series) for event in events], 1)
    by_series = hits, *(np.bincount(x % series, minlength=series) for x in (cells, np.unique(cells)))
    pooled = [x.sum(0, keepdims=True) for x in by_series]
    shares = dict(zip(_EVENTS, pooled[0][0] / max(1, len(ranks))))
    return Coverage(shares, bool(_is_off(*pooled)[0]), _is_off(*by_series))
