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

from numpyro_vkf.compiling import jit_for, jit_once
from numpyro_vkf.gaussian.linalg import matvec
from numpyro_vkf.gaussian.smoother import Policy
from numpyro_vkf.inference.conditional import Conditional
from numpyro_vkf.inference.globals import GlobalPosterior
from numpyro_vkf.inference.newton import Effort
from numpyro_vkf.inference.posterior import Given, Noise, Posterior, Shared, condition_on, draw_globals, standard_noise
from numpyro_vkf.inference.start import Start
from numpyro_vkf.monte_carlo.importance import (
    BATCH,
    Latents,
    is_exact_given_globals,
    prior_log_weight,
    series_log_weights,
)

QUARTER_TURN = jnp.pi / 2  # takes a standard normal to an independent one
_AXIS_SCALE = 1.5
_GIVEN_AXES = Given(0, 0, Conditional(1, 1, Policy(0, 0, 1, 1, 1), 1), 1)  # type: ignore[arg-type]  # of the series
_BRIEF_EFFORT = Effort(8, 0.1)  # any effort is exact, and a wild proposal would hold up every chain
_FIXED_EFFORT = Effort(4, 0.0)  # so that no series' conditional depends on another's coefficients


class Steps(NamedTuple):
    """A number for each kind of move: the angle of its step, or how often it is accepted."""

    globals_: Any
    heads: Any  # (series,). A series' head is its coefficients and row 0.
    paths: Any  # (series,)


class Tuning(NamedTuple):
    angles: Steps
    leapfrogs: Any
    sweeps: Any  # for each draw
    axis_share: Any  # of the globals' moves that change one alone
    centre: Any  # of the globals' noise
    root: Any
    inverse_root: Any


class State(NamedTuple):
    noise: Noise
    shared: Shared
    given: Given
    prior: Array  # the globals' log weight
    series: Array  # and each series'
    path: Array


def _propose(key: Array, now: Array, angle: Array) -> tuple[Array, Array, Array]:
    """A move along the last axis that leaves a Student-t unchanged, whose tails reach those that the guide misses.

    Half of the moves turn by `angle`, and the others start afresh. Also returns the log ratio of the normal's weight
    under that t, and whether the move was a turn.
    """
    size, (kind_key, scale_key, key) = now.shape[-1], jax.random.split(key, 3)
    freedom, is_turn = size + 3, jax.random.bernoulli(kind_key, shape=jnp.shape(angle))
    # Sums of squares stand in for `jax.random.chisquare` and `t`, whose rejection loops are slow to compile.
    draws = jax.random.normal(scale_key, (*now.shape[:-1], freedom + size)) ** 2
    variance = jnp.where(
        is_turn, (freedom + jnp.sum(now**2, -1)) / draws.sum(-1), freedom / draws[..., :freedom].sum(-1)
    )
    angle = jnp.where(is_turn, angle, QUARTER_TURN)[..., None]
    new = jnp.cos(angle) * now + jnp.sin(angle) * jnp.sqrt(variance)[..., None] * jax.random.normal(key, now.shape)
    log_ratio = jnp.log(freedom + jnp.sum(new**2, -1)) - jnp.log(freedom + jnp.sum(now**2, -1))
    return new, 0.5 * (freedom + size) * log_ratio, is_turn


def _decide(key: Array, log_ratio: Array) -> tuple[Array, Array]:
    chance = jnp.where(jnp.isnan(log_ratio), 0.0, jnp.exp(jnp.minimum(log_ratio, 0)))
    return jax.random.uniform(key, chance.shape) < chance, chance


def _effort(posterior: Posterior) -> Effort:
    return _FIXED_EFFORT if posterior.chain.coefficients else _BRIEF_EFFORT


def _state_at(posterior: Posterior, start: Start, noise: Noise) -> State:
    shared = draw_globals(posterior, start, noise.globals_)
    given = condition_on(posterior, shared, noise.coefficients, _effort(posterior))
    series, path = series_log_weights(posterior, shared, given, noise.path)
    series = jnp.where(jnp.isnan(series), -jnp.inf, series)  # so that any sound move leaves it
    return State(noise, shared, given, prior_log_weight(posterior, shared), series, path)


def _propose_one(key: Array, globals_: GlobalPosterior, now: Array) -> tuple[Array, Array]:
    """A fresh value for one global alone. A scale's tail towards zero is straight there, and curved in the noise.

    Also returns the log ratio of the guide's density to the proposal's.
    """
    (axis_key, key), (standard, log_density) = jax.random.split(key), globals_.standard(now)
    axis, draws = jax.random.randint(axis_key, (), 0, len(now)), jax.random.normal(key, (4,))
    value = _AXIS_SCALE * draws[0] / jnp.sqrt(jnp.mean(draws[1:] ** 2))  # Student-t with 3 degrees of freedom
    new = globals_.noise_of(standard.at[axis].set(value))
    log_ratio = 2 * jnp.log((3 * _AXIS_SCALE**2 + value**2) / (3 * _AXIS_SCALE**2 + standard[axis] ** 2))
    return new, log_ratio + globals_.standard(new)[1] - log_density


def _move_globals(
    posterior: Any, start: Start, state: State, tuning: Tuning, key: Array, keeps_globals: bool
) -> tuple[State, Array]:
    """The rest of the noise is held, so the path follows the globals as its posterior does."""
    (key, kind_key, decision_key), now = jax.random.split(key, 3), state.noise.globals_
    white, log_ratio, is_turn = _propose(key, matvec(tuning.inverse_root, now - tuning.centre), tuning.angles.globals_)
    new, is_alone = tuning.centre + matvec(tuning.root, white), jax.random.bernoulli(kind_key, tuning.axis_share)
    together = new, log_ratio + 0.5 * jnp.sum(now**2 - new**2)
    new, log_ratio = jax.tree.map(
        partial(jnp.where, is_alone), _propose_one(key, posterior.learned.globals_, now), together
    )
    new = jax.random.normal(key, now.shape) if keeps_globals else new
    trial = _state_at(posterior, start, state.noise._replace(globals_=new))
    log_ratio += trial.prior - state.prior + jnp.sum(trial.series - state.series)
    is_sound = jnp.isfinite(trial.prior + trial.series.sum())
    is_forced = keeps_globals | ~jnp.isfinite(state.prior)
    is_taken, chance = _decide(decision_key, jnp.where(is_sound, jnp.where(is_forced, 0.0, log_ratio), jnp.nan))
    return jax.tree.map(partial(jnp.where, is_taken), trial, state), jnp.where(is_turn & ~is_alone, chance, jnp.nan)


def _by_series(is_taken: Array, trial: State, state: State) -> State:
    def choose(axis: int, new: Any, old: Any) -> Any:
        return jax.tree.map(lambda a, b: jnp.where(is_taken.reshape(-1, *[1] * (a.ndim - axis - 1)), a, b), new, old)

    given = state.given if trial.given is state.given else jax.tree.map(choose, _GIVEN_AXES, trial.given, state.given)
    noise = Noise(state.noise.globals_, *map(choose, (0, 1), trial.noise[1:], state.noise[1:]))
    series, path = choose(0, trial.series, state.series), choose(1, trial.path, state.path)
    return state._replace(noise=noise, given=given, series=series, path=path)


def _move_heads(posterior: Posterior, state: State, tuning: Tuning, key: Array) -> tuple[State, Array]:
    """Each series' own static sites. Few data pin them down, so they have the longest tails."""
    (key, decision_key), noise, count = jax.random.split(key), state.noise, posterior.chain.coefficients
    slots = posterior.chain.latent_slots()[0, 0].nonzero()[0]
    now = jnp.concatenate([noise.coefficients, noise.path[0][:, slots]], -1)
    new, log_ratio, is_turn = _propose(key, now, tuning.angles.heads)
    noise = Noise(noise.globals_, new[:, :count], noise.path.at[0].set(noise.path[0].at[:, slots].set(new[:, count:])))
    given = condition_on(posterior, state.shared, noise.coefficients, _FIXED_EFFORT) if count else state.given
    series, path = series_log_weights(posterior, state.shared, given, noise.path)
    is_taken, chance = _decide(decision_key, log_ratio + series - state.series + 0.5 * jnp.sum(now**2 - new**2, -1))
    trial = state._replace(noise=noise, given=given, series=series, path=path)
    return _by_series(is_taken, trial, state), jnp.where(is_turn, chance, jnp.nan)


def _move_paths(posterior: Posterior, state: State, tuning: Tuning, key: Array) -> tuple[State, Array]:
    """Hamiltonian Monte Carlo for each series, with the normal part's flow solved exactly: it is a rotation."""
    key, jitter_key, decision_key = jax.random.split(key, 3)
    momentum = jax.random.normal(key, state.path.shape)
    angle = jnp.minimum(tuning.angles.paths, QUARTER_TURN / tuning.leapfrogs)[:, None]
    angle *= jax.random.uniform(jitter_key, angle.shape, minval=0.75, maxval=1.1)

    def weigh(noise: Array) -> tuple[Array, tuple[Array, Array]]:
        series, path = series_log_weights(posterior, state.shared, state.given, noise)
        return series.sum(), (series, path)

    def leapfrog(index: Array, carry: tuple) -> tuple:
        (noise, momentum, heat, _), turn = carry, jnp.where(index > 0, angle, 0.0)
        noise, momentum = (
            jnp.cos(turn) * noise + jnp.sin(turn) * momentum,
            jnp.cos(turn) * momentum - jnp.sin(turn) * noise,
        )
        force, found = jax.grad(weigh, has_aux=True)(noise)
        kick = jnp.where((index == 0) | (index == tuning.leapfrogs), 0.5, 1.0) * angle * force
        return noise, momentum + kick, heat + jnp.sum(kick * (momentum + 0.5 * kick), (0, 2)), found

    carry = state.noise.path, momentum, jnp.zeros_like(state.series), (state.series, state.path)
    noise, _, heat, (series, path) = lax.fori_loop(0, tuning.leapfrogs + 1, leapfrog, carry)
    is_taken, chance = _decide(decision_key, series - state.series - heat)
    trial = state._replace(noise=state.noise._replace(path=noise), series=series, path=path)
    return _by_series(is_taken, trial, state), chance


def _redraw_paths(posterior: Posterior, state: State, key: Array) -> State:
    noise = state.noise._replace(path=jax.random.normal(key, state.path.shape))
    return state._replace(noise=noise, path=series_log_weights(posterior, state.shared, state.given, noise.path)[1])


@jit_once
def first_states(posterior: Posterior, start: Start, keys: Array) -> State:
    """One for each chain. With globals they are blank, and each chain takes the first sound proposal."""

    def first(key: Array) -> State:
        noise = standard_noise(posterior, key)
        if not posterior.centre.size:
            return _state_at(posterior, start, noise)
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(_state_at, posterior, start, noise))
        return blank._replace(noise=noise._replace(globals_=2 * noise.globals_), prior=blank.prior - jnp.inf)

    return jax.vmap(first)(keys)


@jit_for(5000, static_argnums=[5])
def advance(
    posterior: Posterior, start: Start, states: State, tuning: Tuning, keys: Array, keeps_globals: bool
) -> tuple[State, tuple[Latents, Array, Steps]]:
    """`BATCH` draws of each chain, their globals' noise, and the chance of acceptance: NaN for a move not made.

    With `keeps_globals`, each draw takes fresh globals from the guide, and its sweeps bring the rest into line.
    """
    chain, unknown = posterior.chain, jnp.full(posterior.chain.shape[1], jnp.nan)

    def sweep(state: State, key: Array) -> tuple[State, Steps]:
        keys, chances = jax.random.split(key, 3), Steps(unknown[0], unknown, unknown)
        if posterior.centre.size and not keeps_globals:
            state, chance = _move_globals(posterior, start, state, tuning, keys[0], False)
            chances = chances._replace(globals_=chance)
        if is_exact_given_globals(posterior):
            return state, chances
        if chain.coefficients or chain.latent_slots()[0].any():
            state, chance = _move_heads(posterior, state, tuning, keys[1])
            chances = chances._replace(heads=chance)
        state, chance = _move_paths(posterior, state, tuning, keys[2])
        return state, chances._replace(paths=chance)

    def next_draw(state: State, key: Array) -> tuple[State, tuple[Latents, Array, Steps]]:
        if posterior.centre.size and keeps_globals:
            state, _ = _move_globals(posterior, start, state, tuning, jax.random.fold_in(key, 0), True)
        carry = state, Steps(unknown[0], unknown, unknown)
        state, chances = lax.fori_loop(
            2, tuning.sweeps + 2, lambda index, carry: sweep(carry[0], jax.random.fold_in(key, index)), carry
        )
        if is_exact_given_globals(posterior):  # the weight is the same for any path
            state = _redraw_paths(posterior, state, jax.random.fold_in(key, 1))
        latents = Latents(state.shared.vector, state.given.coefficients, state.path)
        return state, (latents, state.noise.globals_, chances)

    return jax.vmap(lambda state, key: lax.scan(next_draw, state, jax.random.split(key, BATCH)))(states, keys)
