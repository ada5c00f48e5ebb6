"""Many draws at a time."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_vkf.approximation.gaussian import Approximation
from numpyro_vkf.errors import InferenceError
from numpyro_vkf.runtime.compiling import jit_for
from numpyro_vkf.runtime.eager import require
from numpyro_vkf.runtime.loops import map_in_chunks
from numpyro_vkf.variational.family import (
    Variational,
    sampler,
    standard_noise,
)
from numpyro_vkf.variational.resampling import sites_of


def _runs(q: Variational, approximation: Approximation, key: Array, count: int, antithetic: bool) -> float:
    return count * (0.1 if q.ssm.is_linear_gaussian else 1.0)


@jit_for(_runs, static_argnums=[3, 4])
def _draw_many(
    q: Variational, approximation: Approximation, key: Array, count: int, antithetic: bool
) -> tuple[dict, dict]:
    """The draws, and how many of each latent site's hold NaN."""
    index = jnp.arange(count)
    keys = jax.random.split(key, count)[index // 2 if antithetic else index]
    signs = jnp.where(antithetic & (index % 2 == 1), -1.0, 1.0)
    draw = sampler(q, approximation)

    def one(key_and_sign: tuple[Array, Array]) -> dict[str, Array]:
        return sites_of(q, draw(standard_noise(q, *key_and_sign)), *key_and_sign)[0]

    draws = map_in_chunks(one, (keys, signs), q.chunk(count))
    latent = [part.name for part in q.ssm.latents]
    return draws, count_nans({name: draws[name] for name in latent})


def count_nans(draws: dict[str, Any], sample_axes: int = 1) -> dict[str, Any]:
    """How many draws of each site hold NaN. Arrays on the host stay there."""
    return {name: (x != x).any(tuple(range(sample_axes, x.ndim))).sum() for name, x in draws.items()}


def require_numbers(counts: dict[str, Array]) -> None:
    for name, count in counts.items():
        if count:
            raise InferenceError(
                f"{count} draws of site '{name}' are NaN: the model is unstable at some plausible values of its "
                "globals. Rule those out with tighter priors, or use float64 with `numpyro.enable_x64()`."
            )


def finite_draws(
    q: Variational, approximation: Approximation, key: Array, count: int, *, antithetic: bool = False
) -> dict[str, Array]:
    """Independent draws, or antithetic pairs, which pin a median down far better."""
    draws, nans = _draw_many(q, approximation, key, count, antithetic)
    require(require_numbers, nans)
    return draws
