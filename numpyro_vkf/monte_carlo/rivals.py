"""Looks for a mode of the path that the guide's draws miss. Importance weights cannot see one."""

import jax
import numpy as np
from jax import Array

from numpyro_vkf.chain import has_one_mode
from numpyro_vkf.compiling import jit_once
from numpyro_vkf.inference.expansion import Target, squared_sds
from numpyro_vkf.inference.newton import FROM_SCRATCH, Reference, settle
from numpyro_vkf.inference.posterior import Posterior
from numpyro_vkf.inference.search import search
from numpyro_vkf.inference.start import Start

_DRAWS = 4
_LEAST_GAIN, _LEAST_DISTANCE = 2.0, 0.5  # nats, and RMS posterior sds


@jit_once
def _target_at(posterior: Posterior, start: Start, noise: Array) -> Target:
    return start.complete(posterior.target_with(posterior.globals_at(noise), None))


@jit_once
def _is_beaten(followed: Reference, best: Reference) -> Array:
    is_apart = squared_sds(followed.path - best.path, best.path, best.roots).mean(0) > _LEAST_DISTANCE**2
    return is_apart & (best.log_evidence > followed.log_evidence + _LEAST_GAIN)


def series_in_wrong_mode(posterior: Posterior, start: Start, key: Array) -> np.ndarray:
    """Each draw follows the mode that was found at the globals' centre. Here a few get a full search of their own."""
    is_beaten = np.zeros(posterior.chain.shape[1], bool)
    noises = jax.device_get(jax.random.normal(key, (_DRAWS if posterior.centre.size else 1, posterior.centre.size)))
    for noise in () if has_one_mode(posterior.chain) else noises:
        target = _target_at(posterior, start, noise)
        is_beaten |= np.asarray(_is_beaten(settle(target, start.reference, FROM_SCRATCH), search(target).best))
    return np.flatnonzero(is_beaten)
