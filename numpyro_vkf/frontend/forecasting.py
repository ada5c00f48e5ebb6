"""Splits a forecast's data into the history, which is inferred, and the later steps, which the model draws."""

import dataclasses
from typing import Any

import numpy as np
from jax import Array
from jax.experimental import checkify

from numpyro_vkf.errors import ModelError
from numpyro_vkf.frontend.arguments import Arguments, Features
from numpyro_vkf.frontend.audit import check_data
from numpyro_vkf.frontend.future import with_future
from numpyro_vkf.frontend.parser import DataSet
from numpyro_vkf.frontend.parsing import ParsedModel
from numpyro_vkf.frontend.perturbation import nudged
from numpyro_vkf.frontend.placeholders import check_placeholders, count_lead_in
from numpyro_vkf.frontend.tracing import MAX_LAG
from numpyro_vkf.grid import Block
from numpyro_vkf.program.program import Program
from numpyro_vkf.runtime.compiling import jit_once
from numpyro_vkf.ssm import Globals, StateSpaceModel


def split(data: DataSet, num_observed: int, features: Features) -> tuple[DataSet, dict[str, tuple]]:
    """The history in `data`, and the index of each site's later elements. Later observations are placeholders."""
    traced, parsed, ssm, times = data.traced, data.parsed, data.ssm, data.parsed.observed_times
    inputs = _typical_inputs(ssm, data.initial_globals)
    lead_in = count_lead_in(traced, parsed, inputs)
    horizon = lead_in + len(times) - num_observed
    if not 0 < horizon < len(times):
        raise ModelError(
            f"num_observed is {num_observed}, but the model runs over {lead_in + len(times)} steps with these "
            f"arguments. It must be less than that, and at least {lead_in + 1}. Pad the observations to the end of "
            "the forecast, with any value, and give each covariate that same length."
        )
    live: Any = np.broadcast_to(np.arange(ssm.shape[0])[:, None] < times[-horizon], ssm.shape[:2])
    later, shapes = _later_elements(parsed, live, horizon), ssm.program.shapes.values
    observed = {
        name: np.zeros(shapes[name].shape, bool) for name in parsed.metadata.named("observed") if later.get(name)
    }
    for name, mask in observed.items():
        mask[later[name]] = True
    check_data(traced, data.initial_inputs, observed)
    if message := _index_errors(ssm.program, inputs).get():  # JAX repeats the last entry of an array instead
        raise ModelError(
            f"The model reads past the end of an array ({message.strip()}) Give each covariate an entry for every "
            "step of the history and of the forecast."
        )
    live = live if ssm.live is None else live & ssm.live

    def continued(arguments: Arguments) -> tuple[StateSpaceModel, Any]:
        varied = dataclasses.replace(traced, arguments=arguments)
        return with_future(varied, ssm, live, observed), features(ssm, arguments)

    whole = continued(traced.arguments)
    tainted = check_placeholders(traced.arguments, whole, continued, inputs, horizon)
    kept = (observed.keys() | set(ssm.reported)) - tainted
    history = DataSet(traced, parsed._replace(ssm=whole[0]), data.key and (data.key, num_observed))
    return history, {name: index for name, index in later.items() if name in kept}


def _later_elements(parsed: ParsedModel, live: Any, horizon: int) -> dict[str, tuple]:
    """For each site, an index. It is () for one with no time axis. A site is left out where that axis is in doubt."""
    ssm, times, shapes = parsed.ssm, parsed.observed_times, parsed.ssm.program.shapes.values
    later: dict[str, tuple] = {}
    places: dict[str, Any] = {n: Block(shapes[n].shape, a, live.shape) for n, a in parsed.placement.value_axes.items()}
    places |= {part.name: part.block for part in ssm.latents}
    places |= {name: term.placement for name, term in ssm.observed_terms.items()}
    for name, site in parsed.metadata.sites.items():
        shape, place, first = getattr(shapes[name], "shape", ()), places.get(name), -horizon
        axes = [axis for axis, size in enumerate(shape) if size == len(times)]
        if place is not None and not isinstance(place, Block):
            later[name] = np.nonzero(np.asarray(place.gather(~live)))
            continue
        if place is not None and place.axes.time is not None:
            axes, first = [place.axes.time], max(0, times[-horizon] - place.axes.first_step)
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


@jit_once
def _typical_inputs(ssm: StateSpaceModel, initial: Globals) -> dict[str, Any]:
    globals_ = nudged(initial, 1e-3)
    return ssm.inputs(globals_, ssm.prior_path(globals_))


@jit_once
def _index_errors(program: Program, inputs: dict[str, Array]) -> checkify.Error:
    return checkify.checkify(lambda: program.run(inputs, lambda out: out.densities), checkify.index_checks)()[0]
