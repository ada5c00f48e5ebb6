"""The limits of what is served, and the errors for a model outside them. None of these checks reads the data."""

import math
from collections.abc import Collection

import jax
import numpyro.distributions as dist

from numpyro_vkf.errors import ModelError
from numpyro_vkf.frontend.layout import Layout
from numpyro_vkf.frontend.metadata import SiteMetadata
from numpyro_vkf.frontend.placement import Placement
from numpyro_vkf.frontend.tracing import MAX_LAG, TracedModel, no_state
from numpyro_vkf.grid import Axes, Block
from numpyro_vkf.program.sources import joined, through
from numpyro_vkf.ssm import StateSpaceModel

MAX_STATE = 128  # numbers per series in the state, and in one step's latent sites
MAX_GLOBALS = 1000
MAX_NONLINEAR_PARAMS, MAX_FILTERED_PARAMS = 16, 3  # numbers per series

_NO_DERIVATIVE = {
    "while": "a `while_loop`, which has no reverse-mode derivative. Give the loop a fixed number of iterations, with "
    "`jax.lax.scan` or with `jax.lax.fori_loop` between Python integers",
    "custom_vjp_call": "a `custom_vjp` function, such as `odeint`, which has no forward-mode derivative. Use "
    "`custom_jvp`, or take a fixed number of solver steps with `jax.lax.scan`",
    "pure_callback": "a `pure_callback`, which has no derivative. Write the function in JAX, or give it a `custom_jvp`",
}


def _quoted(names: Collection[str]) -> str:
    return ", ".join(f"'{name}'" for name in names)


def check_sites(traced: TracedModel, local_sites: Collection[str]) -> None:
    metadata, latent = traced.metadata, traced.metadata.named("latent")
    for name in latent:
        if metadata.sites[name].is_discrete and name not in metadata.predicted:
            raise ModelError(
                f"Latent site '{name}' is discrete, and AutoVKF serves continuous ones only. Sum it out, for "
                "instance with `dist.MixtureSameFamily`, or use NumPyro's enumeration with another guide. If it "
                "is an observation, pass its data."
            )
    for name in set(local_sites) - set(latent):
        raise ModelError(f"local_sites names '{name}', which is not among the latent sites {latent}.")


def check_derivatives(traced: TracedModel, moving: Collection[str], operations: Collection[str]) -> None:
    """Refuses a density that one of the `moving` inputs reaches through one of these operations."""
    for name, density in traced.program.sources.densities.items():
        for operation in operations:
            if blocked := [source for source in moving if through(operation, source) in joined(density)]:
                raise ModelError(f"Site '{name}' depends on {_quoted(blocked)} through {_NO_DERIVATIVE[operation]}.")


def check_dependence(traced: TracedModel, layout: Layout) -> None:
    """The state must be continuous, and enter each density through the float parameters of a distribution."""
    program, paths, local = traced.program, layout.named("path"), layout.named("series", "initial", "path")
    length = max(program.shapes.unconstrained[name].shape[layout.axes[name].time] for name in paths)
    check_derivatives(traced, local, ["custom_vjp_call"])
    for carry in program.reach.carries:
        if not carry.is_float and not carry.sources.isdisjoint(paths) and abs(carry.shape[0] - length) <= MAX_LAG:
            raise ModelError(
                f"An integer or boolean in the carry depends on {_quoted(paths)}, which makes the state discrete. "
                "Carry the continuous values, and use a smooth function of them, such as a sigmoid."
            )
    for name, density in program.sources.densities.items():
        shapes = program.shapes.densities[name]
        if isinstance(shapes.fn, dist.Unit) and not joined(density).isdisjoint(local):
            raise ModelError(
                f"The factor '{name}' depends on the path, and AutoVKF needs a distribution there. Write it as "
                f"`numpyro.sample('{name}', distribution, obs=y)`, with `.mask(seen)` for gaps."
            )
        whole_numbers = [x for x, like in zip(*map(jax.tree.leaves, (density, shapes))) if like.dtype.kind in "biu"]
        if found := sorted(joined([whole_numbers, density.weight, program.sources.masks.get(name)]) & set(local)):
            raise ModelError(
                f"The mask, the scale or an integer parameter of site '{name}' depends on {_quoted(found)}, and the "
                "guide cannot follow a latent value there. Let it enter the distribution's float parameters, "
                "through a smooth function such as a sigmoid."
            )


def check_sizes(ssm: StateSpaceModel, layout: Layout, metadata: SiteMetadata) -> None:
    if not ssm.observed_terms:
        raise no_state(metadata)
    size = max(ssm.state_dim, ssm.shape[2] - ssm.state_dim)
    if size > MAX_STATE:
        raise ModelError(
            f"The state of {_quoted(layout.named('path'))} holds {size} numbers, over the limit of {MAX_STATE}. If "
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
            "let each affect one step only, and keep any lags in the scan's carry."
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


def check_filter(ssm: StateSpaceModel) -> None:
    if ssm.num_nonlinear_params > MAX_FILTERED_PARAMS:
        raise ModelError(
            f"A filter weighs a grid of values for the per-series scales and coefficients, which suits at most "
            f"{MAX_FILTERED_PARAMS} numbers a series, and this model has {ssm.num_nonlinear_params}. "
            "Share some among the series, or use `sample_posterior` and `forecast`."
        )
    for name, block in [*((name, term.placement) for name, term in ssm.terms.items()), *ssm.series_sites]:
        if ssm.is_latent(name) or not isinstance(block, Block) or block.axes.time is not None:
            continue
        if block.packed_shape[2] >= max(3, ssm.shape[0] - 1 - MAX_LAG):
            raise ModelError(
                f"Site '{name}' depends on no step of the path, so a filter cannot tell when each of its "
                "observations arrives. Observe it inside the scan."
            )
