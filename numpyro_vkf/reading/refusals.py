"""The limits of what is read, and the checks that turn a model or data outside them into an error."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from numpyro_vkf.chain import Globals
from numpyro_vkf.compiling import jit_once
from numpyro_vkf.errors import ModelError
from numpyro_vkf.grid import Axes, Block
from numpyro_vkf.reading.densities import log_density
from numpyro_vkf.reading.labels import MAX_LAG
from numpyro_vkf.reading.layout import Layout, no_chain
from numpyro_vkf.reading.program import Graph, Program
from numpyro_vkf.reading.scrambling import scramble
from numpyro_vkf.reading.survey import Survey
from numpyro_vkf.reading.traced_chain import TracedChain

MAX_STATE = 128  # numbers per series in the state, and in one step's latent sites
MAX_GLOBALS = 1000
MAX_COEFFICIENTS, MAX_FILTERED_COEFFICIENTS = 16, 3  # numbers per series
PLACEHOLDER_REMEDY = (
    "Prepare the observations outside the model, and take statistics such as `y.mean()` from the history. To feed an "
    "observation to later steps, carry the value that `numpyro.sample` returns."
)


def require_a_chain(survey: Survey, start: Program) -> None:
    """Refuses a Python loop of sites before any time is spent on it."""
    if not start.graph.has_recursion and all(site.time_axis is None for site in survey.sites.values()):
        raise no_chain(survey)


def check_sites(survey: Survey, local_sites: Collection[str]) -> None:
    for name in survey.named("latent"):
        if survey.sites[name].is_discrete and name not in survey.predicted:
            raise ModelError(
                f"Latent site '{name}' is discrete, and AutoVKF serves continuous ones only. Sum it out, for "
                "instance with `dist.MixtureSameFamily`, or use NumPyro's enumeration with another guide. If it "
                "is an observation, pass its data."
            )
    for name in set(local_sites) - set(survey.named("latent")):
        raise ModelError(f"local_sites names '{name}', which is not among the latent sites {survey.named('latent')}.")


@jit_once
def inspect_data(program: Program, start: dict[str, Any], ahead: Mapping[str, Array]) -> tuple[dict, dict, dict]:
    """By site: whether its data are finite, whether they are in its support, and whether its parameters are numbers."""
    out = program.run(start, lambda outputs: outputs._replace(corrections={}))

    def holds(name: str, condition: Array) -> Array:
        counts = ~ahead.get(name, jnp.array(False))
        rank = max(counts.ndim, condition.ndim)
        counts, condition = (x.reshape(x.shape + (1,) * (rank - x.ndim)) for x in (counts, condition))
        return jnp.all(condition | ~counts)

    finite = {name: holds(name, jnp.isfinite(out.values[name]) | ~out.masks[name]) for name in out.in_support}
    has_no_nan = {
        name: ~jnp.stack([jnp.isnan(x).any() for x in jax.tree.leaves(d)]).any() for name, d in out.densities.items()
    }
    return finite, {name: holds(name, allowed) for name, allowed in out.in_support.items()}, has_no_nan


def check_data(
    program: Program, start: dict[str, Any], survey: Survey, ahead: Mapping[str, Array] | None = None
) -> None:
    """Observations that are `ahead` may be anything. So may all of them, while it is not known which those are."""
    if ahead is None:
        ahead = dict.fromkeys(survey.named("observed"), jnp.array(True)) if survey.has_placeholders else {}
    finite, in_support, has_no_nan = jax.device_get(inspect_data(program, start, ahead))
    for name in survey.named("observed"):
        if not finite[name]:
            raise ModelError(
                f"The data for site '{name}' hold NaN or infinite values. Mark the gaps with a mask: "
                f"`numpyro.sample('{name}', distribution.mask(seen), obs=y)`, where `seen = jnp.isfinite(y)`."
            )
    for name in survey.sites:
        if name in in_support and not in_support[name]:
            family = type(program.graph.outputs.densities[name].fn).__name__
            raise ModelError(
                f"The data for site '{name}' lie outside the support of its distribution (read as {family}). "
                "Correct or mask those values, or choose a distribution that allows them."
            )
        if not has_no_nan.get(name, True):
            raise ModelError(
                f"The distribution of site '{name}' has NaN parameters, most often from a NaN covariate. A mask "
                "does not keep it out of the gradient: fill it first, with `jnp.nan_to_num(x)`. If the data are "
                "clean, the priors' centres give NaN: pass `init_loc_fn=init_to_value(values=...)`."
                + (f" If it comes from the placeholders: {PLACEHOLDER_REMEDY}" if survey.has_placeholders else "")
            )


def check_structure(chain: TracedChain, layout: Layout, survey: Survey, graph: Graph, globals_: Globals) -> None:
    paths = [name for name, role in layout.roles.items() if role == "path"]
    shown = ", ".join(f"'{name}'" for name in paths)
    if all(term.family.is_latent for term in chain.terms.values()):
        raise no_chain(survey)
    for name in chain.terms:
        if isinstance(graph.outputs.densities[name].fn, dist.Unit):
            raise ModelError(
                f"The factor '{name}' depends on the chain, and AutoVKF needs a distribution there. Write it as "
                f"`numpyro.sample('{name}', distribution, obs=y)`, with `.mask(seen)` for gaps."
            )
    for carry in graph.carries:
        if not carry.is_float and carry.sources & set(paths):
            raise ModelError(
                f"An integer or boolean in the carry depends on {shown}, which makes the state discrete. Carry "
                "the continuous values, and use a smooth function of them, such as a sigmoid."
            )
    size = max(chain.states, chain.shape[2] - chain.states)
    if size > MAX_STATE:
        raise ModelError(
            f"The state of {shown} holds {size} numbers, over the limit of {MAX_STATE}. If they are independent "
            "series, sample them in a `numpyro.plate`, and keep sites that the series share out of the state."
        )
    if chain.coefficients > MAX_COEFFICIENTS:
        raise ModelError(
            f"The per-series scales and coefficients {list(layout.coefficients)} hold {chain.coefficients} numbers a "
            f"series, over the limit of {MAX_COEFFICIENTS}. Share some of them among the series."
        )
    sizes = {name: globals_[name].size for name, role in layout.roles.items() if role == "global"}
    if sum(sizes.values()) > MAX_GLOBALS:
        largest = max(sizes, key=sizes.__getitem__)
        raise ModelError(
            f"The global sites hold {sum(sizes.values())} numbers ({sizes[largest]} in '{largest}'), over the limit "
            f"of {MAX_GLOBALS}. Hold some at a point with `numpyro.param`. If '{largest}' has a value for each step, "
            "let each affect one step only, and keep any lags in the scan's carry."
        )


@jit_once
def _masked_influence(chain: TracedChain, globals_: Globals) -> Mapping[str, Array]:
    """For each masked latent site, whether its masked values move a density that is not masked."""
    path = chain.prior_path(globals_)
    inputs = chain.inputs(globals_, path + 0.01 * scramble(path, 6))
    masks = chain.program.run(inputs, lambda outputs: outputs.masks)

    def counted(name: str, value: Array) -> list[Array]:
        densities = chain.program.run(inputs | {name: value}, lambda outputs: outputs.densities)
        logs = {site: density.weight * log_density(density, site in inputs) for site, density in densities.items()}
        # A mask has an axis for each event dimension, and a log density does not.
        kept = {site: mask.reshape(mask.shape[: logs[site].ndim]) for site, mask in masks.items()}
        return [jnp.where(kept.get(site, True), log, 0.0) for site, log in logs.items()]

    found = {}
    for name in masks.keys() & inputs.keys():
        tangent = jnp.where(masks[name], 0.0, 1 + scramble(inputs[name], 7))
        changes = jax.jvp(partial(counted, name), (inputs[name],), (tangent,))[1]
        found[name] = jnp.stack([(jnp.abs(change) > 0).any() for change in changes]).any()
    return found


def check_masks(chain: TracedChain, globals_: Globals, survey: Survey) -> None:
    if not chain.program.graph.outputs.masks.keys() & set(survey.named("latent")):
        return
    for name, matters in _masked_influence(chain, globals_).items():
        if matters:
            raise ModelError(
                f"Latent site '{name}' is masked at values that the rest of the model depends on, which removes its "
                "prior there. Put the mask on the observed site alone; for a flat prior, use `.mask(False)`."
            )


def check_globals(trained: Collection[str], survey: Survey) -> None:
    for name in (name for name in trained if name not in survey.named("latent")):
        raise ModelError(
            f"`params` were trained with the global site '{name}', which the model does not sample with these "
            "arguments. Pass the options that they were trained with, in every call; or train a new guide."
        )


def check_supports(marks: Mapping[str, Any], trained_on: Mapping[str, Any]) -> None:
    """Globals are learned in unconstrained space, so they keep their meaning only if their supports stay put."""
    for name in marks.keys() & trained_on.keys():
        new, old = marks[name], trained_on[name]
        if np.shape(new) == np.shape(old) and not np.allclose(new, old, rtol=1e-5, atol=0):
            raise ModelError(
                f"The support of global site '{name}' depends on the data, so its training posterior does not carry "
                "over to these. Give its prior fixed bounds, or train a new guide on these data."
            )


def regular(name: str, layout: Layout) -> Axes:
    if (axes := layout.term_axes[name]) is None:
        raise ModelError(
            f"Site '{name}' is ragged, and depends on no step of the chain. Pad it to (series, ...) and mask it."
        )
    return axes


def check_scales(survey: Survey, layout: Layout) -> None:
    """A minibatch must be of whole series, each of whose sites stands for the same number of them."""
    for plate in survey.subsampled.keys() - set(layout.series_plates):
        raise ModelError(
            f"Plate '{plate}' is subsampled, but its members are not independent series. Drop its subsample_size: "
            "only whole series can be left out, with all their sites inside the plate."
        )
    for name, role in layout.roles.items():
        is_outside = role != "global" and not survey.subsampled.keys() <= survey.sites[name].plates.keys()
        if is_outside or survey.sites[name].scale != (1.0 if role == "global" else survey.series_scale):
            raise ModelError(
                f"Latent site '{name}' is not scaled as a minibatch needs. Put every site that belongs to a series, "
                "and no other, inside the subsampled plate or the `handlers.scale`."
            )
    for name in layout.term_axes.keys() & set(survey.named("observed")):
        if layout.term_axes[name] != Axes(None, 0) and not survey.subsampled.keys() <= survey.sites[name].plates.keys():
            raise ModelError(
                f"Site '{name}' lies outside the subsampled plate, so it would count too little. Move it in."
            )


def check_filter(chain: TracedChain) -> None:
    if chain.coefficients > MAX_FILTERED_COEFFICIENTS:
        raise ModelError(
            f"A filter weighs a grid of values for the per-series scales and coefficients, which suits at most "
            f"{MAX_FILTERED_COEFFICIENTS} numbers a series, and this model has {chain.coefficients}. "
            "Share some among the series, or use `sample_posterior` and `forecast`."
        )
    sites = [(name, term.family.is_latent, term.placement) for name, term in chain.terms.items()]
    for name, is_latent, block in [*sites, *chain.structure.series_sites]:
        if is_latent or not isinstance(block, Block) or block.axes.time is not None:
            continue
        if block.packed_shape[2] >= max(3, chain.shape[0] - 1 - MAX_LAG):
            raise ModelError(
                f"Site '{name}' depends on no step of the chain, so a filter cannot tell when each of its "
                "observations arrives. Observe it inside the scan."
            )
