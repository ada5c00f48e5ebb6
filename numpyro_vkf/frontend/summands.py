"""Splits a density that is given as one number, such as a `numpyro.factor`, at its final sums.

Each array that is added up becomes a density of its own, whose elements can then be placed at their steps. It is cut
from the rest of the model at its linear predictors: the fewest numbers per element that carry the latent values in.
The choice of those decides only how fast and how close the Gaussian approximation is. The sum is exact for any choice.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array, lax

from numpyro_vkf.densities import Density, Summand, factor_density
from numpyro_vkf.frontend.metadata import SiteMetadata
from numpyro_vkf.outputs import Outputs
from numpyro_vkf.program.algebra import Algebra, is_elementwise
from numpyro_vkf.program.graph import Body, Equation
from numpyro_vkf.program.program import Interpreter, Program, trace
from numpyro_vkf.program.sources import is_float, joined
from numpyro_vkf.solvers import HALF_LOG_TWO_PI

_FLATTEST = 1e-30  # the precision of an element whose coefficient is zero
_OF_POSITIVES = ("log", "sqrt", "rsqrt", "lgamma")


class _WithPlainSums(Interpreter):
    """Writes every sum as a `reduce_sum`, a product of two vectors included."""

    def apply(self, equation: Equation, operands: list[Any], outputs: list[int]) -> list[Any]:
        if equation.name == "reduce_sum":
            return [lax.reduce_sum(operands[0], equation.params["axes"])]
        is_inner_product = equation.name == "dot_general" and not self.program.graph.types[equation.outputs[0]].shape
        if is_inner_product and all(jnp.ndim(x) == 1 for x in operands):
            return [jnp.sum(operands[0] * operands[1])]
        return super().apply(equation, operands, outputs)


class _Cut(NamedTuple):
    """A summand as a function of some variables."""

    predictors: tuple[int, ...]
    equations: tuple[Equation, ...]  # in order


class _Splitter:
    def __init__(self, program: Program) -> None:
        self.graph, self.interpreter = program.graph, Interpreter(program, {})
        self.producers = {variable: x for x in self.graph.body.equations for variable in x.outputs}
        sizes = {name: x.size for name, x in program.shapes.unconstrained.items()}
        sources = program.reach.variables
        self.largest = cache(lambda variable: max((sizes.get(x, 0) for x in sources.get(variable, ())), default=0))
        self._summed: set[int] = set()  # the variables that are linear in some sum
        for equation in self.graph.body.equations:
            if equation.name == "reduce_sum" or any(equation.inputs[i] in self._summed for i in self.addends(equation)):
                self._summed.update(equation.outputs)

    def algebra(self, variable: int) -> Algebra:
        """Which sites are the path is not known yet. It is taken to be the largest ones that reach the variable."""
        return Algebra(self.graph, lambda other: 2 * self.largest(other) >= self.largest(variable) > 0)

    def addends(self, equation: Equation) -> list[int]:
        return self.algebra(equation.outputs[0]).addends(equation) if len(equation.outputs) == 1 else []

    def summands(self, total: int, weight: Any, pull_back: Callable[[Equation, int, Any], Any]) -> Iterator[tuple]:
        """The variables that add up to `total`, each with its coefficients."""
        waiting = [(total, weight)]
        while waiting:
            variable, weight = waiting.pop()
            equation = self.producers.get(variable) if self.largest(variable) else None
            is_sum = equation is not None and (variable in self._summed or not is_elementwise(equation))
            if equation is not None and is_sum and (addends := self.addends(equation)):
                waiting += [(equation.inputs[i], pull_back(equation, i, weight)) for i in reversed(addends)]
            else:
                yield variable, weight

    def has_sum_in_a_scan(self, total: int) -> bool:
        found = (self.producers.get(variable) for variable, _ in self.summands(total, None, lambda *_: None))
        return any(equation is not None and equation.name == "scan" for equation in found)

    def _cuts(self, summand: int, shape: tuple[int, ...]) -> Iterator[_Cut]:
        """Ever earlier ones, for as long as the elements of `shape` stay apart."""
        algebra, cut = self.algebra(summand), _Cut((summand,), ())
        yield cut
        for equation in reversed(self.graph.body.equations):
            if not set(cut.predictors).isdisjoint(equation.outputs) and algebra.keeps_apart(equation, shape):
                kept = [x for x in cut.predictors if x not in equation.outputs]
                predictors = dict.fromkeys([*kept, *filter(algebra.is_moving, equation.inputs)])
                yield (cut := _Cut(tuple(predictors), (equation, *cut.equations)))

    def _choose(self, summand: int, shape: tuple[int, ...]) -> tuple[_Cut, str]:
        """A cut, and whether the summand is a "square", a function of a "residual", or some "other" one of it."""
        algebra, types, cuts = self.algebra(summand), self.graph.types, []

        def width(cut: _Cut) -> float:
            each = [types[x] for x in cut.predictors]
            return sum(math.ceil(x.size / math.prod(shape)) if is_float(x) else math.inf for x in each)

        for cut in self._cuts(summand, shape):
            if width(cut) == 1 and self.largest(summand) > 1 and algebra.degree(*cut, summand) == 2:
                return cut, "square"
            cuts.append(cut)

        def best_before(last: _Cut) -> _Cut:
            """The narrowest cut of which `last`'s predictors are linear functions, or `last` itself."""
            linear = next((i for i, x in enumerate(last.equations) if not algebra.addends(x)), len(last.equations))
            return min(cuts[len(last.equations) - linear : len(last.equations) + 1], key=width)

        single = next((cut for cut in reversed(cuts) if width(cut) == 1), cuts[0])
        difference = self.producers.get(single.predictors[0])
        is_difference = difference is not None and difference.name == "sub"
        if is_difference and single.equations and all(map(algebra.is_moving, difference.inputs)):  # type: ignore[union-attr]
            return best_before(single), "residual"
        cut = best_before(cuts[-1])
        # One element of a quadratic form is a saddle, and an operation that mixes elements hides their curvature.
        is_saddle = width(cut) > 1 and algebra.degree(*cut, summand) == 2
        if shape and (is_saddle or (len(cuts) == 1 and summand in self.producers)):
            return self._choose(summand, ())
        return cut, "other" if shape == types[summand].shape else "whole"

    def density(self, summand: int, weight: Array, read: Callable[[int], Any]) -> Density:
        cut, kind = self._choose(summand, self.graph.types[summand].shape)
        produced = {variable for equation in cut.equations for variable in equation.outputs}
        others = {x for equation in cut.equations for x in equation.inputs} - produced - {*cut.predictors}
        inputs = (*cut.predictors, *sorted(others - self.graph.literals.keys()))
        logged = {x.inputs[0] for x in cut.equations if x.name in _OF_POSITIVES} & {*cut.predictors}
        value, *operands = (jnp.log(read(x)) if x in logged else read(x) for x in inputs)

        def log_density(value: Array, operands: list[Any], weight: Array) -> Array:
            arguments = [jnp.exp(x) if variable in logged else x for variable, x in zip(inputs, [value, *operands])]
            each = weight * self.interpreter.evaluate(Body(inputs, cut.equations, ()), arguments, [summand])[0]
            return each.sum() if kind == "whole" else each

        if kind == "square":
            return _as_normal(partial(log_density, operands=operands, weight=weight), value, weight.shape)
        given = {"value": value, "operands": operands, "weight": weight}
        program = trace(lambda given: log_density(**given), given)
        return Density(Summand(program, operands, weight, kind == "residual"), value, jnp.ones(()))

    def split(self, out: Outputs, name: str, read: Callable[[int], Any]) -> list[Density]:
        """Densities that add up to the site's."""

        def pull_back(equation: Equation, position: int, weight: Array) -> Array:
            def linear(x: Array) -> Array:
                operands = [x if i == position else read(variable) for i, variable in enumerate(equation.inputs)]
                return self.interpreter.apply(equation, operands, [0])[0]

            like = self.graph.types[equation.inputs[position]]
            return jax.vjp(linear, jnp.zeros(like.shape, like.dtype))[1](weight)[0]

        total, densities, constant = self.graph.outputs.densities[name].fn.log_factor, [], jnp.zeros(())
        weight = jnp.broadcast_to(out.densities[name].weight, self.graph.types[total].shape).astype(float)
        for variable, coefficients in self.summands(total, weight, pull_back):
            if self.largest(variable) and coefficients.size:
                densities.append(self.density(variable, coefficients, read))
            else:
                constant += jnp.sum(coefficients * read(variable))
        return [*densities, factor_density(constant)]


def _as_normal(quadratic: Callable[[Array], Array], value: Array, shape: tuple[int, ...]) -> Density:
    """Its coefficients are read at zero, so that they do not seem to depend on the value."""

    def with_slope(x: Array) -> tuple[Array, Array]:
        return jax.jvp(lambda x: jnp.broadcast_to(quadratic(x), shape), (x,), (jnp.ones_like(x),))

    (constant, slope), (_, curvature) = jax.jvp(with_slope, (jnp.zeros(value.shape),), (jnp.ones(value.shape),))
    precision = _FLATTEST - curvature
    offset = constant + 0.5 * slope**2 / precision - 0.5 * jnp.log(precision) + HALF_LOG_TWO_PI
    residual = value.reshape(value.shape[: len(shape)]) - slope / precision
    return Density(dist.Normal(0.0, lax.rsqrt(precision), validate_args=False), residual, jnp.ones(()), offset)


def with_summands(program: Program, inputs: Mapping[str, Any], metadata: SiteMetadata) -> Program:
    """`program`, with the summands of each factor that a latent site reaches among its densities."""
    latent, densities = set(metadata.named("latent")), program.sources.densities
    names = [
        n for n, x in program.shapes.densities.items() if isinstance(x.fn, dist.Unit) and joined(densities[n]) & latent
    ]
    if not names:
        return program

    def rewritten(unrolls_scans: bool) -> _Splitter:
        interpreter = _WithPlainSums(program, {}, unrolls_scans=unrolls_scans)
        return _Splitter(trace(lambda given: interpreter.outputs(given, lambda out: out), dict(inputs)))

    splitter = rewritten(unrolls_scans=False)
    if any(splitter.has_sum_in_a_scan(splitter.graph.outputs.densities[name].fn.log_factor) for name in names):
        splitter = rewritten(unrolls_scans=True)

    def run(given: dict[str, Any]) -> Outputs:
        variables = [*splitter.graph.body.inputs, *splitter.producers]
        out, values = splitter.interpreter.outputs(given, lambda out: (out, {x: x for x in variables}))
        for site in names:
            for index, density in enumerate(
                splitter.split(out, site, partial(splitter.interpreter.read, values=values))
            ):
                out.densities[name := f"{site} (summand {index + 1})"] = density
                metadata.summands[name] = site
        return out

    return trace(run, dict(inputs))
