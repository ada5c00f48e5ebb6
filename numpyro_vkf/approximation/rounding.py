"""Whether floats lie densely enough for a model's noise."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_vkf.approximation.linearisation import LinearisedModel
from numpyro_vkf.errors import InferenceError
from numpyro_vkf.solvers.linalg import largest, squared_norm

_LARGEST_ROUNDING = 0.06  # one unit in the last place, in sds: noise of 2e-6 times the state, in float32


def rounding(linearised: LinearisedModel, path: Array) -> dict[str, Array]:
    """By term: the RMS spacing of floats, in units of its noise."""
    spacings, slopes = {}, linearised.slopes
    for name, term in slopes.terms.items():
        density, jacobian = slopes.at.densities[name], slopes.jacobians[name]
        counts = term.family.weight(density)[..., None] > 0
        stiffness = linearised.quadratics[name].stiffness
        magnitude = largest(jnp.abs(jacobian * term.placement.gather(path)[..., None, :]))
        spacing = jnp.finfo(path.dtype).eps * jnp.maximum(magnitude, term.family.magnitude(density)[..., None])
        squares = squared_norm(jnp.where(counts, spacing * stiffness, 0.0))
        spacings[name] = jnp.sqrt(squares.sum() / counts.sum().clip(1))
    return spacings


def or_float64(like: Array) -> str:
    return ", or use float64 with `numpyro.enable_x64()`" if like.dtype == np.float32 else ""


def is_too_sparse(spacing: Array) -> Array:
    return spacing > _LARGEST_ROUNDING


def raise_for_rounding(spacings: dict[str, Array]) -> None:
    for name, spacing in spacings.items():
        if is_too_sparse(spacing):
            raise InferenceError(
                f"The noise of site '{name}' is too small for {spacing.dtype} at the state's magnitude: neighbouring "
                f"numbers lie {spacing:.2g} sd apart. Centre the data and the state near zero"
                f"{or_float64(spacing)}."
            )
