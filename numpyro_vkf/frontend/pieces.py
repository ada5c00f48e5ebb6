"""Finds out whether a model can be called on a few steps at a time, and reads it if so.

A piece's arguments are stretched to a longer series and varied. The model can be read in pieces if each half of that
series, alone, gives the densities that it has in the whole. A model that reads windows is handed some idle steps before
each piece, in whose place it reads the lags that the filter holds.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_vkf.errors import ModelError, quoted
from numpyro_vkf.frontend.arguments import MODEL_COMPLAINTS, Arguments, Features, distant, nearby
from numpyro_vkf.frontend.pace import Pace, find_paces
from numpyro_vkf.frontend.parser import DataSet, Parser
from numpyro_vkf.frontend.parsing import Hints, ParsedModel
from numpyro_vkf.frontend.perturbation import pseudorandom
from numpyro_vkf.frontend.tracing import TracedModel
from numpyro_vkf.grid import Block
from numpyro_vkf.hmm import HiddenMarkovModel
from numpyro_vkf.lags import period_of
from numpyro_vkf.outputs import Globals
from numpyro_vkf.runtime.compiling import jit_once
from numpyro_vkf.solvers import IMPOSSIBLE
from numpyro_vkf.ssm import StateSpaceModel

# Half lengths, all prime so that no season repeats in them. A short series shows a mean over time, and a long one a
# slow trend or a late break. The short one must still be longer than any window that a state can hold.
_SHORT, _LONG = (11, 37, 131), (10_007, 1009, 101)
_LONG_NUMBERS = 2**21
_FEWEST_IDLE_STEPS = 3  # so that a path is still the largest site of a factor

_OR_REFILTER = "Or call `filter` on the whole series each time."


def _carried_steps(traced: TracedModel) -> int:
    return max((carry.shape[0] for carry in traced.time_carries()), default=0)


def _choose_pace(piece: Arguments, parser: Parser, hints: Hints, width: int, length: int) -> tuple[Pace, DataSet]:
    """Also returns the model on made-up arguments of this `length`."""

    def count_steps(traced: TracedModel) -> int:
        return _carried_steps(traced) or parser.structure(traced, hints).ssm.grid[0] - 1

    try:
        steps, failure = _carried_steps(parser.trace(piece)), None
    except MODEL_COMPLAINTS as error:
        steps, failure = 0, error
    chosen = None
    for pace in find_paces(piece, parser.trace, count_steps, steps, length):
        with suppress(*MODEL_COMPLAINTS) if chosen else nullcontext():
            data = parser.structure(parser.trace(pace.made_up(piece, length, nearby)), hints)
            # A kernel that happens to be as long as the piece must not be stretched, and would change the state.
            is_as_wide = data.ssm.filtered_shape[1] == width
            chosen = (pace, data) if is_as_wide or chosen is None else chosen
            if is_as_wide or not (data.ssm.registers or data.ssm.is_dense):
                break
    if chosen is not None:
        pace, data = chosen
        if data.ssm.registers:  # its longest path may have more steps than its longest recursion
            return pace._replace(extra=data.ssm.grid[0] - 1 - length * pace.stride), data
        if data.ssm.hmm or (pace.stride, pace.extra) == (1, 0):
            return pace, data
    raise _no_pace(steps, failure) from failure


class Pieces:
    """A model that was found to be readable in pieces like `piece`. Raises if it is not.

    `width` is how many numbers the filter holds for each series.
    """

    def __init__(self, piece: Arguments, parser: Parser, hints: Hints, width: int) -> None:
        self._piece, self._trace = piece, parser.trace
        self._half = next((half for half in _SHORT if half > width), _SHORT[-1])
        self._pace, self.made_up = _choose_pace(piece, parser, hints, width, 2 * self._half)
        pace, registers = self._pace, self.made_up.ssm.registers
        idle = max(period_of(registers) - 1, _FEWEST_IDLE_STEPS) if registers else 0
        self._padding = max(0, math.ceil((idle - pace.extra) / pace.stride))  # entries before a piece
        self.idle_steps = pace.steps(self._padding)
        _require_even_steps(self.made_up.parsed, pace.steps(2 * self._half), self.idle_steps)

    def _made_up(self, length: int, change: Callable) -> Arguments:
        return self._pace.made_up(self._piece, length, change)

    def _whole(self, arguments: Arguments) -> DataSet:
        traced = self._trace(arguments)
        return DataSet(traced, self.made_up.parsed.like(traced), None)

    def read(self, piece: Arguments, entries: int | None = None) -> DataSet:
        """For steps that continue earlier ones. `entries` is the length of a piece that differs from the first."""
        if not self._padding and not self.idle_steps:
            return self._whole(piece)
        entries = entries or self._pace.entries
        data = self._whole(self._pace.at(piece, entries, np.arange(-self._padding, entries).clip(0)))
        times = np.broadcast_to(np.arange(data.ssm.grid[0])[:, None], data.ssm.grid)
        ssm = data.ssm.only_at((times == 0) | (times > self.idle_steps)) if self.idle_steps else data.ssm
        return DataSet(data.traced, data.parsed._replace(ssm=ssm), None)

    def require_same_densities(self, globals_: Globals, pair: Array, features: Features) -> None:
        """`globals_` and `pair` (series, d) are typical values."""
        find_change, short = partial(self._find_change, globals_, pair, features), self._half
        changed = find_change(self.made_up.traced.arguments, short)
        ssm, numbers = self.made_up.ssm, sum(map(np.size, jax.tree.leaves(self._piece))) // self._pace.entries
        runs = ssm.hmm.num_patterns if ssm.hmm else period_of(ssm.registers)
        width = runs * self._pace.stride * math.prod(pair.shape) + numbers
        if not changed and (half := next((x for x in _LONG if x > short and x * width < _LONG_NUMBERS), 0)):
            # Data that stay near the real ones leave small residuals, in which a small effect of time shows.
            changed = find_change(self._made_up(2 * half, partial(nearby, share=0.0)), half)
        for sign in (1, -1):
            with suppress(*MODEL_COMPLAINTS), np.errstate(all="ignore"):
                changed = changed or find_change(self._made_up(2 * short, partial(distant, sign=sign)), short)
        if changed:
            raise ModelError(
                f"`update` calls the model on the new steps alone, and that changes {changed}. The model may build "
                "time from `arange(len(y))` or a counter, take a statistic such as `y.mean()`, or read earlier data. "
                f"Compute such values outside the model, and pass them as arguments with one entry per step. "
                f"{_OR_REFILTER}"
            )

    def _find_change(self, globals_: Globals, pair: Array, features: Features, whole: Arguments, half: int) -> str:
        """Something that differs between `whole` and one of its halves alone."""

        def by_time(data: DataSet, globals_: Globals, path: Any, carries: Any = None) -> tuple[dict, Any]:
            if data.ssm.hmm is not None:
                return jax.device_get(_regimes_by_time(data.ssm, globals_, carries))
            return jax.device_get(_by_time(data.ssm, globals_, path, features(data.ssm, data.traced.arguments))), None

        data, middle = self._whole(whole), self._pace.steps(half)
        path = _near(pair, jnp.zeros(data.ssm.grid[0]), np.arange(pair.shape[1]) >= data.ssm.num_linear_params)
        # A small difference of large numbers has more rounding error than its own size suggests.
        expected, jittered = by_time(data, globals_, path)[0], by_time(data, *_jitter((globals_, path)))[0]
        first, second = (self._pace.at(whole, 2 * half, start + np.arange(half)) for start in (0, half))
        later = np.append(0, np.arange(middle - self.idle_steps + 1, len(path)).clip(1))
        carries = None
        # A later piece takes its time 0, and its idle steps, from the filter.
        for part, times, skip in (
            (self._whole(first), np.arange(middle + 1), 0),
            (self.read(second, half), later, self.idle_steps + 1),
        ):
            found, carries = by_time(part, globals_, np.asarray(path)[times], carries)
            for name, values in found.items():
                if not _agree(values[skip:], expected[name][times[skip:]], jittered[name][times[skip:]]):
                    return name
        return ""


def _no_pace(steps: int, failure: Exception | None) -> ModelError:
    if failure is not None:
        return ModelError(
            f"`update` calls the model on the new steps alone, which failed ({type(failure).__name__}: {failure}). "
            f"Keep the time axis, as in `y[t : t + 1]`. {_OR_REFILTER}"
        )
    return ModelError(
        f"`update` calls the model on the new steps alone. It made {steps} steps of them, and that number does not "
        "follow the length of its arguments. Pass arrays, not lists, with the axes that `filter` was given and one "
        "entry per new step, as in `y[t : t + 1]`. The model must take its length from them, with every step in the "
        f"path. {_OR_REFILTER}"
    )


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


@jit_once
def _regimes_by_time(ssm: StateSpaceModel, globals_: Globals, carries: Any) -> tuple[dict[str, Array], Any]:
    """The same for a model with no continuous path, and the carries that it hands on."""
    hmm = cast(HiddenMarkovModel, ssm.hmm)
    enumerated = hmm.enumerate(ssm.program, globals_, tuple(site.name for site in ssm.step_sites), carries)
    potentials = hmm.log_potentials(enumerated)
    results = {f"the densities of {quoted(hmm.terms)}": jnp.where(potentials > IMPOSSIBLE / 2, potentials, 0.0)}
    for name, block, _ in ssm.step_sites:
        results[f"the value of site '{name}'"] = hmm.by_window(jax.vmap(block.total)(1.0 * enumerated.values[name]))
    return results, hmm.last_carries(enumerated)


def _require_even_steps(parsed: ParsedModel, steps: int, idle_steps: int) -> None:
    """Everything must lie before the new steps, or run through all of them."""
    ssm = parsed.ssm
    placements = {name: term.placement for name, term in ssm.all_terms.items()}
    placements |= {part.name: part.block for part in (*ssm.local_sites, *ssm.carries)}

    def is_even(place: Block) -> bool:
        starts_in_time = place.steps.start <= idle_steps + place.axes.stride
        return starts_in_time and (place.steps.stop == steps + 1 or place.steps.stop <= idle_steps + 1)

    has_even_grid, carries = ssm.grid[0] == steps + 1 and not (ssm.hmm and idle_steps), [x.name for x in ssm.carries]
    for name, place in placements.items():
        if not (has_even_grid and isinstance(place, Block) and is_even(place)):
            what = "a recursion" if name in carries else f"site '{parsed.metadata.site_name(name)}'"
            raise ModelError(
                f"`update` calls the model on the new steps alone, but {what} does not have one entry for each of "
                "them: it is ragged, lags the other sites, or treats the first step apart. Write one `scan` over all "
                f"steps, with the start sampled before it, and pad and mask ragged data. {_OR_REFILTER}"
            )
