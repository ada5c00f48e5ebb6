"""The filter of a model with no continuous path: the forward algorithm, mixed over fixed draws of the globals.

Its state has the same parts as the Gaussian-sum filter's. `pair` holds the log probability of each combination of the
last regimes, and `memory` the model's carries for each of those.
"""

import math
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_vkf.approximation.continuity import find_jumps
from numpyro_vkf.errors import ModelError
from numpyro_vkf.grid import Block
from numpyro_vkf.hmm import HiddenMarkovModel
from numpyro_vkf.online.gaussian_sum import Predictions, initial_components
from numpyro_vkf.online.mixture import Mixture
from numpyro_vkf.online.results import Extent, Filtered, FilterState, next_state
from numpyro_vkf.online.validation import FilterInfo
from numpyro_vkf.runtime.compiling import jit_for
from numpyro_vkf.runtime.loops import map_in_chunks
from numpyro_vkf.solvers import IMPOSSIBLE, forward, next_states
from numpyro_vkf.ssm import StateSpaceModel
from numpyro_vkf.variational.family import Variational, global_directions


def _carries(ssm: StateSpaceModel, hmm: HiddenMarkovModel, memory: Array) -> dict[str, Array]:
    """From (M, numbers)."""
    types = {carry.name: carry.history for carry in ssm.program.reach.carries if carry.name in hmm.carries}
    ends = np.cumsum([0, *(math.prod(like.shape[1:]) for like in types.values())])
    if ends[-1] != memory.shape[1]:
        raise ModelError("`now` holds other carries than the model has here. Call `filter` again, on more steps.")
    parts = zip(types.items(), jnp.split(memory, ends[1:-1], 1))
    return {name: part.reshape(len(memory), *like.shape[1:]).astype(like.dtype) for (name, like), part in parts}


def _time_first(x: Array, block: Block) -> Array:
    """For an array with one axis before the site's."""
    return jnp.moveaxis(x, 1 + cast(int, block.axes.time), 1)


def _filter_given_globals(q: Variational, vector: Array, before: Predictions | None) -> tuple:
    """Each regime's probabilities, each other site's `Mixture`, the log predictive, and where the filter stopped."""
    ssm, hmm = q.ssm, cast(HiddenMarkovModel, q.ssm.hmm)
    blocks, options = {name: block for name, block, _ in ssm.step_sites}, {x.name: x.values for x in hmm.sites}
    carries = before and _carries(ssm, hmm, before.memory)
    enumerated = hmm.enumerate(ssm.program, q.named(vector), tuple(blocks), carries)
    potentials = hmm.log_potentials(enumerated)
    if before is None:
        log_windows, log_predictive = forward(potentials)
    else:
        found = forward(potentials[1:], before.pair[0])
        log_windows, log_predictive = (jnp.concatenate([jnp.zeros_like(x[:1]), x]) for x in found)

    probabilities, mixtures, by_pattern = {}, {}, hmm.by_pattern(jnp.exp(log_windows))
    for name, block in blocks.items():
        values, weights = (_time_first(x, block) for x in (enumerated.values[name], jax.vmap(block.gather)(by_pattern)))
        if name in options:
            probabilities[name] = jnp.sum(weights[..., None] * (values[..., None] == np.array(options[name])), 0)
        else:
            mixtures[name] = Mixture(values, None, len(weights) * weights)

    last, nothing = next_states(log_windows[-1])[None], jnp.zeros((1, hmm.grid[1], 0))
    handed_on = hmm.last_carries(enumerated)
    memory = [jnp.zeros((last.shape[-1], 0)), *(handed_on[x].reshape(last.shape[-1], -1) for x in hmm.carries)]
    return probabilities, mixtures, log_predictive, Predictions(last, nothing, nothing[..., None], jnp.hstack(memory))


def _of_regimes(probabilities: Array, values: range, levels: tuple[float, ...]) -> tuple[Array, Array, dict]:
    """The mean, the sd and the quantiles."""
    numbers = np.array(values, probabilities.dtype)
    mean = jnp.sum(probabilities * numbers, -1)
    sd = jnp.sqrt(jnp.sum(probabilities * (numbers - mean[..., None]) ** 2, -1))
    below = jnp.cumsum(probabilities, -1)[..., :-1]
    return mean, sd, {level: numbers[0] + jnp.sum(below < level, -1) for level in levels}


@jit_for(2000, static_argnums=[2])
def regime_filter(q: Variational, state: FilterState | None, extent: Extent) -> tuple[Filtered, FilterInfo]:
    """Filter from the model's own start, or on from `state`."""
    ssm, hmm = q.ssm, cast(HiddenMarkovModel, q.ssm.hmm)
    components, before = (initial_components(q), None) if state is None else jax.tree.map(jnp.asarray, state[:2])
    inputs = jax.tree.map(lambda x: x.astype(float), (components.globals_, before))
    each = map_in_chunks(lambda x: _filter_given_globals(q, *x), inputs, q.chunk(len(inputs[0])))
    probabilities, mixtures, log_predictive, predictions = each

    probabilities = {name: x.mean(0) for name, x in probabilities.items()}
    summaries: dict[str, Any] = {
        x.name: _of_regimes(probabilities[x.name], x.values, extent.levels)
        for x in hmm.sites
        if x.name in probabilities
    }
    for name, mixture in jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), mixtures).items():
        summaries[name] = mixture.mean, mixture.sd, mixture.quantiles(extent.levels)
    mean, sd, quantiles = ({name: parts[i] for name, parts in summaries.items()} for i in range(3))
    log_predictive = extent.mixed_log_predictive(log_predictive)
    no_pair = jnp.zeros((*log_predictive.shape, 0))
    after = next_state(q, state, extent, components, predictions)
    filtered = Filtered(mean, sd, quantiles, log_predictive, no_pair, no_pair[..., None], after, probabilities)

    jumps = {}
    if state is not None and ssm.thresholded:  # new steps may reach a threshold that the history did not
        path = jnp.zeros(ssm.shape)
        jumps = find_jumps(q.target(q.centre), path, jnp.zeros((*ssm.shape, ssm.shape[-1])), global_directions(q))
    is_possible = (log_predictive > IMPOSSIBLE / 2).all()
    return filtered, FilterInfo(jnp.zeros(()), {}, jnp.zeros(()), jumps, is_impossible=~is_possible)
