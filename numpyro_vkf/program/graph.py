"""Flattens a jaxpr into a list of equations, with its data hoisted out. The only module that reads jaxprs."""

import hashlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal, primitives

_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "remat2": "jaxpr"}  # and the parameter that holds the body
_CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")
SOLUTION = "the solution of an iteration"  # marks, for the analysis, what a loop with its own derivative returns
# Formulas are full of small halves. Left in the code, where XLA folds them, they save a sixth of its time.
_FOLDED = frozenset(x / 2 for x in range(-64, 65))


class Equation(NamedTuple):
    """One primitive operation. Variables are numbers. A scan has a `body`, and its `params` are plain numbers.

    The `parts` of a `cond` are its branches, and those of a `while` are its condition and its body.
    """

    primitive: Any
    params: dict[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    body: "Body | None" = None
    parts: tuple["Body", ...] = ()

    @property
    def name(self) -> str:
        return self.primitive.name

    @property
    def bodies(self) -> tuple["Body", ...]:
        return (self.body,) if self.body else self.parts

    def scan_parts(self, values: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """`values`, one for each of a scan's inputs, split into its constants, carries and per-step inputs."""
        first = self.params["num_consts"]
        last = first + self.params["num_carry"]
        return list(values[:first]), list(values[first:last]), list(values[last:])

    def while_parts(self, values: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """The same for a `while`: its condition's constants, its body's, and its carries."""
        first = self.params["cond_nconsts"]
        last = first + self.params["body_nconsts"]
        return list(values[:first]), list(values[first:last]), list(values[last:])


class Body(NamedTuple):
    """A function. Its equations may also read the graph's constants."""

    inputs: tuple[int, ...]
    equations: tuple[Equation, ...]
    outputs: tuple[int, ...]

    def all_equations(self) -> Iterator[Equation]:
        """Its own, and those in the bodies of its loops and branches."""
        for equation in self.equations:
            yield equation
            for inner in equation.bodies:
                yield from inner.all_equations()

    def needed_for(self, wanted: Iterable[int]) -> list[Equation]:
        """The equations that the `wanted` variables depend on, in order."""
        needed, schedule = set(wanted), []
        for equation in reversed(self.equations):
            if not needed.isdisjoint(equation.outputs):
                schedule.append(equation)
                needed.update(equation.inputs)
        return schedule[::-1]


@dataclass(frozen=True, repr=False)
class Graph:
    """A traced function without its data. Graphs that compute the same thing are equal, and share compiled code."""

    digest: str
    body: Body = field(compare=False)
    types: tuple[jax.ShapeDtypeStruct, ...] = field(compare=False)  # of each variable
    arrays: tuple[int, ...] = field(compare=False)  # the variables that hold hoisted arrays
    scalars: tuple[int, ...] = field(compare=False)  # and hoisted floats
    literals: dict[int, Any] = field(compare=False)  # integers, `_FOLDED` and infinities: part of the structure
    inputs: dict[str, Any] = field(compare=False)  # pytrees, with a variable for each leaf
    outputs: Any = field(compare=False)
    output_shapes: Any = field(compare=False)

    def __repr__(self) -> str:
        """It enters the digest of a graph that has this one among its outputs."""
        return f"Graph({self.digest})"


class _Builder:
    def __init__(self, primal_only: bool) -> None:
        self.primal_only = primal_only
        self.types: list[jax.ShapeDtypeStruct] = []
        self.arrays: dict[int, Any] = {}
        self.scalars: dict[int, Any] = {}
        self.literals: dict[int, Any] = {}
        self.description: list[Any] = []  # all that equal graphs have in common

    def variable(self, like: Any) -> int:
        self.types.append(jax.ShapeDtypeStruct(getattr(like, "shape", ()), getattr(like, "dtype", bool)))
        return len(self.types) - 1

    def constant(self, value: Any, aval: Any) -> int:
        variable = self.variable(aval)
        if aval.shape or isinstance(value, jax.Array):
            self.arrays[variable] = value
        elif aval.dtype == jnp.result_type(float) and np.isfinite(value) and float(value) not in _FOLDED:
            self.scalars[variable] = float(value)
        else:
            self.literals[variable] = np.array(value, aval.dtype)
        return variable

    def body(self, jaxpr: Any) -> Body:
        inputs = tuple(self.variable(var.aval) for var in jaxpr.invars)
        equations: list[Equation] = []
        outputs = self.inline(jaxpr, inputs, equations)
        self.description.append((inputs, outputs))
        return Body(inputs, tuple(equations), outputs)

    def inline(self, jaxpr: Any, inputs: Sequence[int], equations: list[Equation]) -> tuple[int, ...]:
        """Append the jaxpr's equations, applied to `inputs`. Returns its outputs."""
        constants = zip(jaxpr.constvars, getattr(jaxpr, "consts", ()))
        variables = dict(zip(jaxpr.invars, inputs)) | {var: self.constant(x, var.aval) for var, x in constants}

        def read(atom: Any) -> int:
            return self.constant(atom.val, atom.aval) if isinstance(atom, Literal) else variables[atom]

        for source in jaxpr.eqns:
            variables.update(zip(source.outvars, self.add(source, tuple(map(read, source.invars)), equations)))
        return tuple(map(read, jaxpr.outvars))

    def inline_custom(self, jaxpr: Any, inputs: Sequence[int], equations: list[Equation]) -> tuple[int, ...]:
        """A solver's result jumps with its number of iterations, but only within its tolerance."""
        first, results = len(equations), self.inline(jaxpr, inputs, equations)
        if not any(x.name == "while" for x in Body((), tuple(equations[first:]), ()).all_equations()):
            return results
        marked = tuple(self.variable(self.types[variable]) for variable in results)
        equations += [Equation(primitives.name_p, {"name": SOLUTION}, (x,), (y,)) for x, y in zip(results, marked)]
        return marked

    def add(self, source: Any, inputs: tuple[int, ...], equations: list[Equation]) -> tuple[int, ...]:
        name, params = source.primitive.name, dict(source.params)
        if name in _CALLS:
            return self.inline(params[_CALLS[name]], inputs, equations)
        if self.primal_only and (platforms := params.get("branches_platforms")):
            chosen = next(i for i, names in enumerate(platforms) if names is None or "cpu" in names)
            return self.inline(params["branches"][chosen], inputs[1:], equations)
        if self.primal_only and name in _CUSTOM_DERIVATIVES:
            return self.inline_custom(params["call_jaxpr"], inputs, equations)
        if self.primal_only and name == "call_hi_primitive":  # such as `searchsorted`, which JAX 0.12 keeps whole
            expanded = jax.make_jaxpr(partial(source.primitive.to_lojax, **params))(*(x.aval for x in source.invars))
            return self.inline(expanded, inputs, equations)
        if self.primal_only and name == "custom_linear_solve":
            counts = params["const_lengths"]
            closure = inputs[counts.matvec + counts.vecmat :][: counts.solve]
            return self.inline(params["jaxprs"].solve, closure + inputs[sum(counts) :], equations)

        outputs, body = tuple(self.variable(var.aval) for var in source.outvars), None
        if self.primal_only and name == "cond":
            cases = zip(*(self.inline(branch, inputs[1:], equations) for branch in params["branches"]))
            equations += [Equation(lax.select_n_p, {}, (inputs[0], *c), (out,)) for c, out in zip(cases, outputs)]
            return outputs
        if name == "scan":
            body = self.body(params["jaxpr"])
            # What is scanned over has one more axis outside the body than inside it.
            unstacked = [
                sum(self.types[outer].ndim == self.types[inner].ndim for outer, inner in zip(*variables))
                for variables in ((inputs, body.inputs), (outputs, body.outputs))
            ]
            params = {key: params[key] for key in ("length", "reverse", "unroll")}
            params |= {"num_consts": unstacked[0] - unstacked[1], "num_carry": unstacked[1]}
        parts: tuple[Body, ...] = ()
        if name == "cond" and "branches_platforms" not in params:
            parts = tuple(map(self.body, params.pop("branches")))
        elif name == "while":
            parts = self.body(params.pop("cond_jaxpr")), self.body(params.pop("body_jaxpr"))
        if name in _CUSTOM_DERIVATIVES:  # the derivative's rule holds its own copy of what the function closes over
            closure = inputs[: params["num_consts"]]
            self.description += [_content(self.arrays[variable]) for variable in closure if variable in self.arrays]
            self.description.append(_describe(params["call_jaxpr"]))
        self.description.append((name, inputs, outputs, name in _CUSTOM_DERIVATIVES or _describe(params)))
        equations.append(Equation(source.primitive, params, inputs, outputs, body, parts))
        return outputs


def primal_body(equation: Equation) -> Body:
    """Of a function with a custom derivative. Its variables are its own."""
    return _Builder(primal_only=True).body(equation.params["call_jaxpr"])


def _content(array: Any) -> Any:
    return id(array) if isinstance(array, jax.core.Tracer) else hashlib.sha256(np.asarray(array).tobytes()).digest()


def _describe(value: Any) -> Any:
    """A parameter in full. A jaxpr that stays inside an operation keeps its constants, so they count too."""
    if hasattr(value, "eqns"):
        builder = _Builder(primal_only=False)
        builder.body(value)
        arrays = list(map(_content, builder.arrays.values()))
        return builder.description, builder.types, builder.literals, builder.scalars, arrays
    if isinstance(value, dict):
        return {key: _describe(item) for key, item in value.items()}
    return list(map(_describe, value)) if isinstance(value, tuple | list) else value


def build_graph(
    function: Callable[[dict[str, Any]], Any], inputs: dict[str, Any], *, primal_only: bool = False
) -> tuple[Graph, list[Any], np.ndarray]:
    """Trace `function` on a dict of arrays, or of their shapes. Also returns the hoisted arrays and floats.

    A `primal_only` graph is for analysis: it looks inside custom derivatives and takes every branch of a `cond`.
    """
    # JAX keeps a trace, and with it its copy of each NumPy array, for as long as the traced function lives.
    with jax.default_matmul_precision("highest"):
        jaxpr, shapes = jax.make_jaxpr(lambda given: function(given), return_shape=True)(inputs)
    builder, tree = _Builder(primal_only), jax.tree.structure(shapes)
    body = builder.body(jaxpr)
    with np.printoptions(threshold=sys.maxsize, floatmode="unique"):
        types = [(x.shape, x.dtype) for x in builder.types]
        text = repr((builder.description, types, builder.literals, list(builder.scalars), tree, sorted(inputs)))
    graph = Graph(
        digest=hashlib.sha256(text.encode()).hexdigest(),
        body=body,
        types=tuple(builder.types),
        arrays=tuple(builder.arrays),
        scalars=tuple(builder.scalars),
        literals=builder.literals,
        inputs=jax.tree.unflatten(jax.tree.structure(inputs), body.inputs),
        outputs=jax.tree.unflatten(tree, body.outputs),
        output_shapes=shapes,
    )
    return graph, list(builder.arrays.values()), np.array(list(builder.scalars.values()), jnp.result_type(float))
