"""Finds which parts of a chain are affine in the path, so that inference can skip what they do not need."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_vkf.chain import Globals
from numpyro_vkf.compiling import jit_once
from numpyro_vkf.grid import Block
from numpyro_vkf.reading.program import affine_outputs
from numpyro_vkf.reading.scrambling import scramble
from numpyro_vkf.reading.traced_chain import TracedChain


def classify(chain: TracedChain, globals_: Globals, roles: Mapping[str, str]) -> tuple[TracedChain, list[str]]:
    """`chain` with its flags set, and some of the per-series sites that must be coefficients, if any must."""
    path = jax.ShapeDtypeStruct(chain.shape, jnp.result_type(float))
    transition, affine, affine_sites = affine_outputs(
        lambda path: (*chain.evaluate(globals_, path)[:2], chain.step_values(globals_, path)), path
    )
    curved = dict.fromkeys(affine, False)
    if not (transition and all(affine.values())):
        # Affine maps can hide from the proof, as a log rate does behind log(exp(x)).
        curved, is_shift = jax.device_get(_measure(chain, globals_))
        # A mean that multiplies a coefficient is a shift again once that coefficient is given.
        per_series = [slots for slots in chain.structure.latents if roles[slots.name] == "series"]
        for flags in is_shift:
            if names := [slots.name for slots in per_series if not flags[slots.cells[2]].all()]:
                return chain, names
    terms = {
        name: dataclasses.replace(term, is_affine=affine[name], is_curved=bool(curved[name]) and not affine[name])
        for name, term in chain.terms.items()
    }
    # The model reads a per-series shift once for all steps, so a filter can follow it only through an affine map.
    sources = chain.program.graph.output_sources.values
    shifts = {slots.name for slots in chain.structure.latents if roles[slots.name] == "series"}
    step_sites = tuple(
        site._replace(is_affine=affine_sites[site.name])
        for site in chain.step_sites
        if affine_sites[site.name] or shifts.isdisjoint(sources[site.name])
    )
    structure = chain.structure._replace(has_affine_transition=transition, step_sites=step_sites)
    return dataclasses.replace(chain, terms=terms, structure=structure), []


@jit_once
def _measure(chain: TracedChain, globals_: Globals) -> tuple[dict[str, Array], Array]:
    """Whether each term's slopes differ between distant paths, and whether each per-series slot is a plain shift.

    The second is (2, slots): with the other such slots held, and with them moving too.
    """
    centre, slots = chain.prior_path(globals_), chain.constants
    moves = jnp.stack([scramble(centre, seed) - 0.5 for seed in (3, 4)]) * jnp.array([0.2, 4.0])[:, None, None, None]
    directions = jnp.concatenate([scramble(centre, 5)[:1, :1] + 0.5, jnp.eye(slots, chain.shape[2])[:, None]])

    is_own = (directions != 0) | (jnp.arange(chain.shape[2]) >= slots)
    near, far = jnp.broadcast_to(centre + moves[:, None], (2, len(directions), *centre.shape))
    paths = jnp.stack([near, jnp.where(is_own[:, None], far, near), far])

    def slope(path: Array, direction: Array) -> tuple[Array, dict[str, Array]]:
        direction = jnp.broadcast_to(direction, path.shape)
        return jax.jvp(lambda path: chain.evaluate(globals_, path)[:2], (path,), (direction,))[1]

    def differ(slopes: Array) -> Array:
        near, far = jnp.split(slopes.reshape(3, len(directions), -1), [1])
        return ~(jnp.abs(far - near) <= 3e-3 * jnp.abs(near).max(-1, keepdims=True)).all(-1)

    following, terms = jax.vmap(jax.vmap(slope), (0, None))(paths, directions)
    is_shift = ~differ(following)[:, 1:]
    for name, term in chain.terms.items():
        if isinstance(term.placement, Block) and term.placement.axes.time is None and term.family.is_latent:
            continue  # the prior of a per-series or initial site, which may be anything
        is_shift &= ~differ(terms[name])[:, 1:]
        if any(term.family.is_residual):  # a scale could then trade against the path that it measures
            moves_a_scale = (terms[name][0, 1:] != 0) & jnp.array(term.family.is_scale)
            is_shift &= ~moves_a_scale.any(range(1, moves_a_scale.ndim))
    # A term with no slope at either path is clipped there, and curved somewhere else.
    return {name: differ(slopes)[1, 0] | (slopes[:, 0] == 0).all() for name, slopes in terms.items()}, is_shift
