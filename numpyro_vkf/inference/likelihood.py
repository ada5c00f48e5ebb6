"""The observed terms alone, for an encoder that stands in for them."""

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_vkf.chain import Term
from numpyro_vkf.eager import jit_once
from numpyro_vkf.gaussian.linalg import matmul
from numpyro_vkf.inference.expansion import Target, expand, first_spreads
from numpyro_vkf.inference.newton import Reference
from numpyro_vkf.inference.quadrature import expected_log_density, spread_of


def _observed(target: Target) -> dict[str, Term]:
    return {name: term for name, term in target.chain.terms.items() if not term.family.is_latent}


@jax.jit
def observed_slots(target: Target) -> Array:
    """(steps, series, d): the slots that observations depend on, at the steps that have any."""
    path = target.chain.prior_path(target.globals_) + 0.01  # slopes are often zero at the prior's centre
    expansion = expand(target, path, first_spreads(target, path))
    slots, steps = jnp.zeros(path.shape[-1], bool), jnp.zeros(path.shape[:2], bool)
    for name, term in _observed(target).items():
        slots |= (expansion.jacobians[name] != 0).reshape(-1, len(slots)).any(0)
        steps |= term.placement.total(term.family.weight(expansion.at.densities[name])) > 0
    return steps[..., None] & slots


@jit_once
def observed_rows(target: Target, reference: Reference) -> Array:
    """(steps, series, r, d): the square-root precision that the observations give each pair."""
    parts = expand(target, reference.path, reference.spreads).parts
    return jnp.concatenate([parts[name].rows for name in _observed(target)], -2)


def expected_log_likelihood(target: Target, mean: Array, root: Array) -> Array:
    """(steps, series), with each pair Gaussian."""
    _, _, at, jacobians, _ = expand(target, mean, first_spreads(target, mean))
    total = jnp.zeros(mean.shape[:2])
    for name, term in _observed(target).items():
        element = term.family, at.densities[name], at.coordinates[name]
        spread = spread_of(*element, matmul(jacobians[name], term.placement.gather(root)))
        total += term.placement.total(expected_log_density(*element, spread))
    return total
