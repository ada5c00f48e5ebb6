"""The Gaussian-sum filter's result for each site: a mixture, and its summaries element by element."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtr
from scipy.special import ndtri

from numpyro_vkf.approximation.linearisation import Target
from numpyro_vkf.runtime.loops import SolverOptions, iterate_until
from numpyro_vkf.solvers import TwoSlice
from numpyro_vkf.solvers.linalg import leading, matvec, squared_norm, total, vecmat

_HALVINGS = 20


class Mixture(NamedTuple):
    means: Array  # (components, ...)
    sds: Array | None  # None if the components are points
    weights: Array | None = None  # on the leading axes, with a mean of 1 over the components; None if equal

    def average(self, values: Array) -> Array:
        """A component with no weight may be NaN."""
        if self.weights is not None:
            weights = leading(self.weights, values)
            values = jnp.where(weights > 0, weights * values, 0.0)
        return jnp.mean(values, 0)

    @property
    def mean(self) -> Array:
        if len(self.means) == 1:
            return self.means[0]
        rough = self.average(self.means)  # a plain sum rounds a large mean
        return rough + self.average(self.means - rough)

    @property
    def sd(self) -> Array:
        if len(self.means) == 1 and self.sds is not None:
            return self.sds[0]
        squares = (self.means - self.mean) ** 2
        return jnp.sqrt(self.average(squares if self.sds is None else squares + self.sds**2))

    def covariance(self, within: Array) -> Array:
        """Over the last axis of `means`, given the average `within` of the components' own covariances."""
        if len(self.means) == 1:
            return within
        apart = (self.means - self.mean)[..., None]
        return within + self.average(apart * apart.mT)

    def quantiles(self, levels: Sequence[float]) -> dict[float, Array]:
        """By bisection between the components' own quantiles. That is far quicker than a sort."""
        return {level: self._quantile(level) for level in levels}

    def _quantile(self, level: float) -> Array:
        own = self.means if self.sds is None else self.means + float(ndtri(level)) * self.sds
        if len(own) == 1:
            return own[0]
        tolerance = 0.0 if self.sds is None else 0.004 * self.sd  # points may be far closer than their sd suggests

        def halve(bracket: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bracket
            middle = (low + high) / 2
            gap = middle - self.means
            is_low = self.average(1.0 * (gap >= 0) if self.sds is None else ndtr(gap / self.sds.clip(1e-30))) < level
            is_open = high - low > tolerance  # so that no element's result depends on another's
            return jnp.where(is_open & is_low, middle, low), jnp.where(is_open & ~is_low, middle, high)

        counts = None if self.weights is None else leading(self.weights, own) > 1e-6
        bracket = own.min(0, initial=jnp.inf, where=counts), own.max(0, initial=-jnp.inf, where=counts)
        low, high = iterate_until(halve, bracket, lambda x: x[1] - x[0], SolverOptions(_HALVINGS, tolerance))
        return (low + high) / 2


def site_mixtures(target: Target, pairs: TwoSlice, noise: Array) -> dict[str, Mixture]:
    """Each site with time first: a Gaussian if it is affine in the pair, or else its values at `noise` (points, d)."""
    ssm, (mean, chol, _) = target.ssm, pairs

    def values(move: Array) -> dict[str, Array]:
        return jax.tree.map(lambda x: x.astype(float), ssm.step_values(target.globals_, mean + move))

    centres, slopes = values(jnp.zeros(())), jax.jacfwd(values)(jnp.zeros(mean.shape[-1]))
    points = jax.vmap(lambda point: values(matvec(chol, point)))(noise)
    # The model reads a linear parameter from time 0, but a filter holds its own value at every step.
    gap = (mean - mean[:1])[..., : ssm.num_linear_params]
    mixtures = {}
    for name, block, is_affine in ssm.step_sites:
        mixture = Mixture(points[name], None)
        if is_affine:
            centre = centres[name] + total(slopes[name][..., : ssm.num_linear_params] * block.gather(gap))
            mixture = Mixture(centre[None], jnp.sqrt(squared_norm(vecmat(slopes[name], block.gather(chol))))[None])
        mixtures[name] = jax.tree.map(lambda x, time=block.axes.time: jnp.moveaxis(x, 1 + time, 1), mixture)
    return mixtures
