"""A Markov chain in the guide's own noise, whose target is a standard normal times the importance weight.

Every move leaves the normal part alone, so only the weight decides on acceptance. NumPyro's kernels would pay for the
normal part too, with more steps the longer the series. They would also need an exact gradient in the globals, and the
search for the path's mode has none.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_vkf.approximation.gaussian import Approximation
from numpyro_vkf.diagnostics.importance import BATCH, Latents
from numpyro_vkf.runtime.compiling import jit_for, jit_once
from numpyro_vkf.runtime.loops import SolverOptions
from numpyro_vkf.solvers import GaussianPath
from numpyro_vkf.solvers.linalg import matvec
from numpyro_vkf.variational.family import (
    Draw,
    Noise,
    SeriesDraw,
    Variational,
    draw_globals,
    draw_series,
    standard_noise,
)
from numpyro_vkf.variational.flow import GlobalPosterior
from numpyro_vkf.variational.path import Conditional
from numpyro_vkf.variational.weighting import is_exact_given_globals, prior_log_weight, series_log_weights

QUARTER_TURN = jnp.pi / 2  # takes a standard normal to an independent one
_AXIS_SCALE = 1.5
_SERIES_AXES = SeriesDraw(0, 0, Conditional(1, GaussianPath.series_axes(), 1, 1), 3)  # type: ignore[arg-type]
_BRIEF = SolverOptions(8, 0.1)  # any number of iterations is exact, and a wild proposal would hold up every chain
_FIXED = SolverOptions(4, 0.0)  # so that no series' conditional depends on another's parameters


class Steps(NamedTuple):
    """A number for each kind of move: the angle of its step, or how often it is accepted."""

    globals_: Any
    series_params: Any  # (series,): they move a series' parameters and its initial sites
    paths: Any  # (series,)


class Tuning(NamedTuple):
    angles: Steps
    leapfrogs: Any
    sweeps: Any  # for each draw
    axis_share: Any  # of the globals' moves that change one alone
    centre: Any  # of the globals' noise
    chol: Any
    inverse_chol: Any


class State(NamedTuple):
    draw: Draw
    prior: Array  # the globals' log weight
    series: Array  # and each series'
    path: Array


def _propose(key: Array, now: Array, angle: Array) -> tuple[Array, Array, Array]:
    """A move along the last axis that leaves a Student-t unchanged, whose tails reach those that the guide misses.

    Half of the moves are preconditioned Crank-Nicolson (pCN) steps of `angle`, and the others are independent draws.
    Also returns the log ratio of the proposal densities, and whether the move was a pCN step.
    """
    size = now.shape[-1]
    freedom = size + 3
    kind_key, scale_key, key = jax.random.split(key, 3)
    is_pcn = jax.random.bernoulli(kind_key, shape=jnp.shape(angle))
    # Sums of squares stand in for `jax.random.chisquare` and `t`, whose rejection loops are slow to compile.
    draws = jax.random.normal(scale_key, (*now.shape[:-1], freedom + size)) ** 2
    given_now = (freedom + jnp.sum(now**2, -1)) / draws.sum(-1)
    variance = jnp.where(is_pcn, given_now, freedom / draws[..., :freedom].sum(-1))
    angle = jnp.where(is_pcn, angle, QUARTER_TURN)[..., None]
    new = jnp.cos(angle) * now + jnp.sin(angle) * jnp.sqrt(variance)[..., None] * jax.random.normal(key, now.shape)
    log_ratio = jnp.log(freedom + jnp.sum(new**2, -1)) - jnp.log(freedom + jnp.sum(now**2, -1))
    return new, 0.5 * (freedom + size) * log_ratio, is_pcn


def _decide(key: Array, log_ratio: Array) -> tuple[Array, Array]:
    chance = jnp.where(jnp.isnan(log_ratio), 0.0, jnp.exp(jnp.minimum(log_ratio, 0)))
    return jax.random.uniform(key, chance.shape) < chance, chance


def _options(q: Variational) -> SolverOptions:
    return _FIXED if q.ssm.num_nonlinear_params else _BRIEF


def _state_at(q: Variational, approximation: Approximation, noise: Noise) -> State:
    draw = draw_series(q, draw_globals(q, approximation, noise.globals_), noise, _options(q))
    series, path = series_log_weights(q, draw)
    series = jnp.where(jnp.isnan(series), -jnp.inf, series)  # so that any sound move leaves it
    return State(draw, prior_log_weight(q, draw), series, path)


def _propose_one(key: Array, globals_: GlobalPosterior, now: Array) -> tuple[Array, Array]:
    """A fresh value for one global alone. A scale's tail towards zero is straight there, and curved in the noise.

    Also returns the log ratio of the guide's density to the proposal's.
    """
    axis_key, key = jax.random.split(key)
    standard, log_density = globals_.standard(now)
    axis, draws = jax.random.randint(axis_key, (), 0, len(now)), jax.random.normal(key, (4,))
    value = _AXIS_SCALE * draws[0] / jnp.sqrt(jnp.mean(draws[1:] ** 2))  # Student-t with 3 degrees of freedom
    new = globals_.noise_of(standard.at[axis].set(value))
    log_ratio = 2 * jnp.log((3 * _AXIS_SCALE**2 + value**2) / (3 * _AXIS_SCALE**2 + standard[axis] ** 2))
    return new, log_ratio + globals_.standard(new)[1] - log_density


def _move_globals(
    q: Any, approximation: Approximation, state: State, tuning: Tuning, key: Array, keeps_globals: bool
) -> tuple[State, Array]:
    """The rest of the noise is held, so the path follows the globals as its posterior does."""
    key, kind_key, decision_key = jax.random.split(key, 3)
    now = state.draw.noise.globals_
    white, log_ratio, is_pcn = _propose(key, matvec(tuning.inverse_chol, now - tuning.centre), tuning.angles.globals_)
    new, is_alone = tuning.centre + matvec(tuning.chol, white), jax.random.bernoulli(kind_key, tuning.axis_share)
    together = new, log_ratio + 0.5 * jnp.sum(now**2 - new**2)
    new, log_ratio = jax.tree.map(partial(jnp.where, is_alone), _propose_one(key, q.learned.globals_, now), together)
    new = jax.random.normal(key, now.shape) if keeps_globals else new
    trial = _state_at(q, approximation, state.draw.noise._replace(globals_=new))
    log_ratio += trial.prior - state.prior + jnp.sum(trial.series - state.series)
    is_sound = jnp.isfinite(trial.prior + trial.series.sum())
    is_forced = keeps_globals | ~jnp.isfinite(state.prior)
    is_taken, chance = _decide(decision_key, jnp.where(is_sound, jnp.where(is_forced, 0.0, log_ratio), jnp.nan))
    return jax.tree.map(partial(jnp.where, is_taken), trial, state), jnp.where(is_pcn & ~is_alone, chance, jnp.nan)


def _of_series(is_taken: Array, axis: int, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(is_taken.reshape(-1, *[1] * (a.ndim - axis - 1)), a, b), new, old)


def _by_series(is_taken: Array, trial: State, state: State) -> State:
    """`trial` in the series where `is_taken`, and `state` in the others. They have the same globals."""
    new, old, choose = trial.draw, state.draw, partial(_of_series, is_taken)
    series = old.series if new.series is old.series else jax.tree.map(choose, _SERIES_AXES, new.series, old.series)
    noise = Noise(old.noise.globals_, *map(choose, (0, 1), new.noise[1:], old.noise[1:]))
    draw = Draw(noise, old.shared, series)
    return State(draw, state.prior, choose(0, trial.series, state.series), choose(1, trial.path, state.path))


def _move_series_params(q: Variational, state: State, tuning: Tuning, key: Array) -> tuple[State, Array]:
    """Each series' own static sites. Few data pin them down, so they have the longest tails."""
    key, decision_key = jax.random.split(key)
    noise, count = state.draw.noise, q.ssm.num_nonlinear_params
    initial = q.ssm.latent_components()[0, 0].nonzero()[0]
    now = jnp.concatenate([noise.nonlinear_params, noise.path[0][:, initial]], -1)
    new, log_ratio, is_pcn = _propose(key, now, tuning.angles.series_params)
    path_noise = noise.path.at[0].set(noise.path[0].at[:, initial].set(new[:, count:]))
    noise = Noise(noise.globals_, new[:, :count], path_noise)
    draw = draw_series(q, state.draw.shared, noise, _FIXED) if count else state.draw.with_path(path_noise)
    series, path = series_log_weights(q, draw)
    is_taken, chance = _decide(decision_key, log_ratio + series - state.series + 0.5 * jnp.sum(now**2 - new**2, -1))
    trial = State(draw, state.prior, series, path)
    return _by_series(is_taken, trial, state), jnp.where(is_pcn, chance, jnp.nan)


def _move_paths(q: Variational, state: State, tuning: Tuning, key: Array) -> tuple[State, Array]:
    """Hamiltonian Monte Carlo for each series, with the normal part's flow solved exactly: it is a rotation."""
    key, jitter_key, decision_key = jax.random.split(key, 3)
    momentum = jax.random.normal(key, state.path.shape)
    angle = jnp.minimum(tuning.angles.paths, QUARTER_TURN / tuning.leapfrogs)[:, None]
    angle *= jax.random.uniform(jitter_key, angle.shape, minval=0.75, maxval=1.1)

    def weigh(noise: Array) -> tuple[Array, tuple[Array, Array]]:
        series, path = series_log_weights(q, state.draw.with_path(noise))
        return series.sum(), (series, path)

    def leapfrog(index: Array, carry: tuple) -> tuple:
        noise, momentum, energy_error, _ = carry
        rotation = jnp.where(index > 0, angle, 0.0)
        cos, sin = jnp.cos(rotation), jnp.sin(rotation)
        noise, momentum = cos * noise + sin * momentum, cos * momentum - sin * noise
        force, found = jax.grad(weigh, has_aux=True)(noise)
        kick = jnp.where((index == 0) | (index == tuning.leapfrogs), 0.5, 1.0) * angle * force
        return noise, momentum + kick, energy_error + jnp.sum(kick * (momentum + 0.5 * kick), (0, 2)), found

    carry = state.draw.noise.path, momentum, jnp.zeros_like(state.series), (state.series, state.path)
    noise, _, energy_error, (series, path) = lax.fori_loop(0, tuning.leapfrogs + 1, leapfrog, carry)
    is_taken, chance = _decide(decision_key, series - state.series - energy_error)
    trial = State(state.draw.with_path(noise), state.prior, series, path)
    return _by_series(is_taken, trial, state), chance


def _redraw_paths(q: Variational, state: State, key: Array) -> State:
    draw = state.draw.with_path(jax.random.normal(key, state.path.shape))
    return state._replace(draw=draw, path=series_log_weights(q, draw)[1])


@jit_once
def first_states(q: Variational, approximation: Approximation, keys: Array) -> State:
    """One for each chain. With globals they are blank, and each chain takes the first sound proposal."""

    def first(key: Array) -> State:
        noise = standard_noise(q, key)
        if not q.centre.size:
            return _state_at(q, approximation, noise)
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(_state_at, q, approximation, noise))
        draw = blank.draw._replace(noise=noise._replace(globals_=2 * noise.globals_))
        return blank._replace(draw=draw, prior=blank.prior - jnp.inf)

    return jax.vmap(first)(keys)


@jit_for(5000, static_argnums=[5])
def advance(
    q: Variational, approximation: Approximation, states: State, tuning: Tuning, keys: Array, keeps_globals: bool
) -> tuple[State, tuple[Latents, Array, Steps]]:
    """`BATCH` draws of each chain, their globals' noise, and the chance of acceptance: NaN for a move not made.

    With `keeps_globals`, each draw takes fresh globals from the guide, and its sweeps bring the rest into line.
    """
    ssm, unknown = q.ssm, jnp.full(q.ssm.shape[1], jnp.nan)

    def sweep(state: State, key: Array) -> tuple[State, Steps]:
        keys, chances = jax.random.split(key, 3), Steps(unknown[0], unknown, unknown)
        if q.centre.size and not keeps_globals:
            state, chance = _move_globals(q, approximation, state, tuning, keys[0], False)
            chances = chances._replace(globals_=chance)
        if is_exact_given_globals(q):
            return state, chances
        if ssm.num_nonlinear_params or ssm.latent_components()[0].any():
            state, chance = _move_series_params(q, state, tuning, keys[1])
            chances = chances._replace(series_params=chance)
        state, chance = _move_paths(q, state, tuning, keys[2])
        return state, chances._replace(paths=chance)

    def next_draw(state: State, key: Array) -> tuple[State, tuple[Latents, Array, Steps]]:
        if q.centre.size and keeps_globals:
            state, _ = _move_globals(q, approximation, state, tuning, jax.random.fold_in(key, 0), True)
        carry = state, Steps(unknown[0], unknown, unknown)
        state, chances = lax.fori_loop(
            2, tuning.sweeps + 2, lambda index, carry: sweep(carry[0], jax.random.fold_in(key, index)), carry
        )
        if is_exact_given_globals(q):  # the weight is the same for any path
            state = _redraw_paths(q, state, jax.random.fold_in(key, 1))
        latents = Latents(state.draw.shared.vector, state.draw.series.nonlinear_params, state.path)
        return state, (latents, state.draw.noise.globals_, chances)

    return jax.vmap(lambda state, key: lax.scan(next_draw, state, jax.random.split(key, BATCH)))(states, keys)
