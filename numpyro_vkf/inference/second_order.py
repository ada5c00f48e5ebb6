"""What a curved model adds, on average, to its expansion. Found from probes √3 sd to either side along each axis."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_vkf.gaussian.linalg import matvec, squared_norm, vecmat
from numpyro_vkf.inference.expansion import Expansion, Target


def second_order(
    target: Target, expansion: Expansion, path: Array, roots: Array, future: tuple[Array, Array] | None
) -> tuple[Array, Array]:
    """The additions to each pair's gradient, and to the state that it hands on.

    `future` is what later steps say of that state, as in `Smoothed`. A filter has none.
    """
    chain, at = target.chain, expansion.at

    def quadratics(path: Array) -> tuple[Array, Array]:
        (following, coordinates, _), total = target.evaluate(path), jnp.zeros(())
        if future is not None and not chain.has_affine_transition:
            move = following - at.following
            total += jnp.sum(future[0] * move) - 0.5 * jnp.sum(matvec(future[1], move) ** 2)
        for name in (name for name, term in chain.terms.items() if term.is_curved):
            fit, move = expansion.quadratics[name], coordinates[name] - at.coordinates[name]
            total += jnp.sum(fit.gradient * move) - 0.5 * jnp.sum(matvec(fit.root, move) ** 2)
        return total, following

    axes = 3**0.5 * jnp.moveaxis(roots, -1, 0).at[..., : chain.constants].set(0)
    probed = jax.vmap(jax.grad(quadratics, has_aux=True))(path + jnp.concatenate([0 * axes[:1], axes, -axes]))
    pull, drift = (jnp.sum(x[1:] - x[0], 0) / 6 for x in probed)
    # These are second-order terms: where they are large, or the probes left the model's domain, they cannot be trusted.
    size = squared_norm(vecmat(pull, roots))[..., None]
    drift = jnp.where(jnp.isfinite(drift) & (not chain.has_affine_transition), drift, 0.0)
    return jnp.where(jnp.isfinite(size), pull * lax.rsqrt(1 + size), 0.0), drift
