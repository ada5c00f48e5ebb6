"""The guide's distribution over the path given the globals, and draws from it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_vkf.chain import is_curved, is_linear_gaussian
from numpyro_vkf.gaussian.factors import HALF_LOG_TWO_PI, Transition
from numpyro_vkf.gaussian.linalg import cholesky_pair, matmul, matvec, squared_norm, total, vecmat
from numpyro_vkf.gaussian.smoother import Policy, roll_out, smooth
from numpyro_vkf.inference.expansion import Expansion, Target, expand
from numpyro_vkf.inference.newton import Effort, Reference, settle
from numpyro_vkf.inference.rollout import follow
from numpyro_vkf.inference.second_order import second_order
from numpyro_vkf.misfit import FEATURES, Misfit, NoiseShape


class Conditional(NamedTuple):
    path: Array  # the reference
    transition: Transition
    policy: Policy
    misfit: Misfit | None  # None where the Gaussian is exact


class DrawnPath(NamedTuple):
    path: Array
    log_density: Array  # (series,)
    move: Array  # from the reference. Where the transition is affine, it keeps digits that `path` has lost.


def settle_nearby(target: Target, start: Reference, effort: Effort) -> Reference:
    """The reference for `target`, from one for nearby globals. Any reference suits a linear-Gaussian chain."""
    if is_linear_gaussian(target.chain) or (not target.globals_ and target.extra is None):
        return start
    return settle(*lax.stop_gradient((target, start)), effort)


@jax.jit
def condition(target: Target, reference: Reference) -> Conditional:
    """One last Newton step. It is differentiable in the globals, so that draws move with them as the posterior does."""
    expansion = expand(target, reference.path, reference.spreads)
    factors, misfit = expansion.factors, None
    if not is_linear_gaussian(target.chain):
        fixed = lax.stop_gradient((target, expansion, reference))
        pull = _curvature_pull(*fixed)
        factors, misfit = factors._replace(gradient=factors.gradient + pull), _misfit(*fixed, pull)
    return Conditional(reference.path, expansion.transition, smooth(factors, expansion.transition).policy, misfit)


def _curvature_pull(target: Target, expansion: Expansion, reference: Reference) -> Array:
    if not is_curved(target.chain):
        return jnp.zeros_like(reference.path)
    future = smooth(expansion.factors, expansion.transition).future
    return second_order(target, expansion, reference.path, reference.roots, future)[0]


def _misfit(target: Target, expansion: Expansion, reference: Reference, pull: Array) -> Misfit:
    """Share each term's departure from its quadratic among the latent slots whose noise moves it."""
    chain, roots = target.chain, reference.roots
    states, (steps, series, size) = chain.states, chain.shape
    features = jnp.zeros((steps, series, size - states, FEATURES - 2))
    lean = jnp.zeros((steps, series, size - states, states))
    for name, spread in reference.spreads.items():
        if name not in chain.terms:
            continue
        place, is_latent = chain.terms[name].placement, chain.terms[name].family.is_latent
        white = matmul(cholesky_pair(spread)[1], expansion.jacobians[name])
        share = jnp.clip(matmul(white, place.gather(roots[..., states:])), -1, 1)  # (*elements, k, m)
        first, second, third, fourth = jnp.moveaxis(expansion.quadratics[name].hermite[..., None], -2, 0)
        odd = [first * share, third * share, third * share**3, third * jnp.sign(share)]
        even = [second * share**2, fourth * share**2, fourth * share**4, fourth * share**2 * is_latent]
        features += place.total(total(jnp.stack(odd + even, -1), -3))
        gain = place.gather(jnp.pad(reference.gain, ((1, 0), (0, 0), (0, 0), (0, 0))))
        from_state = white[..., :states] + matmul(white[..., states:], gain)
        lean += place.total(matmul(((jnp.abs(third) + jnp.abs(fourth)) * share).mT, from_state))

    roots, own = roots[1:], roots[1:, :, states:, states:]
    # With no term of its own to follow, a slot leans the way that the state moves it.
    inherited = roots[..., states:, :states]
    lean = lean[1:] + 1e-3 * reference.gain * lax.rsqrt(squared_norm(inherited) + squared_norm(own))[..., None]
    lean_sd = jnp.sqrt(squared_norm(matmul(lean, roots[..., :states, :states])))[..., None]
    own_share = squared_norm(own) / (squared_norm(own) + squared_norm(inherited))
    extras = jnp.stack([vecmat(pull[1:], roots[..., states:]), own_share], -1)
    return Misfit(jnp.concatenate([features[1:], extras], -1), jnp.where(lean_sd > 1e-12, lean / lean_sd, 0.0))


def draw_path(target: Target, conditional: Conditional, shape: NoiseShape | None, noise: Array) -> DrawnPath:
    """The path for standard normal `noise` (steps, series, d).

    Each latent value is a monotone function of its own noise, given the noise before it. So the density is exact
    however good the factors are.
    """
    chain, (reference, transition, policy, misfit) = target.chain, conditional
    states = chain.states
    log_density = -0.5 * noise**2 - HALF_LOG_TWO_PI - policy.log_scales()
    if shape is not None and misfit is not None:
        centred = lax.stop_gradient(policy._replace(first_shift=0 * policy.first_shift, shift=0 * policy.shift))
        linear = lax.stop_gradient(transition._replace(defect=0 * transition.defect))
        lean = matvec(misfit.lean, roll_out(linear, centred.gain, centred.offsets(noise))[1:, :, :states])
        shaped, log_slope = shape.apply(noise[1:, :, states:], lean)
        shaped, log_slope = (jnp.pad(x, ((1, 0), (0, 0), (states, 0))) for x in (shaped, log_slope))
        noise, log_density = jnp.concatenate([noise[:1], shaped[1:]]), log_density - log_slope
    offsets = policy.offsets(noise)
    path = reference + (move := roll_out(transition, policy.gain, offsets))
    if not chain.has_affine_transition:
        path, _ = follow(target, reference, policy.gain, offsets, path)
    counts = chain.latent_slots() if chain.live is None else chain.latent_slots() & chain.live[..., None]
    return DrawnPath(path, total(jnp.where(counts, log_density, 0.0)).sum(0), move)
