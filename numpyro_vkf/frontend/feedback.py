"""Forecasts a model that reads its earlier observations straight from an argument, as `y[:-1]` does.

The model is run again and again with the same random numbers, each time with its last draws written into that
argument. Every run settles one more step.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numpyro_vkf.frontend.arguments import MODEL_COMPLAINTS, Arguments
from numpyro_vkf.frontend.horizon import Horizon
from numpyro_vkf.frontend.sites import run_model
from numpyro_vkf.frontend.tracing import TracedModel
from numpyro_vkf.outputs import Outputs
from numpyro_vkf.program.program import run_compiled


class Holder(NamedTuple):
    """The argument whose entries are a site's data."""

    position: int  # among the arguments' leaves
    entries: np.ndarray  # flat indices, in the site's shape


def observed_values(traced: TracedModel, arguments: Arguments, inputs: dict[str, Any]) -> dict[str, np.ndarray]:
    """The data of each observed site, with other `arguments`."""
    names = traced.metadata.named("observed")
    program = replace(traced, arguments=arguments).retrace(lambda out: {n: out.values[n] for n in names}, inputs)
    return jax.device_get(run_compiled(program, inputs))


def find_holders(traced: TracedModel, horizon: Horizon, inputs: dict[str, Any]) -> dict[str, Holder]:
    """By site. An argument is filled with its own indices, to see where they end up."""
    data, holders = observed_values(traced, traced.arguments, inputs), {}
    for position, leaf in enumerate(jax.tree.leaves(traced.arguments)):
        if not isinstance(leaf, np.ndarray | jax.Array) or horizon.entries not in leaf.shape:
            continue
        with suppress(*MODEL_COMPLAINTS), np.errstate(all="ignore"):
            numbered = traced.arguments.change({position: lambda x: jnp.arange(x.size, dtype=x.dtype).reshape(x.shape)})
            found = observed_values(traced, numbered, inputs)
            for name in horizon.observed:
                entries = np.nan_to_num(found[name]).astype(int).clip(0, leaf.size - 1)
                is_copy = np.allclose(np.ravel(leaf)[entries], data[name], rtol=1e-6, atol=0, equal_nan=True)
                if is_copy and np.array_equal(entries, found[name]) and len(np.unique(entries)) == entries.size:
                    holders[name] = Holder(position, entries)
    return holders


def _written(arguments: Arguments, holders: Mapping[str, Holder], horizon: Horizon, values: Mapping) -> Arguments:
    """With the later entries of each site's argument taken from `values`, which have the sites' shapes."""
    for name, (position, entries) in holders.items():

        def write(leaf: Any, mask: np.ndarray = horizon.observed[name], name: str = name, at: Any = entries) -> Any:
            leaf = jnp.asarray(leaf)
            return leaf.ravel().at[at[mask]].set(values[name][mask].astype(leaf.dtype)).reshape(leaf.shape)

        arguments = arguments.change({position: write})
    return arguments


def with_plausible_placeholders(arguments: Arguments, holders: Mapping[str, Holder], horizon: Horizon) -> Arguments:
    """Each is a real observation, so that the model accepts it as an earlier one."""
    leaves, values = jax.tree.leaves(arguments), {}
    for name, (position, entries) in holders.items():
        earlier = np.ravel(leaves[position])[entries[~horizon.observed[name]]]
        values[name] = np.full(entries.shape, np.nanmax(earlier))
    return _written(arguments, holders, horizon, values)


def fed_back(traced: TracedModel, holders: Mapping[str, Holder], horizon: Horizon) -> Callable[[dict], Outputs]:
    """A run of the model that goes on from its own draws."""

    def run(given: dict[str, Any]) -> Outputs:
        def on(drawn: Mapping[str, Any]) -> Outputs:
            arguments = _written(traced.arguments, holders, horizon, drawn)
            return run_model(arguments.bind(traced.function), given, traced.metadata)

        def again(_: Any, drawn: dict[str, Any]) -> dict[str, Any]:
            return {name: x.astype(drawn[name].dtype) for name, x in on(drawn).drawn.items() if name in drawn}

        leaves = jax.tree.leaves(traced.arguments)
        first = {name: jnp.ravel(leaves[position])[entries] for name, (position, entries) in holders.items()}
        return on(lax.fori_loop(0, horizon.length * len(holders), again, first))

    return run
