"""Checks, once for each data set, that the Gaussian approximation can be trusted."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_vkf.approximation.continuity import Jumps, find_jumps, line_noise, raise_for_jumps
from numpyro_vkf.approximation.gaussian import Approximation
from numpyro_vkf.approximation.linearisation import LinearisedModel, Target, linearise, product
from numpyro_vkf.approximation.newton import LinearisationPoint
from numpyro_vkf.approximation.rollout import sample_path
from numpyro_vkf.approximation.rounding import or_float64, raise_for_rounding, rounding
from numpyro_vkf.errors import InferenceError, ModelError, NotConvergedError, SeveralModesError, quoted
from numpyro_vkf.outputs import Globals
from numpyro_vkf.runtime.compiling import jit_for
from numpyro_vkf.runtime.eager import require
from numpyro_vkf.solvers.linalg import matvec, squared_norm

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


class SmootherInfo(NamedTuple):
    is_tied: Array | None  # as in `StateSpaceModel`
    jumps: dict[str, Jumps]
    rounding: dict[str, Array]  # by term: the RMS spacing of floats, in units of its noise
    drift: Array  # between the guide's states and those that the model recomputes, in posterior sds
    funnel: dict[str, Array]  # by latent term: the log of how much too narrow its uncertain scale makes the path
    shortfall: Worst  # nats per step by which real draws fit a curved model worse than its linearisation
    change: Worst
    disagreement: Worst


@jit_for(3)
def smoother_info(target: Target, approximation: Approximation, disagreement: Array, lines: Globals) -> SmootherInfo:
    """`lines` are the globals' directions, as `find_jumps` takes them."""
    target, point = approximation.complete(target), approximation.point
    ssm, linearised = target.ssm, linearise(target, point.path, point.covariances)
    change = point.change
    if (own := approximation.nonlinear_params) is not None:
        change = jnp.maximum(change, own.change)
        moves = matvec(own.chol, line_noise(own.mean.shape))
        lines = lines | jax.vmap(ssm.named_nonlinear_params)(moves)
    return SmootherInfo(
        is_tied=ssm.is_tied,
        jumps=find_jumps(target, point.path, point.chols, lines),
        rounding=rounding(linearised, point.path),
        drift=_drift(target, linearised, point),
        funnel={name: _funnel(linearised, point.chols, name) for name in ssm.scaled_latents},
        shortfall=Worst.of(jnp.abs(_shortfall(target, linearised, point)) if ssm.is_curved else jnp.zeros_like(change)),
        change=Worst.of(change),
        disagreement=Worst.of(disagreement),
    )


def _drift(target: Target, linearised: LinearisedModel, point: LinearisationPoint) -> Array:
    replayed, slopes = target.evaluate(target.ssm.replay(target.globals_, point.path)), linearised.slopes
    drift = jnp.zeros(())
    for name, term in slopes.terms.items():
        sd = jnp.sqrt(squared_norm(slopes.loadings(name, point.chols)))
        stiffness = linearised.quadratics[name].stiffness
        gap = jnp.abs(replayed.predictors[name] - slopes.at.predictors[name]) / jnp.maximum(sd, 0.1 / stiffness)
        counts = (term.family.weight(slopes.at.densities[name])[..., None] > 0) & (stiffness > 0)
        drift = jnp.maximum(drift, jnp.sqrt(jnp.mean(jnp.where(counts, gap, 0.0) ** 2)))
    return drift


def _shortfall(target: Target, linearised: LinearisedModel, point: LinearisationPoint) -> Array:
    ssm, slopes, posterior = target.ssm, linearised.slopes, linearised.linear.smooth().posterior

    def surprise(noise: Array) -> Array:
        path, move = sample_path(target, point.path, posterior, noise)
        at, total = target.evaluate(path), jnp.zeros(ssm.shape[:2])
        for name, term in ssm.terms.items():
            planned = slopes.at.predictors[name] + slopes.change(name, move)
            planned, real = (term.family.log_density(at.densities[name], x) for x in (planned, at.predictors[name]))
            total += term.placement.total(planned - real)
        return total.mean(0)

    return jax.lax.map(surprise, jax.random.normal(jax.random.key(0), (_TRIAL_DRAWS, *ssm.shape))).mean(0)


def _funnel(linearised: LinearisedModel, chols: Array, name: str) -> Array:
    """A Gaussian takes every step as evidence on its scale, even a step that the data do not pin down.

    Discount that evidence by the share of the step that is only prior, and see how much the posterior widens.
    """
    slopes, chol = linearised.slopes, linearised.quadratics[name].chol
    family = slopes.terms[name].family
    as_prior = squared_norm(chol.mT) * squared_norm(slopes.loadings(name, chols))
    known = 1 - jnp.where(jnp.array(family.is_residual), as_prior, 0.0).max(-1).clip(max=1)
    discounted = chol * jnp.where(jnp.array(family.is_scale), known[..., None], 1.0)[..., None, :]
    parts = linearised.parts | {name: linearised.parts[name]._replace(rows=slopes.rows(name, discounted))}
    wider = product(slopes, parts).smooth().posterior.marginal_cholesky()
    ratio = jnp.where(squared_norm(chols) > 0, squared_norm(wider) / squared_norm(chols), 1.0)
    return 0.5 * jnp.log(ratio).mean(0).max()


def _raise_for(info: SmootherInfo, sites: str) -> None:
    more_precision = or_float64(info.drift)
    if info.is_tied:
        raise ModelError(
            f"With these data, a density ties together the values of {sites} at different steps or in different "
            "series. Make the call outside `jax.jit` to see which."
        )
    raise_for_jumps(info.jumps)
    raise_for_rounding(info.rounding)
    if not info.change.value < LARGEST_CHANGE:
        raise NotConvergedError(
            f"The search for the posterior of {sites} did not converge{info.change.where}. The model may be "
            "unstable at the current values of its globals, or its posterior far from any Gaussian. Check the priors "
            f"against the data, pass plausible globals with `init_loc_fn=init_to_value(values=...)`{more_precision}; "
            "failing that, use NUTS."
        )
    if not info.drift < _LARGEST_DRIFT:
        raise InferenceError(
            f"The states that the model rebuilds from {sites} drift by {info.drift:.2g} posterior sd through "
            "rounding alone, as the dynamics are unstable or the observations very precise. Sample the state "
            f"itself instead of its innovations (the centred form){more_precision}."
        )
    if info.disagreement.value > _LARGEST_DISAGREEMENT:
        raise SeveralModesError(
            f"The posterior of {sites} has several modes of similar weight{info.disagreement.where}: searches "
            "from different starts disagree, and the guide can hold only one. Break the symmetry with a tighter "
            "prior on the initial state or a constraint on a sign, or use a particle method."
        )
    for name, funnel in info.funnel.items():
        if funnel > _LARGEST_FUNNEL:
            raise InferenceError(
                f"The noise scale of latent site '{name}' moves with the state, and the data leave its steps too "
                "uncertain to tell that scale, so the guide's sds would be too small. "
                "Make that scale a global, or keep the changing scale for the observations only; or use NUTS."
            )
    if not info.shortfall.value < _LARGEST_SHORTFALL:
        raise InferenceError(
            f"The model is too far from linear over the posterior of {sites}{info.shortfall.where} for the guide "
            "to follow, as when latent values multiply each other. Write a scale mixture as one heavy-tailed site, "
            "such as `dist.StudentT`; otherwise use NUTS."
        )


def validate_smoother(target: Target, info: SmootherInfo) -> None:
    """Raises if `info` shows a fault."""
    sites = quoted([part.name for part in target.ssm.latents])
    require(lambda info: _raise_for(info, sites), info)
