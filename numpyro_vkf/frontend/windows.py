"""Finds the lags that the state must hold, so that each density and each state is a function of one step's pair.

An element belongs to the last step that it reads. What it reads of earlier steps is held as lags of the latent sites,
and of the arrays that the recursions put out, such as the infections that a reporting delay spreads.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from numpyro_vkf.frontend.cut_model import CutModel, Reached, Span
from numpyro_vkf.frontend.labels import Tie, along, differs, regular_axes
from numpyro_vkf.frontend.layout import Lags, Layout, grid_sizes, input_labels
from numpyro_vkf.frontend.limits import MAX_STATE
from numpyro_vkf.grid import Axes, Block
from numpyro_vkf.program.labels import NONE, compact, namespace

_SHORT = 32  # a window of up to this many lags is no sign of a tie, even in a series that is no longer


def _step_output_axes(model: CutModel, layout: Layout, spans: Reached, members: Sequence[Reached]) -> dict[str, Axes]:
    """Of the step outputs whose every entry ends at its own step."""
    length, counts = grid_sizes(layout, model.shapes)
    found: dict[str, Axes] = {}
    for name, output in model.step_outputs.items():
        for carry in [carry for carry in output.carries if carry in layout.axes][:1]:
            own = along(output.like.shape, output.time_axis, layout.axes[carry].first_step)
            highest = spans.step_outputs[name].highest
            if (compact(highest) != NONE).any() and not differs(highest, own):
                axes = regular_axes([own, *(each.step_outputs[name] for each in members)], length, counts, False)
                found |= {name: axes} if axes else {}
    return found


class LagFinder:
    """How far back each output reads each input, once the step outputs in `axes` are inputs too."""

    def __init__(self, model: CutModel, layout: Layout, spans: Reached, axes: Mapping[str, Axes]) -> None:
        outputs = [name for name in axes if name in model.step_outputs]
        self.model = CutModel(model.traced, list(model.carries.values()), outputs)
        (length, counts), self.axes = grid_sizes(layout, model.shapes), {**layout.axes, **axes}
        self.grid, self.labels = (
            (length, math.prod(counts)),
            input_labels(self.model.shapes, self.axes, layout.roles, None),
        )
        self.states = layout.named(None)
        self.readers = Reached(  # each one's time indices, and how they were found
            {},
            {name: (self.labels[name], spans.next_state[name].using) for name in self.states},
            {name: (span.highest, span.using) for name, span in spans.terms.items()},
            {name: (span.highest, span.using) for name, span in spans.deterministic.items()},
            {name: (self.labels[name], spans.step_outputs[name].using) for name in outputs},
        )

    def _reach(self, labels: Mapping[str, Any]) -> Reached:
        looks = {using for part in self.readers for _, using in part.values()}
        passes = {using: self.model.spans(labels, using) for using in looks}

        def lag(kind: int, name: str, times: Any, using: Any) -> Any:
            lowest = compact(passes[using][kind][name].lowest)
            return namespace(lowest, times).where(lowest == NONE, 0, compact(times) - lowest).max(initial=0)

        return Reached(*({name: lag(i, name, *x) for name, x in part.items()} for i, part in enumerate(self.readers)))

    def of_states(self) -> Reached:
        """No lag of these can be held: a recursion's own steps read them."""
        return self._reach({name: self.labels[name] for name in self.states})

    def by_element(self, name: str) -> list[Reached]:
        """For each of the elements that the input has in one cell."""
        block, whole = (
            Block(self.model.shapes[name], self.axes[name], self.grid),
            self._reach({name: self.labels[name]}),
        )
        size, lags = block.packed_shape[2], jax.tree.leaves(whole)
        if size == 1 or (namespace(*lags) is np and not any(lags)):
            return [whole] * size
        elements = block.unpack(np.broadcast_to(np.arange(size), block.packed_shape))  # type: ignore[arg-type]
        return [self._reach({name: np.where(elements == i, self.labels[name], NONE)}) for i in range(size)]


def _needed(lags: Reached) -> dict[str, Any]:
    """Those that inference cannot do without. A deterministic site makes do with them."""
    return lags.next_state | lags.terms | lags.step_outputs


def _require_short_windows(spans: Reached, widths: Mapping[str, int], length: int) -> None:
    for name, width in widths.items():
        span: Span = (spans.terms | spans.next_state)[name]
        all_end_last = math.prod(span.shape) > 2 and (compact(span.highest) == length - 1).all()
        if width > MAX_STATE or (width and all_end_last) or width >= max(_SHORT + 1, length - 3):
            raise Tie(name, over_time=True)


def with_lags(model: CutModel, layout: Layout, spans: Reached, members: Sequence[Reached]) -> Layout:
    """`layout` with the lags that it needs. `spans` are over time, and `members` are labels over each series plate.

    Raises a `Tie` where a window runs over the whole series, or the lags are more than a state can hold.
    """
    labels, states = input_labels(model.shapes, layout.axes, layout.roles, None), layout.named(None)
    widths = {name: int(span.width) for name, span in spans.terms.items()}
    for name in states:
        lowest = compact(spans.next_state[name].lowest)
        widths[name] = int(np.where(lowest == NONE, 0, compact(labels[name]) - lowest).max(initial=0))
    if not any(widths.values()):
        return layout
    _require_short_windows(spans, widths, grid_sizes(layout, model.shapes)[0])

    outputs = _step_output_axes(model, layout, spans, members)
    finder, widest = LagFinder(model, layout, spans, outputs), max(widths, key=widths.__getitem__)
    inputs = [name for name in layout.named("initial", "path") if layout.axes[name].first_step] + list(outputs)
    found, of_states = {name: finder.by_element(name) for name in inputs}, finder.of_states()
    held = {name: tuple(int(max(_needed(x).values())) for x in each) for name, each in found.items()}
    carried = sum(Block(model.shapes[name], layout.axes[name], finder.grid).packed_shape[2] for name in states)
    reads_time_zero = any((compact(x.lowest) == 0).any() and x.width for x in spans.terms.values())
    if any(_needed(of_states).values()) or reads_time_zero or carried + sum(map(sum, held.values())) > MAX_STATE:
        raise Tie(widest, over_time=True)

    def is_held(site: str) -> bool:
        each = (x.deterministic[site] <= lag for name in inputs for x, lag in zip(found[name], held[name]))
        return all(each) and not of_states.deterministic[site]

    lags = {name: Lags(finder.axes[name], counts) for name, counts in held.items() if any(counts)}
    windowed = [name for name, width in widths.items() if width]
    windowed += [name for name, span in spans.deterministic.items() if span.width and is_held(name)]
    return layout._replace(lags=lags, windowed=frozenset(windowed))


def find_unheld_lags(model: CutModel, layout: Layout, spans: Reached) -> dict[str, Any]:
    """For a layout that was found on other data: by term and state, whether it reads a lag that is not held."""
    finder = LagFinder(model, layout, spans, {name: lags.axes for name, lags in layout.lags.items()})
    beyond = {name: lag > 0 for name, lag in _needed(finder.of_states()).items()}
    for name in dict.fromkeys([*layout.named("initial", "path"), *layout.lags]):
        each = finder.by_element(name)
        for found, held in zip(each, layout.lags[name].counts if name in layout.lags else [0] * len(each)):
            beyond = {reader: beyond[reader] | (lag > held) for reader, lag in _needed(found).items()}
    return beyond
