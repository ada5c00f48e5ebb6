"""Runs a policy through the model's own transition."""

import jax.numpy as jnp
from jax import Array, lax

from numpyro_vkf.gaussian.linalg import largest, matvec
from numpyro_vkf.gaussian.smoother import roll_out
from numpyro_vkf.inference.expansion import Target, linearise_transition

_MAX_PASSES = 30


def _correct(target: Target, reference: Array, gain: Array, offsets: Array, path: Array) -> tuple[Array, Array]:
    """One Newton step towards `follow`'s path, and how far from the transition `path` was."""
    states, gap = target.chain.states, path - reference
    later = (offsets - gap)[1:, :, states:] + matvec(gain, gap[1:, :, :states])
    owed = jnp.concatenate([(offsets - gap)[:1], jnp.pad(later, ((0, 0), (0, 0), (states, 0)))])
    transition = linearise_transition(target, path)
    size = jnp.abs(path[1:, :, :states]).mean(0) + jnp.abs(path[1:, :, :states]) + 1e-30
    return path + roll_out(transition, gain, owed), largest((jnp.abs(transition.defect[:-1]) / size).max(0))


def follow(target: Target, reference: Array, gain: Array, offsets: Array, guess: Array) -> tuple[Array, Array]:
    """The path with latent values reference + offsets + gain (s - reference), where s are the model's own states.

    All steps are solved at once, by Newton's method from `guess`. Also returns which series converged.
    """
    if target.chain.has_affine_transition:
        return _correct(target, reference, gain, offsets, guess)[0], jnp.ones(reference.shape[1], bool)
    fixed = lax.stop_gradient((target, reference, gain, offsets))
    tolerance = 100 * jnp.finfo(guess.dtype).eps

    def unfinished(state: tuple[Array, Array, Array]) -> Array:
        return (state[1] > tolerance).any() & (state[2] < _MAX_PASSES)

    start = lax.stop_gradient(guess), jnp.full(reference.shape[1], jnp.inf), jnp.array(0)
    path, _, _ = lax.while_loop(unfinished, lambda state: (*_correct(*fixed, state[0]), state[2] + 1), start)
    path, error = _correct(target, reference, gain, offsets, path)  # carries the derivative of the solution
    return path, error <= tolerance
