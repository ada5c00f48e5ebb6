"""A guide's posterior in ArviZ's layout."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array

from numpyro_vkf.guide import AutoVKF, Params
from numpyro_vkf.reading.arguments import Arguments
from numpyro_vkf.reading.model import Reading


def _dimension_names(reading: Reading, name: str, shape: tuple[int, ...]) -> list[str]:
    """ "time", the plates' own names, and ArviZ's default for the other axes."""
    layout, site = reading.layout, reading.survey.sites[name]
    names = {
        axis: plate for plate, axis in site.plates.items() if axis >= 0 and shape[axis] == reading.survey.plates[plate]
    }
    axes = layout.axes.get(name) or layout.value_axes.get(name)
    if axes is None and (term := reading.chain.terms.get(name)) and site.kind == "observed":
        elements = term.family.shape
        axes = layout.term_axes[name] if shape[: len(elements)] == elements else None
    if axes is not None:
        names |= dict(zip(axes.series, layout.series_plates))
    if (time := site.time_axis if axes is None else axes.time) is not None:
        names[time] = "time" if shape[time] == len(reading.observed_rows) else f"{name}_time"
    return [names.get(axis, f"{name}_dim_{axis}") for axis in range(len(shape))]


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
) -> Any:
    """The groups `posterior` and `observed_data`, as an `xarray.DataTree` (an `InferenceData` under ArviZ 0.23).

    Posterior sites have dimensions (chain, draw, ...). The draws are independent, so they form one chain and have no
    R-hat. The time axis is named "time", and other axes take their plate's name. Masked observations are NaN.
    `dims` renames a site's axes, and `coords` labels them.

    Example::

        tree = to_arviz(guide, key, params, model_args=(x, y), coords={"time": dates})
        arviz.summary(tree, var_names=["Q", "R"])
    """
    import arviz  # slow to import, and needed by nothing else
    import xarray

    kwargs = dict(model_kwargs or {})
    draws = guide.sample_posterior(rng_key, params, *model_args, sample_shape=(1, num_draws), **kwargs)
    reading = guide.data_sets.resolve(Arguments(tuple(model_args), kwargs)).reading

    def dataset(arrays: Mapping[str, Any], leading: list[str]) -> xarray.Dataset:
        variables = {}
        for name, array in arrays.items():
            names = (dims or {}).get(name) or _dimension_names(reading, name, array.shape[len(leading) :])
            variables[name] = ([*leading, *names], np.asarray(array))
        data = xarray.Dataset(variables, attrs={"inference_library": "numpyro_vkf"})
        return data.assign_coords({dim: (coords or {}).get(str(dim), np.arange(n)) for dim, n in data.sizes.items()})

    arrays = {name: value for name, value in draws.items() if isinstance(value, Array | np.ndarray)}
    groups = {"posterior": dataset(arrays, ["chain", "draw"]), "observed_data": dataset(reading.observations(), [])}
    tree = xarray.DataTree.from_dict(groups)
    return arviz.from_datatree(tree) if arviz.__version__.startswith("0.") else tree
