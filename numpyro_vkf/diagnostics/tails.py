"""Finds a global scale whose sd rests on a few far draws. Neither weights nor ranks can vouch for such an sd."""

import jax
import numpy as np
from jax import Array, lax

from numpyro_vkf.diagnostics.fit import Fit
from numpyro_vkf.runtime.compiling import jit_once
from numpyro_vkf.variational.flow import GlobalPosterior

_DRAWS, _MILD_KURTOSIS = 20_000, 6.0


@jit_once
def _deviations(flow: GlobalPosterior) -> Array:
    noise = jax.random.normal(jax.random.key(0), (_DRAWS, len(flow.loc)))
    return lax.map(lambda x: flow.transport(x)[0], noise, batch_size=100)


def has_long_tail(fit: Fit) -> bool:
    """By the kurtosis of the guide's own draws of each positive global."""
    sites = fit.data.traced.metadata.sites
    is_scale = [sites[name].is_positive for name, shape in sorted(fit.q.global_shapes) for _ in np.ndindex(shape)]
    if (flow := fit.q.learned.globals_) is None or fit.keeps_globals or not any(is_scale):
        return False
    logs = np.asarray(_deviations(flow), np.float64)[:, np.flatnonzero(is_scale)]
    scales = np.exp(logs - logs.max(0))
    squares = (scales - scales.mean(0)) ** 2
    return bool(np.any(np.mean(squares**2, 0) > _MILD_KURTOSIS * squares.mean(0) ** 2))
