"""What tells whether a filter can be trusted, and the errors for one that cannot."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from numpyro_vkf.approximation.continuity import Jumps, raise_for_jumps
from numpyro_vkf.approximation.rounding import is_too_sparse, raise_for_rounding
from numpyro_vkf.approximation.validation import LARGEST_CHANGE
from numpyro_vkf.errors import InferenceError, SeveralModesError

_LARGEST_SURPRISE = 3.0
_LARGEST_COARSENESS = 0.1
_MOST_MISSED = 1.0


class FilterInfo(NamedTuple):
    change: Array  # the most that any step still asked to move, in posterior sds; NaN if a result is not finite
    rounding: dict[str, Array]
    coarseness: Array  # of the grid over the nonlinear per-series parameters
    jumps: dict[str, Jumps]
    surprise: Any = 0.0  # of the smoother's path under the filter, in the worst series: about 1 at most
    missed: Any = 0.0  # the most that a variance lacks through modes which the filter misses, as a share of itself
    is_impossible: Any = False  # with no continuous path: whether the model gives some observation no density


_FAULTS = {
    "impossible": "The model rules out some observation whatever the regimes are, or gives it a density of NaN. Mask "
    "it, or choose a distribution that allows it.",
    "coarse": "The filter weighs a grid of values spread over the prior of the per-series scales and coefficients, and "
    "for some series none is close: the prior is too vague, or that series lies far in its tail. Give it the data's "
    "scale, best through globals that the series share; or use `sample_posterior` and `forecast`.",
    "modes": "At some step the state has several modes, and the filter cannot hold them all. It starts with many "
    "Gaussians only if the data of `filter` call for them, outside `jax.jit`: so give `filter` the whole series there. "
    "Failing that, tighten the prior on the initial state, or use a particle filter.",
    "lost": "The filter lost track of the state: it rules out the path that the whole series supports. Some data may "
    "allow several modes, of which the filter followed a wrong one. Tighten the prior on the initial state, or use "
    "`sample_posterior` and `forecast`, which search for the right mode.",
    "unsettled": "The filter did not settle: at some step the posterior is far from any Gaussian, or the model gives "
    "NaN. Mask gross outliers, and tighten the prior on the initial state.",
}


def _faults(info: FilterInfo) -> dict[str, Any]:
    return {
        "impossible": info.is_impossible,
        "coarse": info.coarseness > _LARGEST_COARSENESS,
        "modes": info.missed > _MOST_MISSED,
        "lost": info.surprise > _LARGEST_SURPRISE,
        "unsettled": ~(info.change < LARGEST_CHANGE),
    }


def is_sound(info: FilterInfo) -> Array:
    """Whether `validate_filter` would pass. One flag is quicker to fetch than the whole `FilterInfo`."""
    jumps = [found.is_seen for found in info.jumps.values()]
    return ~jnp.array([*_faults(info).values(), *map(is_too_sparse, info.rounding.values()), *jumps]).any()


def validate_filter(info: FilterInfo) -> None:
    raise_for_jumps(info.jumps)
    raise_for_rounding(info.rounding)
    for name, is_present in _faults(info).items():
        if is_present:
            raise (SeveralModesError if name in ("modes", "lost", "unsettled") else InferenceError)(_FAULTS[name])
