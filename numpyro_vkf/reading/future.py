"""Splits a reading into a history, which is inferred, and a future, which the model draws."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import checkify

from numpyro_vkf.eager import jit_once
from numpyro_vkf.errors import ModelError
from numpyro_vkf.grid import Block
from numpyro_vkf.reading.arguments import Arguments, vary
from numpyro_vkf.reading.influence import scramble
from numpyro_vkf.reading.labels import MAX_LAG
from numpyro_vkf.reading.model import Reading
from numpyro_vkf.reading.program import Program, trace
from numpyro_vkf.reading.refusals import PLACEHOLDER_REMEDY, check_data
from numpyro_vkf.reading.sites import AHEAD, run_model
from numpyro_vkf.reading.traced_chain import Future, TracedChain


class Split(NamedTuple):
    reading: Reading  # whose chain has a `future`
    later: dict[str, tuple]  # by site: the index of its elements after the history


def split(model: Callable, arguments: Arguments, reading: Reading, num_observed: int) -> Split:
    """`reading` is of `arguments`, whose observations after the first `num_observed` steps are placeholders."""
    chain, rows, survey = reading.chain, reading.observed_rows, reading.survey
    if not 0 < num_observed < len(rows):
        raise ModelError(
            f"num_observed is {num_observed}, but the model runs over {len(rows)} steps with these arguments. It must "
            "be at least 1, and less than that. Pad the observations to the end of the forecast, with any value, and "
            "give each covariate that same length."
        )
    horizon = len(rows) - num_observed
    live: Any = np.broadcast_to(np.arange(chain.shape[0])[:, None] < rows[num_observed], chain.shape[:2])
    places = {name: term.placement for name, term in chain.terms.items() if not term.family.is_latent}
    places |= {slots.name: slots.block for slots in chain.structure.latents}
    ahead: dict[str, Any] = {
        name: np.asarray(place.gather(~live)) for name, place in places.items() if _has_time(place)
    }
    shapes = chain.program.graph.output_shapes.values
    # A scanned site that the path does not move has no place on the grid, but its time axis is known.
    beside = [
        name
        for name, site in survey.sites.items()
        if site.is_scanned and all(abs(len(x) - len(rows)) <= MAX_LAG for x in jax.tree.leaves(shapes[name]))
    ]
    for name in set(beside) & set(survey.named("observed")) - places.keys():
        if shapes[name].size:  # a `numpyro.factor` has no data
            ahead[name] = np.arange(-len(shapes[name]), 0) >= -horizon

    inputs = _typical_inputs(chain, reading.start)
    check_data(chain.program, inputs, survey, ahead)
    _require_covariates(chain.program, inputs)

    def with_future(arguments: Arguments) -> TracedChain:
        program = trace(lambda given: run_model(arguments.bind(model), given, survey), inputs | {AHEAD: ahead})
        return dataclasses.replace(chain, future=Future(jnp.asarray(live), ahead, program))

    continued = with_future(arguments)
    observed = {name: mask for name, mask in ahead.items() if survey.sites[name].kind == "observed"}
    varied = [(with_future(other), is_mask) for other, is_mask in _variations(arguments, observed, rows, horizon)]
    tainted = _check_placeholders(continued, varied, inputs)

    later: dict[str, Any] = {name: () for name in chain.structure.reported}
    later |= {name: (slice(-horizon, None),) for name in beside if name in later or name in ahead}
    later |= {name: _later(block, rows[num_observed]) for name, block, _ in chain.step_sites}
    axes = reading.layout.value_axes
    later |= {n: _later(Block(shapes[n].shape, a, live.shape), rows[num_observed]) for n, a in axes.items()}
    for name in observed.keys() & places.keys():
        place = places[name]
        later[name] = _later(place, rows[num_observed]) if isinstance(place, Block) else np.nonzero(ahead[name])
        if (stem := name.removesuffix("_observed")) != name and f"{stem}_unobserved" in later:  # from `obs_mask`
            later[stem] = later[f"{stem}_unobserved"] = later[name]
    return Split(reading._replace(chain=continued), {name: i for name, i in later.items() if name not in tainted})


def _has_time(place: Any) -> bool:
    return not isinstance(place, Block) or place.axes.time is not None


def _later(block: Block, first_row: int) -> tuple:
    if block.axes.time is None:
        return ()
    return (slice(None),) * block.axes.time + (slice(max(0, first_row - block.axes.first_step), None),)


@jit_once
def _typical_inputs(chain: TracedChain, start: dict[str, Any]) -> dict[str, Any]:
    globals_ = jax.tree.map(lambda x, random: x + 1e-3 * (1 + random), start, scramble(start, 9))
    return chain.inputs(globals_, chain.prior_path(globals_))


@jit_once
def _index_errors(program: Program, inputs: dict[str, Any]) -> checkify.Error:
    return checkify.checkify(lambda: program.run(inputs, lambda out: out.densities), checkify.index_checks)()[0]


def _require_covariates(program: Program, inputs: dict[str, Any]) -> None:
    """JAX repeats the last entry of an array that is indexed past its end."""
    if message := _index_errors(program, inputs).get():
        raise ModelError(
            f"The model reads past the end of an array ({message.strip()}) Give each covariate an entry for every "
            "step of the history and of the forecast."
        )


def _variations(
    arguments: Arguments, observed: dict[str, Any], rows: range, horizon: int
) -> Iterator[tuple[Arguments, bool]]:
    """The arguments, with one array at a time changed wherever it may hold placeholders, and whether it is boolean."""
    for position, leaf in enumerate(jax.tree.leaves(arguments)):
        shape = np.shape(leaf)
        masks = [mask for mask in observed.values() if mask.shape == shape][:1] or [
            (np.arange(-size, 0) >= -horizon).reshape(-1, *[1] * (len(shape) - axis - 1))
            for axis, size in enumerate(shape)
            if 0 <= size - len(rows) <= MAX_LAG
        ]
        is_mask = getattr(leaf, "dtype", None) == np.bool_
        yield from ((arguments.change({position: partial(vary, where=mask)}), is_mask) for mask in masks)


@jit_once
def _outcome(chain: TracedChain, inputs: dict[str, Any]) -> tuple[dict, dict]:
    """Every site's value, with observed sites holding their data, and all that a forecast rests on."""
    assert chain.future is not None
    out = chain.future.program.run(inputs | {AHEAD: chain.future.ahead}, lambda out: out._replace(corrections={}))
    basis: dict[str, Any] = {name: [value] for name, value in (out.unconstrained | out.drawn).items()}
    for name, term in chain.terms.items():
        coordinates = term.family.coordinates(out.densities[name])
        log_density = term.family.log_density(out.densities[name], coordinates)
        basis.setdefault(name, []).append(jnp.where(term.placement.gather(chain.future.live), log_density, 0.0))
    return out.values, basis


def _check_placeholders(
    chain: TracedChain, varied: list[tuple[TracedChain, bool]], inputs: dict[str, Array]
) -> set[str]:
    """Raises if a forecast would rest on the placeholders. Returns the deterministic sites that merely show them."""
    assert chain.future is not None
    expected = jax.device_get(_outcome(chain, inputs))
    observed = chain.future.program.graph.outputs.drawn.keys()
    leaks: dict[str, list[list[str]]] = {}  # by observed site, for each array that feeds it
    tainted: set[str] = set()
    is_same = partial(np.allclose, rtol=1e-6, atol=0, equal_nan=True)
    for other, is_mask in sorted(varied, key=lambda pair: pair[1]):
        values, basis = (
            [name for name in new if not jax.tree.all(jax.tree.map(is_same, new[name], old[name]))]
            for new, old in zip(jax.device_get(_outcome(other, inputs)), expected)
        )
        # In `obs=where(seen, y, 0)`, the mask must not pass for the placeholders.
        for name in observed & set(values) - (leaks.keys() if is_mask else set()):
            leaks.setdefault(name, []).append(basis)
            tainted |= set() if basis else set(values) - observed
    for name, found in leaks.items():
        if all(found):  # otherwise the arrays that leak are covariates, as the exposure is in `obs=y / exposure`
            raise ModelError(
                f"The placeholders in the data of site '{name}' would change the forecast, through site "
                f"'{found[0][0]}'. {PLACEHOLDER_REMEDY}"
            )
    return tainted
