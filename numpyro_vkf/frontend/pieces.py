"""Finds out whether a model can be called on a few steps at a time, and reads it if so.

A piece's arguments are stretched to a longer series and varied. The model can be read in pieces if each half of that
series, alone, gives the densities that it has in the whole.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_vkf.errors import ModelError
from numpyro_vkf.frontend.arguments import (
    MODEL_COMPLAINTS,
    ArgumentAxes,
    Arguments,
    Features,
    distant,
    guess_axes,
    nearby,
    vary,
)
from numpyro_vkf.frontend.parser import DataSet, Parser
from numpyro_vkf.frontend.parsing import Hints, ParsedModel
from numpyro_vkf.frontend.perturbation import pseudorandom
from numpyro_vkf.frontend.tracing import TracedModel
from numpyro_vkf.grid import Block
from numpyro_vkf.runtime.compiling import jit_once
from numpyro_vkf.ssm import Globals, StateSpaceModel

# Half lengths, all prime so that no season repeats in them. A short series shows a mean over time, and a long one a
# slow trend or a late break.
_SHORT, _LONG = 11, (10_007, 1009, 101)
_LONG_NUMBERS = 2**21


_OR_REFILTER = "Or call `filter` on the whole series each time."


def _count_steps(traced: TracedModel) -> int:
    return max((carry.shape[0] for carry in traced.time_carries()), default=0)


class Pieces:
    """A model that was found to be readable in pieces like `piece`. Raises if it is not."""

    def __init__(self, piece: Arguments, parser: Parser, hints: Hints) -> None:
        self._piece, self._trace = piece, parser.trace
        try:
            self._traced = parser.trace(piece)
            self.steps = _count_steps(self._traced)
        except MODEL_COMPLAINTS as error:
            raise ModelError(
                f"`update` calls the model on the new steps alone, which failed ({type(error).__name__}: {error}). "
                f"Keep the time axis, as in `y[t : t + 1]`. {_OR_REFILTER}"
            ) from error
        self._axes = next(filter(self._stretches, guess_axes(piece, self.steps)), {})
        if not self._axes:
            raise ModelError(
                f"`update` calls the model on the new steps alone. It made {self.steps} steps of them, and that number "
                "does not follow the length of its arguments. Pass arrays, not lists, with the axes that `filter` was "
                "given and one entry per new step, as in `y[t : t + 1]`. The model must take its length from them, "
                f"with every step in the path. {_OR_REFILTER}"
            )
        self.made_up = parser.structure(parser.trace(self._made_up(2 * _SHORT, nearby)), hints)
        _require_even_steps(self.made_up.parsed)

    def _stretches(self, axes: ArgumentAxes) -> bool:
        """Whether these axes lengthen the path, and no site along more than one axis."""
        try:
            traced = self._trace(self._piece.at(axes, np.arange(2 * _SHORT) % self.steps))
            shapes = [jax.tree.leaves(t.program.shapes.densities) for t in (traced, self._traced)]
            is_one_axis = all(np.not_equal(new.shape, old.shape).sum() <= 1 for new, old in zip(*shapes))
            return is_one_axis and _count_steps(traced) == 2 * _SHORT
        except MODEL_COMPLAINTS:
            return False

    def _made_up(self, length: int, change: Callable) -> Arguments:
        stretched = self._piece.at(self._axes, np.arange(length) % self.steps)
        return stretched.change(dict.fromkeys(self._axes, partial(vary, change=change)))

    def read(self, piece: Arguments) -> DataSet:
        traced = self._trace(piece)
        return DataSet(traced, self.made_up.parsed.like(traced), None)

    def require_same_densities(self, globals_: Globals, pair: Array, features: Features) -> None:
        """`globals_` and `pair` (series, d) are typical values."""
        find_change = partial(self._find_change, globals_, pair, features)
        changed = find_change(self.made_up.traced.arguments, _SHORT)
        width = math.prod(pair.shape) + sum(map(np.size, jax.tree.leaves(self._piece))) // self.steps
        if not changed and (half := next((half for half in _LONG if half * width < _LONG_NUMBERS), 0)):
            # Data that stay near the real ones leave small residuals, in which a small effect of time shows.
            changed = find_change(self._made_up(2 * half, partial(nearby, share=0.0)), half)
        for sign in (1, -1):
            with suppress(*MODEL_COMPLAINTS), np.errstate(all="ignore"):
                changed = changed or find_change(self._made_up(2 * _SHORT, partial(distant, sign=sign)), _SHORT)
        if changed:
            raise ModelError(
                f"`update` calls the model on the new steps alone, and that changes {changed}. The model may build "
                "time from `arange(len(y))` or a counter, take a statistic such as `y.mean()`, or carry earlier data. "
                f"Compute such values outside the model, and pass them as arguments with one entry per step. "
                f"{_OR_REFILTER}"
            )

    def _find_change(self, globals_: Globals, pair: Array, features: Features, whole: Arguments, half: int) -> str:
        """Something that differs between `whole` and one of its halves alone."""

        def by_time(arguments: Arguments, globals_: Globals, path: Any) -> dict[str, np.ndarray]:
            ssm = self.read(arguments).ssm
            return jax.device_get(_by_time(ssm, globals_, path, features(ssm, arguments)))

        path = _near(pair, jnp.zeros(2 * half + 1), np.arange(pair.shape[1]) >= self.made_up.ssm.num_linear_params)
        # A small difference of large numbers has more rounding error than its own size suggests.
        expected, jittered = by_time(whole, globals_, path), by_time(whole, *_jitter((globals_, path)))
        for start in (0, half):
            times = np.append(0, np.arange(start, start + half) + 1)
            found = by_time(whole.at(self._axes, times[1:] - 1), globals_, np.asarray(path)[times])
            skip = int(start > 0)  # a later piece takes its time 0 from the filter
            for name, values in found.items():
                if not _agree(values[skip:], expected[name][times[skip:]], jittered[name][times[skip:]]):
                    return name
        return ""


def _agree(found: np.ndarray, expected: np.ndarray, jittered: np.ndarray) -> bool:
    with np.errstate(invalid="ignore"):
        slack = 2e-6 * np.abs(expected) + np.abs(jittered - expected)
    return np.allclose(found, expected, 1e-5, slack[np.isfinite(slack)].max(initial=0), equal_nan=True)


@jit_once
def _jitter(tree: Any) -> Any:
    return jax.tree.map(lambda x, random: x * (1 + 4e-6 * (random - 0.5)), tree, pseudorandom(tree))


@jit_once
def _near(pair: Array, times: Array, may_move: np.ndarray) -> Array:
    path = jnp.broadcast_to(pair, (len(times), *pair.shape))
    return path + may_move * 0.01 * (1 + jnp.abs(path)) * pseudorandom(path)


@jit_once
def _by_time(ssm: StateSpaceModel, globals_: Globals, path: Array, features: Array | None) -> dict[str, Array]:
    """All that a filter takes from the model, each with time on axis 0, by its description."""
    at, values = ssm.evaluate(globals_, path), ssm.step_values(globals_, path)
    results = {}
    for name, term in ssm.terms.items():
        block = cast(Block, term.placement)
        log_density = term.family.log_density(at.densities[name], at.predictors[name])
        results[f"site '{name}'"] = block.pad(block.pack(at.predictors[name]))
        results[f"the density of site '{name}'"] = block.pad(block.pack(log_density))
    results |= {f"the value of site '{name}'": b.pad(b.pack(values[name])) for name, b, _ in ssm.step_sites}
    results["the per-series sites' density"] = ssm.series_log_density(globals_)
    results["the state"] = at.next_state
    if features is not None:
        results["the encoder's features"] = jnp.pad(features, ((1, 0), (0, 0), (0, 0)))
    return results


def _require_even_steps(parsed: ParsedModel) -> None:
    ssm, steps = parsed.ssm, slice(1, parsed.ssm.shape[0])
    placements = {name: term.placement for name, term in ssm.terms.items()}
    placements |= {part.name: part.block for part in ssm.latents + ssm.carries}
    for name, place in placements.items():
        if not isinstance(place, Block) or place.steps not in (steps, slice(0, 1)) or steps.stop != 2 * _SHORT + 1:
            what = f"site '{name}'" if name in parsed.metadata.sites else "a recursion"
            raise ModelError(
                f"`update` calls the model on the new steps alone, but {what} does not have one entry for each of "
                "them: it is ragged, lags the other sites, or treats the first step apart. Write one `scan` over all "
                f"steps, with the start sampled before it, and pad and mask ragged data. {_OR_REFILTER}"
            )
