"""`compare`: how far a fit is from a reference."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import ndtri

from numpyro_vkf.diagnostics.marginals import Marginal, marginal_of, site_names

_COVERED = 0.9


def _aligned(site: str, shape: tuple[int, ...], what: str, array: Any) -> np.ndarray:
    """Only axes of size 1 may differ: a Kalman result has one for a scalar state."""
    if np.squeeze(array).shape != tuple(size for size in shape if size != 1):
        raise ValueError(
            f"Site '{site}' has shape {shape} in the fit, but {np.shape(array)} in {what}. Give them the same axes in "
            "the same order. Draws need one leading axis, and a Kalman result has time first."
        )
    return np.reshape(array, shape)


def _distances(site: str, found: Marginal, exact: Marginal, truth: Any) -> dict[str, float]:
    mean, sd = (_aligned(site, found.mean.shape, "the reference", x) for x in exact[:2])
    varies = ~(sd <= 0)  # a constant has no scale to measure by
    error, ratio = (found.mean - mean)[varies] / sd[varies], found.sd[varies] / sd[varies]
    row = {
        "mean_error": np.sqrt(np.mean(error**2)),
        "sd_ratio": np.exp(np.mean(np.log(ratio))),
        "kl": np.mean(np.maximum((error**2 + ratio**2 - 1) / 2 - np.log(ratio), 0)),
    }
    if truth is not None:
        truth, tail = _aligned(site, mean.shape, "the truth", truth), (1 - _COVERED) / 2
        low, high = (found.mean + ndtri(level) * found.sd for level in (tail, 1 - tail))
        if found.draws is not None:
            low, high = np.quantile(found.draws, [tail, 1 - tail], axis=0)
        row["coverage_90"] = np.mean((low <= truth) & (truth <= high))
    return row


def compare(
    fit: Any, reference: Any, /, *, sites: str | Sequence[str] | None = None, truth: Mapping[str, Any] | None = None
) -> Any:
    """A `pandas.DataFrame` with a row for each site, which says how far `fit`'s marginals are from `reference`'s.

    Each may be draws by site, of shape (draws, ...); a `Filtered`; an ArviZ tree; or a NumPyro `MCMC` that has run.
    `sites` are by default all that the two share. A Kalman result, or a pair (mean, sd), stands for the one site named.
    Axes must be in the same order: draws have the model's, and a `Filtered` or a Kalman result has time first.

    The columns are `mean_error`, the RMS over the site in the reference's sds; `sd_ratio`, a geometric mean; `kl`, the
    mean divergence between Gaussians with those moments; and for the sites in `truth`, `coverage_90`, the share of true
    values inside the fit's central 90% intervals. From n independent draws, chance alone gives an error of 1 / √n.

    Example::

        compare(guide.sample_posterior(key, params, x, y, sample_shape=(2000,)), mcmc)
        compare(guide.filter(params, x, y), kalman_filter(...), sites="z", truth={"z": z})
    """
    import pandas

    named = [names for names in map(site_names, (fit, reference)) if names is not None]
    shared = [name for name in named[0] if name in named[-1]] if named else []
    sites = shared if sites is None else [sites] if isinstance(sites, str) else list(sites)
    if not sites or (len(named) < 2 and len(sites) > 1):
        raise ValueError(f"Say which site to compare, with `sites=`. The fits have {named}.")
    rows = {
        site: _distances(site, marginal_of(fit, site), marginal_of(reference, site), (truth or {}).get(site))
        for site in sites
    }
    return pandas.DataFrame.from_dict(rows, orient="index").rename_axis("site")
