"""A traced function with its data, which can be run whole or with its recursions cut open.

Cutting a recursion replaces its carry by given previous states, so that all its steps are evaluated at once and none
depends on another.
"""

import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_vkf.program.forward_mode import call_with_forward_mode
from numpyro_vkf.program.graph import Body, Equation, Graph, build_graph
from numpyro_vkf.program.sources import Reach, find_reach
from numpyro_vkf.runtime.compiling import jit_once
from numpyro_vkf.runtime.eager import is_on_host, is_sharded, own_copy
from numpyro_vkf.solvers.linalg import select, total

_find_reach = lru_cache(maxsize=64)(find_reach)


class Cut(NamedTuple):
    """The carries that were cut, by name."""

    first: dict[str, Array]  # what the model starts them from
    next_state: dict[str, Array]  # what each step makes of the given previous state


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Program:
    """A function of named inputs. All that it closed over, at any depth, is in the leaves."""

    graph: Graph = field(metadata={"static": True})
    arrays: list[Array]
    scalars: Any

    @property
    def shapes(self) -> Any:
        """The output pytree, with a shape and a type for each leaf."""
        return self.graph.output_shapes

    @property
    def reach(self) -> Reach:
        return _find_reach(self.graph)

    @property
    def sources(self) -> Any:
        """The output pytree, with the names of the inputs that reach each leaf."""
        return self.reach.outputs

    @property
    def has_products(self) -> bool:
        """Whether it multiplies matrices."""
        return any(equation.name.startswith(("dot_", "conv_")) for equation in self.graph.body.all_equations())

    def digest(self) -> str:
        """Equal for equal functions of equal data. Sharded arrays must be the same objects."""
        digest = hashlib.sha256(self.graph.digest.encode() + self.scalars.tobytes())
        for array in self.arrays:
            is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
            readable = id(array) if is_sharded(array) else jax.random.key_data(array) if is_key else array
            digest.update(np.ascontiguousarray(readable).view(np.uint8))
        return digest.hexdigest()

    def run(self, inputs: Mapping[str, Any], select: Callable[[Any], Any] = lambda outputs: outputs) -> Any:
        """The part of the outputs that `select` picks. Nothing else is computed."""
        return Interpreter(self, {}).outputs(inputs, select)


def trace(function: Callable[[dict[str, Any]], Any], inputs: dict[str, Any]) -> Program:
    """Trace `function` on a dict of arrays, or of their shapes. The program has its own copy of the data."""
    graph, arrays, scalars = build_graph(function, inputs)
    with jax.core.eval_context():
        return Program(graph, [jax.device_put(own_copy(x)) if is_on_host(x) else x for x in arrays], scalars)


@jit_once
def run_compiled(program: Program, inputs: Mapping[str, Any]) -> Any:
    """All the program's outputs."""
    return program.run(inputs)


class Interpreter:
    """Evaluates a program. A carry in `previous` is cut, or if its history is None, run to find that history.

    Args:
        unrolls_scans: Every scan works out its stacked outputs from its carries' histories, for all steps at once.
        taps: By input or `StepOutput`: what the rest of the program reads in its place, as a function of its value.
            `tapped` then holds those values.
        starts: By carry: a first value, in place of the model's own.
        forward_mode: The inputs in which the outputs must have a forward-mode derivative.
    """

    def __init__(
        self,
        program: Program,
        previous: Mapping[str, Any],
        *,
        unrolls_scans: bool = False,
        taps: Mapping[str, Callable[[Array], Array]] | None = None,
        starts: Mapping[str, Array] | None = None,
        forward_mode: Collection[str] = (),
    ) -> None:
        self.program, self.previous, self.unrolls_scans = program, dict(previous), unrolls_scans
        self.taps, self.forward_mode = taps or {}, forward_mode
        self.names = {variable: name for name, variable in self._variables(previous).items()}
        self.tap_names = {variable: name for name, variable in self._variables(self.taps).items()}
        self.starts = {variable: (starts or {})[name] for name, variable in self._variables(starts or {}).items()}
        self.tapped: dict[str, Array] = {}
        self.constants = program.graph.literals | dict(zip(program.graph.arrays, program.arrays))
        self.positions = {variable: position for position, variable in enumerate(program.graph.scalars)}
        self.cut = Cut({}, {})

    def _variables(self, names: Collection[str]) -> dict[str, int]:
        """Of inputs, carries and step outputs."""
        if not names:
            return {}
        reach = self.program.reach
        known = self.program.graph.inputs | {carry.name: carry.variable for carry in reach.carries}
        known |= {output.name: output.variable for output in reach.step_outputs}
        return {name: known[name] for name in names}

    def outputs(self, inputs: Mapping[str, Any], select: Callable[[Any], Any]) -> Any:
        graph = self.program.graph
        wanted, tree = jax.tree.flatten(select(graph.outputs))
        arguments = jax.tree.leaves({name: inputs[name] for name in graph.inputs})
        return jax.tree.unflatten(tree, self.evaluate(graph.body, arguments, wanted, [*self.names, *self.tap_names]))

    def outputs_and_carries(self, inputs: Mapping[str, Any], select: Callable[[Any], Any], names: Sequence[str]) -> Any:
        """Also the value of each named carry after its scan's last step."""
        return self.outputs(inputs, lambda out: (select(out), self._variables(names)))

    def _tap(self, variable: int, value: Any) -> Any:
        if (name := self.tap_names.get(variable)) is None:
            return value
        self.tapped[name] = value
        return self.taps[name](value)

    def read(self, variable: int, values: Mapping[int, Any]) -> Any:
        if variable in self.positions:
            return self.program.scalars[self.positions[variable]]
        return values[variable] if variable in values else self.constants[variable]

    def evaluate(self, body: Body, arguments: Sequence[Any], wanted: Sequence[int], also: Sequence[int] = ()) -> list:
        """The values of the `wanted` variables. The equations that give those in `also` are run too."""
        values = {variable: self._tap(variable, x) for variable, x in zip(body.inputs, arguments)}
        schedule = body.needed_for([*wanted, *also])
        used = {*wanted, *self.tap_names, *(variable for equation in schedule for variable in equation.inputs)}
        for equation in schedule:
            operands = [self.read(variable, values) for variable in equation.inputs]
            outputs = [i for i, variable in enumerate(equation.outputs) if variable in used]
            for position, result in zip(outputs, self.apply(equation, operands, outputs)):
                values[equation.outputs[position]] = self._tap(equation.outputs[position], result)
        return [self.read(variable, values) for variable in wanted]

    def apply(self, equation: Equation, operands: list[Any], outputs: list[int]) -> list[Any]:
        """The equation's results at the positions in `outputs`."""
        primitive, params = equation.primitive, equation.params
        is_cut = not self.names.keys().isdisjoint(equation.outputs)
        if equation.body is not None:
            return (self._cut_scan if is_cut or self.unrolls_scans else self._scan)(equation, operands, outputs)
        if equation.parts:
            results = (self._cond if equation.name == "cond" else self._while)(equation, operands)
            return [results[i] for i in outputs]
        if is_cut:
            return [self._cut_cumsum(operands[0], params["axis"], self.names[equation.outputs[0]])]
        if equation.name == "reduce_sum" and len(params["axes"]) == 1:
            return [total(jnp.asarray(operands[0]), params["axes"][0])]

        def bind(*operands: Any) -> Any:
            return primitive.bind(*operands, **primitive.get_bind_params(params))

        lacks_derivative = (
            equation.name == "custom_vjp_call" and self.forward_mode and self._needs_forward_mode(equation)
        )
        results = call_with_forward_mode(bind, operands) if lacks_derivative else bind(*operands)
        return [results[i] for i in outputs] if primitive.multiple_results else [results]

    def _needs_forward_mode(self, equation: Equation) -> bool:
        sources = self.program.reach.variables.get(equation.outputs[0])  # they are not followed into a `cond`
        return sources is None or not sources.isdisjoint(self.forward_mode)

    def _call(self, body: Body, constants: list[Any], arguments: list[Any]) -> list[Any]:
        return self.evaluate(body, constants + arguments, body.outputs)

    def _cond(self, equation: Equation, operands: list[Any]) -> list[Any]:
        return lax.switch(operands[0], [partial(self._call, branch, []) for branch in equation.parts], operands[1:])

    def _while(self, equation: Equation, operands: list[Any]) -> list[Any]:
        """Under `vmap`, the condition has an entry for each member of the batch."""
        *constants, first = equation.while_parts(operands)
        condition, step = (partial(self._call, *each) for each in zip(equation.parts, constants))
        return lax.while_loop(lambda x: jnp.any(condition(x)[0]), lambda x: select(condition(x)[0], step(x), x), first)

    def _step(self, equation: Equation, operands: list[Any], outputs: Sequence[int]) -> list[Any]:
        assert equation.body is not None
        return self.evaluate(equation.body, operands, [equation.body.outputs[i] for i in outputs])

    def _scan(self, equation: Equation, operands: list[Any], outputs: list[int]) -> list[Any]:
        constants, first, steps = equation.scan_parts(operands)
        first = [self.starts.get(variable, own) for variable, own in zip(equation.outputs, first)]
        wanted = [*range(len(first)), *(i for i in outputs if i >= len(first))]

        def step(carries: list[Any], inputs: list[Any]) -> tuple[list[Any], list[Any]]:
            results = self._step(equation, constants + carries + inputs, wanted)
            return results[: len(first)], results[len(first) :]

        options = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
        last, stacked = lax.scan(step, first, steps, **options)
        results = dict(zip(wanted, last + stacked))
        return [results[i] for i in outputs]

    def _cut_cumsum(self, increments: Array, axis: int, name: str) -> Array:
        increments = jnp.moveaxis(increments, axis, 0)
        first = jnp.zeros_like(increments[0])
        if self.previous[name] is None:
            self.previous[name] = jnp.concatenate([first[None], jnp.cumsum(increments[:-1], 0)])
        self.cut.first[name] = first
        self.cut.next_state[name] = self.previous[name] + increments
        return jnp.moveaxis(self.cut.next_state[name], 0, axis)

    def _cut_scan(self, equation: Equation, operands: list[Any], outputs: list[int]) -> list[Any]:
        constants, first, steps = equation.scan_parts(operands)
        length, reverse = equation.params["length"], equation.params["reverse"]
        cut = {i: self.names[v] for i, v in enumerate(equation.outputs[: len(first)]) if v in self.names}
        histories = [self.previous[cut[i]] if i in cut else None for i in range(len(first))]

        # Carries with no given history, such as counters and lagged data, still run in sequence.
        running = [i for i, history in enumerate(histories) if history is None]

        def advance(carries: list[Any], inputs: list[Any]) -> tuple[list[Any], list[Any]]:
            current = dict(enumerate(first)) | dict(zip(running, carries))
            return self._step(equation, [*constants, *current.values(), *inputs], running), carries

        if running:
            found = lax.scan(advance, [first[i] for i in running], steps, length=length, reverse=reverse)[1]
            histories = list((dict(enumerate(histories)) | dict(zip(running, found))).values())

        wanted = sorted({*outputs, *cut})
        step = jax.vmap(lambda carries, xs: self._step(equation, constants + carries + xs, wanted), axis_size=length)
        results = dict(zip(wanted, step(histories, steps)))
        for i, name in cut.items():
            self.previous[name] = histories[i]
            self.cut.first[name] = jnp.asarray(first[i])
            self.cut.next_state[name] = results[i]
        return [results[i][0 if reverse else -1] if i < len(first) else results[i] for i in outputs]
