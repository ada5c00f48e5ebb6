"""Names every axis of every site by what it is."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from numpyro_vkf.frontend.parsing import ParsedModel


class Labels(NamedTuple):
    dims: dict[str, list[str]]  # by site, in the model's order
    coords: Mapping[Any, Any]


def _count_times(parsed: ParsedModel) -> int:
    """A dense path has no time indices of its own, but its sites may still be time series."""
    if not parsed.ssm.is_dense:
        return len(parsed.observed_times)
    shapes, sites = parsed.ssm.program.shapes.values, parsed.metadata.sites
    timed = [name for name in sites if sites[name].time_axis is not None]
    return min(shapes[name].shape[sites[name].time_axis] for name in timed)


def _dimension_names(parsed: ParsedModel, name: str) -> list[str]:
    """The plates' own names, "time", and ArviZ's default for the other axes."""
    layout, site, shapes = parsed.layout, parsed.metadata.sites[name], parsed.ssm.program.shapes.values
    shape = shapes[name].shape
    names = {
        axis: plate for plate, axis in site.plates.items() if axis >= 0 and shape[axis] == parsed.metadata.plates[plate]
    }
    axes = layout.axes.get(name) or parsed.placement.value_axes.get(name)
    if axes is None and (term := parsed.ssm.all_terms.get(name)) and site.kind == "observed":
        elements = term.family.shape
        axes = parsed.placement.term_axes[name] if shape[: len(elements)] == elements else None
    twin = name.removesuffix("_unobserved") + "_observed"  # from `obs_mask`
    if axes is None and twin in shapes and shapes[twin].shape == shape:
        return [dim.replace(twin, name) for dim in _dimension_names(parsed, twin)]
    if axes is not None:
        names |= dict(zip(axes.series, layout.series_plates))
    if (time := site.time_axis if axes is None or parsed.ssm.is_dense else axes.time) is not None:
        names[time] = "time" if shape[time] == _count_times(parsed) else f"{name}_time"
    return [names.get(axis, f"{name}_dim_{axis}") for axis in range(len(shape))]


def find_labels(parsed: ParsedModel, dims: Mapping[str, Sequence[str]], coords: Mapping[str, Any]) -> Labels:
    """With the user's own `dims` and `coords`, which are checked before any time goes into draws."""
    values = parsed.ssm.program.shapes.values
    shapes = {
        name: values[name].shape for name in parsed.metadata.sites if isinstance(values[name], jax.ShapeDtypeStruct)
    }
    for name, given in dims.items():
        if name not in shapes or isinstance(given, str) or len(given) != len(shapes[name]):
            raise ValueError(f"`dims` needs a list with a name for each axis of '{name}'. The sites are {shapes}.")
    names = {name: list(dims[name]) if name in dims else _dimension_names(parsed, name) for name in shapes}
    sizes = {dim: size for name in names for dim, size in zip(names[name], shapes[name])}
    for dim, labels in coords.items():
        if sizes.get(dim) != len(labels):
            raise ValueError(f"`coords` has {len(labels)} labels for '{dim}', but the dimensions are {sizes}.")
    return Labels(names, coords)
