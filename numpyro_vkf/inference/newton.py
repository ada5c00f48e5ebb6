"""Newton's method for the best Gaussian posterior of the path, given the globals.

Each iteration fits every term over its current spread, smooths, and moves both the path and the spreads.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from numpyro_vkf.chain import is_linear_gaussian
from numpyro_vkf.compiling import jit_often
from numpyro_vkf.gaussian.linalg import matvec, squared_norm, total
from numpyro_vkf.gaussian.smoother import Policy, pair_roots, roll_out, smooth
from numpyro_vkf.inference.expansion import Expansion, Spreads, Target, expand, next_spreads, squared_sds
from numpyro_vkf.inference.quadrature import expected_log_density
from numpyro_vkf.inference.rollout import follow

_SMALLEST_STEP = 1e-14  # a count of a million, seen from a rate of one, asks for a step a million times too long


class Reference(NamedTuple):
    """Where to expand the model, and what the last iteration knew of the posterior there."""

    path: Array  # (steps, series, d)
    spreads: Spreads
    gain: Array  # of the policy
    roots: Array  # (steps, series, d, d), of each pair's covariance
    log_evidence: Array  # (series,): the Gaussian's ELBO
    change: Array  # (series,): how far the last iteration asked to move, as an RMS in posterior sds


class Effort(NamedTuple):
    iterations: int
    tolerance: float | Array


FROM_SCRATCH = Effort(200, 0.003)
FROM_NEARBY = Effort(25, 0.05)  # a further Newton step follows, when the posterior is formed


def unsettled(target: Target, path: Array, spreads: Spreads, gain: Array | None = None) -> Reference:
    (steps, series, size), states = path.shape, target.chain.states
    gain = jnp.zeros((steps - 1, series, size - states, states)) if gain is None else gain
    return Reference(path, spreads, gain, jnp.zeros((*path.shape, size)), jnp.zeros(series), jnp.zeros(series))


@jit_often
def settle(target: Target, start: Reference, effort: Effort) -> Reference:
    """Iterate from `start`, which may have been found under other globals."""
    # Other globals give other states for the same latent values: steer back to the old ones.
    path, _ = follow(target, start.path, start.gain, jnp.zeros_like(start.path), start.path)
    spreads = {name: spread for name, spread in start.spreads.items() if name in target.chain.terms}
    start = start._replace(path=path, spreads=spreads, change=jnp.full_like(start.change, jnp.inf))

    def unfinished(state: tuple[Reference, Array]) -> Array:
        return (state[0].change > effort.tolerance).any() & (state[1] < effort.iterations)

    return lax.while_loop(unfinished, lambda state: (iterate(target, state[0]), state[1] + 1), (start, jnp.array(0)))[0]


def iterate(target: Target, reference: Reference) -> Reference:
    path, spreads = reference.path, reference.spreads
    expansion = expand(target, path, spreads)
    policy, log_evidence, _ = smooth(expansion.factors, expansion.transition)
    step = roll_out(expansion.transition, policy.gain, policy.offsets(jnp.zeros_like(path)))
    roots = pair_roots(expansion.transition, policy)
    moved_spreads, distance = next_spreads(target.chain, expansion, spreads, roots)
    # The mean alone would let one stray step hide in a long series.
    squared = squared_sds(step, path, roots) + 0.25 * distance
    change = jnp.sqrt(jnp.maximum(squared.mean(0), 0.01 * squared.max(0)))
    path = _line_search(target, reference, expansion, policy, step)
    return Reference(path, moved_spreads, policy.gain, roots, log_evidence, change)


def _line_search(target: Target, reference: Reference, expansion: Expansion, policy: Policy, step: Array) -> Array:
    """Shorten each series' step until the expected log density does not fall."""
    chain, path, spreads = target.chain, reference.path, reference.spreads
    terms, before = chain.terms, expansion.at
    if is_linear_gaussian(chain):
        return path + step
    offsets = policy.offsets(jnp.zeros_like(path))

    def attempt(length: Array) -> tuple[Array, Array]:
        trial, is_feasible = path + length[:, None] * step, jnp.array(True)
        if not chain.has_affine_transition:
            trial, is_feasible = follow(target, path, policy.gain, length[:, None] * offsets, trial)
        after, gain, surprise = target.evaluate(trial), jnp.zeros(chain.shape[:2]), jnp.zeros(chain.shape[:2])
        for name, term in terms.items():
            family, place, fit = term.family, term.placement, expansion.quadratics[name]
            new = expected_log_density(family, after.densities[name], after.coordinates[name], spreads.get(name))
            gain += place.total(new - fit.expected)
            move = after.coordinates[name] - before.coordinates[name]
            if family.is_gaussian:
                move -= matvec(expansion.jacobians[name], place.gather(trial - path))
            surprise += place.total(total(1.0 * ~(jnp.abs(move) < 0.03 * family.units(before.densities[name]))))
        if target.extra is not None:
            gain += 0.5 * squared_norm(target.extra.target - matvec(target.extra.rows, path))
            gain -= 0.5 * squared_norm(target.extra.target - matvec(target.extra.rows, trial))
        # Where the quadratics must hold, the step is taken on trust: the gain may be lost in rounding.
        return trial, is_feasible & ((gain.sum(0) >= 0) | (surprise.sum(0) == 0))

    def shorten(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        best, length, is_done = state
        trial, is_better = attempt(length)
        return jnp.where((is_better & ~is_done)[:, None], trial, best), 0.3 * length, is_done | is_better

    def unfinished(state: tuple[Array, Array, Array]) -> Array:
        return (~state[2] & (state[1] > _SMALLEST_STEP)).any()

    is_hopeless = ~jnp.isfinite(total(step)).all(0)
    return lax.while_loop(unfinished, shorten, (path, jnp.ones(path.shape[1]), is_hopeless))[0]
