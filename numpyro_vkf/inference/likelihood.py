"""The observed terms alone, for an encoder that stands in for them."""

import jax.numpy as jnp
from jax import Array

from numpyro_vkf.chain import Chain, Term
from numpyro_vkf.compiling import jit_once
from numpyro_vkf.encoders.base import Observed
from numpyro_vkf.gaussian.filter import Pairs
from numpyro_vkf.gaussian.linalg import matmul
from numpyro_vkf.inference.expansion import Target, expand, first_spreads, linearise
from numpyro_vkf.inference.newton import Reference
from numpyro_vkf.inference.quadrature import expected_log_density, spread_of


def _observed(target: Target) -> dict[str, Term]:
    return {name: term for name, term in target.chain.terms.items() if not term.family.is_latent}


@jit_once
def find_observed(target: Target) -> Observed:
    path = target.chain.prior_path(target.globals_) + 0.01  # slopes are often zero at the prior's centre
    expansion = expand(target, path, first_spreads(target, path))
    slots, steps = jnp.zeros(path.shape[-1], bool), jnp.zeros(path.shape[:2], bool)
    for name, term in _observed(target).items():
        slots |= (expansion.jacobians[name] != 0).reshape(-1, len(slots)).any(0)
        steps |= term.placement.total(term.family.weight(expansion.at.densities[name])) > 0
    return Observed(steps, slots)


@jit_once
def observed_factors(target: Target, reference: Reference) -> Array:
    """(steps, series, r, d): the square-root precision that the observations give each pair."""
    parts = expand(target, reference.path, reference.spreads).parts
    return jnp.concatenate([parts[name].rows for name in _observed(target)], -2)


def step_objectives(chain: Chain, target: Target, pairs: Pairs) -> Array:
    """(steps, series): each step's ELBO given the Gaussian before it, for `pairs` that were filtered from `target`."""
    if target.extra is None:
        return pairs.log_normaliser
    # The encoder's factors are not normalised: take them out again, and put the likelihood in.
    (mean, root, total), whole = pairs, Target(chain, target.globals_)
    total -= target.extra.around(mean).level - 0.5 * jnp.sum(matmul(target.extra.rows, root) ** 2, (-2, -1))
    at, _, jacobians = linearise(whole, mean)
    for name, term in _observed(whole).items():
        element = term.family, at.densities[name], at.coordinates[name]
        spread = spread_of(*element, matmul(jacobians[name], term.placement.gather(root)))
        total += term.placement.total(expected_log_density(*element, spread))
    return total
