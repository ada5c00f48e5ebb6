"""Runs forward conditionals through the model's own transition, which may be nonlinear."""

import jax.numpy as jnp
from jax import Array, lax

from numpyro_vkf.approximation.linearisation import Target, linearise_transition
from numpyro_vkf.runtime.loops import SolverOptions, iterate_until
from numpyro_vkf.solvers import GaussianPath, sample_forward
from numpyro_vkf.solvers.linalg import largest, matvec

_MAX_PASSES = 30


def _correct(target: Target, origin: Array, gain: Array, offsets: Array, path: Array) -> tuple[Array, Array]:
    """One Newton step towards `follow`'s path, and how far from the transition `path` was."""
    states, gap = target.ssm.state_dim, path - origin
    later = (offsets - gap)[1:, :, states:] + matvec(gain, gap[1:, :, :states])
    owed = jnp.concatenate([(offsets - gap)[:1], jnp.pad(later, ((0, 0), (0, 0), (states, 0)))])
    transition = linearise_transition(target, path)
    size = jnp.abs(path[1:, :, :states]).mean(0) + jnp.abs(path[1:, :, :states]) + 1e-30
    return path + sample_forward(transition, gain, owed), largest(
        (jnp.abs(transition.offset[:-1]) / size).max(0, initial=0)
    )


def follow(target: Target, origin: Array, gain: Array, offsets: Array, guess: Array) -> tuple[Array, Array]:
    """The path with latent values origin + offsets + gain (s - origin), where s are the model's own states.

    All steps are solved at once, by Newton's method from `guess`. Also returns which series converged.
    """
    if target.ssm.has_affine_transition:
        return _correct(target, origin, gain, offsets, guess)[0], jnp.ones(origin.shape[1], bool)
    fixed = lax.stop_gradient((target, origin, gain, offsets))
    options = SolverOptions(_MAX_PASSES, 100 * jnp.finfo(guess.dtype).eps)
    first = lax.stop_gradient(guess), jnp.full(origin.shape[1], jnp.inf)
    path, _ = iterate_until(lambda state: _correct(*fixed, state[0]), first, lambda state: state[1], options)
    path, error = _correct(target, origin, gain, offsets, path)  # carries the derivative of the solution
    return path, error <= options.tolerance


def sample_path(target: Target, origin: Array, posterior: GaussianPath, noise: Array) -> tuple[Array, Array]:
    """The model's path for `noise`, and the linearised model's deviation from the `origin` that it is taken around."""
    move = posterior.sample(noise)
    if target.ssm.has_affine_transition:
        return origin + move, move
    return follow(target, origin, posterior.gain, posterior.offsets(noise), origin + move)[0], move
