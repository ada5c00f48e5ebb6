"""The Laplace approximation to the globals' marginal posterior: its mode, and its curvature there."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize

from numpyro_vkf.approximation.marginal import MarginalPosterior
from numpyro_vkf.approximation.points import sobol_points
from numpyro_vkf.approximation.relabelling import is_relabelling
from numpyro_vkf.errors import InferenceError
from numpyro_vkf.outputs import Globals
from numpyro_vkf.ssm import StateSpaceModel

_ROUNDS = 12
_WIDE = 5.0  # a prior sd this large, in unconstrained space, marks a location in raw units
_APART = 6.0  # sds between two modes
_RIVAL = 1.5  # nats of posterior mass between two modes that both matter
_SCREENED, _DESCENTS = 32, 4  # points of the prior that a wider search tries, and that it descends from


class Laplace(NamedTuple):
    loc: np.ndarray
    scale_tril: np.ndarray
    params: dict[str, Any]  # the model's own, at the mode


class _Mode(NamedTuple):
    point: np.ndarray
    chol: np.ndarray  # of the sites' covariance
    value: float
    is_converged: bool

    @property
    def log_mass(self) -> float:
        return np.linalg.slogdet(self.chol)[1] - self.value

    def distance(self, point: np.ndarray) -> float:
        """The most that any site differs, in its sds."""
        return np.max(np.abs(point - self.point)[: len(self.chol)] / np.linalg.norm(self.chol, axis=1))


def _descend(marginal: MarginalPosterior, point: np.ndarray, chol: np.ndarray, tolerance: float = 0.02) -> np.ndarray:
    """L-BFGS, with the sites moving along the columns of `chol`."""
    first, (size, free) = marginal(point)[0], chol.shape

    def unwhiten(x: np.ndarray) -> np.ndarray:
        return point + np.concatenate([chol @ x[:free], 0.1 * x[free:]])

    def objective(x: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = marginal(unwhiten(x))
        # SciPy's line search cannot back away from infinity.
        return min(value - first, 1e3 + abs(first)), np.concatenate([chol.T @ slope[:size], 0.1 * slope[size:]])

    if not np.isfinite(first):
        return point
    start, options = np.zeros(len(point) - size + free), {"maxiter": 60, "maxls": 12, "gtol": tolerance, "ftol": 1e-7}
    return unwhiten(scipy.optimize.minimize(objective, start, jac=True, method="L-BFGS-B", options=options).x)


def _curvature(marginal: MarginalPosterior, point: np.ndarray, chol: np.ndarray) -> np.ndarray:
    """The Hessian in whitened coordinates, from gradients half an sd to either side."""
    size = len(chol)

    def column(direction: np.ndarray) -> np.ndarray:
        for reach in 0.5 * 0.1 ** np.arange(6):
            step = reach * np.pad(direction, (0, len(point) - size))
            (above, ahead), (below, behind) = marginal(point + step), marginal(point - step)
            if np.isfinite(above + below):
                return chol.T @ (ahead - behind)[:size] / (2 * reach)
        return 1e4 * np.linalg.solve(chol, direction)

    hessian = np.array([column(direction) for direction in chol.T]).reshape(size, size)
    return (hessian + hessian.T) / 2


def _leave_saddle(marginal: MarginalPosterior, point: np.ndarray, direction: np.ndarray) -> np.ndarray:
    """A loading whose prior is centred on zero starts where the gradient vanishes."""
    step = np.pad(direction, (0, len(point) - len(direction)))
    return min([point, point + step, point - step], key=lambda trial: marginal(trial)[0])


def _polish(marginal: MarginalPosterior, point: np.ndarray, chol: np.ndarray) -> np.ndarray:
    """A Newton step, judged by gradients: with large counts, rounding hides the last gains from a line search."""
    size, (value, slope) = len(chol), marginal(point)
    trial = point - np.pad(chol @ chol.T @ slope[:size], (0, len(point) - size))
    new_value, new_slope = marginal(trial)
    is_flatter = np.linalg.norm(chol.T @ new_slope[:size]) < 0.5 * np.linalg.norm(chol.T @ slope[:size])
    return trial if is_flatter and new_value < value + 30 else point


def _climb(marginal: MarginalPosterior, point: np.ndarray, chol: np.ndarray) -> _Mode:
    """Alternate descent and whitening until neither changes much."""
    for _ in range(_ROUNDS):
        before = marginal.lowest
        point = _descend(marginal, point, chol)
        values, vectors = np.linalg.eigh(_curvature(marginal, point, chol))
        widths = np.maximum(np.abs(values), 1e-2) ** -0.5
        chol = chol @ vectors * widths
        point = _leave_saddle(marginal, point, chol[:, 0]) if (values < 0).any() else _polish(marginal, point, chol)
        if is_improving := before - marginal.lowest > 1:
            marginal.search_again(point)
        elif (np.abs(np.log(widths)) < 0.75).all():
            break
    return _Mode(point, chol, marginal(point)[0], not is_improving)


def _climb_from(marginal: MarginalPosterior, point: np.ndarray, sd: np.ndarray, known: list[_Mode]) -> list[_Mode]:
    """The mode that `point` leads to, unless a rough descent shows that it is known or of no weight.

    Locations move first: while a mean is hundreds of sds off, a unit root or a huge variance explains the data.
    """
    fork, is_wide = marginal.fork(), sd > _WIDE
    chol = np.diag(np.where(is_wide, 0.03 * sd, 0.1))
    if is_wide.any():
        point = _descend(fork, point, chol[:, is_wide])
    point = _descend(fork, point, chol, tolerance=0.05)
    gain = min(mode.value for mode in known) - fork.lowest
    is_new = gain > 0.5 or (gain > -5 and all(mode.distance(point) > 3 for mode in known))
    return [_climb(fork, point, chol)] if is_new else []


def _is_rival(marginal: MarginalPosterior, rival: _Mode, held: _Mode) -> bool:
    is_mirror_image = abs(rival.value - held.value) < 0.02  # such as a factor and its loadings with both signs flipped
    is_apart = min(held.distance(rival.point), rival.distance(held.point)) > _APART
    is_rival = is_apart and not is_mirror_image and rival.log_mass > held.log_mass - _RIVAL
    return is_rival and not is_relabelling(marginal.ssm, marginal.named(rival.point), marginal.named(held.point))


def _screened_points(marginal: MarginalPosterior, centre: np.ndarray, sd: np.ndarray) -> list[np.ndarray]:
    """The best of some points that are spread evenly around `centre`."""
    moves = np.pad(sd * sobol_points(_SCREENED, len(sd)), ((0, 0), (0, len(centre) - len(sd))))
    return sorted(centre + moves, key=lambda point: marginal.fork()(point)[0])[:_DESCENTS]


def _search_without_a_path(marginal: MarginalPosterior, sd: np.ndarray, modes: list[_Mode]) -> list[_Mode]:
    """More modes. Regimes and differential equations have many, and with no path each trial is cheap.

    Regimes that start alike stay alike. So they are also pulled apart by about as much as one observation allows.
    """
    best, modes = min(modes, key=lambda mode: mode.value), list(modes)
    points = _screened_points(marginal, marginal.initial, np.where(sd > _WIDE, 0.0, sd))
    if marginal.ssm.hmm and marginal.ssm.hmm.sites:
        reach = np.minimum(np.linalg.norm(best.chol, axis=1) * np.prod(marginal.ssm.grid) ** 0.5, sd)
        points += [point for share in (0.3, 1.0) for point in _screened_points(marginal, best.point, share * reach)]
    for point in points:
        modes += _climb_from(marginal, point, sd, modes)
    return modes


def find_rival(ssm: StateSpaceModel, centres: Globals, fixed: Globals, loc: Any, scale_tril: Any) -> np.ndarray | None:
    """A weighty mode that a Gaussian misses, by a wide search around the priors' `centres`."""
    marginal = MarginalPosterior(ssm, centres, {}, {}, fixed)
    own, loc, sd = marginal.fork(), np.asarray(loc, float), marginal.prior_sd()
    own.search_again(loc)
    modes = [_climb(own, loc, np.asarray(scale_tril, float))]
    for point in [marginal.initial, *_screened_points(marginal, marginal.initial, np.where(sd > _WIDE, 0.0, sd))]:
        modes += _climb_from(marginal, point, sd, modes)
    rivals = [mode for mode in modes[1:] if mode.is_converged and _is_rival(marginal, mode, modes[0])]
    return max(rivals, key=lambda mode: mode.log_mass).point if rivals else None


def laplace_approximation(
    ssm: StateSpaceModel, sites: Globals, params: Globals, transforms: Mapping[str, Any], fixed: Globals
) -> Laplace:
    """The best mode from several starts. `params` are fitted too, within `transforms`."""
    marginal = MarginalPosterior(ssm, sites, params, transforms, fixed)
    size = sum(np.size(value) for value in sites.values())
    remedy = "pass plausible values with `AutoVKF(model, init_loc_fn=init_to_value(values=...))`"
    if not np.isfinite(marginal(marginal.initial)[0]):
        raise InferenceError(
            f"The model's density or its gradient is not finite where {list(sites | params)} start, at their priors' "
            f"centres. Check for covariates that overflow an exponential, or {remedy}."
        )
    untouched = marginal.fork()
    modes = [_climb(marginal, marginal.initial, 0.1 * np.eye(size))]
    if size:
        sd = marginal.prior_sd()
        scatter = np.where(sd > _WIDE, 0.0, sd * np.random.default_rng(0).choice([-1.0, 1.0], size))
        for sign in (0, 1, -1) if (sd > _WIDE).any() else (1, -1):
            point = marginal.initial + np.pad(sign * scatter, (0, len(marginal.initial) - size))
            modes += _climb_from(untouched, point, sd, modes)
        modes = modes if ssm.hmm is None else _search_without_a_path(untouched, sd, modes)
    # A network's weights go on improving, and SVI carries on with them.
    modes = sorted((mode for mode in modes if mode.is_converged or params), key=lambda mode: -mode.log_mass)
    if not modes:
        raise InferenceError(
            f"No mode was found for the posterior of {list(sites)}: it may be improper, or the model may fit the data "
            f"exactly. Tighten the priors, or {remedy}."
        )
    best = modes[0]
    if not params and any(_is_rival(marginal, mode, best) for mode in modes[1:]):
        raise InferenceError(
            f"The posterior of {list(sites)} has several modes of similar weight, and the guide can hold only "
            "one. Choose between them with tighter priors, or use NUTS with several chains."
        )
    upper = np.linalg.qr(best.chol.T).R
    fitted = marginal.named(best.point)
    return Laplace(best.point[:size], upper.T * np.sign(np.diag(upper)), {name: fitted[name] for name in params})
