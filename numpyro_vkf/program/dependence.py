"""Which elements of a function's inputs reach which elements of its outputs, and in what form.

This is an abstract interpreter. It reads the operations, not their derivatives, so it sees through a threshold or a
sort, and its answer holds at every value of the inputs. It may report a dependence that cancels, but never misses one.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import reduce
from typing import Any

import jax
import numpy as np

from numpyro_vkf.program.degrees import CHOICE, ELEMENTWISE, FINITENESS, JUMP, SAME, SELECTION, SMOOTHED
from numpyro_vkf.program.graph import SOLUTION, Body, Equation, build_graph
from numpyro_vkf.program.labels import Dependence, broadcast, compact, join
from numpyro_vkf.program.program import Interpreter, Program
from numpyro_vkf.program.rules import REARRANGEMENTS, RULES, Operation, tie_everything
from numpyro_vkf.runtime.eager import eagerly, fetched, is_on_host
from numpyro_vkf.solvers.linalg import leading


class Using(Enum):
    """How much of the data a pass looks at. More gives a sharper answer, which holds only for these data."""

    INDICES = "indices that are at hand"
    ZEROS = "those, and zero factors and predicates that are at hand"
    EVERYTHING = "tracers and shards too, so that the labels may be JAX arrays"


class Analysis:
    """A function, traced once so that labels can be passed through it many times."""

    def __init__(self, function: Callable[[dict[str, Any]], Any], inputs: dict[str, Any]) -> None:
        self.program = Program(*build_graph(function, inputs, primal_only=True))
        self.graph, self._interpreter = self.program.graph, Interpreter(self.program, {})
        self.has_skipped_data = False  # whether a pass has wanted a value that was not at hand
        self._values: dict[int, Any] = {}
        self._producers: dict[int, Equation] = {}
        self._varying: set[int] = set()
        self._remote = {v for v, x in zip(self.graph.arrays, self.program.arrays) if not is_on_host(x)}
        self.has_remote_data = bool(self._remote)
        self._index(self.graph.body)

    def _index(self, body: Body) -> None:
        self._varying.update(body.inputs)
        for equation in body.equations:
            self._producers.update(dict.fromkeys(equation.outputs, equation))
            inner = [v for each in Body((), (equation,), ()).all_equations() for v in each.inputs]
            for kind, read in ((self._varying, equation.inputs), (self._remote, inner)):
                kind.update(() if kind.isdisjoint(read) else equation.outputs)
            for part in equation.bodies:
                self._index(part)

    def __call__(self, labels: Mapping[str, Dependence], using: Using = Using.INDICES) -> Any:
        """The output pytree with a `Dependence` for each leaf, given those of some inputs. The rest are constant."""
        found = {self.graph.inputs[name]: x for name, x in labels.items()}
        with eagerly(self.program if using is Using.EVERYTHING else ()):
            self._propagate(self.graph.body, found, using)
        return jax.tree.map(lambda variable: self._read(variable, found), self.graph.outputs)

    def _read(self, variable: int, found: Mapping[int, Dependence]) -> Dependence:
        return found.get(variable) or Dependence.none(self.graph.types[variable].ndim)

    def _propagate(self, body: Body, found: dict[int, Dependence], using: Using) -> None:
        for equation in body.equations:
            if found.keys().isdisjoint(equation.inputs):
                continue
            types = [self.graph.types[variable] for variable in equation.outputs]
            if not any(x.size for x in types):
                continue
            results = self._apply(equation, [self._read(variable, found) for variable in equation.inputs], using)
            results = [results] if isinstance(results, Dependence) else results
            for variable, like, result in zip(equation.outputs, types, results):
                if like.size and (not is_on_host(result) or any(map(np.any, result))):
                    found[variable] = result.map(lambda x, rank=like.ndim: x.reshape((1,) * (rank - x.ndim) + x.shape))

    def _apply(self, equation: Equation, operands: list[Dependence], using: Using) -> Any:
        name, types = equation.name, self.graph.types
        inputs, outputs = [types[v] for v in equation.inputs], [types[v] for v in equation.outputs]
        if equation.bodies and is_on_host(operands):  # traced labels could not say when a loop has settled
            using = Using.ZEROS if using is Using.EVERYTHING else using
            return (self._scan if name == "scan" else self._while)(equation, operands, using)
        if name in RULES:
            variables, skips_zeros = equation.inputs, using is not Using.INDICES
            data = (
                lambda i: self._value(variables[i], using),
                lambda i: self._value(variables[i], using) if skips_zeros else None,
                lambda i: self._nonzero(variables[i], using) if skips_zeros else np.True_,
            )
            return RULES[name](Operation(name, equation.params, operands, inputs, outputs, *data))
        if name == "convert_element_type":
            return operands[0].through(SAME if outputs[0].dtype.kind in "fcV" else JUMP)
        if name == "bitcast_convert_type" and inputs[0].shape == outputs[0].shape:
            return operands[0].through(JUMP)
        if name in ("eq", "ne", "is_finite"):
            literals = [self.graph.literals.get(variable, 0) for variable in equation.inputs]
            tests_finiteness = len(set(equation.inputs)) == 1 or not np.isfinite(literals).all()
            return join(*operands).through(FINITENESS if tests_finiteness else JUMP)
        if name == "name" and equation.params["name"] == SOLUTION:
            return operands[0].through(SMOOTHED)
        if name in ELEMENTWISE:
            return operands[0].through(ELEMENTWISE[name], *operands[1:])
        return [tie_everything(operands, x.ndim) for x in outputs]

    def _call(self, body: Body, inputs: list[Dependence], using: Using) -> list[Dependence]:
        found = {variable: x for variable, x in zip(body.inputs, inputs) if any(map(np.any, x))}
        self._propagate(body, found, using)
        return [self._read(variable, found) for variable in body.outputs]

    def _scan(self, equation: Equation, operands: list[Dependence], using: Using) -> list[Dependence]:
        """Any step may reach any other."""
        constants, carries, steps = equation.scan_parts(operands)
        steps = [x.mixed([0]).map(lambda field: field[0]) for x in steps]
        return _fixed_point(lambda carries: self._call(equation.bodies[0], constants + carries + steps, using), carries)

    def _while(self, equation: Equation, operands: list[Dependence], using: Using) -> list[Dependence]:
        """The result jumps where the number of iterations changes."""
        for_condition, for_body, carries = equation.while_parts(operands)

        def step(carries: list[Dependence]) -> list[Dependence]:
            (goes_on,) = self._call(equation.parts[0], for_condition + carries, using)
            results = self._call(equation.parts[1], for_body + carries, using)
            return [Dependence(*(leading(field, x.degree) for field in goes_on)).through(SELECTION, x) for x in results]

        return _fixed_point(step, carries)

    def _nonzero(self, variable: int, using: Using) -> Any:
        """Where the variable may be other than zero. A matrix of unknowns, such as `diag(x)`, has known zeros too."""
        if (value := self._value(variable, using)) is not None:
            return compact(value) != 0
        equation = self._producers.get(variable)
        if equation is None or len(equation.outputs) > 1:
            return np.True_
        name, first = equation.name, equation.inputs[0] if equation.inputs else None
        if name in ("mul", "convert_element_type", "neg"):
            return reduce(operator.and_, (self._nonzero(v, using) for v in equation.inputs))
        if name == "select_n" and (which := self._value(equation.inputs[0], using)) is not None:
            cases = enumerate(equation.inputs[1:])
            return reduce(operator.or_, (self._nonzero(v, using) & (compact(which) == i) for i, v in cases))
        if name in REARRANGEMENTS and first is not None and (pattern := self._nonzero(first, using)).ndim:
            return compact(REARRANGEMENTS[name](broadcast(pattern, self.graph.types[first].shape), **equation.params))
        return np.True_

    def _value(self, variable: int, using: Using) -> Any:
        """The variable's value, if it follows from the data alone and may be used."""
        if variable in self._varying:
            return None
        if variable in self._remote and using is not Using.EVERYTHING:
            self.has_skipped_data = True
            return None
        waiting = [variable]
        while waiting:
            equation = self._producers.get(waiting[-1])
            if waiting[-1] in self._values or equation is None:
                waiting.pop()
            elif missing := [v for v in equation.inputs if v in self._producers and v not in self._values]:
                waiting += missing
            else:
                self._values.update(zip(equation.outputs, self._compute(equation)))
        return fetched(self._interpreter.read(variable, self._values))

    def _compute(self, equation: Equation) -> Sequence[Any]:
        """In NumPy where that is easy, since JAX would compile each operation."""
        operands = [fetched(self._interpreter.read(variable, self._values)) for variable in equation.inputs]
        if equation.name in REARRANGEMENTS and isinstance(operands[0], np.ndarray):
            results = REARRANGEMENTS[equation.name](operands[0], **equation.params)
            return results if isinstance(results, list) else [results]
        if equation.name == "convert_element_type":
            return [operands[0].astype(equation.params["new_dtype"])]
        with eagerly(self.program if self._remote.intersection(equation.outputs) else ()):
            return self._interpreter.apply(equation, operands, list(range(len(equation.outputs))))


def _fixed_point(step: Callable[[list], list], carries: list[Dependence]) -> list[Dependence]:
    """A loop's carries, joined over its iterations until they stop growing, and then its other outputs."""
    while True:
        results = step(carries)
        grown = [old.through(CHOICE, new) for old, new in zip(carries, results)]
        if all(np.all(a == b) for a, b in zip(jax.tree.leaves(grown), jax.tree.leaves(carries))):
            return grown + results[len(carries) :]
        carries = grown
