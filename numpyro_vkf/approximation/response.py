"""How the nonlinear per-series parameters' Gaussians respond to the globals, from a few fits in place of one a draw."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from numpyro_vkf.approximation.small_gaussians import Gaussians
from numpyro_vkf.runtime.compiling import jit_once
from numpyro_vkf.solvers.linalg import diagonal, matmul, matvec, vecmat

_REACH, _LEVELS_OFF = 2.0, 5.0  # sds of the globals: at which the fits are made, and which the response never passes


class Response(NamedTuple):
    """A sum of one parabola for each whitened global.

    It gives a matrix (series, q, q + 1) in the centre's own sds: the Cholesky factor, with the log of its diagonal,
    and then the mean.
    """

    centre: Gaussians
    loc: Any  # (p,), of the globals
    whitening: Any  # (p, p)
    coefficients: Any  # (2 p, series q (q + 1)): of the whitened globals, and then of their squares


@jit_once
def respond(response: Response, vector: Any) -> Gaussians:
    """The Gaussians at this vector of globals."""
    centre, loc, whitening, coefficients = response
    (series, size), white = centre.mean.shape, _levelled(matvec(whitening, vector - loc), jnp)
    change = vecmat(jnp.concatenate([white, white**2]), coefficients).reshape(series, size, size + 1)
    factor = jnp.tril(change[..., :size], -1) + jnp.exp(diagonal(change[..., :size]))[..., None] * jnp.eye(size)
    return centre._replace(mean=centre.at(change[..., size]), chol=matmul(centre.chol, factor))


def _levelled(white: Any, xp: Any) -> Any:
    return _LEVELS_OFF * xp.tanh(white / _LEVELS_OFF)


def _relative(one: Gaussians, centre: Gaussians) -> np.ndarray:
    """The matrix that a `Response` gives. A fit that failed gives NaN."""
    size = centre.mean.shape[-1]
    change = np.linalg.solve(centre.chol, np.concatenate([one.chol, (one.mean - centre.mean)[..., None]], -1))
    with np.errstate(all="ignore"):
        change[:, range(size), range(size)] = np.log(change[:, range(size), range(size)])
    return change


def divergence(one: Gaussians, other: Gaussians) -> np.ndarray:
    """(series,): the KL divergence between Gaussians on the host, to second order."""
    return 0.5 * np.sum(_relative(one, other) ** 2 * (1 + np.eye(*np.add(one.mean.shape[-1], (0, 1)))), (1, 2))


def fit_response(
    refit: Callable[[np.ndarray], Gaussians], centre: Gaussians, loc: np.ndarray, chol: np.ndarray
) -> Response:
    """`refit` gives the Gaussians at a vector of globals, whose covariance has the factor `chol`. All are NumPy's."""
    above, below = (
        np.array([_relative(refit(loc + sign * _REACH * step), centre).ravel() for step in chol.T]) for sign in (1, -1)
    )
    reach = float(_levelled(_REACH, np))
    coefficients = np.concatenate([(above - below) / (2 * reach), (above + below) / (2 * reach**2)])
    return Response(centre, loc, np.linalg.inv(chol), coefficients)
