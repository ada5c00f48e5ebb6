"""Makes sure that a forecast does not rest on the placeholders in its arguments, by changing them."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_vkf.densities import log_density
from numpyro_vkf.errors import ModelError
from numpyro_vkf.frontend.arguments import MODEL_COMPLAINTS, Arguments, distant, nearby, vary
from numpyro_vkf.frontend.audit import PLACEHOLDER_REMEDY
from numpyro_vkf.frontend.feedback import observed_values
from numpyro_vkf.frontend.future import observed_cells
from numpyro_vkf.frontend.horizon import Horizon, count_observed_steps
from numpyro_vkf.frontend.in_order import data_in_a_factor
from numpyro_vkf.frontend.limits import MAX_LAG
from numpyro_vkf.frontend.parsing import ParsedModel
from numpyro_vkf.frontend.tracing import TracedModel
from numpyro_vkf.outputs import AHEAD
from numpyro_vkf.runtime.compiling import jit_once
from numpyro_vkf.ssm import StateSpaceModel

Continued = tuple[StateSpaceModel, Any]  # a model with a future, and the encoder's features


def _variations(arguments: Arguments, position: int, where: Any, read: Callable[[Arguments], Any]) -> Iterator[Any]:
    """`read` of the arguments with one array changed, for each change that the model accepts."""
    for change in (partial(distant, sign=1), partial(distant, sign=-1), nearby):
        with suppress(*MODEL_COMPLAINTS), np.errstate(all="ignore"):
            yield jax.device_get(read(arguments.change({position: partial(vary, change=change, where=where)})))


def _differences(new: dict[str, Any], old: dict[str, Any]) -> list[str]:
    is_same = partial(np.allclose, rtol=1e-6, atol=0, equal_nan=True)
    return [name for name in new if not jax.tree.all(jax.tree.map(is_same, new[name], old[name]))]


def count_lead_in(traced: TracedModel, parsed: ParsedModel, inputs: dict[str, Any]) -> int:
    """By how many entries the observations' argument is longer than the path, as in `scan(step, y[0], y[1:])`."""
    arguments, steps = traced.arguments, count_observed_steps(parsed)
    data = partial(observed_values, traced, inputs=inputs)
    longest = steps if parsed.ssm.shape[0] == 1 or parsed.ssm.registers else MAX_LAG  # else the data are ragged
    for position, leaf in enumerate(jax.tree.leaves(arguments)):
        extra = min((size - steps for size in np.shape(leaf) if size >= steps), default=0)
        is_ragged = any(term.family.shape == np.shape(leaf) for term in parsed.ssm.terms.values())
        if 0 < extra <= longest and not is_ragged:
            expected = jax.device_get(data(arguments))
            if any(_differences(found, expected) for found in _variations(arguments, position, True, data)):
                return extra
    return 0


@jit_once
def _outcome(continued: Continued, inputs: dict[str, Any]) -> tuple[dict, dict]:
    """Every site's value, with observed sites holding their data; and all that a forecast rests on."""
    ssm, features = continued
    assert ssm.future is not None
    out = ssm.future.program.run(
        inputs | {AHEAD: ssm.future.ahead}, lambda out: out._replace(corrections={}, densities={})
    )
    data, densities = ssm.program.run(
        inputs, lambda own: ({name: own.values[name] for name in out.drawn}, own.densities)
    )
    basis: dict[str, Any] = {f"site '{name}'": [value] for name, value in (out.unconstrained | out.drawn).items()}
    for name, term in ssm.all_terms.items():
        each = densities[name].weight * log_density(densities[name], term.family.is_latent)
        counts = (densities[name].weight > 0) & (ssm.hmm or ssm).counted.get(name, True)
        basis.setdefault(f"site '{name}'", []).append(jnp.where(counts, each, 0.0))
    if features is not None:
        is_read = observed_cells(ssm, inputs) if ssm.live is None else ssm.live
        basis["the encoder's features"] = jnp.where(is_read[1:, :, None], features, 0.0)
    return out.values | data, basis


def check_placeholders(
    traced: TracedModel,
    whole: Continued,
    continued: Callable[[Arguments], Continued],
    inputs: dict[str, Any],
    horizon: Horizon,
) -> set[str]:
    """Raises if a forecast would rest on the placeholders. Returns the deterministic sites that merely show them."""
    ssm, (values, basis) = whole[0], jax.device_get(_outcome(whole, inputs))
    arguments, observed, metadata = traced.arguments, horizon.observed, traced.metadata
    factors = {f"site '{name}'": site for name, site in metadata.summands.items() if site in metadata.named("observed")}
    touched: set[str] = set()
    for position, leaf in enumerate(jax.tree.leaves(arguments)):
        shape = np.shape(leaf)
        masks = [mask for mask in observed.values() if mask.shape == shape][:1] or [
            (np.arange(-size, 0) >= -horizon.length).reshape(-1, *[1] * (len(shape) - axis - 1))
            for axis, size in enumerate(shape)
            if size == horizon.entries or abs(size - ssm.grid[0]) <= MAX_LAG + 1
        ]
        for mask in masks:
            outcomes = _variations(arguments, position, mask, lambda varied: _outcome(continued(varied), inputs))
            for new_values, new_basis in outcomes:
                moved, leaks = _differences(new_values, values), _differences(new_basis, basis)
                if in_factors := {factors[name] for name in leaks if name in factors}:
                    raise data_in_a_factor(in_factors)
                if not (sites := [name for name in moved if name in observed]):
                    break  # a covariate
                if leaks:
                    raise ModelError(
                        f"The placeholders in the data of site '{sites[0]}' would change the forecast, through "
                        f"{leaks[0]}. {PLACEHOLDER_REMEDY}"
                    )
                touched.update(moved)
    for name in observed.keys() & ssm.all_terms.keys() - touched:
        if observed[name].any():
            raise ModelError(
                f"No argument holds the placeholders of site '{name}', so `forecast` cannot check them. "
                "Pass the observations as an array with a time axis, not in a closure, a list or an object."
            )
    return touched - observed.keys()
