"""The guide's distribution over the path given the globals, and draws from it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_vkf.approximation.linearisation import LinearisedModel, Target, linearise
from numpyro_vkf.approximation.newton import LinearisationPoint, fit_gaussian
from numpyro_vkf.approximation.rollout import sample_path
from numpyro_vkf.approximation.second_order import second_order
from numpyro_vkf.runtime.loops import SolverOptions
from numpyro_vkf.solvers import HALF_LOG_TWO_PI, GaussianPath, Messages
from numpyro_vkf.solvers.linalg import cholesky_pair, diagonal, matmul, matvec, squared_norm, total, vecmat
from numpyro_vkf.variational.misfit import FEATURES, Misfit, NoiseShape


class Conditional(NamedTuple):
    origin: Array  # the path that the model was linearised around
    gaussian: GaussianPath  # of the deviation from it
    misfit: Misfit | None  # None where the Gaussian is exact
    messages: Messages | None = None  # where there is a misfit and a state


class DrawnPath(NamedTuple):
    path: Array
    log_density: Array  # (steps, series)
    move: Array  # from the origin. Where the transition is affine, it keeps digits that `path` has lost.


def refit_gaussian(target: Target, point: LinearisationPoint, options: SolverOptions) -> LinearisationPoint:
    """The linearisation point for `target`, from one for nearby globals. Any point suits a linear-Gaussian model."""
    if target.ssm.is_linear_gaussian:
        return point.without_chols()
    if not target.globals_ and target.extra is None:
        return point
    return fit_gaussian(*lax.stop_gradient((target, point)), options)


@jax.jit
def condition(target: Target, point: LinearisationPoint) -> Conditional:
    """One last Newton step. It is differentiable in the globals, so that draws move with them as the posterior does."""
    linearised = linearise(target, point.path, point.covariances)
    if target.ssm.is_linear_gaussian:
        return Conditional(point.path, linearised.linear.smooth().posterior, None)
    fixed = lax.stop_gradient((target, linearised, point))
    pull = _curvature_pull(*fixed)
    posterior, _, messages = linearised.linear.shifted(pull).smooth()
    return Conditional(point.path, posterior, measure_misfit(*fixed, pull), None if target.ssm.is_dense else messages)


def _curvature_pull(target: Target, linearised: LinearisedModel, point: LinearisationPoint) -> Array:
    if not target.ssm.is_curved:
        return jnp.zeros_like(point.path)
    return second_order(target, linearised, point.path, point.chols, linearised.linear.smooth().messages)[0]


def measure_misfit(target: Target, linearised: LinearisedModel, point: LinearisationPoint, pull: Array) -> Misfit:
    """Share each term's departure from its quadratic among the latent components whose noise moves it."""
    ssm, chols = target.ssm, point.chols
    states, (steps, series, size) = 0 if ssm.is_dense else ssm.state_dim, ssm.shape
    features = jnp.zeros((steps, series, size - states, FEATURES - 2))
    lean = jnp.zeros((steps, series, size - states, states))
    for name in (name for name in point.covariances if name in ssm.terms):
        place, is_latent = ssm.terms[name].placement, ssm.terms[name].family.is_latent
        white = matmul(cholesky_pair(point.covariances[name])[1], linearised.slopes.jacobians[name])
        share = jnp.clip(place.product(white, chols[..., states:]), -1, 1)  # (*elements, k, m)
        first, second, third, fourth = jnp.moveaxis(linearised.quadratics[name].hermite[..., None], -2, 0)
        odd = [first * share, third * share, third * share**3, third * jnp.sign(share)]
        even = [second * share**2, fourth * share**2, fourth * share**4, fourth * share**2 * is_latent]
        features += place.total(total(jnp.stack(odd + even, -1), -3))
        if ssm.is_dense:
            continue
        gain = place.gather(jnp.pad(point.gain, ((1, 0), (0, 0), (0, 0), (0, 0))))
        from_state = white[..., :states] + matmul(white[..., states:], gain)
        lean += place.total(matmul(((jnp.abs(third) + jnp.abs(fourth)) * share).mT, from_state))

    if ssm.is_dense:  # its components take the place of steps
        extras = jnp.stack([vecmat(pull, chols), diagonal(chols) ** 2 / squared_norm(chols)], -1)
        return Misfit(_components_first(jnp.concatenate([features, extras], -1)), _components_first(lean))
    chols, own = chols[1:], chols[1:, :, states:, states:]
    # A component with no likelihood term uses its feedback gain as its direction.
    inherited = chols[..., states:, :states]
    lean = lean[1:] + 1e-3 * point.gain * lax.rsqrt(squared_norm(inherited) + squared_norm(own))[..., None]
    lean_sd = jnp.sqrt(squared_norm(matmul(lean, chols[..., :states, :states])))[..., None]
    own_share = squared_norm(own) / (squared_norm(own) + squared_norm(inherited))
    extras = jnp.stack([vecmat(pull[1:], chols[..., states:]), own_share], -1)
    return Misfit(jnp.concatenate([features[1:], extras], -1), jnp.where(lean_sd > 1e-12, lean / lean_sd, 0.0))


def _components_first(x: Array) -> Array:
    """(1, series, d, ...) <-> (d, series, 1, ...)."""
    return x.swapaxes(0, 2)


def draw_path(target: Target, conditional: Conditional, shape: NoiseShape | None, noise: Array) -> DrawnPath:
    """The path for standard normal `noise` (steps, series, d).

    Each latent value is a monotone function of its own noise, given the noise before it. So the density is exact
    however good the potentials are.
    """
    ssm, (origin, gaussian, misfit, _) = target.ssm, conditional
    states = ssm.state_dim
    log_density = -0.5 * noise**2 - HALF_LOG_TWO_PI - gaussian.log_scales()
    if shape is not None and ssm.is_dense:
        shaped, log_slope = map(_components_first, shape.apply(_components_first(noise), jnp.zeros(())))
        noise, log_density = shaped, log_density - log_slope
    elif shape is not None and misfit is not None:
        lean = matvec(misfit.lean, lax.stop_gradient(gaussian.centred()).sample(noise)[1:, :, :states])
        shaped, log_slope = shape.apply(noise[1:, :, states:], lean)
        shaped, log_slope = (jnp.pad(x, ((1, 0), (0, 0), (states, 0))) for x in (shaped, log_slope))
        noise, log_density = jnp.concatenate([noise[:1], shaped[1:]]), log_density - log_slope
    path, move = sample_path(target, origin, gaussian, noise)
    counts = ssm.latent_components() if ssm.live is None else ssm.latent_components() & ssm.live[..., None]
    return DrawnPath(path, total(jnp.where(counts, log_density, 0.0)), move)
