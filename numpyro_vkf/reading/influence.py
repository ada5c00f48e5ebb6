"""Finds out which elements of a model's arrays affect which, by pushing labels through its derivatives."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_vkf.compiling import jit_once
from numpyro_vkf.reading.coordinates import Coordinates
from numpyro_vkf.reading.program import Program
from numpyro_vkf.reading.scrambling import scramble
from numpyro_vkf.reading.survey import Outputs

NONE, TIED = -1, -2  # an element reached by no label, and by more than one


class Reach(NamedTuple):
    """One array for each output of the cut model, by carry or site name."""

    first: dict[str, Any]
    following: dict[str, Any]
    terms: dict[str, Any]
    deterministic: dict[str, Any]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Probe:
    """A model with its recursions cut, at a point to differentiate it."""

    program: Program
    fixed: dict[str, Any]  # inputs that take no labels
    latents: dict[str, Array]
    previous: dict[str, Array]
    families: tuple[tuple[str, Coordinates], ...] = field(metadata={"static": True})
    deterministic: tuple[str, ...] = field(metadata={"static": True})

    @property
    def point(self) -> dict[str, Array]:
        return self.latents | self.previous

    def outputs(self, point: dict[str, Array]) -> Reach:
        def select(outputs: Outputs) -> tuple[dict, dict]:
            densities = {name: outputs.densities[name] for name, _ in self.families}
            return densities, {name: outputs.values[name] for name in self.deterministic}

        previous = {name: point[name] for name in self.previous}
        (densities, values), cut = self.program.run_cut(self.fixed | point, previous, select)
        terms = {name: jnp.concatenate(family.raw(densities[name]), -1) for name, family in self.families}
        return Reach(cut.first, cut.following, terms, values)


def _push(linear: Any, like: Any, labels: Any, bits: Array) -> Any:
    """The label that reaches each output of a linear map, read one binary digit at a time."""
    sizes = scramble(like, 1)

    def digit(index: Array, seen: Any) -> Any:
        def chosen(size: Array, label: Array) -> Array:
            return jnp.where((label >= 0) & ((label >> (index // 2)) % 2 == index % 2), 1 + size, 0)

        def record(masks: Array, change: Array) -> Array:
            bit = (jnp.abs(change) > 0).astype(jnp.int32) << (index // 2).astype(jnp.int32)
            return masks | jnp.stack([jnp.where(index % 2 == value, bit, 0) for value in (0, 1)])

        return jax.tree.map(record, seen, linear(jax.tree.map(chosen, sizes, labels)))

    nothing = jax.tree.map(lambda out: jnp.zeros((2, *out.shape), jnp.int32), jax.eval_shape(linear, sizes))
    seen = lax.fori_loop(0, 2 * bits, digit, nothing)
    return jax.tree.map(lambda m: jnp.where(m[0] & m[1], TIED, jnp.where(m[0] | m[1], m[1], NONE)), seen)


def shifted(probe: Probe, names: tuple[str, ...], shift: float) -> Probe:
    def move(values: dict[str, Array]) -> dict[str, Array]:
        return {name: value + shift if name in names else value for name, value in values.items()}

    return replace(probe, latents=move(probe.latents), previous=move(probe.previous))


@jit_once
def combine(one: Reach, other: Reach) -> Reach:
    """The labels that were seen at either of two points."""
    return jax.tree.map(lambda *labels: _merge(jnp.stack(labels, -1)), one, other)


def _merge(labels: Array) -> Array:
    """One label from all those along the last axis."""
    top = labels.max(-1, keepdims=True)
    return jnp.where(((labels != NONE) & (labels != top)).any(-1) | (labels == TIED).any(-1), TIED, top[..., 0])


@jit_once
def spread(probe: Probe, labels: dict[str, Any], first: dict[str, Any]) -> tuple[Reach, dict[str, Array]]:
    """From labels on the probe's inputs: those of the outputs they reach, and of the inputs that reach those.

    On the way back a labelled carry lends its own labels to its next states, and `first` labels the first states.
    """
    bits = 32 - lax.clz(jnp.max(jnp.stack([label.max() for label in labels.values()]), initial=1))
    outputs, linear = jax.linearize(probe.outputs, probe.point)
    forward = _push(linear, probe.point, labels, bits)
    forward = forward._replace(terms={name: _merge(label) for name, label in forward.terms.items()})
    known = Reach(
        first,
        {name: jnp.where(labels[name] >= 0, labels[name], label) for name, label in forward.following.items()},
        {name: label[..., None] for name, label in forward.terms.items()},
        jax.tree.map(lambda _: jnp.int32(NONE), forward.deterministic),
    )
    transposed = jax.linear_transpose(linear, probe.point)
    return forward, _push(lambda cotangent: transposed(cotangent)[0], outputs, known, bits)
