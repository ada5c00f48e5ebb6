"""Checks, once per data set, that the smoother's posterior can be trusted. Raises if not."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_vkf.chain import Chain, is_curved
from numpyro_vkf.compiling import jit_once
from numpyro_vkf.eager import require
from numpyro_vkf.errors import InferenceError, NotConvergedError, SeveralModesError
from numpyro_vkf.gaussian.factors import multiply
from numpyro_vkf.gaussian.linalg import matmul, matvec, squared_norm
from numpyro_vkf.gaussian.smoother import pair_roots, roll_out, smooth
from numpyro_vkf.inference.conditional import Conditional, draw_path
from numpyro_vkf.inference.expansion import Expansion, Target, expand
from numpyro_vkf.inference.newton import Reference
from numpyro_vkf.inference.precision import or_float64, raise_for_rounding, rounding
from numpyro_vkf.inference.start import Start

_LARGEST_DRIFT = 0.05  # in posterior sds
_LARGEST_FUNNEL = 0.25  # log of an sd ratio, which `_funnel` overstates about twofold
_LARGEST_SHORTFALL, _TRIAL_DRAWS = 0.25, 8
LARGEST_CHANGE = 0.1
_LARGEST_DISAGREEMENT = 0.3


class Worst(NamedTuple):
    """Of the series. The others stay on their devices."""

    value: Array
    series: Array  # -1 if there is only one

    @staticmethod
    def of(values: Array) -> "Worst":
        return Worst(jnp.where(jnp.isnan(values), jnp.inf, values).max(), jnp.argmax(values) - (len(values) == 1))

    @property
    def where(self) -> str:
        return f" in series {self.series}" if self.series >= 0 else ""


class Doubts(NamedTuple):
    rounding: dict[str, Array]  # by term: the RMS spacing of floats, in units of its noise
    drift: Array  # between the guide's states and those that the model recomputes, in posterior sds
    funnel: dict[str, Array]  # by latent term: the log of how much too narrow its uncertain scale makes the path
    shortfall: Worst  # nats per step by which real draws fit a curved model worse than its expansion
    change: Worst
    disagreement: Worst


@jit_once
def _measure(target: Target, start: Start, disagreement: Array) -> Doubts:
    chain, best = target.chain, start.reference
    expansion = expand(target, best.path, best.spreads)
    replayed = target.evaluate(chain.replay(target.globals_, best.path))
    drift = jnp.zeros(())
    for name, term in chain.terms.items():
        jacobian, density, place = expansion.jacobians[name], expansion.at.densities[name], term.placement
        counts = term.family.weight(density)[..., None] > 0
        sd = jnp.sqrt(squared_norm(matmul(jacobian, place.gather(best.roots))))
        stiffness = expansion.quadratics[name].stiffness
        gap = jnp.abs(replayed.coordinates[name] - expansion.at.coordinates[name]) / jnp.maximum(sd, 0.1 / stiffness)
        drift = jnp.maximum(drift, jnp.sqrt(jnp.mean(jnp.where(counts & (stiffness > 0), gap, 0.0) ** 2)))
    scaled = [name for name, term in chain.terms.items() if term.family.is_latent and any(term.family.is_scale)]
    funnel = {name: _funnel(chain, expansion, best.roots, name) for name in scaled}
    shortfall = _shortfall(target, expansion, best) if is_curved(chain) else jnp.zeros_like(best.change)
    change = best.change if start.coefficients is None else jnp.maximum(best.change, start.coefficients.change)
    by_series = Worst.of(jnp.abs(shortfall)), Worst.of(change), Worst.of(disagreement)
    return Doubts(rounding(chain, expansion, best.path), drift, funnel, *by_series)


def _shortfall(target: Target, expansion: Expansion, best: Reference) -> Array:
    chain, (policy, _, _) = target.chain, smooth(expansion.factors, expansion.transition)
    conditional = Conditional(best.path, expansion.transition, policy, None)

    def surprise(noise: Array) -> Array:
        linear = roll_out(expansion.transition, policy.gain, policy.offsets(noise))
        at, total = target.evaluate(draw_path(target, conditional, None, noise)[0]), jnp.zeros(chain.shape[:2])
        for name, term in chain.terms.items():
            planned = expansion.at.coordinates[name] + matvec(expansion.jacobians[name], term.placement.gather(linear))
            planned, real = (term.family.log_density(at.densities[name], x) for x in (planned, at.coordinates[name]))
            total += term.placement.total(planned - real)
        return total.mean(0)

    return jax.lax.map(surprise, jax.random.normal(jax.random.key(0), (_TRIAL_DRAWS, *chain.shape))).mean(0)


def _funnel(chain: Chain, expansion: Expansion, roots: Array, name: str) -> Array:
    """A Gaussian takes every step as evidence on its scale, even a step that the data do not pin down.

    Discount that evidence by the share of the step that is only prior, and see how much the posterior widens.
    """
    term, jacobian = chain.terms[name], expansion.jacobians[name]
    root, is_scale = expansion.quadratics[name].root, jnp.array(term.family.is_scale)
    as_prior = squared_norm(root.mT) * squared_norm(matmul(jacobian, term.placement.gather(roots)))
    known = 1 - jnp.where(jnp.array(term.family.is_residual), as_prior, 0.0).max(-1).clip(max=1)
    discounted = matmul(root * jnp.where(is_scale, known[..., None], 1.0)[..., None, :], jacobian)
    parts = expansion.parts | {name: expansion.parts[name]._replace(rows=term.placement.rows(discounted))}
    wider = pair_roots(expansion.transition, smooth(multiply(list(parts.values())), expansion.transition).policy)
    ratio = jnp.where(squared_norm(roots) > 0, squared_norm(wider) / squared_norm(roots), 1.0)
    return 0.5 * jnp.log(ratio).mean(0).max()


def _raise_for(doubts: Doubts, sites: str) -> None:
    more_precision = or_float64(doubts.drift)
    raise_for_rounding(doubts.rounding)
    if not doubts.change.value < LARGEST_CHANGE:
        raise NotConvergedError(
            f"The search for the posterior of {sites} did not converge{doubts.change.where}. The model may be "
            "unstable at the current values of its globals, or its posterior far from any Gaussian. Check the priors "
            f"against the data, pass plausible globals with `init_loc_fn=init_to_value(values=...)`{more_precision}; "
            "failing that, use NUTS."
        )
    if not doubts.drift < _LARGEST_DRIFT:
        raise InferenceError(
            f"The states that the model rebuilds from {sites} drift by {doubts.drift:.2g} posterior sd through "
            "rounding alone, as the dynamics are unstable or the observations very precise. Sample the state "
            f"itself instead of its innovations (the centred form){more_precision}."
        )
    if doubts.disagreement.value > _LARGEST_DISAGREEMENT:
        raise SeveralModesError(
            f"The posterior of {sites} has several modes of similar weight{doubts.disagreement.where}: searches "
            "from different starts disagree, and the guide can hold only one. Break the symmetry with a tighter "
            "prior on the initial state or a constraint on a sign, or use a particle method."
        )
    for name, funnel in doubts.funnel.items():
        if funnel > _LARGEST_FUNNEL:
            raise InferenceError(
                f"The noise scale of latent site '{name}' moves with the state, and the data leave its steps too "
                "uncertain to tell that scale, so the guide's sds would be too small. "
                "Make that scale a global, or keep the changing scale for the observations only; or use NUTS."
            )
    if not doubts.shortfall.value < _LARGEST_SHORTFALL:
        raise InferenceError(
            f"The model is too far from linear over the posterior of {sites}{doubts.shortfall.where} for the guide "
            "to follow, as when latent values multiply each other. Write a scale mixture as one heavy-tailed site, "
            "such as `dist.StudentT`; otherwise use NUTS."
        )


def require_trust(target: Target, start: Start, disagreement: Array) -> None:
    doubts = _measure(start.complete(target), start, disagreement)
    sites = ", ".join(f"'{name}'" for name, term in target.chain.terms.items() if term.family.is_latent)
    require(lambda doubts: _raise_for(doubts, sites), doubts)
