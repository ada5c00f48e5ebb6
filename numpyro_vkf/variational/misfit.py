"""What the variational Gaussian misses at each step, and the change of noise by which an encoder makes up for it."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

FEATURES, BASIS = 10, 3


class Misfit(NamedTuple):
    """For each latent component of each step. All of it is in posterior sds, so it carries over to any series."""

    features: Array  # (time, series, m, FEATURES)
    lean: Array  # (time, series, m, n): maps the previous state to how far it has pushed the step's terms, in sds

    @property
    def size(self) -> Array:
        """How far from quadratic the component's terms are: (time, series, m). Zero where they are linear-Gaussian."""
        return jnp.sqrt(sum(self.features[..., index] ** 2 for index in (1, 5, 8)))


def yeo_johnson(x: Array, log_left: Array, log_right: Array) -> tuple[Array, Array]:
    """Raise each tail of x to its own power (a two-sided Yeo-Johnson map). Returns the result and its log slope."""
    power, sign = jnp.exp(jnp.where(x < 0, log_left, log_right)), jnp.where(x < 0, -1.0, 1.0)
    distance = jnp.log1p(sign * x)
    return sign * jnp.expm1(power * distance) / power, (power - 1) * distance


class NoiseShape(NamedTuple):
    """The shift, log scale and two log tail powers of each component's noise, as sums of `BASIS` functions."""

    coefficients: Array  # (4, BASIS, time, series, m); zeros leave the noise standard normal
    is_resampled: Array | None = None  # (series,)

    def apply(self, noise: Array, lean: Array) -> tuple[Array, Array]:
        """The reshaped noise and its log slope.

        Resampled noise follows the posterior whatever the coefficients are, so the ELBO would teach them little. There
        they get the gradient of its likelihood instead, as in reweighted wake-sleep.
        """
        if self.is_resampled is None:
            return self._apply(noise, lean)
        (shaped, log_slope), slopes = jax.jvp(lambda x: self._apply(x, lean), (noise,), (jnp.ones_like(noise),))
        # The density's change with the reshaped noise held: the plain noise moves instead, by the inverse slope.
        likelihood = lax.stop_gradient((noise + slopes[1]) * jnp.exp(-log_slope)) * shaped - log_slope
        held = lax.stop_gradient(shaped), lax.stop_gradient(log_slope - likelihood) + likelihood
        return jax.tree.map(partial(jnp.where, self.is_resampled[:, None]), held, (shaped, log_slope))

    def _apply(self, noise: Array, lean: Array) -> tuple[Array, Array]:
        lean = 3 * jnp.tanh(lean / 3)
        shift, log_scale, skew, tail = (
            row[0] + row[1] * lean + row[2] * (lean**2 - 0.85) / 2 for row in self.coefficients
        )
        left, right = 1.5 * jnp.tanh(tail - skew), 1.5 * jnp.tanh(tail + skew)
        # These terms keep the mean and the variance to first order, so each coefficient does one thing.
        shift, log_scale = shift - 0.2 * (right - left), jnp.tanh(log_scale) - 0.22 * (left + right)
        skewed, log_slope = yeo_johnson(noise, left, right)
        return shift + jnp.exp(log_scale) * skewed, log_scale + log_slope
