"""`to_arviz`: the guide's own draws."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import Array

from numpyro_vkf.diagnostics.fit import find_fit
from numpyro_vkf.diagnostics.labels import find_labels
from numpyro_vkf.diagnostics.trees import build_tree, describer
from numpyro_vkf.diagnostics.weights import weigh
from numpyro_vkf.errors import PoorFitWarning
from numpyro_vkf.guide import AutoVKF
from numpyro_vkf.runtime.progress import working
from numpyro_vkf.variational.params import Params

_FEWEST_WEIGHTS = 200  # to judge a fit by


@working("drawing for ArviZ")
def to_arviz(
    guide: AutoVKF,
    rng_key: Array,
    params: Params,
    /,
    *,
    model_args: tuple = (),
    model_kwargs: Mapping[str, Any] | None = None,
    num_draws: int = 1000,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
    new_data: bool | None = None,
) -> Any:
    """Independent draws, as an `xarray.DataTree` (an `InferenceData` under ArviZ 0.23).

    They form one chain, and so have no R-hat. A `PoorFitWarning` says when their importance weights are poor.

    The groups are `posterior`, `posterior_predictive` and `log_likelihood`, with dimensions (chain, draw, ...);
    `observed_data`; and `sample_stats`, with `log_weight` and on a panel `series_log_weight`. Masked observations are
    left out, and the group `predictions` then has draws of them all. The time axis is named "time", and other axes take
    their plate's name. `dims` renames a site's axes, and `coords` labels them. A "/" in a name becomes ".".
    `new_data` is as in `check`.

    Example::

        tree = to_arviz(guide, key, params, model_args=(x, y), coords={"time": dates})
        arviz.summary(tree, var_names=["Q", "R"]), arviz.loo(tree)
    """
    fit = find_fit(guide, params, model_args, model_kwargs, new_data, num_draws, keeps_draws=True)
    labels = find_labels(fit.data.parsed, dims or {}, coords or {})
    diagnostics, groups = weigh(fit, rng_key, max(num_draws, _FEWEST_WEIGHTS), describer(fit))
    statistics = {"log_weight": diagnostics.joint}
    if series_shape := fit.data.parsed.series_shape:
        statistics["series_log_weight"] = diagnostics.by_series.reshape(-1, *series_shape)
    groups, statistics = jax.tree.map(lambda x: x[None, :num_draws], (groups, statistics))
    attrs = {"draws": "independent, from a variational posterior"}
    tree = build_tree(fit, groups, statistics, labels, attrs)
    if diagnostics.problems:
        warnings.warn(" ".join([*diagnostics.problems, "`check` says more."]), PoorFitWarning, stacklevel=3)
    return tree
