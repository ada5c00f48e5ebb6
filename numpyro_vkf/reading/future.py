"""Splits a chain into cells that are inferred, and later ones that the model itself draws."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import checkify

from numpyro_vkf.chain import is_linear_gaussian
from numpyro_vkf.compiling import jit_once
from numpyro_vkf.eager import is_concrete
from numpyro_vkf.errors import ModelError
from numpyro_vkf.grid import Block
from numpyro_vkf.reading.arguments import Arguments, Features
from numpyro_vkf.reading.labels import MAX_LAG
from numpyro_vkf.reading.model import Reading
from numpyro_vkf.reading.placeholders import check_placeholders, count_lead_in
from numpyro_vkf.reading.program import Program, trace
from numpyro_vkf.reading.refusals import check_data
from numpyro_vkf.reading.scrambling import nudged
from numpyro_vkf.reading.sites import run_model
from numpyro_vkf.reading.survey import AHEAD
from numpyro_vkf.reading.traced_chain import Future, TracedChain


class Split(NamedTuple):
    reading: Reading  # whose chain has a `future`
    later: dict[str, tuple]  # by site: the index of its elements after the history


def end_at_last_observations(model: Callable[[], Any], reading: Reading) -> Reading:
    """Leave each series' padding to the model. A Gaussian fitted to it would bend the steps before it too."""
    chain, masks = reading.chain, reading.chain.program.graph.output_shapes.masks
    is_masked = any(masks[name].size > 1 for name, term in chain.terms.items() if not term.family.is_latent)
    if not is_masked or is_linear_gaussian(chain.without_observations()):
        return reading
    live, is_whole = _find_live(chain, reading.start)
    return (
        reading
        if is_concrete(is_whole) and is_whole
        else reading._replace(chain=_with_future(model, reading, live, {}))
    )


@jit_once
def _find_live(chain: TracedChain, start: dict[str, Any]) -> tuple[Array, Array]:
    at = chain.evaluate(start, jnp.zeros(chain.shape))
    terms = {name: term for name, term in chain.terms.items() if not term.family.is_latent}
    seen = sum(term.placement.total(term.family.weight(at.densities[name])) for name, term in terms.items())
    live = (jax.lax.cummax(jnp.asarray(seen), reverse=True) > 0).at[0].set(True)
    return live, live.all()


def _with_future(model: Callable[[], Any], reading: Reading, live: Any, observed: Mapping[str, Any]) -> TracedChain:
    """`observed` marks the observations to draw too."""
    chain = reading.chain
    ahead = {s.name: s.block.gather(~live) for s in chain.structure.latents if s.block.has_later_steps} | dict(observed)
    inputs = jax.eval_shape(lambda: chain.inputs(reading.start, jnp.zeros(chain.shape)) | {AHEAD: ahead})
    program = trace(lambda given: run_model(model, given, reading.survey), inputs)
    return dataclasses.replace(chain, future=Future(jnp.asarray(live), ahead, program))


def split(model: Callable, arguments: Arguments, reading: Reading, num_observed: int, features: Features) -> Split:
    """`reading` is of `arguments`, whose observations after the first `num_observed` are placeholders."""
    if not np.issubdtype(np.asarray(num_observed).dtype, np.integer):
        raise TypeError(f"num_observed must be an integer, the number of steps in the history, not {num_observed!r}.")
    chain, rows, survey = reading.chain, reading.observed_rows, reading.survey
    inputs = _typical_inputs(chain, reading.start)
    lead_in = count_lead_in(model, arguments, reading, inputs)
    horizon = lead_in + len(rows) - num_observed
    if not 0 < horizon < len(rows):
        raise ModelError(
            f"num_observed is {num_observed}, but the model runs over {lead_in + len(rows)} steps with these "
            f"arguments. It must be less than that, and at least {lead_in + 1}. Pad the observations to the end of "
            "the forecast, with any value, and give each covariate that same length."
        )
    live: Any = np.broadcast_to(np.arange(chain.shape[0])[:, None] < rows[-horizon], chain.shape[:2])
    later, shapes = _later_elements(reading, live, horizon), chain.program.graph.output_shapes.values
    observed: dict[str, Any] = {
        name: np.zeros(shapes[name].shape, bool) for name in survey.named("observed") if later.get(name)
    }
    for name, mask in observed.items():
        mask[later[name]] = True
    check_data(chain.program, inputs, survey, observed)
    _require_covariates(chain.program, inputs)

    live = live if chain.live is None else live & chain.live

    def continued(arguments: Arguments) -> tuple[TracedChain, Any]:
        return _with_future(arguments.bind(model), reading, live, observed), features(chain, arguments)

    whole = continued(arguments)
    tainted = check_placeholders(arguments, whole, continued, inputs, horizon)
    kept = (observed.keys() | set(chain.structure.reported)) - tainted
    return Split(reading._replace(chain=whole[0]), {name: index for name, index in later.items() if name in kept})


def _later_elements(reading: Reading, live: Any, horizon: int) -> dict[str, tuple]:
    """For each site, an index. It is () for one with no time axis. A site is left out where that axis is in doubt."""
    chain, layout, rows = reading.chain, reading.layout, reading.observed_rows
    shapes = chain.program.graph.output_shapes.values
    later: dict[str, tuple] = {}
    places: dict[str, Any] = {
        name: Block(shapes[name].shape, axes, live.shape) for name, axes in layout.value_axes.items()
    }
    places |= {slots.name: slots.block for slots in chain.structure.latents}
    places |= {name: term.placement for name, term in chain.terms.items() if not term.family.is_latent}
    for name, site in reading.survey.sites.items():
        shape, place, first = getattr(shapes[name], "shape", ()), places.get(name), -horizon
        axes = [axis for axis, size in enumerate(shape) if size == len(rows)]
        if place is not None and not isinstance(place, Block):
            later[name] = np.nonzero(np.asarray(place.gather(~live)))
            continue
        if place is not None and place.axes.time is not None:
            axes, first = [place.axes.time], max(0, rows[-horizon] - place.axes.first_step)
        elif place is not None and site.kind == "deterministic":
            axes = [axis for axis in axes if axis not in place.axes.series]
        elif place is not None or name in layout.roles or site.kind == "param" or 0 in shape:
            axes = []
        elif site.is_scanned and shape:
            axes = [0] if abs(shape[0] - len(rows)) <= MAX_LAG else []
        elif name in reading.roles and (twin := name.replace("_unobserved", "_observed")) in later:  # from `obs_mask`
            later[name] = later[twin]
            continue
        elif axes and len(rows) in reading.series_shape:
            continue
        if len(axes) <= 1:
            later[name] = (*[slice(None)] * axes[0], slice(first, None)) if axes else ()
    return later | {name: later[f"{name}_observed"] for name in shapes if f"{name}_unobserved" in later}


@jit_once
def _typical_inputs(chain: TracedChain, start: dict[str, Any]) -> dict[str, Any]:
    globals_ = nudged(start, 9)
    return chain.inputs(globals_, chain.prior_path(globals_))


@jit_once
def _index_errors(program: Program, inputs: dict[str, Array]) -> checkify.Error:
    return checkify.checkify(lambda: program.run(inputs, lambda out: out.densities), checkify.index_checks)()[0]


def _require_covariates(program: Program, inputs: dict[str, Any]) -> None:
    """JAX repeats the last entry of an array that is indexed past its end."""
    if message := _index_errors(program, inputs).get():
        raise ModelError(
            f"The model reads past the end of an array ({message.strip()}) Give each covariate an entry for every "
            "step of the history and of the forecast."
        )
