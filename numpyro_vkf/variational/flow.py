"""The globals' normalising flow: a Gaussian in unconstrained space, with funnels, curved ridges and heavier tails."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_vkf.runtime.loops import SolverOptions, iterate_until
from numpyro_vkf.solvers import HALF_LOG_TWO_PI
from numpyro_vkf.solvers.linalg import log_diagonal, matvec
from numpyro_vkf.variational.misfit import yeo_johnson
from numpyro_vkf.variational.whitening import Weight, constant, scaled, whitened, whitened_cholesky

_STEP, _COUPLING_STEP, _NOISY_STEP = 0.5, 0.7, 0.3
_FARTHEST = 2.0  # sds
_FEW = 30  # globals
_MOST_STRETCH = 3.0  # in logs
_MEAN_HYPOT = 1.3545  # E √(1 + ε²)


class GlobalPosterior(NamedTuple):
    """θ = loc + sd yeo_johnson(scale_tril z / sd), where `sd` are the norms of the rows of `scale_tril`.

    z is standard normal noise, in which each coordinate is stretched and shifted by the later ones, and then by the
    earlier ones. A stretch makes a funnel, and a shift a curved ridge.

    `funnel` then lets the other globals stretch each linear one about a pivot, as a scale stretches the whole value of
    a non-centred effect. Its first column is loc - pivot, and the rest are the log stretch's slopes in θ. No global
    both stretches and is stretched, so the map has an inverse. It is measured at the start, and not trained.
    """

    loc: Array  # (p,)
    scale_tril: Array  # (p, p)
    tails: Array  # (p, 2): skew and weight
    coupling: Array  # (2, p, p): log stretches and shifts. The diagonals are unused.
    funnel: Array | None = None  # (p, 1 + p)

    @staticmethod
    def gaussian(loc: np.ndarray, scale_tril: np.ndarray, funnel: np.ndarray | None) -> "GlobalPosterior":
        """Gaussian but for its `funnel`."""
        parts = loc, scale_tril, np.zeros((len(loc), 2)), np.zeros((2, len(loc), len(loc))), funnel
        return GlobalPosterior(*jax.tree.map(lambda x: np.asarray(x, jnp.result_type(float)), parts))

    @property
    def chol(self) -> Array:
        """A factor of θ's covariance, to first order."""
        if self.funnel is None:
            return self.scale_tril
        return self.scale_tril + self.funnel[:, :1] * (self.funnel[:, 1:] @ self.scale_tril)

    @property
    def sd(self) -> Array:
        return (self.scale_tril**2).sum(-1) ** 0.5

    @property
    def _layers(self) -> list[Array]:
        lower = np.tri(len(self.loc), k=-1)
        return [self.coupling * triangle for triangle in (lower.T, lower) if lower.any()]

    def standard(self, noise: Array) -> tuple[Array, Array]:
        """θ - loc in sds, before its tails are reshaped, for standard normal `noise`; and its log density."""
        log_density = -0.5 * noise**2 - HALF_LOG_TWO_PI - log_diagonal(self.scale_tril) + jnp.log(self.sd)
        for layer in self._layers:
            log_stretch, shift = _pushes(layer, noise)
            noise, log_density = noise * jnp.exp(log_stretch) + shift, log_density - log_stretch
        return matvec(self.scale_tril, noise) / self.sd, log_density.sum()

    def noise_of(self, standard: Array) -> Array:
        """The inverse of `standard`."""
        noise = jax.scipy.linalg.solve_triangular(self.scale_tril, standard * self.sd, lower=True)
        for layer in reversed(self._layers):
            noise = _undo(layer, noise)
        return noise

    def transport(self, noise: Array) -> tuple[Array, Array]:
        """θ - loc, and its log density."""
        (standard, log_density), (skew, weight) = self.standard(noise), self.tails.T
        skewed, log_slope = yeo_johnson(standard, weight - skew, weight + skew)
        deviation, log_density = self.sd * skewed, log_density - jnp.sum(log_slope + jnp.log(self.sd))
        if self.funnel is None:
            return deviation, log_density
        log_stretch = matvec(self.funnel[:, 1:], deviation).clip(-_MOST_STRETCH, _MOST_STRETCH)
        return deviation + jnp.expm1(log_stretch) * (deviation + self.funnel[:, 0]), log_density - log_stretch.sum()

    def without_funnel(self, deviations: np.ndarray) -> np.ndarray:
        """Values of θ - loc (draws, p), as they were before `funnel` stretched them."""
        if self.funnel is None:
            return deviations
        funnel = np.asarray(self.funnel, float)
        log_stretch = np.clip(deviations @ funnel[:, 1:].T, -_MOST_STRETCH, _MOST_STRETCH)
        return deviations + np.expm1(-log_stretch) * (deviations + funnel[:, 0])

    def draw(self, noise: Array) -> tuple[Array, Array]:
        """A draw of θ and its log density, with the sticking-the-landing gradient, which vanishes at a perfect fit."""
        vector = self.loc + self.transport(noise)[0]
        return vector, _log_density(*lax.stop_gradient((self, noise)), vector)


def _pushes(layer: Array, noise: Array) -> Array:
    return matvec(layer, jnp.stack([3 * jnp.tanh(noise / 3), jnp.sqrt(1 + noise**2) - _MEAN_HYPOT]))


def _undo(layer: Array, pushed: Array) -> Array:
    """The layer is triangular, so each pass settles at least one more coordinate."""

    def improve(state: tuple[Array, Array]) -> tuple[Array, Array]:
        log_stretch, shift = _pushes(layer, state[0])
        return (pushed - shift) * jnp.exp(-log_stretch), state[0]

    options = SolverOptions(len(pushed), 1e-6)
    return iterate_until(improve, (pushed, pushed + 1), lambda state: jnp.abs(state[0] - state[1]), options)[0]


@jax.custom_jvp
def _log_density(q: GlobalPosterior, noise: Array, vector: Array) -> Array:
    """At the `vector` that `noise` gives. Its derivative in `vector` takes one solve, and no inverse of the map."""
    return q.transport(noise)[1]


@_log_density.defjvp
def _log_density_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    q, noise, _ = primals
    slopes, by_noise = jax.jacfwd(q.transport)(noise)
    score = jnp.linalg.solve(slopes.T / q.sd, by_noise) / q.sd
    return _log_density(*primals), jnp.sum(score * tangents[2])


def trainable(q: GlobalPosterior, scale: float, distance: float) -> dict[str, Weight]:
    """Weights that start at `q`, and step in its own standard deviations.

    With minibatches, each of whose series stands for `scale`, the start is one batch's. Its centre is then off by
    √scale sds, and needs longer steps. Its shape is about right, and shorter steps keep the noise out of it.
    The same holds where a path that is far from Gaussian has pulled the start off, by about `distance` sds.
    """
    # Each coordinate's jitter costs the same, so where the start has many of them right, they take shorter steps.
    care = 1.0 if q.funnel is None else min(1.0, (_FEW / len(q.loc)) ** 0.5)
    steady, reach = _NOISY_STEP if distance else 1.0, np.clip(distance, 1, _FARTHEST)
    loc, scale_tril, tails, coupling = (np.asarray(x, float) for x in q[:4])
    # Reshaping one coordinate of a narrow ridge leaves the ridge, so tails step by its width.
    width = 1 / (np.linalg.norm(np.linalg.inv(scale_tril), axis=0) * np.linalg.norm(scale_tril, axis=1))
    return {
        "loc": whitened(loc, care * reach * _STEP * scale**0.5 * np.asarray(q.chol, float)),
        "scale_tril": whitened_cholesky(scale_tril, care * steady * scale**-0.5),
        "tails": whitened(tails, care * _STEP * scale**-0.5 * np.diag(width), np.eye(2)),
        # The jitter of a row adds up.
        "coupling": scaled(coupling, care * steady * _COUPLING_STEP * (scale * len(loc)) ** -0.5),
        "funnel": constant(0.0 if q.funnel is None else q.funnel),
    }
