"""Looks for modes of the globals and of the path that the guide's draws miss. Weights cannot see them."""

import jax
import numpy as np
from jax import Array

from numpyro_vkf.approximation.gaussian import Approximation
from numpyro_vkf.approximation.laplace import find_rival
from numpyro_vkf.approximation.linearisation import Target, squared_sds
from numpyro_vkf.approximation.newton import FROM_SCRATCH, LinearisationPoint, fit_gaussian
from numpyro_vkf.approximation.search import search
from numpyro_vkf.diagnostics.fit import Fit
from numpyro_vkf.diagnostics.weights import which_series
from numpyro_vkf.initialisation import unknowns_of
from numpyro_vkf.program.program import run_compiled
from numpyro_vkf.runtime.compiling import jit_once
from numpyro_vkf.variational.family import Variational

_DRAWS = 4
_LEAST_GAIN, _LEAST_DISTANCE = 2.0, 0.5  # nats, and RMS posterior sds


@jit_once
def _target_at(q: Variational, approximation: Approximation, noise: Array) -> Target:
    return approximation.complete(q.target_with(q.globals_at(noise), None))


@jit_once
def _is_beaten(followed: LinearisationPoint, best: LinearisationPoint) -> Array:
    is_apart = squared_sds(followed.path - best.path, best.path, best.chols).mean(0) > _LEAST_DISTANCE**2
    return is_apart & (best.log_evidence > followed.log_evidence + _LEAST_GAIN)


def _series_in_wrong_mode(q: Variational, approximation: Approximation, key: Array) -> np.ndarray:
    """Each draw follows the mode that was found at the globals' centre. Here a few get a full search of their own."""
    is_beaten = np.zeros(q.ssm.shape[1], bool)
    noises = jax.device_get(jax.random.normal(key, (_DRAWS if q.centre.size else 1, q.centre.size)))
    for noise in () if q.ssm.is_log_concave else noises:
        target = _target_at(q, approximation, noise)
        followed = fit_gaussian(target, approximation.point, FROM_SCRATCH)
        is_beaten |= np.asarray(_is_beaten(followed, search(target).best))
    return np.flatnonzero(is_beaten)


def _missed_globals(fit: Fit) -> str | None:
    """What to say of a mode of the globals that the guide misses, if a wider search finds one."""
    flow, params, _ = fit.q.learned
    names = fit.data.parsed.global_shapes
    if flow is None or fit.keeps_globals:
        return None
    # The priors' own centres, whatever `init_loc_fn` says.
    centres = run_compiled(fit.data.traced.retrace(lambda out: {n: out.unconstrained[n] for n in names}, {}), {})
    if (rival := find_rival(fit.q.ssm, unknowns_of(fit.data, centres, params), flow.loc, flow.chol)) is None:
        return None
    values = fit.data.constrained(rival)
    found = ", ".join(f"{name}={np.array2string(values[name], precision=4)}" for name in names)
    return (
        f"The globals have another mode, with about as much weight or more, at {found}. Start a new guide there "
        "with `init_loc_fn=init_to_value(values=...)`, or rule it out with tighter priors. If both modes matter, "
        "use NUTS with several chains."
    )


def wrong_modes(fit: Fit, approximation: Approximation, key: Array) -> list[str]:
    """What to say of each mode that the guide misses."""
    problems = [missed] if (missed := _missed_globals(fit)) else []
    if (beaten := _series_in_wrong_mode(fit.q, approximation, key)).size:
        problems.append(
            f"At plausible values of the globals, the path of {which_series(beaten, fit.q.ssm.shape[1])} "
            "has a better mode than the one that the guide follows. Tighten the priors on the initial state and on "
            "the noise scales, or use NUTS or a particle method."
        )
    return problems
