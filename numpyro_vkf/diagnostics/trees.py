"""Draws in ArviZ's groups."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from numpyro_vkf.diagnostics.fit import Fit
from numpyro_vkf.diagnostics.importance import Latents
from numpyro_vkf.diagnostics.labels import Labels
from numpyro_vkf.frontend.simulation import data_sites, log_likelihoods, replicator
from numpyro_vkf.program.program import Program
from numpyro_vkf.runtime.compiling import jit_for
from numpyro_vkf.runtime.loops import map_in_chunks
from numpyro_vkf.variational.sampling import count_nans, require_numbers

Groups = dict[str, dict[str, Any]]
_SAMPLE_DIMS = ["chain", "draw"]


@jit_for(30, static_argnums=[4])
def _groups(q: Any, replicate: Program | None, latents: Latents, key: Array, ranks: tuple) -> Groups:
    def one(latents_and_key: tuple[Latents, Array]) -> Groups:
        drawn, key = latents_and_key
        ssm, globals_ = q.ssm, drawn.globals_(q)
        values = ssm.site_values(globals_, drawn.path, key).values
        inputs = ssm.continued_inputs(globals_, drawn.path, key)
        return {
            "posterior": {name: value for name, value in values.items() if isinstance(value, Array)},
            "log_likelihood": log_likelihoods(ssm.program, inputs, dict(ranks)),
            "posterior_predictive": {} if replicate is None else replicate.run(inputs, lambda drawn: drawn),
        }

    sample_shape = latents.path.shape[:-3]
    count = int(np.prod(sample_shape))
    flat = jax.tree.map(lambda x: x.reshape(count, *x.shape[len(sample_shape) :]), latents)
    groups = map_in_chunks(one, (flat, jax.random.split(jax.random.fold_in(key, 2**20), count)), q.chunk(count))
    return jax.tree.map(lambda x: x.reshape(*sample_shape, *x.shape[1:]), groups)


def describer(fit: Fit) -> Callable[[Latents, Array], Groups]:
    """From unconstrained draws to the groups that have a value for each."""
    try:
        replicate = replicator(fit.data.traced)
    except NotImplementedError:  # a distribution of the user's own, with no sampler
        replicate = None
    ranks = tuple(data_sites(fit.data.traced).items())
    return lambda latents, key: _groups(fit.q, replicate, latents, key, ranks)


def _without_masked(group: Any, masks: Mapping[str, Any]) -> Any:
    """ArviZ would count a gap as an observation, or fail on it. So a site with gaps lists what was seen."""
    import xarray

    variables = {}
    for name, array in group.items():
        if name in masks and not (is_seen := masks[name]).all():
            dims, is_alone = is_seen.dims, len(masks) == 1
            along = dims[0] if is_alone and len(dims) == 1 else f"{name}_seen"
            array = array.isel({dim: xarray.Variable(along, at) for dim, at in zip(dims, np.nonzero(is_seen.values))})
            array = array if is_alone else array.rename({dim: f"{name}_{dim}" for dim in dims})
            array = array if along in array.coords else array.assign_coords({along: np.arange(int(is_seen.sum()))})
        variables[name] = array
    return xarray.Dataset(variables, attrs=group.attrs)


def as_tree(datasets: Mapping[str, Any]) -> Any:
    import arviz  # slow to import, as xarray is
    import xarray

    def without_slashes(data: Any) -> Any:
        """A tree reads them as paths. NumPyro's `scope` puts them in names."""
        return data.rename({name: name.replace("/", ".") for name in {*data.variables, *data.dims} if "/" in name})

    tree = xarray.DataTree.from_dict({name: without_slashes(data) for name, data in datasets.items() if len(data)})
    return arviz.from_datatree(tree) if arviz.__version__.startswith("0.") else tree


def build_tree(
    fit: Fit, groups: Groups, statistics: Mapping[str, np.ndarray], labels: Labels, attrs: Mapping[str, Any]
) -> Any:
    """`groups` and `statistics` are (chain, draw, ...). A statistic has nothing more, or the series."""
    import xarray

    parsed = fit.data.parsed
    require_numbers(count_nans({name: groups["posterior"][name] for name in parsed.roles}, len(_SAMPLE_DIMS)))

    def dataset(variables: Mapping[str, tuple[list[str], Any]]) -> Any:
        data = xarray.Dataset(variables, attrs={"inference_library": "numpyro_vkf", **attrs})
        return data.assign_coords({dim: (dim, labels.coords.get(dim, np.arange(n))) for dim, n in data.sizes.items()})

    def of_sites(arrays: Mapping[str, Any], leading: list[str]) -> Any:
        names = {name: [*leading, *dims] for name, dims in labels.dims.items() if name in arrays}
        return dataset({name: (dims[: arrays[name].ndim], arrays[name]) for name, dims in names.items()})

    datasets = {name: of_sites(arrays, _SAMPLE_DIMS) for name, arrays in groups.items()}
    observed = datasets["observed_data"] = of_sites(fit.data.observations(), [])
    pointwise = datasets["log_likelihood"]
    masks = {
        name: observed[name].notnull().any(set(observed[name].dims) - set(x.dims)) for name, x in pointwise.items()
    }
    if not all(mask.all() for mask in masks.values()):
        datasets["predictions"] = datasets["posterior_predictive"]
        for name in ("observed_data", "posterior_predictive", "log_likelihood"):
            datasets[name] = _without_masked(datasets[name], masks)
    by_series = [*_SAMPLE_DIMS, *parsed.layout.series_plates]
    datasets["sample_stats"] = dataset({name: (by_series[: x.ndim], x) for name, x in statistics.items()})
    return as_tree(datasets)
