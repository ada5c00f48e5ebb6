"""Finds out whether a model can be called on some of its series at a time."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from numpyro_vkf.frontend.arguments import ArgumentAxes, Arguments
from numpyro_vkf.frontend.perturbation import nudged
from numpyro_vkf.frontend.tracing import TracedModel
from numpyro_vkf.outputs import KEY
from numpyro_vkf.program.program import Program
from numpyro_vkf.program.sources import joined
from numpyro_vkf.runtime.compiling import jit_once

_TRIAL_SERIES = 1009


def changed_axes(whole: Any, part: Any) -> Any:
    """For each array, the one axis along which its size differs, or None. Raises if there are several."""

    def changed(one: Any, other: Any) -> int | None:
        axes = np.flatnonzero(np.not_equal(one.shape, other.shape))
        return axes.item() if len(axes) else None

    return jax.tree.map(changed, whole, part)


@jit_once
def typical_inputs(initial: Program) -> dict[str, Any]:
    """For a model's program, a little off the priors' centres."""
    return nudged(initial.run({}), 0.05)


@jit_once
def by_site(program: Program, inputs: dict[str, Array]) -> dict[str, tuple[list, list]]:
    """The arrays of each site's value, and of its density."""
    out = program.run(inputs | {KEY: np.zeros(2, np.uint32)})
    return {name: (jax.tree.leaves(x), jax.tree.leaves(out.densities.get(name))) for name, x in out.values.items()}


def _is_close(found: np.ndarray, expected: np.ndarray) -> bool:
    largest = np.abs(1.0 * expected[np.isfinite(expected)]).max(initial=0)
    return found.shape == expected.shape and np.allclose(found, expected, rtol=0, atol=1e-5 * largest, equal_nan=True)


def is_separable(
    trace: Callable[[Arguments], TracedModel], arguments: Arguments, axes: ArgumentAxes, total: int
) -> bool:
    """Whether some of the series have the same sites and densities alone as among others.

    They do not if the model takes a statistic across series, or tells them apart by position.
    """
    half = min(_TRIAL_SERIES, total // 2)
    chosen = np.linspace(0, total - 1, 2 * half).astype(int)
    many = trace(arguments.at(axes, chosen))
    inputs = jax.device_get(typical_inputs(many.initial))
    expected = jax.device_get(by_site(many.program, inputs))
    # A maximum lies in one half only, and a level of a factor is missing from a pair.
    for index in (np.arange(half), half + np.arange(half), np.array([0, half])):

        def part(tree: Any, like: Any, index: np.ndarray = index) -> Any:
            changed = changed_axes(tree, like)
            return jax.tree.map(lambda x, axis: x if axis is None else x.take(index, axis), tree, changed)

        few = trace(arguments.at(axes, chosen[index]))
        found = jax.device_get(by_site(few.program, part(inputs, few.initial.shapes)))
        own = {name for name in found if jax.tree.leaves(changed_axes(expected[name][0], found[name][0]))}
        for name, site in many.metadata.sites.items():
            sources = joined(many.program.sources.values[name])
            if name not in own and sources & (own | {KEY}):  # it sums over series, or each chunk would draw it afresh
                return False
            if KEY in sources:  # a random site cannot be compared, so it must be a plain draw
                if site.kind == "deterministic" and f"{name}_unobserved" not in found:
                    return False
                continue
            values, densities = jax.tree.map(_is_close, found[name], part(expected[name], found[name]))
            is_global = name not in own and site.kind == "latent"  # whose prior plays no part after training
            if not all(values) or not (is_global or all(densities)):
                return False
    return True
