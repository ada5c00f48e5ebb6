"""Makes sure that a forecast does not rest on the placeholders in its arguments, by changing them."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_vkf.errors import ModelError
from numpyro_vkf.frontend.arguments import MODEL_COMPLAINTS, Arguments, distant, nearby, vary
from numpyro_vkf.frontend.audit import PLACEHOLDER_REMEDY
from numpyro_vkf.frontend.parsing import ParsedModel
from numpyro_vkf.frontend.tracing import MAX_LAG, TracedModel
from numpyro_vkf.program.program import run_compiled
from numpyro_vkf.runtime.compiling import jit_once
from numpyro_vkf.ssm import AHEAD, StateSpaceModel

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

    arguments, observed, steps = traced.arguments, traced.metadata.named("observed"), len(parsed.observed_times)

    def data(varied: Arguments) -> dict[str, Any]:
        program = replace(traced, arguments=varied).retrace(lambda out: {n: out.values[n] for n in observed}, inputs)
        return run_compiled(program, inputs)

    for position, leaf in enumerate(jax.tree.leaves(arguments)):
        extra = min((size - steps for size in np.shape(leaf) if size >= steps), default=0)
        is_ragged = any(term.family.shape == np.shape(leaf) for term in parsed.ssm.terms.values())
        if 0 < extra <= MAX_LAG and not is_ragged:
            expected = jax.device_get(data(arguments))
            if any(_differences(found, expected) for found in _variations(arguments, position, True, data)):
                return extra
    return 0


@jit_once
def _outcome(continued: Continued, inputs: dict[str, Any]) -> tuple[dict, dict]:
    """Every site's value, with observed sites holding their data; and all that a forecast rests on."""
    ssm, features = continued
    assert ssm.future is not None
    live, ahead, program = ssm.future
    out = program.run(inputs | {AHEAD: ahead}, lambda out: out._replace(corrections={}))
    basis: dict[str, Any] = {f"site '{name}'": [value] for name, value in (out.unconstrained | out.drawn).items()}
    for name, term in ssm.terms.items():
        predictors = term.family.predictors(out.densities[name])
        log_density = term.family.log_density(out.densities[name], predictors)
        basis.setdefault(f"site '{name}'", []).append(jnp.where(term.placement.gather(live), log_density, 0.0))
    if features is not None:
        basis["the encoder's features"] = jnp.where(live[1:, :, None], features, 0.0)
    return out.values, basis


def check_placeholders(
    arguments: Arguments,
    whole: Continued,
    continued: Callable[[Arguments], Continued],
    inputs: dict[str, Any],
    horizon: int,
) -> set[str]:
    """Raises if a forecast would rest on the placeholders. Returns the deterministic sites that merely show them."""
    ssm, (values, basis) = whole[0], jax.device_get(_outcome(whole, inputs))
    assert ssm.future is not None
    observed: dict[str, Any] = {name: ssm.future.ahead[name] for name in ssm.future.program.graph.outputs.drawn}
    touched: set[str] = set()
    for position, leaf in enumerate(jax.tree.leaves(arguments)):
        shape = np.shape(leaf)
        masks = [mask for mask in observed.values() if mask.shape == shape][:1] or [
            (np.arange(-size, 0) >= -horizon).reshape(-1, *[1] * (len(shape) - axis - 1))
            for axis, size in enumerate(shape)
            if abs(size - ssm.shape[0]) <= MAX_LAG + 1
        ]
        for mask in masks:
            outcomes = _variations(arguments, position, mask, lambda varied: _outcome(continued(varied), inputs))
            for new_values, new_basis in outcomes:
                moved, leaks = _differences(new_values, values), _differences(new_basis, basis)
                if not (sites := [name for name in moved if name in observed]):
                    break  # a covariate
                if leaks:
                    raise ModelError(
                        f"The placeholders in the data of site '{sites[0]}' would change the forecast, through "
                        f"{leaks[0]}. {PLACEHOLDER_REMEDY}"
                    )
                touched.update(moved)
    for name in observed.keys() & ssm.terms.keys() - touched:
        if observed[name].any():
            raise ModelError(
                f"No argument holds the placeholders of site '{name}', so `forecast` cannot check them. "
                "Pass the observations as an array with a time axis, not in a closure, a list or an object."
            )
    return touched - observed.keys()
