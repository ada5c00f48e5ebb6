"""The Laplace approximation to the globals' marginal posterior, at the best mode that several starts lead to."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from numpyro_vkf.approximation.climbing import Marginal, Mode, climb, descend
from numpyro_vkf.approximation.integrated import IntegratedPosterior
from numpyro_vkf.approximation.marginal import MarginalPosterior, Unknowns
from numpyro_vkf.approximation.points import sobol_points
from numpyro_vkf.approximation.relabelling import is_relabelling
from numpyro_vkf.errors import InferenceError
from numpyro_vkf.outputs import Globals
from numpyro_vkf.ssm import StateSpaceModel

_WIDE = 5.0  # a prior sd this large, in unconstrained space, marks a location in raw units
_APART = 6.0  # sds between two modes
_RIVAL = 1.5  # nats of posterior mass between two modes that both matter
_SCREENED, _DESCENTS = 32, 4  # points of the prior that a wider search tries, and that it descends from
_SCAN_STEP, _SCAN_STEPS, _SCAN_DEPTH = 1.5, 40, 100.0  # in a scale's log; the most of them; nats that end a scan
_UNSEEN = 0.3  # a posterior sd of a scale's log, above which the data may be blind to that scale
_REMEDY = "pass plausible values with `AutoVKF(model, init_loc_fn=init_to_value(values=...))`"


class Laplace(NamedTuple):
    loc: np.ndarray
    scale_tril: np.ndarray
    funnel: np.ndarray | None  # as in `GlobalPosterior`
    params: dict[str, Any]  # the model's own, at the mode


def _marginal(ssm: StateSpaceModel, unknowns: Unknowns) -> Marginal:
    whole = MarginalPosterior(ssm, unknowns)
    return IntegratedPosterior(whole, unknowns.mask(unknowns.linear)) if unknowns.linear else whole


def _is_location(marginal: Marginal, sd: np.ndarray) -> np.ndarray:
    return (sd > _WIDE) & ~marginal.is_scale


def _moved(point: np.ndarray, move: np.ndarray) -> np.ndarray:
    """The sites move, and the params after them do not."""
    return point + np.pad(move, (0, len(point) - len(move)))


def _other_starts(marginal: Marginal, sd: np.ndarray) -> Iterator[np.ndarray]:
    """All the scales moved together by ever more decades, and then points spread over the prior."""
    centre, is_scale = marginal.initial, marginal.is_scale
    if is_scale.any():
        yield _moved(centre, -centre[: len(sd)] * is_scale)
        yield from (_moved(centre, sign * reach * is_scale) for reach in (1.5, 3, 6, 12) for sign in (-1, 1))
    if len(sd):
        spread = np.where(_is_location(marginal, sd), 0.0, sd)
        yield from (_moved(centre, spread * point) for point in sobol_points(_SCREENED, len(sd))[: _SCREENED // 2])


def _first_mode(marginal: Marginal, sd: np.ndarray) -> tuple[Marginal, Mode | None]:
    """The marginal as it is at the first start that has a density, and the mode that this start leads to."""
    for index, point in enumerate(itertools.chain([marginal.initial], _other_starts(marginal, sd))):
        there = marginal.fork()
        if index:
            there.search_again(point, afresh=True)
        if np.isfinite(there(point)[0]):
            return there, climb(there.fork(), point, 0.1 * np.eye(len(sd)))
    return marginal, None


def _climb_from(marginal: Marginal, point: np.ndarray, sd: np.ndarray, known: list[Mode]) -> list[Mode]:
    """The mode that `point` leads to, unless a rough descent shows that it is known or of no weight.

    Locations move first: while a mean is hundreds of sds off, a unit root or a huge variance explains the data.
    """
    fork, is_wide = marginal.fork(), _is_location(marginal, sd)
    chol = np.diag(np.where(is_wide, 0.03 * sd, 0.1))
    if is_wide.any():
        point = descend(fork, point, chol[:, is_wide])
    point = descend(fork, point, chol, tolerance=0.05)
    gain = min(mode.value for mode in known) - fork.lowest
    is_new = gain > 0.5 or (gain > -5 and all(mode.distance(point) > 3 for mode in known))
    return [climb(fork, point, chol)] if is_new else []


def _is_rival(rival: Mode, held: Mode) -> bool:
    is_mirror_image = abs(rival.value - held.value) < 0.02  # such as a factor and its loadings with both signs flipped
    is_apart = min(held.distance(rival.point), rival.distance(held.point)) > _APART
    is_rival = is_apart and not is_mirror_image and rival.log_mass > held.log_mass - _RIVAL
    return is_rival and not is_relabelling(held.marginal.ssm, rival.named, held.named)


def _screened_points(marginal: Marginal, centre: np.ndarray, sd: np.ndarray) -> list[np.ndarray]:
    """The best of some points that are spread evenly around `centre`."""
    points = [_moved(centre, sd * point) for point in sobol_points(_SCREENED, len(sd))]
    return sorted(points, key=lambda point: marginal.fork()(point)[0])[:_DESCENTS]


def _search_without_a_path(marginal: Marginal, sd: np.ndarray, modes: list[Mode]) -> list[Mode]:
    """More modes. Regimes and differential equations have many, and with no path each trial is cheap.

    Regimes that start alike stay alike. So they are also pulled apart by about as much as one observation allows.
    """
    best, modes = min(modes, key=lambda mode: mode.value), list(modes)
    points = _screened_points(marginal, marginal.initial, np.where(_is_location(marginal, sd), 0.0, sd))
    if marginal.ssm.hmm and marginal.ssm.hmm.sites:
        reach = np.minimum(np.linalg.norm(best.chol, axis=1) * np.prod(marginal.ssm.grid) ** 0.5, sd)
        points += [point for share in (0.3, 1.0) for point in _screened_points(marginal, best.point, share * reach)]
    for point in points:
        modes += _climb_from(marginal, point, sd, modes)
    return modes


def _scan_scales(mode: Mode) -> Iterator[tuple[Marginal, np.ndarray]]:
    """Dips in the marginal as each scale rises from `mode`, decade by decade, each with the marginal as it is there.

    The likelihood is flat in a scale that is far too small, so a prior that is centred there makes a false mode.
    """
    for axis in np.flatnonzero(mode.marginal.is_scale & (np.linalg.norm(mode.chol, axis=1) > _UNSEEN)):
        step, fork, values = _SCAN_STEP * np.eye(len(mode.point))[axis], mode.marginal, [mode.value]
        is_falling = False
        for count in range(1, _SCAN_STEPS):
            before, fork = fork, fork.fork()
            value, slope = fork(mode.point + count * step)
            if is_falling and not (value < values[-1] and slope[axis] < 0):
                yield before, mode.point + (count - 1) * step
            is_falling = bool(np.isfinite(value) and (slope[axis] < 0 or value < values[-1]))
            values.append(value)
            if not value < min(values) + _SCAN_DEPTH:
                break


def _with_scanned_scales(sd: np.ndarray, modes: list[Mode]) -> list[Mode]:
    """A better mode is scanned in its turn, since several scales may be too small."""
    modes, scanned = list(modes), None
    for _ in range(modes[0].marginal.is_scale.sum()):
        best = min(modes, key=lambda mode: mode.value)
        if scanned is not None and best.value > scanned.value - 0.5:
            break
        scanned = best
        for there, point in _scan_scales(best):
            modes += _climb_from(there, point, sd, modes)
    return modes


def find_rival(ssm: StateSpaceModel, unknowns: Unknowns, loc: Any, chol: Any) -> Globals | None:
    """A weighty mode that a Gaussian misses, by a wide search around the `unknowns`. `chol` is of its covariance."""
    marginal, is_kept = _marginal(ssm, unknowns), ~unknowns.mask(unknowns.linear)
    own, loc, sd = marginal.fork(), np.asarray(loc, float)[is_kept], marginal.prior_sd()
    own.search_again(loc, afresh=True)
    modes = [climb(own, loc, np.linalg.qr(np.asarray(chol, float)[is_kept].T, "r").T)]
    spread = np.where(_is_location(marginal, sd), 0.0, sd)
    for point in [marginal.initial, *_screened_points(marginal, marginal.initial, spread)]:
        modes += _climb_from(marginal, point, sd, modes)
    modes = _with_scanned_scales(sd, modes)
    rivals = [mode for mode in modes[1:] if mode.is_converged and _is_rival(mode, modes[0])]
    return max(rivals, key=lambda mode: mode.log_mass).named if rivals else None


def _find_modes(marginal: Marginal, names: list[str]) -> list[Mode]:
    sd = marginal.prior_sd()
    marginal, first = _first_mode(marginal, sd)
    if first is None:
        raise InferenceError(
            f"The model's density or its gradient is not finite at any value of {names} that was tried, at their "
            f"priors' centres or around them. Check for covariates that overflow an exponential, or {_REMEDY}."
        )
    if not len(sd):
        return [first]
    modes, is_location = [first], _is_location(marginal, sd)
    scatter = np.where(is_location, 0.0, sd * np.random.default_rng(0).choice([-1.0, 1.0], len(sd)))
    for sign in (0, 1, -1) if is_location.any() else (1, -1):
        modes += _climb_from(marginal, _moved(marginal.initial, sign * scatter), sd, modes)
    modes = modes if marginal.ssm.hmm is None else _search_without_a_path(marginal, sd, modes)
    return _with_scanned_scales(sd, modes)


def laplace_approximation(ssm: StateSpaceModel, unknowns: Unknowns) -> Laplace:
    """Raises if there is no mode, or no single one."""
    sites, params = list(unknowns.sites), list(unknowns.params)
    modes = _find_modes(_marginal(ssm, unknowns), sites + params)
    # A network's weights go on improving, and SVI carries on with them.
    modes = sorted((mode for mode in modes if mode.is_converged or params), key=lambda mode: -mode.log_mass)
    if not modes:
        raise InferenceError(
            f"No mode was found for the posterior of {sites}: it may be improper, or the model may fit the data "
            f"exactly. Tighten the priors, or {_REMEDY}."
        )
    best = modes[0]
    if not params and any(_is_rival(mode, best) for mode in modes[1:]):
        raise InferenceError(
            f"The posterior of {sites} has several modes of similar weight, and the guide can hold only "
            "one. Choose between them with tighter priors, or use NUTS with several chains."
        )
    point, chol, funnel = best.point, best.chol, None
    if isinstance(best.marginal, IntegratedPosterior):
        point, chol, funnel = best.marginal.joint(point, chol)
    upper, fitted = np.linalg.qr(chol.T).R, best.named
    return Laplace(point[: len(chol)], upper.T * np.sign(np.diag(upper)), funnel, {x: fitted[x] for x in params})
