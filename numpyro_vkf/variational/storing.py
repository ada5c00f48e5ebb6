"""Decides what the draws for a data set can share, in place of refitting it at each draw of the globals.

Any such proposal has an exact density. It is taken only where trial draws show that a refit would hardly change it.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_vkf.approximation.gaussian import Approximation
from numpyro_vkf.approximation.linearisation import Target
from numpyro_vkf.approximation.newton import fit_gaussian
from numpyro_vkf.approximation.points import normal_points
from numpyro_vkf.approximation.response import Response, divergence, fit_response, respond
from numpyro_vkf.approximation.small_gaussians import Gaussians
from numpyro_vkf.runtime.compiling import jit_once
from numpyro_vkf.runtime.eager import all_of, eagerly, is_concrete, is_on_host
from numpyro_vkf.runtime.loops import SolverOptions
from numpyro_vkf.variational.family import Stored, Variational
from numpyro_vkf.variational.stored_gaussian import StoredGaussian, point_at, store

_TRIALS, _LARGE = 8, 2**15  # numbers in a path, past which there are fewer trials, and each has more series
_MOST_GLOBALS = 32  # a response takes two fits for each
_PATH_MOVE, _PARAMS_MOVE = 0.03, 0.1  # RMS over the series, in sds given the globals
_WORST = 3.0  # times that, in any one series
_MOST_DIVERGENCE = 0.25  # nats over all the series, where it would pull on the globals
_TWO_STEPS, _ROUGHLY = SolverOptions(2, 0.0), SolverOptions(10, 0.2)


@jit_once
def _trial(q: Variational, own: Gaussians | None, noise: Array) -> tuple[Array, Array, Target]:
    """The globals, each series' nonlinear parameters, and the path's density given both. `noise` is for the two."""
    vector, rest = q.globals_at(noise[: q.centre.size]), noise[q.centre.size :]
    values = jnp.zeros((q.ssm.shape[1], 0)) if own is None else own.at(rest)
    return vector, values, q.target_with(vector, None, values)


def _are_small(squares: Iterable[np.ndarray], trials: int, move: float, count: float) -> bool:
    """`squares` are each trial's mean squared moves by series, of `count` numbers that pull on the globals."""
    total, tolerated = np.zeros(()), min(move**2, 2 * _MOST_DIVERGENCE / max(count, 1))
    for each in squares:
        total = total + each / trials
        if not (total.mean() < tolerated and total.max() < (_WORST * move) ** 2):
            return False
    return True


def _gaussian(q: Variational, centre: Approximation, trials: np.ndarray, pulling: float) -> StoredGaussian | None:
    """The second of two Newton steps shows what the first one leaves."""
    ssm = q.ssm
    if ssm.is_linear_gaussian or ssm.is_curved or ssm.thresholded:
        return None
    # With no nonlinear parameters the trials need nothing of it, and most that fail do so at the first.
    stored = cache(lambda: store(q.at_centre(), centre))

    def squared_move(noise: Any) -> np.ndarray:
        (_, values, target), point = _trial(q, centre.nonlinear_params, noise), centre.point
        if ssm.num_nonlinear_params:
            path, covariances = point_at(ssm, stored(), values)
            point = point._replace(path=path, covariances=covariances)
        return all_of(fit_gaussian(target, point, _TWO_STEPS).change) ** 2

    is_close = _are_small(map(squared_move, trials), len(trials), _PATH_MOVE, pulling * ssm.latent_components().sum())
    return stored() if is_close else None


def _response(q: Variational, centre: Approximation, trials: np.ndarray, pulling: float) -> Response | None:
    if centre.nonlinear_params is None or not 0 < q.centre.size <= _MOST_GLOBALS or not is_on_host((q, centre)):
        return None
    flow, size = jax.device_get(q.learned.globals_), q.ssm.num_nonlinear_params

    def refit(vector: Any) -> Gaussians:
        return jax.device_get(centre.refit(q.target_with(vector, None), _ROUGHLY)[0].nonlinear_params)

    response = fit_response(refit, jax.device_get(centre.nonlinear_params), flow.loc, np.asarray(flow.chol))
    vectors = (np.asarray(_trial(q, centre.nonlinear_params, noise)[0]) for noise in trials)
    squares = (2 * divergence(jax.device_get(respond(response, x)), refit(x)) / size for x in vectors)
    return response if _are_small(squares, len(trials), _PARAMS_MOVE, pulling * size) else None


def with_stored(q: Variational, centre: Approximation, *, is_new_data: bool, reach: float = 1.0) -> Variational:
    """q with all that it can store, for draws that are `reach` times as wide as its own."""
    ssm, size = q.ssm, q.centre.size + q.ssm.num_nonlinear_params
    if not size or q.inputs is not None or not is_concrete((q, centre)):
        return q
    is_large = math.prod(ssm.shape) > _LARGE
    trials = reach * normal_points(_TRIALS // (1 + is_large), size)
    pulling = 0.0 if is_new_data or not q.centre.size else ssm.shape[1] * ssm.scale  # series
    trials = trials.astype(centre.point.path.dtype)
    with eagerly(q):
        return replace(
            q,
            stored=Stored(
                _gaussian(q, centre, trials, pulling), _response(q, centre, trials[:: 1 + is_large], pulling)
            ),
        )
