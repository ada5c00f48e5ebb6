"""The errors for a model that has a posterior, but whose steps cannot be taken in order, to filter or to forecast."""

import math
from collections.abc import Collection
from typing import Any

from numpyro_vkf.errors import ModelError, quoted
from numpyro_vkf.frontend.limits import MAX_FILTERED_PARAMS, MAX_LAG
from numpyro_vkf.frontend.parsing import ParsedModel
from numpyro_vkf.frontend.refusals import observed_as_a_prior
from numpyro_vkf.grid import Block
from numpyro_vkf.program.sources import joined

_TRAIN_ON_A_MASK = (
    "Pad the data to the end of the forecast, mask the padding with `.mask(seen)`, and train on that. `to_arviz` then "
    "has the forecast in its group `predictions`."
)


def _observed_shapes(parsed: ParsedModel) -> dict[str, tuple[int, ...]]:
    """Of the sites with data that are terms."""
    ssm, observed = parsed.ssm, parsed.metadata.named("observed")
    names = [name for name, term in ssm.all_terms.items() if name in observed and term.has_sampler]
    return {name: ssm.program.shapes.values[name].shape for name in names}


def _require_one_time_axis(parsed: ParsedModel, shortest: int) -> None:
    """With no path, nothing but its length tells which of a site's axes is time."""
    metadata = parsed.metadata
    for name, shape in _observed_shapes(parsed).items() if not parsed.layout.named("path") else ():
        axes, joint = metadata.possible_time_axes(name, shape), len(shape) - metadata.sites[name].joint_dims
        if axes and axes[0] >= joint:
            raise ModelError(
                f"Site '{name}' has one distribution for all its steps, which cannot draw later ones given earlier "
                "ones. Sample what the steps share as a latent site, such as a random walk, and observe each alone."
            )
        if sum(axis < joint and shape[axis] >= shortest for axis in axes) > 1:
            raise ModelError(
                f"Site '{name}' has shape {shape}, and more than one axis could be time. Observe it in a `scan`."
            )


def check_filter(parsed: ParsedModel) -> None:
    ssm = parsed.ssm
    if ssm.grid[0] == 1:
        raise ModelError(
            "This model has no filter: its latent sites are solved all at once, since they come from a Python loop, "
            "are tied across all steps, or have no steps. Use `sample_posterior`; or write the steps as one `scan`."
        )
    if ssm.num_nonlinear_params > MAX_FILTERED_PARAMS:
        raise ModelError(
            f"A filter weighs a grid of values for the per-series scales and coefficients, which suits at most "
            f"{MAX_FILTERED_PARAMS} numbers a series, and this model has {ssm.num_nonlinear_params}. "
            "Share some among the series, or use `sample_posterior` and `forecast`."
        )
    for name, block in [*((name, term.placement) for name, term in ssm.all_terms.items()), *ssm.series_sites]:
        if ssm.is_latent(name) or not isinstance(block, Block) or block.axes.time is not None:
            continue
        if block.packed_shape[2] >= max(3, ssm.grid[0] - 1 - MAX_LAG):
            raise ModelError(
                f"Site '{name}' depends on no step of the path, so a filter cannot tell when each of its "
                "observations arrives. Observe it inside the scan."
            )
    _require_one_time_axis(parsed, 2)
    for name in parsed.placement.early:
        raise ModelError(
            f"Each entry of site '{name}' reads only an earlier step of the path, so a filter would use it before it "
            "arrives. Observe it in the scan, from a lag that the carry holds; or write the delay with `jnp.convolve`."
        )


def check_forecast(parsed: ParsedModel, num_observed: int) -> None:
    ssm, metadata, observed = parsed.ssm, parsed.metadata, _observed_shapes(parsed)
    discrete = {site.name for site in ssm.hmm.sites} if ssm.hmm else set()
    factors = [name for name in ssm.all_terms if name in metadata.named("observed") and name not in observed]
    weighs_regimes = any(joined(ssm.program.sources.densities[name]) & discrete for name in factors)
    has_no_steps = ssm.grid[0] == 1 and (ssm.hmm or parsed.layout.named("path"))
    if has_no_steps or any(not metadata.is_prior(name) for name in metadata.stacks):
        raise ModelError(
            "`forecast` finds no steps to go on from: the sites come from a Python loop, or a density ties all their "
            f"steps together. {_TRAIN_ON_A_MASK}"
        )
    if weighs_regimes or not observed:
        raise data_in_a_factor(factors or set(metadata.summands.values()))
    for name, shape in observed.items():
        if math.prod(shape) == 1 < math.prod(ssm.all_terms[name].family.shape):
            raise observed_as_a_prior(name)
    _require_one_time_axis(parsed, num_observed)


def data_in_a_factor(names: Collection[str]) -> ModelError:
    return ModelError(
        f"`forecast` cannot tell whether the factor {quoted(names)} holds observations, whose later entries are "
        "placeholders. Observe data with `numpyro.sample(..., obs=y)`, and write a prior that reads covariates as a "
        "`scan`."
    )


def check_inferred_future(parsed: ParsedModel, live: Any) -> None:
    """A prior that is only a density cannot be drawn from, so the later steps are inferred. That must be exact."""
    ssm = parsed.ssm
    later = {name: x for name, x in ssm.terms.items() if x.family.is_latent and not x.placement.gather(live).all()}
    if not (ssm.has_affine_transition and all(x.is_affine and x.family.is_gaussian for x in later.values())):
        raise ModelError(
            f"The prior of {quoted(parsed.layout.named('path'))} is given as a density, and is not linear and "
            "Gaussian, so `forecast` cannot draw its later steps. Sample each step in a `scan`."
        )
