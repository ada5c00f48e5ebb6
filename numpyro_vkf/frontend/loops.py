"""The sites that a Python loop makes. They are known by their names, which differ only in their numbers."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

from numpyro_vkf.densities import Density, Summand
from numpyro_vkf.families import describe, event_ranks
from numpyro_vkf.frontend.metadata import SiteMetadata
from numpyro_vkf.outputs import Outputs
from numpyro_vkf.program.program import Program, trace

_FEWEST = 6  # sites that count as a loop


def numbered(names: Iterable[str]) -> dict[str, list[str]]:
    """The names that loops have made, by the pattern that they share."""
    groups = defaultdict(list)
    for name in names:
        groups[re.sub(r"\d+", "#", name)].append(name)
    return {pattern: members for pattern, members in groups.items() if len(members) >= _FEWEST}


def _stacked(densities: list[Density], ranks: list[int]) -> Density:
    """With each leaf at the rank that `ranks` gives it, so that the new axis is the first of every one."""
    each, tree = zip(*(jax.tree.leaves(x) for x in densities)), jax.tree.structure(densities[0])
    leaves = [jnp.stack(parts) for parts in each]
    return jax.tree.unflatten(tree, [jnp.expand_dims(x, range(1, 2 + n - x.ndim)) for x, n in zip(leaves, ranks)])


def with_stacks(program: Program, inputs: Mapping[str, Any], metadata: SiteMetadata) -> Program:
    """`program`, with each loop's densities also stacked into one, so that inference compiles its work once for all."""
    shapes, ranks = program.shapes.densities, {}
    for pattern, names in numbered(metadata.terms(shapes)).items():
        alike = defaultdict(list)
        for name in (name for name in names if not isinstance(shapes[name].fn, Summand | dist.Unit)):
            arrays, tree = jax.tree.flatten(shapes[name])
            alike[tree, tuple((x.shape, x.dtype) for x in arrays), metadata.is_prior(name)].append(name)
        for index, ((_, leaves, is_latent), members) in enumerate(x for x in alike.items() if len(x[1]) > 1):
            name, like = pattern + f" ({index + 1})" * (index > 0), shapes[members[0]]
            batch_rank = len(describe(like, [False] * len(leaves), is_latent).shape)
            metadata.stacks[name], ranks[name] = tuple(members), [batch_rank + n for n in event_ranks(like, is_latent)]

    def run(given: dict[str, Any]) -> Outputs:
        out = program.run(given)
        for name, members in metadata.stacks.items():
            out.densities[name] = _stacked([out.densities[member] for member in members], ranks[name])
        return out

    return trace(run, dict(inputs)) if ranks else program
