"""Rewrites a site that is a whole random walk as one density per step, joined by a scan."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array, lax
from numpyro.distributions.transforms import AffineTransform, ExpTransform, RecursiveLinearTransform, SigmoidTransform

from numpyro_vkf.densities import Density, has_density_of, is_location_family, latent_density, unwrap, with_loc
from numpyro_vkf.families import set_batch_shape


class Walk(NamedTuple):
    """x[t] = matrix x[t - 1] + noise[t], and the affine maps from x to a site's unconstrained value."""

    noise: Any  # a location family, whose batch shape broadcasts against x
    matrix: Array | None  # None for a walk of single numbers
    start: Any
    transforms: list[Any]

    def time_axis(self, unconstrained: Array) -> int:
        return unconstrained.ndim - (1 if self.matrix is None else 2)

    def _steps(self, unconstrained: Array) -> tuple[Array, Array]:
        """The walk's start, and its own values with time first."""
        for transform in reversed(self.transforms):
            unconstrained = transform.inv(unconstrained)
        steps = jnp.moveaxis(unconstrained, self.time_axis(unconstrained), 0)
        return jnp.broadcast_to(self.start, steps.shape[1:]).astype(steps.dtype), steps

    def _advanced(self, previous: Array) -> Array:
        """`previous` has the site's axes."""
        return (
            previous if self.matrix is None else jnp.matmul(previous, jnp.asarray(self.matrix).mT, precision="highest")
        )

    def density(self, unconstrained: Array) -> Density:
        axis, (start, steps) = self.time_axis(unconstrained), self._steps(unconstrained)
        mean = self._advanced(jnp.moveaxis(lax.scan(lambda before, now: (now, before), start, steps)[1], 0, axis))
        log_jacobian = -sum((jnp.log(jnp.abs(transform.scale)) for transform in self.transforms), jnp.zeros(()))
        return latent_density(with_loc(self.noise, lambda loc: mean + loc), jnp.moveaxis(steps, 0, axis), log_jacobian)

    def continued(self, unconstrained: Array, ahead: Array, key: Array) -> Array:
        """`unconstrained`, with the elements that are `ahead` drawn from the steps before them."""
        axis, (start, steps) = self.time_axis(unconstrained), self._steps(unconstrained)
        at_every_step = with_loc(self.noise, lambda loc: loc + jnp.zeros_like(unconstrained))
        set_batch_shape(at_every_step, unconstrained.shape[: unconstrained.ndim - self.noise.event_dim])
        noise = at_every_step.sample(key)

        def step(previous: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            mean = self._advanced(jnp.expand_dims(previous, axis)).squeeze(axis)
            value = jnp.where(inputs[0], mean + inputs[1], inputs[2])
            return value, value

        values = lax.scan(step, start, (jnp.moveaxis(ahead, axis, 0), jnp.moveaxis(noise, axis, 0), steps))[1]
        values = jnp.moveaxis(values, 0, axis)
        for transform in self.transforms:
            values = transform(values)
        return values


def find_walk(fn: Any) -> Walk | None:
    """`fn` as a walk, if it is one, perhaps shifted, scaled, and then put through `exp` or the sigmoid."""
    transforms: list[Any] = []
    if type(fn) is dist.TransformedDistribution:
        fn, transforms = unwrap(fn.base_dist)[0], list(fn.transforms)
        if type(transforms[-1]) in (ExpTransform, SigmoidTransform):  # unconstraining the site has undone it
            transforms.pop()
    if has_density_of(fn, dist.GaussianRandomWalk):
        walk = Walk(dist.Normal(0.0, jnp.expand_dims(fn.scale, -1)), None, 0.0, transforms)
    elif has_density_of(fn, dist.GaussianStateSpace):
        noise = dist.MultivariateNormal(jnp.zeros(fn.event_shape[-1]), scale_tril=jnp.expand_dims(fn.scale_tril, -3))
        walk = Walk(noise, fn.transition_matrix, fn.initial_value, transforms)
    elif transforms and type(first := transforms[0]) is RecursiveLinearTransform and is_location_family(fn):
        walk = Walk(fn, first.transition_matrix, getattr(first, "initial_value", 0.0), transforms[1:])
    else:
        return None
    return walk if all(type(transform) is AffineTransform for transform in walk.transforms) else None
