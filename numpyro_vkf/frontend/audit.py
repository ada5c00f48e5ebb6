"""Runs a model once on its data, and names the site whose data, parameters or density cannot be used."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints

from numpyro_vkf.densities import inner_distributions, log_density, unwrap
from numpyro_vkf.errors import ModelError
from numpyro_vkf.frontend.observations import PARTLY_OBSERVED
from numpyro_vkf.frontend.parsing import ParsedModel
from numpyro_vkf.frontend.perturbation import nudged
from numpyro_vkf.frontend.sites import run_model
from numpyro_vkf.frontend.tracing import TracedModel
from numpyro_vkf.outputs import AHEAD, Outputs
from numpyro_vkf.program.dependence import Using
from numpyro_vkf.program.labels import NONE
from numpyro_vkf.program.program import run_compiled, trace
from numpyro_vkf.program.sources import joined
from numpyro_vkf.solvers.linalg import leading

PLACEHOLDER_REMEDY = (
    "Prepare the observations outside the model, and take statistics such as `y.mean()` from the history. To feed an "
    "observation to later steps, carry the value that `numpyro.sample` returns."
)
_INIT_REMEDY = "pass `init_loc_fn=init_to_value(values=...)`"
_COVARIANCES = ("covariance_matrix", "precision_matrix", "scale_tril")
_NUDGE = "size of the nudge"


class DataInfo(NamedTuple):
    """Of one observed site, over the observations that count."""

    is_finite: Array
    is_in_support: Array
    has_partial_vector: Array  # in which some numbers are finite, and others are not


class DensityInfo(NamedTuple):
    has_nan: Array  # in the distribution's parameters
    invalid: dict[str, Array]  # by parameter: whether it breaks its constraint, in a way that matters
    misfit: Array  # by how much our form of the density differs from its `log_prob`, relative to their size


def inspect_data(out: Outputs, ahead: Mapping[str, Array]) -> dict[str, DataInfo]:
    """Observations that are `ahead` may be anything."""

    def holds(name: str, condition: Array) -> Array:
        is_exempt = ahead.get(name, jnp.array(False))
        return jnp.all(leading(condition, is_exempt) | leading(is_exempt, condition))

    found = {}
    for name, in_support in out.in_support.items():
        is_finite = jnp.isfinite(out.values[name])
        is_usable = is_finite | ~out.masks[name]
        is_whole = is_usable | ~jnp.atleast_1d(is_finite).any(-1, keepdims=True)
        found[name] = DataInfo(holds(name, is_usable), holds(name, in_support), ~holds(name, is_whole))
    return found


def _declared_parameters(fn: Any) -> Iterator[tuple[str, Any, Any]]:
    for name, constraint in fn.arg_constraints.items():
        if vars(fn).get(name) is not None and not constraints.is_dependent(constraint):
            yield name, constraint, jnp.asarray(vars(fn)[name])
    for _, inner in inner_distributions(fn):
        yield from _declared_parameters(inner)


def _inspect_density(msg: dict, out: Outputs, series_scale: float) -> DensityInfo:
    name, (base, mask), density = msg["name"], unwrap(msg["fn"]), out.densities[msg["name"]]
    theirs = (1.0 if msg["scale"] is None else msg["scale"]) * msg["fn"].log_prob(out.values[name])
    each = series_scale * density.weight * log_density(density, name in out.unconstrained)
    ours = jnp.where(density.weight > 0, each, 0.0).sum()
    if name in out.unconstrained:
        ours = ours * (msg["scale"] or 1.0) / series_scale - out.corrections[name]

    invalid: dict[str, Array] = {}
    for parameter, constraint, value in _declared_parameters(base):
        matters = ~jnp.isfinite(theirs).all()
        if mask is True and not (constraint.event_dim or constraint.is_discrete):  # a limit, as a rate of 0, may do
            matters |= (value != 0) & jnp.isfinite(value)
        invalid[parameter] = invalid.get(parameter, False) | jnp.any(~constraint(value) & matters)
    has_nan = jnp.stack([jnp.isnan(x).any() for x in jax.tree.leaves(density)]).any()
    return DensityInfo(has_nan, invalid, jnp.abs(ours - theirs.sum()) / (jnp.abs(theirs).sum() + theirs.size))


def _raise_for_data(traced: TracedModel, name: str, info: DataInfo) -> None:
    if info.has_partial_vector and traced.metadata.sites[name].event_dim:
        raise ModelError(f"The data for site '{name}' hold NaN in a part of a vector. {PARTLY_OBSERVED}")
    if not info.is_finite:
        raise ModelError(
            f"The data for site '{name}' hold NaN or infinite values. Mark the gaps with a mask: "
            f"`numpyro.sample('{name}', distribution.mask(seen), obs=y)`, where `seen = jnp.isfinite(y)`."
        )
    if not info.is_in_support:
        family = type(traced.program.shapes.densities[name].fn).__name__
        remedy = "Correct or mask those values, or choose a distribution that allows them."
        if moving := sorted(joined(traced.program.sources.in_support[name]) & set(traced.metadata.named("latent"))):
            remedy = f"That support moves with {moving}, and the guide cannot follow an edge. Give it fixed bounds."
        raise ModelError(
            f"The data for site '{name}' lie outside the support of its distribution (read as {family}). {remedy}"
        )


def _raise_for_density(traced: TracedModel, name: str, centred: DensityInfo, moved: DensityInfo) -> None:
    invalid = [key for key, is_invalid in centred.invalid.items() if is_invalid]
    if invalid and set(invalid) <= set(_COVARIANCES) and (centred.has_nan or any(map(moved.invalid.get, invalid))):
        raise ModelError(
            f"The covariance of site '{name}' is not positive definite. If the noise has fewer dimensions than the "
            "state, sample only those, as in `state = A @ previous + G @ sample('noise', Normal(...))`. Otherwise "
            f"add a little to its diagonal; or if only the priors' centres make it so, {_INIT_REMEDY}."
        )
    if centred.has_nan:
        raise ModelError(
            f"The distribution of site '{name}' has NaN parameters {invalid or ''}, most often from a NaN covariate. "
            "A mask does not keep it out of the gradient: fill it first, with `jnp.nan_to_num(x)`. If the data are "
            f"clean, look for the root or the log of a negative number; if the priors' centres give it, {_INIT_REMEDY}."
            + (f" If it comes from the placeholders: {PLACEHOLDER_REMEDY}" if traced.metadata.has_placeholders else "")
        )
    for parameter in filter(moved.invalid.get, invalid):
        remedy = "Keep it valid for every latent value, through a link such as `exp` or `sigmoid`"
        if parameter == "scale":
            remedy = (
                "It is zero or negative somewhere, as after a time gap of zero. Merge such steps, or give the scale "
                "a floor; and build it from a positive site, or through `exp`"
            )
        raise ModelError(
            f"The {parameter} of site '{name}' is outside what its distribution allows. {remedy}. If only the "
            f"priors' centres make it so, {_INIT_REMEDY}."
        )
    if moved.misfit > 1e-3 and not (traced.metadata.has_placeholders and name in traced.metadata.named("observed")):
        raise ModelError(
            f"The guide misreads the distribution of site '{name}': rebuilt from its parameters, it gives another "
            "density than its `log_prob` does. In a class of your own, list every attribute that `log_prob` reads in "
            "`pytree_data_fields` or `pytree_aux_fields`, and keep one copy of each."
        )


def check_data(traced: TracedModel, inputs: dict[str, Any], ahead: Mapping[str, Any] | None = None) -> None:
    """`inputs` are typical ones for the model's program. Until `ahead` marks the placeholders, any datum may be one."""
    metadata = traced.metadata
    if ahead is None:
        ahead = dict.fromkeys(metadata.named("observed"), np.True_) if metadata.has_placeholders else {}

    def inspect(given: dict[str, Any]) -> tuple[dict[str, DataInfo], dict[str, DensityInfo]]:
        messages: list[dict] = []
        moved = nudged({name: given[name] for name in inputs}, given[_NUDGE])
        out = run_model(traced.model, moved, metadata, on_sample=lambda msg: messages.append(dict(msg)))
        inferred = [msg for msg in messages if msg["name"] in out.densities]
        densities = {msg["name"]: _inspect_density(msg, out, metadata.series_scale) for msg in inferred}
        return inspect_data(out, given[AHEAD]), densities

    at_centre, off_centre = (inputs | {AHEAD: dict(ahead), _NUDGE: np.float32(size)} for size in (0.0, 0.1))
    program = trace(inspect, at_centre)
    (data, centred), (_, moved) = jax.device_get([run_compiled(program, x) for x in (at_centre, off_centre)])
    for name in metadata.named("observed"):  # first, because a gap spoils other sites too
        if not data[name].is_finite:
            _raise_for_data(traced, name, data[name])
    for name in (name for name in metadata.sites if name in centred):
        if name in data:
            _raise_for_data(traced, name, data[name])
        _raise_for_density(traced, name, centred[name], moved[name])


def check_masks(parsed: ParsedModel, inputs: dict[str, Any]) -> None:
    """Refuses a masked latent value that some unmasked density depends on, at its own step or through the state."""
    model, program = parsed.cut_model, parsed.ssm.program
    if not (masked := [name for name in model.latents if name in program.shapes.masks]):
        return
    out = jax.device_get(run_compiled(program, inputs))
    counted = {}
    for name in model.families:
        mask, density = out.masks.get(model.metadata.summands.get(name, name), np.True_), out.densities[name]
        counted[name] = (density.weight > 0) & mask.reshape(mask.shape[: max(0, mask.ndim - density.fn.event_dim)])
    for site in masked:
        reached = {name: np.zeros(carry.shape, bool) for name, carry in model.carries.items()}
        while True:
            marked = reached | {site: np.broadcast_to(~out.masks[site], model.shapes[site])}
            found = model.follow({name: np.where(x, 0, NONE) for name, x in marked.items()}, Using.ZEROS)
            if any((counted[name] & (label != NONE)).any() for name, label in found.terms.items()):
                raise ModelError(
                    f"Latent site '{site}' is masked at values that the rest of the model depends on, which removes "
                    "its prior there. Put the mask on the observed site alone; for a flat prior, use `.mask(False)`."
                )
            later = {name: np.concatenate([found.first[name][None], x[:-1]]) for name, x in found.next_state.items()}
            if all(np.array_equal(label != NONE, reached[name]) for name, label in later.items()):
                break
            reached = {name: label != NONE for name, label in later.items()}


def check_summands(parsed: ParsedModel, inputs: dict[str, Any]) -> None:
    """Refuses a square that a factor adds with a positive coefficient. No Gaussian potential has that curvature."""
    ssm, summands = parsed.ssm, parsed.metadata.summands
    if squares := [name for name, term in ssm.terms.items() if name in summands and term.family.is_gaussian]:
        densities = jax.device_get(run_compiled(ssm.program, inputs)).densities
        for name in (name for name in squares if np.isnan(densities[name].fn.scale).any()):
            raise ModelError(
                f"The density of site '{summands[name]}' has a part that curves upwards or is NaN, as when a factor "
                "subtracts a prior. Leave that part out, and make the site's own prior flat with `.mask(False)`."
            )
