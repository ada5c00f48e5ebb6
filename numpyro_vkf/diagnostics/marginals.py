"""The mean and sd of each site, from any of the forms that a fit comes in."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpyro.infer import MCMC

from numpyro_vkf.online.results import Filtered
from numpyro_vkf.reference import KalmanResult


class Marginal(NamedTuple):
    mean: np.ndarray
    sd: np.ndarray
    draws: np.ndarray | None = None  # (draws, *shape), where the fit has them


def site_names(fit: Any) -> list[str] | None:
    """None for a fit of one site that has no name."""
    if isinstance(fit, Filtered):
        return list(fit.mean)
    return None if isinstance(fit, tuple) else list(_draws(fit))


def _draws(fit: Any) -> Mapping[str, Any]:
    if isinstance(fit, MCMC):
        return fit.get_samples()
    if hasattr(fit, "groups"):  # a DataTree, or an InferenceData
        sample_dims = {"chain", "draw"}
        arrays = fit["posterior"].data_vars.items()
        return {name: x.values.reshape(-1, *x.shape[len(sample_dims & set(x.dims)) :]) for name, x in arrays}
    if isinstance(fit, Mapping):
        return fit
    raise TypeError(
        f"A {type(fit).__name__} is not a fit. Pass draws by site, a `Filtered`, an ArviZ tree, a NumPyro `MCMC`, "
        "a Kalman result, or a pair (mean, sd)."
    )


def marginal_of(fit: Any, site: str) -> Marginal:
    if (names := site_names(fit)) is not None and site not in names:
        raise ValueError(f"The fit has no site '{site}'. It has {names}.")
    if isinstance(fit, Filtered):
        fit = fit.mean[site], fit.sd[site]
    elif isinstance(fit, KalmanResult):
        fit = fit.mean, fit.sd
    if isinstance(fit, tuple):
        mean, sd = fit
        return Marginal(np.asarray(mean, float), np.asarray(sd, float))
    draws = np.asarray(_draws(fit)[site])
    return Marginal(draws.mean(0, dtype=float), draws.std(0, dtype=float, ddof=1), draws)
