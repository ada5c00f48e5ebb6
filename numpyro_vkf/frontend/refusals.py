"""The errors for a model that is invalid or too large. None of these checks reads the data."""

import math
from collections.abc import Collection

import jax

from numpyro_vkf.errors import ModelError, quoted
from numpyro_vkf.frontend.cut_model import CutModel
from numpyro_vkf.frontend.labels import Tie
from numpyro_vkf.frontend.layout import Layout, grid_sizes
from numpyro_vkf.frontend.limits import (
    MAX_DENSE,
    MAX_GLOBALS,
    MAX_LAG,
    MAX_NONLINEAR_PARAMS,
    MAX_STATE,
    MAX_STATIC,
    too_long_a_loop,
)
from numpyro_vkf.frontend.metadata import SiteMetadata
from numpyro_vkf.frontend.placement import Placement
from numpyro_vkf.frontend.tracing import TracedModel
from numpyro_vkf.grid import Axes
from numpyro_vkf.program.sources import joined, through
from numpyro_vkf.ssm import StateSpaceModel

_NO_DERIVATIVE = {
    "while": "a `while_loop`, which has no reverse-mode derivative. Give the loop a fixed number of iterations, with "
    "`jax.lax.scan` or with `jax.lax.fori_loop` between Python integers",
    "pure_callback": "a `pure_callback`, which has no derivative. Write the function in JAX, or give it a `custom_jvp`",
}


def check_sites(traced: TracedModel, local_sites: Collection[str]) -> None:
    metadata, latent = traced.metadata, traced.metadata.named("latent")
    if not traced.program.shapes.unconstrained and not (metadata.named("param") and metadata.named("observed")):
        raise no_observations(latent)
    for name in traced.program.shapes.unconstrained:
        if metadata.sites[name].is_discrete and not metadata.sites[name].values:
            raise ModelError(
                f"Latent site '{name}' is discrete, and has no fixed, finite set of values to sum over. Use "
                "`dist.Categorical` or `dist.Bernoulli`, or a continuous distribution in its place. If it is an "
                "observation, pass its data."
            )
    for name in set(local_sites) - set(latent):
        raise ModelError(f"local_sites names '{name}', which is not among the latent sites {latent}.")


def no_observations(latent: Collection[str]) -> ModelError:
    return ModelError(
        f"No observed site depends on the latent sites ({quoted(latent)}), so their posterior would be their prior. "
        "Pass the observations: a guide that is fresh or loaded holds none. To predict, give the draws of "
        "`sample_posterior` to `Predictive`. To sample the prior, use `Predictive` with no guide."
    )


def observed_as_a_prior(name: str) -> ModelError:
    return ModelError(
        f"Site '{name}' observes a constant or a latent value, so `forecast` cannot draw its later steps. If it stands "
        f"for a prior, write it as `numpyro.factor('{name}', distribution.log_prob(value).sum())`."
    )


def check_derivatives(traced: TracedModel) -> None:
    """Refuses a density that a latent site or a param reaches through an operation with no derivative."""
    densities = traced.program.sources.densities
    for operation, remedy in _NO_DERIVATIVE.items():
        marked = {through(operation, name): name for name in traced.initial.shapes}
        for name in (name for name in densities if name in traced.metadata.sites):
            if blocked := sorted(marked[source] for source in joined(densities[name]) & marked.keys()):
                raise ModelError(f"Site '{name}' depends on {quoted(blocked)} through {remedy}.")


def subject_of(tie: Tie, model: CutModel) -> str:
    if tie.name in model.carries:
        return f"The state built from {quoted(sorted(model.carries[tie.name].sources & set(model.latents)))}"
    return f"Site '{model.metadata.site_name(tie.name)}'" if tie.name in model.families else "A recursion"


def check_dense_size(model: CutModel, layout: Layout, tie: Tie | None) -> None:
    """`tie` is what makes the path dense. With none, it is a Python loop."""
    size = sum(math.prod(model.shapes[name]) for name in layout.axes) // math.prod(grid_sizes(layout, model.shapes)[1])
    if size <= MAX_DENSE:
        return
    if tie is None:
        raise too_long_a_loop(next(iter(layout.axes)))
    if tie.over_time:
        what = f"more steps than a state of {MAX_STATE} numbers can hold, as a mean, a sort or a covariance does"
        remedy = (
            "Write it as a recursion or a short window, which have no limit on their length: keep a running value in "
            "the scan's carry, use a random walk in place of a covariance matrix, and let a walk start at zero in "
            "place of subtracting its mean."
        )
    else:
        what, remedy = "different series", "Let each density depend on one series' own sites, and on global ones."
    raise ModelError(
        f"{subject_of(tie, model)} ties together {what}. The {size} latent numbers of {quoted(layout.axes)} would "
        f"have to be solved at once, over the limit of {MAX_DENSE}. {remedy}"
    )


def check_dependence(traced: TracedModel, layout: Layout) -> None:
    """The state must be continuous, and enter each density through the float parameters of a distribution."""
    program, paths, local = traced.program, layout.named("path"), layout.named("series", "initial", "path")
    timed = [name for name in paths if layout.axes[name].time is not None]
    lengths = [program.shapes.unconstrained[name].shape[layout.axes[name].time] for name in timed]
    for carry in program.reach.carries if timed else ():
        if not carry.is_float and not carry.sources.isdisjoint(paths) and abs(carry.shape[0] - max(lengths)) <= MAX_LAG:
            raise ModelError(
                f"An integer or boolean in the carry depends on {quoted(paths)}, which makes the state discrete. "
                "Carry the continuous values, and use a smooth function of them, such as a sigmoid."
            )
    for name, density in program.sources.densities.items():
        shapes = program.shapes.densities[name]
        is_observed = name in traced.metadata.named("observed")
        if traced.metadata.has_placeholders and is_observed and not program.sources.values[name].isdisjoint(local):
            raise observed_as_a_prior(name)
        whole_numbers = [x for x, like in zip(*map(jax.tree.leaves, (density, shapes))) if like.dtype.kind in "biu"]
        if found := sorted(joined([whole_numbers, density.weight, program.sources.masks.get(name)]) & set(local)):
            raise ModelError(
                f"The mask, the scale or an integer parameter of site '{name}' depends on {quoted(found)}, and the "
                "guide cannot follow a latent value there. Let it enter the distribution's float parameters, "
                "through a smooth function such as a sigmoid."
            )


def check_sizes(ssm: StateSpaceModel, layout: Layout, local_sites: Collection[str]) -> None:
    for name in (name for name in local_sites if ssm.hmm and layout.roles.get(name) == "global"):
        raise ModelError(
            f"local_sites names '{name}', but beside regimes every continuous site is global. Leave it out, "
            "and train a guide on each data set."
        )
    if ssm.num_linear_params > MAX_STATIC:
        names = [part.name for part in ssm.latents if part.start < ssm.num_linear_params]
        raise ModelError(
            f"The per-series sites {quoted(names)} hold {ssm.num_linear_params} numbers a series, over the limit of "
            f"{MAX_STATIC}. Build them from fewer, such as the coefficients of a Fourier basis."
        )
    size = max(ssm.state_dim - ssm.num_static, ssm.shape[2] - ssm.state_dim)
    if size > MAX_STATE and not ssm.is_dense:
        raise ModelError(
            f"The state of {quoted(layout.named('path'))} holds {size} numbers, over the limit of {MAX_STATE}. If "
            "they are independent series, sample them in a `numpyro.plate`, and keep sites that the series share out "
            "of the state."
        )
    if ssm.num_nonlinear_params > MAX_NONLINEAR_PARAMS:
        raise ModelError(
            f"The per-series scales and coefficients {[part.name for part in ssm.nonlinear_params]} hold "
            f"{ssm.num_nonlinear_params} numbers a series, over the limit of {MAX_NONLINEAR_PARAMS}. Share some of "
            "them among the series."
        )
    sizes = {name: math.prod(ssm.program.shapes.unconstrained[name].shape) for name in layout.named("global")}
    if sum(sizes.values()) > MAX_GLOBALS:
        largest = max(sizes, key=sizes.__getitem__)
        raise ModelError(
            f"The global sites hold {sum(sizes.values())} numbers ({sizes[largest]} in '{largest}'), over the limit "
            f"of {MAX_GLOBALS}. Hold some at a point with `numpyro.param`. If '{largest}' has a value for each step, "
            "sample it in the scan."
        )


def check_scales(metadata: SiteMetadata, layout: Layout, placement: Placement) -> None:
    """A minibatch must be of whole series, each of whose sites stands for the same number of them."""

    def is_in_the_minibatch(name: str) -> bool:
        return metadata.subsampled.keys() <= metadata.sites[name].plates.keys()

    for plate in metadata.subsampled.keys() - set(layout.series_plates):
        raise ModelError(
            f"Plate '{plate}' is subsampled, but its members are not independent series. Drop its subsample_size: "
            "only whole series can be left out, with all their sites inside the plate."
        )
    for name, role in layout.roles.items():
        is_outside = role != "global" and not is_in_the_minibatch(name)
        if is_outside or metadata.sites[name].scale != (1.0 if role == "global" else metadata.series_scale):
            raise ModelError(
                f"Latent site '{name}' is not scaled as a minibatch needs. Put every site that belongs to a series, "
                "and no other, inside the subsampled plate or the `handlers.scale`."
            )
    for name in placement.term_axes.keys() & set(metadata.named("observed")):
        if placement.term_axes[name] != Axes(None, 0) and not is_in_the_minibatch(name):
            raise ModelError(
                f"Site '{name}' lies outside the subsampled plate, so it would count too little. Move it in."
            )
