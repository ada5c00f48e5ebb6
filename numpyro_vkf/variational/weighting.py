"""A path's importance weight: the model's density over the guide's, given the globals."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_vkf.solvers.linalg import largest, matvec, squared_norm, total
from numpyro_vkf.variational.family import Draw, Variational, path_of
from numpyro_vkf.variational.path import DrawnPath

_LARGEST_SPACING = 0.5  # of floats, in sds of a step


@jax.jit
def _cell_log_weights(q: Variational, draw: Draw, drawn: DrawnPath) -> Array:
    """(steps, series): the log density of each cell's terms, less the guide's.

    As a noise scale nears zero, rounding erases the path's steps, and with them their cost: a false mode of great
    weight. So affine terms are measured from the linearisation point. A series is NaN where even that fails.
    """
    path, log_density, move = drawn
    (ssm, globals_, _), conditional = draw.target(q), draw.series.conditional
    at, cells = ssm.evaluate(globals_, path), ssm.series_log_density(globals_)
    origin, change = jax.jvp(lambda path: ssm.evaluate(globals_, path).predictors, (conditional.origin,), (move,))
    is_measured = {name: term.is_affine and ssm.has_affine_transition for name, term in ssm.terms.items()}
    for name, term in ssm.terms.items():
        predictors = origin[name] + change[name] if is_measured[name] else at.predictors[name]
        cells += term.placement.total(term.family.log_density(at.densities[name], predictors))
    rounded = move if all(is_measured[name] for name, t in ssm.terms.items() if t.family.is_latent) else path
    spacing = jnp.finfo(path.dtype).eps * rounded * jnp.exp(-conditional.gaussian.log_scales())
    is_sound = largest(jnp.mean((spacing * ssm.latent_components()) ** 2, 0)) < _LARGEST_SPACING**2
    if not ssm.has_affine_transition:  # the search for the path's states may have given up
        states = path[1:, :, : ssm.state_dim]
        defect = jnp.abs(at.next_state[:-1] - states) - 1e-3 * (jnp.abs(states) + jnp.abs(states).mean(0))
        is_sound &= largest(defect.max(0)) <= 0
    return jnp.where(is_sound, cells - log_density, jnp.nan)


def log_weights_of(q: Variational, draw: Draw, drawn: DrawnPath) -> Array:
    """Each series' log weight at the path that was `drawn`."""
    return _cell_log_weights(q, draw, drawn).sum(0) + q.ssm.pathless_log_evidence(draw.target(q).globals_)


def series_log_weights(q: Variational, draw: Draw) -> tuple[Array, Array]:
    """Each series' log weight at the draw's path, and that path."""
    drawn = path_of(q, draw)
    return log_weights_of(q, draw, drawn), drawn.path


def incremental_log_weights(q: Variational, draw: Draw, is_first: Any) -> Array:
    """(steps, series): what each step adds to the log weight, up to a constant, as in a twisted particle filter.

    Each step is credited with what the Gaussian approximation expects of the later ones. What is left is the error of
    that approximation at the step itself, so the weight of a stretch of time says how good that stretch is.
    `is_first` marks the steps at which stretches begin.
    """
    drawn, (origin, *_, messages) = path_of(q, draw), draw.series.conditional
    cells = _cell_log_weights(q, draw, drawn)
    if messages is None:
        return cells
    move = drawn.move if q.ssm.has_affine_transition else drawn.path - origin
    next_state = jnp.roll(move[..., : q.ssm.state_dim], -1, 0)  # the last message is empty
    surprise = 0.5 * squared_norm(matvec(messages.chol, next_state))
    ahead = total(messages.slope * next_state) - surprise
    if count := messages.static.shape[-1]:  # time 0 chooses those components, and answers for all that is expected
        expected = 0.5 * squared_norm(matvec(messages.static, move[0, :, :count]))
        cells = (cells + expected).at[0].add(-expected.sum(0))
    # Heavy tails let a path recover from a wild state more cheaply than was expected. That is no merit of a stretch
    # which only inherits the state. In a typical state the surprise is under half the state's size.
    unearned = jnp.roll(jnp.maximum(surprise - q.ssm.state_dim - 1, 0), 1, 0)
    return cells + ahead - jnp.roll(ahead, 1, 0) - jnp.where(is_first, unearned, 0.0)


def prior_log_weight(q: Variational, draw: Draw) -> Array:
    """log p(θ) - log q(θ)."""
    return q.ssm.other_log_density(q.named(draw.shared.vector)) - draw.shared.log_density


def is_exact_given_globals(q: Variational) -> bool:
    return q.ssm.is_linear_gaussian and q.inputs is None and not q.ssm.num_nonlinear_params
