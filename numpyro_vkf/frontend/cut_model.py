"""The dependence analysis of a model whose recursions over time are cut."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_vkf.densities import log_density, own_log_density
from numpyro_vkf.frontend.tracing import TracedModel
from numpyro_vkf.outputs import KEY
from numpyro_vkf.program.degrees import Degree
from numpyro_vkf.program.dependence import Analysis, Using
from numpyro_vkf.program.labels import Dependence, broadcast, compact, join
from numpyro_vkf.program.program import Interpreter
from numpyro_vkf.program.sources import Carry
from numpyro_vkf.runtime.eager import is_on_host


class Reached(NamedTuple):
    """Something about each output of the cut model, by the name of a carry, a term, a site or a `StepOutput`."""

    first: dict[str, Any]  # the carries' first states
    next_state: dict[str, Any]
    terms: dict[str, Any]
    deterministic: dict[str, Any]
    step_outputs: dict[str, Any]

    def map(self, function: Callable[..., Any], *others: "Reached") -> "Reached":
        each = zip(self, *others)
        return Reached(*({name: function(*(x[name] for x in parts)) for name in parts[0]} for parts in each))


@dataclass(frozen=True)
class Span:
    """The labels that reach each element of one output."""

    dependence: Dependence
    shape: tuple[int, ...]
    using: Using  # what the pass looked at

    @property
    def lowest(self) -> Any:
        return broadcast(self.dependence.lowest, self.shape)

    @property
    def highest(self) -> Any:
        return broadcast(self.dependence.highest, self.shape)

    @property
    def label(self) -> Any:
        """The one label, or `NONE` or `TIED`."""
        return broadcast(self.dependence.label, self.shape)

    def ending_along(self, axis: int) -> "Span":
        """With each element also reached by its own index along `axis`, counted from 1."""
        own = np.arange(1, 1 + self.shape[axis]).reshape(-1, *[1] * (len(self.shape) - axis - 1))
        return replace(self, dependence=join(self.dependence, Dependence.of(np.broadcast_to(own, self.shape))))

    @property
    def width(self) -> Any:
        """The most by which the labels on one element differ."""
        return (compact(self.highest) - compact(self.lowest)).max(initial=0)


class CutModel:
    """Its inputs are the latent sites and each carry's previous states. Only dependence is followed through it.

    Args:
        carries: Those to cut.
        taps: Step outputs that the rest of the model reads from inputs of their own.
        whole_densities: Every site's density is a term, followed to its value and not to its linear predictors.
    """

    def __init__(
        self,
        traced: TracedModel,
        carries: Sequence[Carry],
        taps: Collection[str] = (),
        *,
        whole_densities: bool = False,
    ) -> None:
        program, self.metadata, self.traced = traced.program, traced.metadata, traced
        self.carries, self._whole_densities = {carry.name: carry for carry in carries}, whole_densities
        self.latents = list(program.shapes.unconstrained)
        self.families = traced.whole_families() if whole_densities else traced.families(self.latents)
        self.step_outputs = {x.name: x for x in program.reach.step_outputs if self.carries.keys() & set(x.carries)}
        types = {name: carry.history for name, carry in self.carries.items()}
        types |= {name: self.step_outputs[name].like for name in taps}
        self.shapes = {name: like.shape for name, like in (program.shapes.unconstrained | types).items()}
        deterministic = [
            name
            for name in self.metadata.named("deterministic")
            if isinstance(like := program.shapes.values[name], jax.ShapeDtypeStruct)
            and like.dtype.kind == "f"
            and KEY not in program.sources.values[name]
        ]

        def run(given: dict[str, Any]) -> tuple[Reached, dict[str, list]]:
            read: dict[str, Any] = {name: partial(given.get, name) for name in self.step_outputs}
            interpreter = Interpreter(program, {x: given[x] for x in self.carries}, unrolls_scans=True, taps=read)
            out = interpreter.outputs(given, lambda out: out._replace(corrections={}))
            deciding = {name: out.deciding(name) for name in (self.families if whole_densities else traced.terms)}
            terms = {name: jax.tree.leaves(out.densities[name]) for name in deciding}
            for name, family in self.families.items():
                density = out.densities[name]
                deciding[name] += own_log_density(density, family.is_latent)
                if whole_densities:
                    terms[name] = [
                        jnp.broadcast_to(density.weight * log_density(density, family.is_latent), family.shape)
                    ]
            values = {name: out.values[name] for name in deterministic + self.latents}
            return Reached(*interpreter.cut, terms, values, interpreter.tapped), deciding

        self.analysis = Analysis(run, traced.input_shapes | types)
        self._output_shapes = self.analysis.graph.output_shapes[0]

    def degrees(self, degrees: Mapping[str, Degree]) -> tuple[Reached, dict[str, Degree]]:
        """For inputs of these degrees: each output's array of degrees, and the highest in each term's density.

        A term has a list, with an array for each leaf of its `Density`.
        """
        inputs = {name: Dependence.of(np.zeros((1,) * len(self.shapes[name])), x) for name, x in degrees.items()}
        outputs = self.analysis(inputs)
        found, deciding = jax.tree.map(lambda x: x.degree, outputs, is_leaf=lambda x: isinstance(x, Dependence))
        return found, {name: Degree(max(x.max() for x in arrays)) for name, arrays in deciding.items()}

    def spans(self, labels: Mapping[str, Any], using: Using) -> Reached:
        """The `Span` of each output. An input has a label for each element, or a `Dependence`."""
        inputs = {name: x if isinstance(x, Dependence) else Dependence.of(x) for name, x in labels.items()}
        found = self.analysis(inputs, using)[0]
        terms = {
            name: Span(self._of_term(name, found.terms[name]), x.shape, using) for name, x in self.families.items()
        }
        sites = {name: x for name, x in found.deterministic.items() if name not in self.latents}
        found = found._replace(terms={}, deterministic=sites)
        return found.map(lambda x, like: Span(x, like.shape, using), self._output_shapes)._replace(terms=terms)

    def _of_term(self, name: str, leaves: list[Dependence]) -> Dependence:
        if self._whole_densities:
            return leaves[0]
        parts = []
        for leaf in self.families[name].leaves:
            event_axes = tuple(range(-len(leaf.event_shape), 0))
            parts.append(Dependence(*(x.max(event_axes) for x in leaves[leaf.position])))
        return join(*parts)

    def follow(self, labels: Mapping[str, Any], using: Using) -> Reached:
        """The one label that reaches each element of each output, or `NONE` or `TIED`."""
        return self.spans(labels, using).map(lambda span: span.label)

    def closest_spans(self, labels: Mapping[str, Any], closer_looks: Iterable[Using] = (Using.ZEROS,)) -> Reached:
        """`spans`, which looks at the data only for the outputs that would be tied without them.

        A window that is already short is not narrowed, since its end would then move with the zeros in the data.
        """
        found = self.spans(labels, Using.INDICES)

        def is_tied(span: Span) -> bool:
            return is_on_host(span.dependence) and span.width > 0

        for using in closer_looks:
            if any(map(is_tied, jax.tree.leaves(found))):
                widest = max(int(compact(x).max() - compact(x).min()) for x in labels.values())

                def better(old: Span, new: Span, widest: int = widest) -> Span:
                    is_untied = is_on_host(new.dependence) and new.width == 0
                    is_long = is_tied(old) and 2 * old.width >= widest
                    return new if is_tied(old) and (is_untied or is_long or not is_on_host(new.dependence)) else old

                found = found.map(better, self.spans(labels, using))
        return found

    def label(self, labels: Mapping[str, Any], closer_looks: Iterable[Using] = (Using.ZEROS,)) -> Reached:
        """As `follow`, from the `closest_spans`."""
        return self.closest_spans(labels, closer_looks).map(lambda span: span.label)
