"""What a curved model adds, on average, to its linearisation, by sigma points √3 sd to either side along each axis."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_vkf.approximation.linearisation import LinearisedModel, Target
from numpyro_vkf.solvers import Messages
from numpyro_vkf.solvers.linalg import matvec, squared_norm, vecmat


def second_order(
    target: Target, linearised: LinearisedModel, path: Array, chols: Array, messages: Messages | None
) -> tuple[Array, Array]:
    """The additions to each pair's gradient, and to its next state.

    `messages` are what the later steps say of that state. A filter has none.
    """
    ssm, at = target.ssm, linearised.slopes.at

    def quadratics(path: Array) -> tuple[Array, Array]:
        (next_state, predictors, _), total = target.evaluate(path), jnp.zeros(())
        if messages is not None and not ssm.has_affine_transition:
            move = next_state - at.next_state
            total += jnp.sum(messages.slope * move) - 0.5 * jnp.sum(matvec(messages.chol, move) ** 2)
        for name in (name for name, term in ssm.terms.items() if term.is_curved):
            fit, move = linearised.quadratics[name], predictors[name] - at.predictors[name]
            total += jnp.sum(fit.gradient * move) - 0.5 * jnp.sum(matvec(fit.chol, move) ** 2)
        return total, next_state

    axes = 3**0.5 * jnp.moveaxis(chols, -1, 0).at[..., : ssm.num_linear_params].set(0)
    probed = jax.vmap(jax.grad(quadratics, has_aux=True))(path + jnp.concatenate([0 * axes[:1], axes, -axes]))
    pull, drift = (jnp.sum(x[1:] - x[0], 0) / 6 for x in probed)
    # Second-order terms cannot be trusted where they are large, or the sigma points left the model's domain.
    size = squared_norm(vecmat(pull, chols))[..., None]
    drift = jnp.where(jnp.isfinite(drift) & (not ssm.has_affine_transition), drift, 0.0)
    return jnp.where(jnp.isfinite(size), pull * lax.rsqrt(1 + size), 0.0), drift
