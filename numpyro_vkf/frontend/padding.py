"""Pads one series to one of a few lengths, so that draws for many lengths share their compiled code.

The padding is masked. It is used only where the model gives its own steps the same values and densities with it as
without, and so not for one that takes `y.mean()` or `t / len(y)`.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import numpy as np

from numpyro_vkf.frontend.arguments import MODEL_COMPLAINTS, Arguments, guess_axes, nearby, vary
from numpyro_vkf.frontend.limits import MAX_LAG
from numpyro_vkf.frontend.parser import DataSet
from numpyro_vkf.frontend.separability import by_site, typical_inputs
from numpyro_vkf.frontend.tracing import TracedModel
from numpyro_vkf.grid import Block
from numpyro_vkf.program.program import Program
from numpyro_vkf.ssm import StateSpaceModel

_SHORTEST, _FEWEST_STEPS = 64, 4
_WIDEST = 16  # numbers in a pair. With more, the padding's steps would take longer than compiling does.
_FURTHER = 7  # steps more, with other numbers in all the padding, to see whether it matters


def bucket(length: int) -> int:
    """The next of 64, 96, 128, 192, 256, 384, ..."""
    step = 2 ** max(length.bit_length() - 2, 0)
    return max(_SHORTEST, -(-length // step) * step)


def _corner(like: Any) -> Any:
    return ..., *map(slice, like.shape)


def unpadded(array: Any, like: Any) -> np.ndarray:
    """Its first entries along each of its last axes, as many as `like` has. On the host that compiles nothing."""
    return np.asarray(array)[_corner(like)]


def _may_be_padded(ssm: StateSpaceModel) -> bool:
    """Whether it is one narrow series, in which all that has steps has one entry for each up to the last."""
    places = [*(x.placement for x in ssm.terms.values()), *(x.block for x in ssm.latents + ssm.carries)]
    places += [block for _, block in ssm.series_sites]

    def is_even(place: Any) -> bool:
        return isinstance(place, Block) and place.axes.stride == 1 and place.steps.stop in (1, ssm.shape[0])

    steps, series, size = ssm.shape
    is_plain = not (ssm.registers or ssm.future or ssm.has_priors_as_densities) and all(map(is_even, places))
    return is_plain and steps > _FEWEST_STEPS and series == 1 and size <= _WIDEST


def _is_same_code(short: Program, long: Program, extra: int) -> bool:
    """Whether they differ only by `extra` in sizes and indices, and by the ends of their arrays.

    That shows all that the model does with its length in Python or NumPy.
    """

    def is_extended(one: Any, other: Any) -> bool:
        return np.shape(one) == np.shape(other) and bool(np.isin(np.subtract(other, one), (0, extra)).all())

    def is_same_literal(one: np.ndarray, other: np.ndarray) -> bool:
        return np.array_equal(one, other, equal_nan=True) or (one.dtype.kind == "i" and is_extended(one, other))

    first, second = short.graph, long.graph
    operations = [[(x.name, x.inputs) for x in graph.body.all_equations()] for graph in (first, second)]
    return (
        operations[0] == operations[1]
        and (first.arrays, list(first.literals)) == (second.arrays, list(second.literals))
        and all(is_extended(one.shape, other.shape) for one, other in zip(first.types, second.types))
        and all(map(is_same_literal, first.literals.values(), second.literals.values()))
        and np.array_equal(short.scalars, long.scalars)
        and all(np.array_equal(x, unpadded(y, x), equal_nan=True) for x, y in zip(short.arrays, long.arrays))
    )


def _ignores_padding(own: TracedModel, padded: TracedModel, further: TracedModel) -> bool:
    """Whether the sites' own entries stay the same with other data and latent values after them, and more of them."""
    inputs = jax.device_get(typical_inputs(further.initial))

    def with_other_padding(name: str) -> Any:
        moved = np.array(unpadded(inputs[name], padded.initial.shapes[name]) + 0.25)
        moved[_corner(own.initial.shapes[name])] = unpadded(inputs[name], own.initial.shapes[name])
        return moved

    found = (
        by_site(padded.program, {name: with_other_padding(name) for name in inputs}),
        by_site(further.program, inputs),
    )
    shapes = own.program.shapes
    likes = {
        name: (jax.tree.leaves(x), jax.tree.leaves(shapes.densities.get(name))) for name, x in shapes.values.items()
    }
    one, other = (jax.tree.map(unpadded, each, likes) for each in found)
    return jax.tree.all(jax.tree.map(partial(np.allclose, rtol=2e-6, atol=0, equal_nan=True), one, other))


def padded_to_a_bucket(
    data: DataSet, trace: Callable[[Arguments], TracedModel], parse: Callable[[TracedModel], DataSet]
) -> DataSet | None:
    """None if the data, which need not have been checked, have a bucket's length or cannot be padded."""
    own, steps = data.traced, data.ssm.shape[0]
    if not _may_be_padded(data.ssm) or own.metadata.predicted or own.metadata.subsampled:
        return None
    sizes = {size for leaf in jax.tree.leaves(own.arguments) for size in np.shape(leaf)}
    length = max((size for size in sizes if steps - 1 <= size <= steps - 1 + MAX_LAG), default=0)
    if not length or not (extra := bucket(length) - length):
        return None

    def extended(axes: dict[int, int], count: int) -> Arguments:
        return own.arguments.at(axes, np.arange(length + count).clip(max=length - 1))

    def vary_padding(leaf: Any, axis: int) -> Any:
        is_padding = np.arange(length + extra + _FURTHER) >= length
        return vary(leaf, nearby, is_padding.reshape(-1, *[1] * (np.ndim(leaf) - axis - 1)))

    for axes, _ in zip(guess_axes(own.arguments, length), range(2)):
        with suppress(*MODEL_COMPLAINTS), np.errstate(all="ignore"):
            longer = trace(extended(axes, extra))
            if not _is_same_code(own.program, longer.program, extra):
                continue
            varied: dict = {position: partial(vary_padding, axis=axis) for position, axis in axes.items()}
            if not _ignores_padding(own, longer, trace(extended(axes, extra + _FURTHER).change(varied))):
                continue
            whole = parse(longer)
            if _may_be_padded(whole.ssm) and whole.ssm.shape == (steps + extra, *data.ssm.shape[1:]):
                ssm = whole.ssm.only_at(np.arange(steps + extra)[:, None] < steps)
                return DataSet(longer, whole.parsed._replace(ssm=ssm), (whole.key, steps))
    return None
