"""Which named inputs reach which arrays of a graph, and which of its operations are recursions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from numpyro_vkf.program.graph import Body, Equation, Graph

Sources = frozenset[str]

NOT_DIFFERENTIABLE = ("while", "pure_callback")  # in reverse mode


class Carry(NamedTuple):
    """One array that a recursion carries. A recursion is a forward `scan` or `cumsum`."""

    name: str
    variable: int  # the recursion's output
    history: jax.ShapeDtypeStruct  # (steps, ...)
    sources: Sources
    is_counter: bool  # each step only adds a whole number to it
    is_sum: bool  # of a `cumsum`

    @property
    def shape(self) -> tuple[int, ...]:
        return self.history.shape

    @property
    def is_float(self) -> bool:
        return is_float(self.history)


class StepOutput(NamedTuple):
    """An array of floats to which each step of a recursion contributes one entry."""

    name: str
    variable: int
    like: jax.ShapeDtypeStruct
    time_axis: int
    carries: tuple[str, ...]  # the recursion's


class Reach(NamedTuple):
    outputs: Any  # the output pytree, with the sources of each leaf
    carries: tuple[Carry, ...]  # those of the recursions that some input reaches
    step_outputs: tuple[StepOutput, ...]  # of the same recursions
    variables: dict[int, Sources]


def through(operation: str, name: str) -> str:
    """The source that stands for input `name` once it has passed one of `NOT_DIFFERENTIABLE`."""
    return f"{name} through {operation}"


def joined(sources: Any) -> Sources:
    """The sources of a whole pytree."""
    return frozenset().union(*jax.tree.leaves(sources))


def _propagate(graph: Graph, body: Body, inputs: Sequence[Sources], reached: dict[int, Sources]) -> list[Sources]:
    reached.update(zip(body.inputs, inputs))
    for equation in body.equations:
        operands = [reached.get(variable, frozenset()) for variable in equation.inputs]
        results = [joined(operands)] * len(equation.outputs)
        if equation.body is not None:
            constants, carries, steps = equation.scan_parts(operands)
            while True:
                results = _propagate(graph, equation.body, constants + carries + steps, reached)
                if (grown := [old | new for old, new in zip(carries, results)]) == carries:
                    break
                carries = grown
            results[: len(carries)] = carries
        elif equation.name in NOT_DIFFERENTIABLE:
            floats = [x for x, variable in zip(operands, equation.inputs) if is_float(graph.types[variable])]
            blocked = {through(equation.name, name) for name in joined(floats) & graph.inputs.keys()}
            results = [x | blocked if is_float(graph.types[v]) else x for x, v in zip(results, equation.outputs)]
        reached.update(zip(equation.outputs, results))
    return [reached.get(variable, frozenset()) for variable in body.outputs]


def is_float(like: Any) -> bool:
    return jnp.issubdtype(like.dtype, jnp.floating)


def _history_shapes(graph: Graph, equation: Equation) -> list[tuple[int, ...]]:
    if equation.name == "scan":
        return [(equation.params["length"], *graph.types[v].shape) for v in equation.scan_parts(equation.inputs)[1]]
    shape, axis = graph.types[equation.inputs[0]].shape, equation.params["axis"]
    return [(shape[axis], *shape[:axis], *shape[axis + 1 :])]


def _is_counter(graph: Graph, equation: Equation, position: int) -> bool:
    if equation.body is None:
        return False
    before, after = equation.scan_parts(equation.body.inputs)[1][position], equation.body.outputs[position]
    sums = [set(x.inputs) for x in equation.body.equations if x.name == "add" and x.outputs == (after,)]
    return not is_float(graph.types[after]) and any(x - graph.literals.keys() == {before} for x in sums)


def find_reach(graph: Graph) -> Reach:
    named = [frozenset([name]) for name in sorted(graph.inputs) for _ in jax.tree.leaves(graph.inputs[name])]
    reached: dict[int, Sources] = {}
    _propagate(graph, graph.body, named, reached)
    recursions = [e for e in graph.body.equations if e.name in ("scan", "cumsum") and not e.params["reverse"]]

    carries: list[Carry] = []
    step_outputs = []
    # Recursions on data alone come and go with how the data are passed, so they get no number.
    for equation in (x for x in recursions if any(reached[variable] for variable in x.outputs)):
        first = len(carries)
        for position, (variable, shape) in enumerate(zip(equation.outputs, _history_shapes(graph, equation))):
            history, name = jax.ShapeDtypeStruct(shape, graph.types[variable].dtype), f"carry {len(carries)}"
            kind = _is_counter(graph, equation, position), equation.body is None
            carries.append(Carry(name, variable, history, reached[variable], *kind))
        names, axis = tuple(carry.name for carry in carries[first:]), equation.params.get("axis", 0)
        for position, variable in enumerate(equation.outputs[len(names) if equation.body else 0 :]):
            if reached[variable] and is_float(like := graph.types[variable]) and like.size:
                step_outputs.append(StepOutput(f"output {position} of carry {first}", variable, like, axis, names))
    outputs = jax.tree.map(lambda variable: reached.get(variable, frozenset()), graph.outputs)
    return Reach(outputs, tuple(carries), tuple(step_outputs), reached)
