"""A path's Gaussian posterior as forward conditionals, and the forward passes that give its draws and marginals."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from numpyro_vkf.solvers.linalg import cholesky_of_sum, log_diagonal, matmul, matvec
from numpyro_vkf.solvers.parallel import associative_scan, either
from numpyro_vkf.solvers.potentials import Transition


class GaussianPath(NamedTuple):
    """A path's posterior, as forward conditionals whose scales are upper triangular.

    w[0] = first_shift + first_scale ε, and then u[t] = shift + gain s[t] + scale ε, with ε standard normal.
    """

    transition: Transition
    first_shift: Array  # (series, d)
    first_scale: Array  # (series, d, d)
    shift: Array  # (steps - 1, series, m)
    gain: Array  # (steps - 1, series, m, n)
    scale: Array  # (steps - 1, series, m, m)

    @staticmethod
    def series_axes() -> "GaussianPath":
        """The axis of each field that runs over the series."""
        return GaussianPath(1, 0, 0, 1, 1, 1)  # type: ignore[arg-type]

    def offsets(self, noise: Array | None = None) -> Array:
        """What is added to each pair before any feedback, for `noise` (steps, series, d), or else for the mean."""
        states, first, latents = self.gain.shape[-1], self.first_shift, self.shift
        if noise is not None:
            first = first + matvec(self.first_scale, noise[0])
            latents = latents + matvec(self.scale, noise[1:, :, states:])
        return jnp.concatenate([first[None], jnp.pad(latents, ((0, 0), (0, 0), (states, 0)))])

    def sample(self, noise: Array) -> Array:
        """The path (steps, series, d) for standard normal `noise` of that shape."""
        return sample_forward(self.transition, self.gain, self.offsets(noise))

    def mean(self) -> Array:
        return sample_forward(self.transition, self.gain, self.offsets())

    def centred(self) -> "GaussianPath":
        """With a mean of zero."""
        transition = self.transition._replace(offset=0 * self.transition.offset)
        return self._replace(transition=transition, first_shift=0 * self.first_shift, shift=0 * self.shift)

    def log_scales(self) -> Array:
        """The log scale of each component's noise: (steps, series, d), and zero where it holds a state."""
        later = jnp.pad(log_diagonal(self.scale), ((0, 0), (0, 0), (self.gain.shape[-1], 0)))
        return jnp.concatenate([log_diagonal(self.first_scale)[None], later])

    def marginal_cholesky(self) -> Array:
        """L (steps, series, d, d), such that each pair's covariance is L Lᵀ. The last m columns are its own noise."""
        (feedback, from_latents), count = _closed_loop(self.transition, self.gain), self.transition.num_static
        start = Transition(*(x[0] for x in self.transition)).dense()
        first, own = cholesky_of_sum(matmul(start.matrix, self.first_scale)), matmul(from_latents, self.scale)
        previous = _propagate(_move_cholesky, first[:, count:, count:], feedback[..., count:], own)
        if count:  # that was given the static components, whose own noise loads on the others
            static, pushes = first[:, :count], matmul(feedback[..., :count], first[:, :count, :count])
            loadings = _propagate(_move_columns, first[:, count:, :count], feedback[..., count:], pushes)
            previous = jnp.block([[jnp.broadcast_to(static, (len(own), *static.shape))], [loadings, previous]])
        later = jnp.block([[previous, jnp.zeros_like(self.gain).mT], [matmul(self.gain, previous), self.scale]])
        return jnp.concatenate([self.first_scale[None], later])


def _move_cholesky(matrix: Array, chol: Array, noise: Array) -> Array:
    return cholesky_of_sum(matmul(matrix, chol), noise)


def _move_columns(matrix: Array, columns: Array, push: Array) -> Array:
    return matmul(matrix, columns) + push


def _propagate(move: Callable[[Array, Array, Array], Array], first: Array, feedback: Array, pushes: Array) -> Array:
    """x[0] = first and x[t + 1] = move(feedback[t], x[t], pushes[t]), for a linear `move`. The last is left out."""

    def sequential() -> Array:
        return lax.scan(lambda x, step: (move(step[0], x, step[1]), x), first, (feedback, pushes))[1]

    def parallel() -> Array:
        def compose(earlier: tuple[Array, Array], later: tuple[Array, Array]) -> tuple[Array, Array]:
            return matmul(later[0], earlier[0]), move(later[0], earlier[1], later[1])

        added = move(0 * feedback[:-1], first, pushes[:-1])  # each push in the shape of x
        elements = jnp.roll(feedback, 1, 0).at[0].set(0), jnp.concatenate([first[None], added])
        return associative_scan(compose, elements)[1]

    return either(len(feedback), 4 * math.prod(feedback.shape[1:]), sequential, parallel)


def _closed_loop(transition: Transition, gain: Array) -> tuple[Array, Array]:
    """How the next state responds to the previous one under the feedback `gain`, and to the step's latent values."""
    states = gain.shape[-1]
    from_state, from_latents = transition.matrix[1:, ..., :states], transition.matrix[1:, ..., states:]
    return from_state + matmul(from_latents, gain), from_latents


def sample_forward(transition: Transition, gain: Array, offsets: Array) -> Array:
    """The pairs (steps, series, d) that follow from w[0] = offsets[0] and u[t] = offsets[t] + gain s[t]."""
    states, count = gain.shape[-1], transition.num_static
    feedback, static = _closed_loop(transition, gain)[0], offsets[0, :, :count]
    pushes = matvec(transition.matrix, offsets) + transition.offset[..., count:]
    later = pushes[1:] + matvec(feedback[..., :count], static) if count else pushes[1:]
    previous = _propagate(lambda a, state, push: matvec(a, state) + push, pushes[0], feedback[..., count:], later)
    previous = jnp.concatenate([jnp.broadcast_to(static, (len(gain), *static.shape)), previous], -1)
    pairs = jnp.concatenate([previous, offsets[1:, :, states:] + matvec(gain, previous)], -1)
    return jnp.concatenate([offsets[:1], pairs])
