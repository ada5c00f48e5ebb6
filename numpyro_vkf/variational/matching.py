"""Moves q(globals) onto exact draws, one margin at a time. How the globals depend on each other stays the same."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_vkf.runtime.compiling import jit_once
from numpyro_vkf.variational.flow import GlobalPosterior
from numpyro_vkf.variational.misfit import yeo_johnson

_LEVELS = np.linspace(0.01, 0.99, 50)
_DRAWS, _ITERATIONS = 20_000, 20
_DAMPING = 0.01


@jit_once
def _standard_draws(flow: GlobalPosterior) -> Array:
    noise = jax.random.normal(jax.random.key(0), (_DRAWS // 2, len(flow.loc)))
    return lax.map(lambda x: flow.standard(x)[0], jnp.concatenate([noise, -noise]), batch_size=100)


@jit_once
def _fit_margins(standard: Any, wanted: Any, tails: Array) -> Array:
    """(p, 4): the shift, log scale and tails that take each row of `standard` quantiles nearest to `wanted`."""

    def fit_one(standard: Array, wanted: Array, tails: Array) -> Array:
        def residuals(x: Array) -> Array:
            return x[0] + jnp.exp(x[1]) * yeo_johnson(standard, x[3] - x[2], x[3] + x[2])[0] - wanted

        def gauss_newton(_: Array, x: Array) -> Array:
            slopes = jax.jacfwd(residuals)(x)
            step = jnp.linalg.solve(slopes.T @ slopes + _DAMPING * jnp.eye(4), slopes.T @ residuals(x))
            return x - step / jnp.maximum(1, 2 * jnp.abs(step).max())

        return lax.fori_loop(0, _ITERATIONS, gauss_newton, jnp.pad(tails, (2, 0)))

    return jax.vmap(fit_one)(standard, wanted, tails)


def matched_to(flow: GlobalPosterior, vectors: np.ndarray) -> GlobalPosterior:
    """`flow` with the quantiles of `vectors` (draws, p) in every coordinate."""
    standard = np.quantile(_standard_draws(flow), _LEVELS, axis=0).T
    # The first pass settles the globals that stretch others, so the second can take that stretch out.
    for _ in range(1 if flow.funnel is None else 2):
        plain = np.asarray(flow.loc, float) + flow.without_funnel(vectors - np.asarray(flow.loc, float))
        centre, sd = np.median(plain, 0), plain.std(0)
        fitted = np.asarray(_fit_margins(standard, np.quantile((plain - centre) / sd, _LEVELS, axis=0).T, flow.tails))
        loc = centre + sd * fitted[:, 0]
        funnel: Any = flow.funnel
        if funnel is not None:  # the pivots stay where they are
            funnel = np.column_stack([funnel[:, 0] + loc - flow.loc, funnel[:, 1:]])
        scale_tril = (sd * np.exp(fitted[:, 1]) / flow.sd)[:, None] * flow.scale_tril
        flow = GlobalPosterior(loc, scale_tril, fitted[:, 2:], flow.coupling, funnel)  # type: ignore[arg-type]
    return jax.tree.map(lambda x: jnp.asarray(x, float), flow)
