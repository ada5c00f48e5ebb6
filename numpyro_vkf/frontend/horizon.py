"""Works out which steps, and which elements of each site, lie after a forecast's observations."""

from typing import Any, NamedTuple

import numpy as np

from numpyro_vkf.errors import ModelError, quoted
from numpyro_vkf.frontend.limits import MAX_LAG
from numpyro_vkf.frontend.parsing import ParsedModel
from numpyro_vkf.grid import Block, element_times


class Horizon(NamedTuple):
    live: np.ndarray  # (steps, series): the cells of the history
    later: dict[str, tuple]  # by site, an index. It is () with no time axis, and left out where that axis is in doubt.
    observed: dict[str, np.ndarray]  # by observed site, a mask of its later elements
    counted: dict[str, np.ndarray]  # the earlier elements, of the terms whose own cells do not tell
    entries: int  # of the observations' argument
    length: int  # how many of those are later


def _observed_places(parsed: ParsedModel) -> dict[str, Any]:
    terms, sites = parsed.ssm.all_terms, parsed.metadata.sites
    return {
        name: x.placement for name, x in terms.items() if name in sites and x.has_sampler and not x.family.is_latent
    }


def _own_pace(parsed: ParsedModel) -> dict[str, int]:
    """Where no site is observed once a step, the time axes of those that have their own, as quarterly means do."""
    places, terms, axes = _observed_places(parsed), parsed.ssm.terms, {}
    if any(isinstance(x, Block) and x.axes.time is not None and x.axes.stride == 1 for x in places.values()):
        return {}
    for name in (name for name in places if parsed.ssm.is_dense or name in parsed.layout.windowed):
        times = np.asarray(element_times(places[name]))
        varying = (axis for axis in range(times.ndim) if np.ptp(times, axis).any())
        if (axis := next(varying, parsed.metadata.likely_time_axis(name, times.shape))) is not None:
            axes[name] = axis
    sizes = {name: terms[name].family.shape[axis] for name, axis in axes.items()}
    slack = MAX_LAG if parsed.ssm.is_dense else 0  # elsewhere a shorter site's cells say which entries are later
    longest = sorted((name for name in sizes if sizes[name] >= max(sizes.values()) - slack), key=lambda x: -sizes[x])
    if parsed.ssm.is_dense and (others := [name for name in sizes if name not in longest and sizes[name] > 1]):
        raise ModelError(
            f"The sites {quoted(others)} and {quoted(longest)} have different lengths, and no path says how their "
            "steps line up. Pad the shorter to the same steps, and mask the padding."
        )
    return {name: axes[name] for name in longest}


def count_observed_steps(parsed: ParsedModel) -> int:
    sizes = (parsed.ssm.terms[name].family.shape[axis] for name, axis in _own_pace(parsed).items())
    return next(sizes, len(parsed.observed_times))


def find_horizon(parsed: ParsedModel, num_observed: int, lead_in: int) -> Horizon:
    """`lead_in` is how many more entries the observations' argument has than there are observed steps."""
    ssm, times, paced = parsed.ssm, parsed.observed_times, _own_pace(parsed)
    count = count_observed_steps(parsed)
    length = lead_in + count - num_observed
    if not 0 < length < count:
        raise ModelError(
            f"num_observed is {num_observed}, but the model runs over {lead_in + count} steps with these "
            f"arguments. It must be less than that, and at least {lead_in + 1}. Pad the observations to the end of "
            "the forecast, with any value, and give each covariate that same length."
        )
    own = {name: (*[slice(None)] * axis, slice(-length, None)) for name, axis in paced.items()}
    counted = {name: ~_mask(ssm.terms[name].family.shape, index) for name, index in own.items()}
    ends = [np.asarray(element_times(ssm.terms[name].placement))[mask].max() + 1 for name, mask in counted.items()]
    first = int(max(ends)) if ends else times[-length]
    live = np.broadcast_to(np.arange(ssm.grid[0])[:, None] < first, ssm.grid)
    # An observation that reads later steps too makes them history, but they are still part of what was asked for.
    times = range(count) if ssm.is_dense else times
    later = _later_elements(parsed, live, times, times[-length] if count == len(times) else first) | own
    shapes = ssm.program.shapes.values
    observed = {x: _mask(shapes[x].shape, later[x]) for x in parsed.metadata.named("observed") if later.get(x)}
    return Horizon(live, later, observed, counted, lead_in + count, length)


def _mask(shape: tuple[int, ...], index: tuple) -> np.ndarray:
    mask = np.zeros(shape, bool)
    mask[index] = True
    return mask


def _later_elements(parsed: ParsedModel, live: Any, times: range, first_time: int) -> dict[str, tuple]:
    ssm, shapes = parsed.ssm, parsed.ssm.program.shapes.values
    later: dict[str, tuple] = {}
    places: dict[str, Any] = {n: Block(shapes[n].shape, a, live.shape) for n, a in parsed.placement.value_axes.items()}
    places |= {part.name: part.block for part in ssm.local_sites} | _observed_places(parsed)
    for name, site in parsed.metadata.sites.items():
        shape, place, first = getattr(shapes[name], "shape", ()), places.get(name), first_time - times.stop
        axes = [axis for axis, size in enumerate(shape) if size == len(times)]
        if place is not None and not isinstance(place, Block):
            later[name] = np.nonzero(np.asarray(place.gather(~live)))
            continue
        if place is not None and place.axes.time is not None:
            axes, first = [place.axes.time], len(range(first_time)[place.steps])
        elif place is not None and site.kind == "deterministic":
            axes = [axis for axis in axes if axis not in place.axes.series]
        elif place is not None or name in parsed.layout.roles or site.kind == "param" or 0 in shape:
            axes = []
        elif site.is_scanned and shape:
            axes = [0] if abs(shape[0] - len(times)) <= MAX_LAG else []
        elif site.kind == "latent" and (twin := name.replace("_unobserved", "_observed")) in later:  # from `obs_mask`
            later[name] = later[twin]
            continue
        elif axes and len(times) in parsed.series_shape:
            continue
        if len(axes) <= 1:
            later[name] = (*[slice(None)] * axes[0], slice(first, None)) if axes else ()
    return later | {name: later[f"{name}_observed"] for name in shapes if f"{name}_unobserved" in later}
