"""Rewrites a site that is a whole random walk as one density per step, joined by a scan."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array, lax
from numpyro.distributions.transforms import AffineTransform, ExpTransform

from numpyro_vkf.densities import Density, has_density_of, latent_density, unwrap

_WALKS = (dist.GaussianRandomWalk, dist.GaussianStateSpace)


class Walk(NamedTuple):
    """A walk, and the affine maps from it to a site's unconstrained value."""

    fn: Any
    transforms: list[Any]

    def time_axis(self, unconstrained: Array) -> int:
        return unconstrained.ndim - self.fn.event_dim

    def _steps(self, unconstrained: Array) -> tuple[Array, Array]:
        """The walk's start, and its own values with time first."""
        for transform in reversed(self.transforms):
            unconstrained = transform.inv(unconstrained)
        steps = jnp.moveaxis(unconstrained, self.time_axis(unconstrained), 0)
        start = 0.0 if isinstance(self.fn, dist.GaussianRandomWalk) else self.fn.initial_value
        return jnp.broadcast_to(start, steps.shape[1:]).astype(steps.dtype), steps

    def _after(self, previous: Array) -> Any:
        """The distribution of the steps that follow `previous`, which has the site's axes."""
        if isinstance(self.fn, dist.GaussianRandomWalk):
            return dist.Normal(previous, jnp.expand_dims(self.fn.scale, -1))
        mean = jnp.matmul(previous, jnp.transpose(self.fn.transition_matrix), precision="highest")
        return dist.MultivariateNormal(mean, scale_tril=jnp.expand_dims(self.fn.scale_tril, -3))

    def density(self, unconstrained: Array) -> Density:
        axis, (start, steps) = self.time_axis(unconstrained), self._steps(unconstrained)
        previous = jnp.moveaxis(lax.scan(lambda before, now: (now, before), start, steps)[1], 0, axis)
        log_jacobian = -sum((jnp.log(jnp.abs(transform.scale)) for transform in self.transforms), jnp.zeros(()))
        return latent_density(self._after(previous), jnp.moveaxis(steps, 0, axis), log_jacobian)

    def continued(self, unconstrained: Array, ahead: Array, key: Array) -> Array:
        """`unconstrained`, with the elements that are `ahead` drawn from the steps before them."""
        axis, (start, steps) = self.time_axis(unconstrained), self._steps(unconstrained)
        noise = self._after(jnp.zeros_like(unconstrained)).sample(key)

        def step(previous: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            mean = self._after(jnp.expand_dims(previous, axis)).mean.squeeze(axis)
            value = jnp.where(inputs[0], mean + inputs[1], inputs[2])
            return value, value

        values = lax.scan(step, start, (jnp.moveaxis(ahead, axis, 0), jnp.moveaxis(noise, axis, 0), steps))[1]
        values = jnp.moveaxis(values, 0, axis)
        for transform in self.transforms:
            values = transform(values)
        return values


def find_walk(fn: Any) -> Walk | None:
    """`fn` as a walk, if it is one, perhaps shifted, scaled and then exponentiated."""
    transforms: list[Any] = []
    if type(fn) is dist.TransformedDistribution:
        fn, transforms = unwrap(fn.base_dist)[0], list(fn.transforms)
        if type(transforms[-1]) is ExpTransform:  # unconstraining the site has undone it
            transforms.pop()
    is_walk = has_density_of(fn, *_WALKS) and all(type(transform) is AffineTransform for transform in transforms)
    return Walk(fn, transforms) if is_walk else None
