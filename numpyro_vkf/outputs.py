"""What a traced NumPyro model takes and gives."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_vkf.densities import Density

KEY = "random key"  # the input that predicted sites are drawn with
AHEAD = "elements ahead"  # an optional input: by site, a mask of the elements to draw from the model instead

# Unconstrained global sites and the model's params, by name. To evaluate a path, the nonlinear per-series parameters
# must be among them.
Globals = dict[str, Any]


def key_input(key: Array | None) -> dict[str, Array]:
    """The input `KEY`, for a JAX key of any kind. With None, nothing that is random may be asked for."""
    return {KEY: jnp.zeros(2, jnp.uint32) if key is None else jax.random.bits(key, (2,), jnp.uint32)}


class Outputs(NamedTuple):
    """One run of the NumPyro model, by site name."""

    values: dict[str, Any]  # of every site, as the model sees them
    unconstrained: dict[str, Array]
    densities: dict[str, Density]  # also of the summands and the stacks that stand in for some sites
    in_support: dict[str, Array]  # for observed sites, by element; true where masked
    masks: dict[str, Array]  # they broadcast against the values; for observed sites and masked latent ones
    corrections: dict[str, Array]  # subtract these from log q(unconstrained) for what the guide must report
    drawn: dict[str, Array]  # observed sites, with their elements ahead drawn from the model

    def deciding(self, name: str) -> list[Any]:
        """The arrays that decide a site's density."""
        density = self.densities[name]._replace(magnitude=None)
        return jax.tree.leaves((density, self.in_support.get(name), self.masks.get(name)))


class Evaluation(NamedTuple):
    """The model at one path, with every step taking the previous state that the path gives it."""

    next_state: Array  # (steps, series, n)
    predictors: dict[str, Array]  # each term's linear predictors: (*elements, k)
    densities: dict[str, Density]


class SiteValues(NamedTuple):
    values: dict[str, Array]  # of latent and deterministic sites
    correction: Array  # log q(values) = log q(unconstrained values) - correction
