"""What single equations are, as functions of those of their operands that move."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from numpyro_vkf.program.degrees import ELEMENTWISE
from numpyro_vkf.program.graph import Equation, Graph, primal_body
from numpyro_vkf.program.sources import is_float

_ELEMENTWISE = frozenset({*ELEMENTWISE, "select_n", "convert_element_type", "eq", "ne", "is_finite"})
# Linear in all their operands together.
_LINEAR = """add add_any sub neg copy convert_element_type reduce_sum broadcast_in_dim reshape squeeze transpose slice
    rev concatenate stack pad""".split()  # noqa: SIM905
_ON_TRAILING_AXES = ("reshape", "squeeze", "slice", "concatenate", "stack")  # if the leading axes keep their sizes


def is_elementwise(equation: Equation) -> bool:
    if equation.name == "custom_jvp_call":
        return all(x.name in _ELEMENTWISE | {"broadcast_in_dim"} for x in primal_body(equation).equations)
    return equation.name in _ELEMENTWISE


class Algebra(NamedTuple):
    graph: Graph
    is_moving: Callable[[int], bool]

    def addends(self, equation: Equation) -> list[int]:
        """The positions of the operands that it is a linear function of, with the others as fixed coefficients."""
        name, types = equation.name, self.graph.types
        moving = [i for i, variable in enumerate(equation.inputs) if self.is_moving(variable)]
        found: Sequence[int] = ()
        if name in _LINEAR:
            found = range(len(equation.inputs))
        elif name == "select_n" and 0 not in moving:
            found = range(1, len(equation.inputs))
        elif (name in ("mul", "dot_general") and len(moving) == 1) or (name in ("div", "gather") and moving == [0]):
            found = moving
        are_floats = all(is_float(types[x]) for x in (*equation.outputs, *(equation.inputs[i] for i in found)))
        return list(found) if are_floats else []

    def degree(self, variables: Sequence[int], equations: Sequence[Equation], result: int) -> float:
        """That of `result` as a polynomial in `variables`, or infinity if it is none."""
        degrees: dict[int, float] = dict.fromkeys(variables, 1)
        for equation in equations:
            each, degree = [degrees.get(variable, 0) for variable in equation.inputs], math.inf
            power = {"square": 2, "integer_pow": equation.params.get("y")}.get(equation.name)
            power = self.graph.literals.get(equation.inputs[1]) if equation.name == "pow" else power
            if equation.name in ("mul", "dot_general"):
                degree = sum(each)
            elif self.addends(equation):
                degree = max(each)
            elif power in (1, 2):
                degree = each[0] * float(power)
            degrees.update(dict.fromkeys(equation.outputs, degree))
        return degrees[result]

    def keeps_apart(self, equation: Equation, shape: tuple[int, ...]) -> bool:
        """Whether its result has these leading axes, and mixes nothing that moves along them."""
        name, params, rank, types = equation.name, equation.params, len(shape), self.graph.types
        if not shape:
            return True
        if any(types[variable].shape[:rank] != shape for variable in equation.outputs):
            return False
        if name in _ELEMENTWISE:
            return True
        if any(types[variable].shape[:rank] != shape for variable in filter(self.is_moving, equation.inputs)):
            return False
        if name == "broadcast_in_dim":
            return tuple(params["broadcast_dimensions"][:rank]) == tuple(range(rank))
        if name.startswith("reduce_") and "axes" in params:
            return min(params["axes"], default=rank) >= rank
        if name == "dot_general":
            (contracted, _), (batch, _) = params["dimension_numbers"]
            return not (batch or self.is_moving(equation.inputs[1])) and min(contracted, default=rank) >= rank
        return name in _ON_TRAILING_AXES or is_elementwise(equation)
