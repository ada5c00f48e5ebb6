"""Finds the latent sites that are not global, in a model where no scan, walk or sum says which they are."""

import math
from collections.abc import Collection

import numpy as np

from numpyro_vkf.frontend.cut_model import CutModel, Span
from numpyro_vkf.frontend.labels import along
from numpyro_vkf.frontend.limits import MAX_DENSE, MAX_LAG
from numpyro_vkf.frontend.loops import numbered
from numpyro_vkf.program.degrees import AFFINE, OTHER
from numpyro_vkf.program.dependence import Using
from numpyro_vkf.program.labels import compact
from numpyro_vkf.program.sources import joined

_SHORTEST = 4  # steps
_FEWEST_COEFFICIENTS = 3


def _slides(span: Span, size: int) -> bool:
    """Whether its elements read windows, both of whose ends move along most of an axis of this `size`."""
    return span.width > 0 and all(2 * len(np.unique(compact(end))) > size for end in (span.lowest, span.highest))


def _runs_over_time(model: CutModel, name: str, axis: int) -> bool:
    """Neighbours along the axis are tied, or it has an entry for each of the steps that are observed."""
    size, metadata = model.shapes[name][axis], model.metadata
    spans = model.closest_spans({name: along(model.shapes[name], axis)})
    for term, span in spans.terms.items():
        if _slides(span, size):
            return True
        time = None if metadata.is_prior(term) else metadata.likely_time_axis(term, span.shape)
        is_as_long = time is not None and abs(span.shape[time] - size) <= MAX_LAG
        if is_as_long and (span.width > 0 or np.ptp(compact(span.highest), time).any()):
            return True
    return any(abs(span.shape[0] - size) <= MAX_LAG and span.width > 0 for span in spans.next_state.values())


def undeclared_series(model: CutModel, globals_: Collection[str]) -> dict[str, int]:
    """The time axis of the longest such site, and of those about as long."""
    options = [(size, name, axis) for name in model.latents for axis, size in enumerate(model.shapes[name])]
    found: dict[str, int] = {}
    for size, name, axis in sorted(options, key=lambda option: -option[0]):
        shortest = max([_SHORTEST, *(model.shapes[other][time] - MAX_LAG for other, time in found.items())])
        if size >= shortest and name not in globals_ and name not in found and _runs_over_time(model, name, axis):
            found[name] = axis
    return found


def looped_sites(model: CutModel, globals_: Collection[str]) -> list[str]:
    """The sites that a Python loop makes for its steps. Numbered coefficients differ: all enter the same places."""
    found = []
    for names in numbered(
        name for name in model.metadata.sites if name in model.latents and name not in globals_
    ).values():
        labels = {name: np.broadcast_to(index, model.shapes[name]) for index, name in enumerate(names)}
        windows: set[tuple[int, int]] = set()
        for span in model.spans(labels, Using.INDICES).terms.values():
            lowest, highest = np.broadcast_arrays(compact(span.lowest), compact(span.highest))
            windows.update(zip(lowest[lowest < highest].tolist(), highest[lowest < highest].tolist()))
        found += names * (len(windows) > 1)
    return found


def shrunk_coefficients(model: CutModel, globals_: Collection[str]) -> list[str]:
    """The vectors that enter the observations linearly and have a learned scale, as a basis's weights do.

    Together with that scale they form a funnel, which no Gaussian holds. Given it, they are nearly Gaussian.
    """
    metadata, sources = model.metadata, model.traced.program.sources.densities
    scales = [name for name in model.latents if metadata.sites[name].is_positive]
    sizes = {name: math.prod(model.shapes[name]) for name in model.latents if name not in globals_}
    carried = {name for carry in model.carries.values() for name in carry.sources}

    def is_linear(names: list[str], others: Collection[str] = ()) -> bool:
        found = model.degrees(dict.fromkeys(others, OTHER) | dict.fromkeys(names, AFFINE))[0].terms
        return all(x.has_linear_predictors(found[name]) for name, x in model.families.items() if not x.is_latent)

    chosen: list[str] = []
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
        fits = sizes[name] >= _FEWEST_COEFFICIENTS and sum(sizes[x] for x in [*chosen, name]) <= MAX_DENSE
        is_a_scale = any(name in joined(sources[other].fn) for other in chosen)
        if fits and name not in carried and not is_a_scale and is_linear([*chosen, name]):
            is_centred = metadata.sites[name].has_sampler and not joined(sources[name].fn).isdisjoint(model.latents)
            chosen += [name] * (is_centred or (name not in scales and not is_linear([name], scales)))
    return chosen
