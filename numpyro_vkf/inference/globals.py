"""The guide's distribution over the globals: a Gaussian in unconstrained space, with each tail bent to fit."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_vkf.gaussian.factors import HALF_LOG_TWO_PI
from numpyro_vkf.gaussian.linalg import log_diagonal, matvec
from numpyro_vkf.gaussian.points import bend, unbend
from numpyro_vkf.weights import Weight, whitened, whitened_cholesky


class GlobalPosterior(NamedTuple):
    """θ = loc + sd bend(x / sd), where x ~ N(0, scale_tril scale_trilᵀ) has marginal sds `sd`."""

    loc: Array  # (p,): the median
    scale_tril: Array  # (p, p)
    tails: Array  # (p, 2): skew and weight

    @property
    def sd(self) -> Array:
        return jnp.sqrt(jnp.sum(self.scale_tril**2, -1))

    @property
    def _log_powers(self) -> tuple[Array, Array]:
        skew, weight = self.tails.T
        return weight - skew, weight + skew

    def deviation(self, noise: Array) -> Array:
        """θ - loc for standard normal `noise`."""
        return self.sd * bend(matvec(self.scale_tril, noise) / self.sd, *self._log_powers)[0]

    def draw(self, noise: Array) -> tuple[Array, Array]:
        """θ and its log density, whose gradient follows the draw alone and so vanishes at a perfect fit."""
        deviation, fixed = self.deviation(noise), lax.stop_gradient(self)
        standard = unbend((deviation + (self.loc - fixed.loc)) / fixed.sd, *fixed._log_powers)
        white = jax.scipy.linalg.solve_triangular(fixed.scale_tril, standard * fixed.sd, lower=True)
        log_slope = bend(standard, *fixed._log_powers)[1]
        return self.loc + deviation, -jnp.sum(
            0.5 * white**2 + HALF_LOG_TWO_PI + log_diagonal(fixed.scale_tril) + log_slope
        )


def trainable(posterior: GlobalPosterior, scale: float) -> dict[str, Weight]:
    """Weights that start at `posterior`, and step in its own standard deviations.

    With minibatches, each of whose series stands for `scale`, the start is one batch's. Its centre is then off by
    √scale sds, and needs longer steps. Its shape is about right, and shorter steps keep the noise out of it.
    """
    loc, scale_tril, tails = (np.asarray(x, float) for x in posterior)
    # Bending one coordinate of a narrow ridge leaves the ridge, so tails step by its width.
    width = 1 / (np.linalg.norm(np.linalg.inv(scale_tril), axis=0) * np.linalg.norm(scale_tril, axis=1))
    return {
        "loc": whitened(loc, _STEP * scale**0.5 * scale_tril),
        "scale_tril": whitened_cholesky(scale_tril, scale**-0.5),
        "tails": whitened(tails, _STEP * scale**-0.5 * np.diag(width), np.eye(2)),
    }


_STEP = 0.5
