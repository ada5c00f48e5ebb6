"""A traced function whose recursions can be cut open. The only module that reads jaxprs.

A recursion is a forward `scan` or `cumsum`. Cutting one replaces its carry by given previous states, so that
all its steps are evaluated at once and none depends on another.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Literal

from numpyro_vkf.gaussian.linalg import total

Sources = frozenset[str]

_INDEXING = ("gather", "scatter", "dynamic_", "dot_general", "conv_", "sort")


class Carry(NamedTuple):
    """One array that a recursion carries."""

    name: str
    shape: tuple[int, ...]  # of its history: (steps, ...)
    is_float: bool
    sources: Sources  # the inputs that it depends on


class Cut(NamedTuple):
    """The carries that were cut, by name."""

    first: dict[str, Array]  # what the model starts them from
    following: dict[str, Array]  # what each step makes of the given previous state


@dataclass(frozen=True)
class Graph:
    """The data-free part of a `Program`. Equal graphs share compiled code."""

    fingerprint: str
    jaxpr: Any = field(compare=False)
    outputs: Any = field(compare=False)  # the output pytree, with each leaf's flat position
    output_shapes: Any = field(compare=False)
    input_shapes: dict[str, Any] = field(compare=False)
    output_sources: Any = field(compare=False)
    has_recursion: bool = field(compare=False)
    carries: tuple[Carry, ...] = field(compare=False)
    carry_names: Mapping[tuple[int, ...], Sequence[str]] = field(compare=False)  # by the recursion's address


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Program:
    """A function of named inputs, with the data that it closed over as leaves."""

    graph: Graph = field(metadata={"static": True})
    constants: list[Array]

    def run(self, inputs: Mapping[str, Any], select: Callable[[Any], Any]) -> Any:
        """The part of the outputs that `select` picks."""
        return self.run_cut(inputs, {}, select)[0]

    def run_cut(
        self, inputs: Mapping[str, Any], previous: Mapping[str, Array], select: Callable[[Any], Any]
    ) -> tuple[Any, Cut]:
        """Like `run`, with each carry named in `previous` taking that history instead of its own."""
        graph = self.graph
        wanted, tree = jax.tree.flatten(select(graph.outputs))
        arguments = jax.tree.leaves({name: inputs[name] for name in graph.input_shapes})
        interpreter = _Interpreter(graph.carry_names, previous)
        values = interpreter.evaluate(graph.jaxpr, self.constants, arguments, wanted, ())
        return jax.tree.unflatten(tree, values), interpreter.cut

    def histories(self, inputs: Mapping[str, Any], names: Sequence[str]) -> dict[str, Array]:
        """The value of each named carry before every step of the uncut recursions."""
        graph = self.graph
        arguments = jax.tree.leaves({name: inputs[name] for name in graph.input_shapes})
        interpreter = _Interpreter(graph.carry_names, dict.fromkeys(names))
        interpreter.evaluate(graph.jaxpr, self.constants, arguments, [], ())
        return {name: interpreter.previous[name] for name in names}


def trace(function: Callable[[dict[str, Any]], Any], inputs: dict[str, Any]) -> Program:
    """Trace `function` on a dict of arrays, or of their shapes."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(inputs)
    tree = jax.tree.structure(shapes)
    labels = [frozenset([name]) for name in sorted(inputs) for _ in jax.tree.leaves(inputs[name])]
    recursions: dict[tuple[int, ...], list[tuple[Any, ...]]] = {}
    sources = _sources(closed.jaxpr, labels, (), recursions)

    # Recursions on data alone come and go with how the data are passed, so they get no number.
    carries: list[Carry] = []
    names: dict[tuple[int, ...], list[str]] = {}
    for address, found in recursions.items():
        if any(carry[-1] for carry in found):
            names[address] = [f"carry {len(names)}.{index}" for index in range(len(found))]
            carries += [Carry(name, *carry) for name, carry in zip(names[address], found)]

    graph = Graph(
        fingerprint=hashlib.sha256(f"{closed.jaxpr}{tree}{sorted(inputs)}".encode()).hexdigest(),
        jaxpr=closed.jaxpr,
        outputs=jax.tree.unflatten(tree, range(len(sources))),
        output_shapes=shapes,
        input_shapes=jax.tree.map(lambda x: x.shape, inputs),
        output_sources=jax.tree.unflatten(tree, sources),
        has_recursion=bool(recursions),
        carries=tuple(carries),
        carry_names=names,
    )
    with jax.core.eval_context():  # copied to the device once, and safe from later changes to the user's arrays
        return Program(graph, [c if isinstance(c, jax.Array) else jnp.array(c) for c in closed.consts])


def indexed_by(name: str) -> str:
    """A source that marks what `name` reaches through an operation that data may steer, such as `name[index]`."""
    return f"indexed {name}"


def affine_outputs(function: Callable[[Array], Any], like: Any) -> Any:
    """For each output, whether it is affine by construction: its derivative never reads the point."""

    def derivative(inputs: dict[str, Array]) -> Any:
        return jax.jvp(function, (inputs["point"],), (inputs["tangent"],))[1]

    sources = trace(derivative, {"point": like, "tangent": like}).graph.output_sources
    return jax.tree.map(lambda reached: "point" not in reached, sources)


def _is_recursion(equation: Any) -> bool:
    return equation.primitive.name in ("scan", "cumsum") and not equation.params["reverse"]


def _scan_parts(equation: Any, values: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """Split a scan's operands into constants, carries and per-step inputs."""
    params = equation.params
    if "num_carry" in params:  # JAX 0.10
        constants, carries = params["num_consts"], params["num_carry"]
    else:
        constants, carries, _ = map(len, params["ft_in"].unpack())
    return list(values[:constants]), list(values[constants : constants + carries]), list(values[constants + carries :])


def _sources(jaxpr: Any, labels: Sequence[Sources], address: tuple[int, ...], recursions: dict) -> list[Sources]:
    """The labels that reach each output. Fills `recursions` with a description of every carry."""
    reached: dict[Any, Sources] = dict(zip(jaxpr.invars, labels))

    def read(atom: Any) -> Sources:
        return frozenset() if isinstance(atom, Literal) else reached.get(atom, frozenset())

    for index, equation in enumerate(jaxpr.eqns):
        here, operands, name = (*address, index), list(map(read, equation.invars)), equation.primitive.name
        if name == "jit":
            results = _sources(equation.params["jaxpr"].jaxpr, operands, here, recursions)
        elif name == "scan":
            constants, carries, steps = _scan_parts(equation, operands)
            while True:
                results = _sources(equation.params["jaxpr"].jaxpr, constants + carries + steps, here, {})
                grown = [old | new for old, new in zip(carries, results)]
                if grown == carries:
                    break
                carries = grown
            results[: len(carries)] = carries
            # Within one step, indexing cannot change which step a value belongs to.
            plain = frozenset().union(*operands)
            results = [result & plain for result in results]
        else:
            joined = frozenset().union(*operands)
            if name.startswith(_INDEXING):
                joined |= {indexed_by(label) for label in joined if not label.startswith(indexed_by(""))}
            results = [joined] * len(equation.outvars)
        reached.update(zip(equation.outvars, results))

        if _is_recursion(equation):
            if name == "scan":
                avals = [atom.aval for atom in _scan_parts(equation, equation.invars)[1]]
                shapes = [(equation.params["length"], *aval.shape) for aval in avals]
            else:
                avals, axis = [equation.invars[0].aval], equation.params["axis"]
                shapes = [(avals[0].shape[axis], *avals[0].shape[:axis], *avals[0].shape[axis + 1 :])]
            is_float = [jnp.issubdtype(aval.dtype, jnp.floating) for aval in avals]
            recursions[here] = list(zip(shapes, is_float, results))
    return list(map(read, jaxpr.outvars))


class _Interpreter:
    """Evaluates what the wanted outputs need. A carry whose history is None is run to find that history."""

    def __init__(self, carry_names: Mapping[tuple[int, ...], Sequence[str]], previous: Mapping[str, Any]) -> None:
        self.names = {address: names for address, names in carry_names.items() if previous.keys() & set(names)}
        self.previous = dict(previous)
        self.cut = Cut({}, {})

    def evaluate(
        self, jaxpr: Any, constants: Sequence[Any], arguments: Sequence[Any], wanted: Sequence[int], at: tuple[int, ...]
    ) -> list[Any]:
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments]))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, Literal) else values[atom]

        def leads_to_a_cut(index: int) -> bool:
            return any(address[: len(at) + 1] == (*at, index) for address in self.names)

        needed = {jaxpr.outvars[i] for i in wanted if not isinstance(jaxpr.outvars[i], Literal)}
        schedule = []
        for index, equation in reversed(list(enumerate(jaxpr.eqns))):
            used = [i for i, variable in enumerate(equation.outvars) if variable in needed]
            if used or leads_to_a_cut(index):
                schedule.append((index, equation, used))
                needed.update(atom for atom in equation.invars if not isinstance(atom, Literal))

        for index, equation, used in reversed(schedule):
            operands, here = list(map(read, equation.invars)), (*at, index)
            if equation.primitive.name == "reduce_sum" and len(equation.params["axes"]) == 1:
                results = [total(jnp.asarray(operands[0]), equation.params["axes"][0])]
            elif not leads_to_a_cut(index):
                primitive = equation.primitive
                with equation.ctx.manager:
                    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
                results = [results[i] for i in used] if primitive.multiple_results else [results]
            elif equation.primitive.name == "jit":
                inner = equation.params["jaxpr"]
                results = self.evaluate(inner.jaxpr, inner.consts, operands, used, here)
            elif equation.primitive.name == "scan":
                results = self._scan(equation, operands, used, here)
            else:
                results = [self._cumsum(operands[0], equation.params["axis"], self.names[here][0])]
            values.update(zip([equation.outvars[i] for i in used], results))
        return [read(jaxpr.outvars[i]) for i in wanted]

    def _cumsum(self, increments: Array, axis: int, name: str) -> Array:
        increments = jnp.moveaxis(increments, axis, 0)
        first = jnp.zeros_like(increments[0])
        if self.previous[name] is None:
            self.previous[name] = jnp.concatenate([first[None], jnp.cumsum(increments[:-1], 0)])
        self.cut.first[name], self.cut.following[name] = first, self.previous[name] + increments
        return jnp.moveaxis(self.cut.following[name], 0, axis)

    def _scan(self, equation: Any, operands: list[Any], used: list[int], here: tuple[int, ...]) -> list[Any]:
        names, body, length = self.names[here], equation.params["jaxpr"], equation.params["length"]
        constants, first, steps = _scan_parts(equation, operands)

        def step(carries: Sequence[Any], inputs: Sequence[Any], wanted: Sequence[int]) -> list[Any]:
            return self.evaluate(body.jaxpr, body.consts, [*constants, *carries, *inputs], wanted, here)

        # Carries with no given history, such as counters and lagged data, still run in sequence.
        running = [i for i, name in enumerate(names) if self.previous.get(name) is None]

        def advance(carries: list[Any], inputs: list[Any]) -> tuple[list[Any], list[Any]]:
            by_position = dict(zip(running, carries))
            return step([by_position.get(i, value) for i, value in enumerate(first)], inputs, running), carries

        run = lax.scan(advance, [first[i] for i in running], steps, length=length)[1] if running else []
        histories = [self.previous.get(name) for name in names]
        for position, history in zip(running, run):
            histories[position] = history

        cut = [i for i, name in enumerate(names) if name in self.previous]
        wanted = sorted({*used, *cut})
        results = dict(zip(wanted, jax.vmap(lambda c, x: step(c, x, wanted), axis_size=length)(histories, steps)))
        for i in cut:
            self.previous[names[i]] = histories[i]
            self.cut.first[names[i]], self.cut.following[names[i]] = jnp.asarray(first[i]), results[i]
        return [results[i][-1] if i < len(names) else results[i] for i in used]
