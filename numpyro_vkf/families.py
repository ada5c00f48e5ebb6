"""Linear predictors: the few unconstrained numbers per element through which the path enters a site's density."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.transforms import biject_to

from numpyro_vkf.densities import Density, has_density_of, inner_distributions, is_location_family, log_density
from numpyro_vkf.grid import Block, Scatter
from numpyro_vkf.program.degrees import AFFINE, EXPONENTIAL, LOGISTIC, OTHER, Degree
from numpyro_vkf.program.program import trace

# Families whose log density is concave in their residual, and in any one of their unconstrained parameters.
_CONCAVE = (
    dist.Normal,
    dist.Laplace,
    dist.AsymmetricLaplace,
    dist.AsymmetricLaplaceQuantile,
    dist.Logistic,
    dist.Poisson,
    dist.GammaPoisson,
    dist.BernoulliLogits,
    dist.BernoulliProbs,
    dist.BinomialLogits,
    dist.BinomialProbs,
    dist.Exponential,
)

_STATIC = {"static": True}


class Leaf(NamedTuple):
    """An array in a `Density` that depends on the path."""

    position: int  # among the density's leaves
    kind: str  # how it is unconstrained: a key of _BIJECTIONS, or "residual"
    event_shape: tuple[int, ...]
    is_scale: bool

    @property
    def linear_degree(self) -> Degree:
        """The one that its link turns into an affine linear predictor."""
        return {"positive": EXPONENTIAL, "simplex": EXPONENTIAL, "unit": LOGISTIC}.get(self.kind, AFFINE)


_BIJECTIONS = {
    "real": constraints.real,
    "positive": constraints.positive,
    "unit": constraints.unit_interval,
    "simplex": constraints.positive,  # in logs, and normalised on the way back
}


@dataclass(frozen=True)
class Family:
    """A site's log density as a function of k linear predictors per element. A `Density` holds everything else."""

    shape: tuple[int, ...]  # of the elements
    leaves: tuple[Leaf, ...]
    is_latent: bool
    is_standardised: bool  # the one predictor is residual / scale
    is_gaussian: bool  # and the log density is a constant less half its square
    is_concave: bool

    @property
    def is_residual(self) -> tuple[bool, ...]:
        return tuple(leaf.kind == "residual" for leaf in self.leaves for _ in range(math.prod(leaf.event_shape)))

    @property
    def is_scale(self) -> tuple[bool, ...]:
        return tuple(leaf.is_scale for leaf in self.leaves for _ in range(math.prod(leaf.event_shape)))

    @property
    def is_linked(self) -> tuple[bool, ...]:
        """Whether each predictor is the log or the logit of a parameter. The density is smooth in those."""
        return tuple(leaf.linear_degree != AFFINE for leaf in self.leaves for _ in range(math.prod(leaf.event_shape)))

    def has_linear_predictors(self, degrees: Sequence[Any]) -> bool:
        """Whether they are affine, given an array of degrees for each of the density's leaves."""
        each = [(degrees[leaf.position], leaf.linear_degree) for leaf in self.leaves]
        return all(((found <= OTHER) | (found == wanted)).all() for found, wanted in each)

    def predictors(self, density: Density) -> Array:
        """(*elements, k), and zero where an element is masked."""
        arrays, parts = jax.tree.leaves(density), []
        for leaf in self.leaves:
            array = jnp.broadcast_to(arrays[leaf.position], self.shape + leaf.event_shape)
            parts.append(_unconstrain(leaf.kind, array.reshape(*self.shape, -1)))
        joined = jnp.concatenate(parts, -1)
        if self.is_standardised:
            joined = joined / jnp.asarray(density.fn.scale)[..., None]
        return jnp.where(self.weight(density)[..., None] > 0, joined, 0.0)

    def pick(self, densities: Density, choose: Callable[[Array], Array]) -> Density:
        """One density from several on axis 0. `choose` takes (several, *elements, ...) to (*elements, ...)."""
        arrays, tree = jax.tree.flatten(densities)
        picked = [array[0] for array in arrays]
        for leaf in self.leaves:
            whole = jax.vmap(partial(jnp.broadcast_to, shape=self.shape + leaf.event_shape))(arrays[leaf.position])
            picked[leaf.position] = choose(whole)
        return jax.tree.unflatten(tree, picked)

    def units(self, density: Density) -> Array:
        """A change in each predictor that the density would notice: (*elements, k)."""
        scale = 1.0 if self.is_standardised else getattr(density.fn, "scale", 1.0)
        units = [jnp.broadcast_to(scale if is_residual else 1.0, self.shape) for is_residual in self.is_residual]
        return jnp.stack(units, -1)

    def magnitude(self, density: Density) -> Array:
        """Of a residual's two sides, in units of the noise."""
        return jnp.broadcast_to(density.magnitude / density.fn.scale if self.is_standardised else 0.0, self.shape)

    def weight(self, density: Density) -> Array:
        return jnp.broadcast_to(density.weight, self.shape)

    def _moved(self, density: Density, predictors: Array) -> Density:
        if self.is_standardised:
            predictors = predictors * jnp.asarray(density.fn.scale)[..., None]
        arrays, tree = jax.tree.flatten(density)
        start = 0
        for leaf in self.leaves:
            size = math.prod(leaf.event_shape)
            part = predictors[..., start : start + size].reshape(self.shape + leaf.event_shape)
            arrays[leaf.position] = _constrain(leaf.kind, part)
            start += size
        return jax.tree.unflatten(tree, arrays)

    def log_density(self, density: Density, predictors: Array) -> Array:
        weight = self.weight(density)
        return jnp.where(weight > 0, weight * log_density(self._moved(density, predictors), self.is_latent), 0.0)

    def redraw(self, density: Density, predictors: Array | None, key: Array) -> Array:
        """How far a fresh draw lies above each element's value: (*elements, *event). With None, nothing is moved."""
        fn, value, *_ = jax.tree.map(jnp.asarray, density) if predictors is None else self._moved(density, predictors)
        set_batch_shape(fn, self.shape)
        drawn = biject_to(fn.support).inv(fn.sample(key)) if self.is_latent else fn.sample(key)
        return 1.0 * drawn - value


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Term:
    """A density whose elements each belong to one cell of the grid."""

    placement: Block | Scatter
    family: Family = field(metadata=_STATIC)
    is_affine: bool = field(default=False, metadata=_STATIC)  # its distribution's parameters are affine in the path
    is_curved: bool = field(
        default=False, metadata=_STATIC
    )  # not even their logs or logits, the linear predictors, are
    has_sampler: bool = field(default=True, metadata=_STATIC)  # a factor or a summand has none


def set_batch_shape(fn: Any, shape: tuple[int, ...]) -> None:
    """Stacking and moving change a distribution's parameters, but not the shapes that its samplers go by."""
    fn._batch_shape = shape
    for name, inner in inner_distributions(fn):
        own = _is_component(fn, name) + max(0, fn.event_dim - inner.event_dim) * (name != "_mixing_distribution")
        set_batch_shape(inner, shape + inner.batch_shape[len(inner.batch_shape) - own :])


def _is_component(fn: Any, attribute: str) -> bool:
    return isinstance(fn, dist.MixtureSameFamily) and attribute == "_component_distribution"


def _unconstrain(kind: str, value: Array) -> Array:
    if kind in ("real", "residual"):
        return value
    # A rate or a probability of exactly 0 or 1 carries no information about the path.
    info = jnp.finfo(value.dtype)
    value = jnp.clip(value, 1e-18, 1 - info.epsneg if kind == "unit" else None)
    return jnp.log(value) - jnp.log1p(-value) if kind == "unit" else jnp.log(value)


def _constrain(kind: str, value: Array) -> Array:
    if kind == "simplex":
        return jax.nn.softmax(value)
    return value if kind == "residual" else biject_to(_BIJECTIONS[kind])(value)


def constraint_kind(constraint: Any) -> str:
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    if constraint in (constraints.positive, constraints.nonnegative):
        return "positive"
    return {id(constraints.unit_interval): "unit", id(constraints.simplex): "simplex"}.get(id(constraint), "real")


def _parameters(fn: Any, extra_dims: int = 0) -> dict[int, tuple[str, int, bool]]:
    """Kind, event rank and whether it is a scale, for a distribution whose leaves are their own positions."""
    declared: dict[str, Any] = {}
    for cls in reversed(type(fn).__mro__):
        declared |= vars(cls).get("arg_constraints", {})
    found = {}
    for name, value in vars(fn).items():
        if name not in type(fn).gather_pytree_data_fields():
            continue
        if isinstance(value, int) and name in declared and not constraints.is_dependent(declared[name]):
            found[value] = (constraint_kind(declared[name]), declared[name].event_dim + extra_dims, name != "loc")
    for name, inner in inner_distributions(fn):
        found |= _parameters(inner, extra_dims + _is_component(fn, name) + getattr(fn, "reinterpreted_batch_ndims", 0))
    return found


def _broadcasts(shape: tuple[int, ...], into: tuple[int, ...]) -> bool:
    return len(shape) <= len(into) and all(size in (1, full) for size, full in zip(shape[::-1], into[::-1]))


def _event_axes(shapes: Density, is_latent: bool) -> dict[int, tuple[str, int, bool]]:
    """As `_parameters`, for the leaves of a whole density."""
    arrays, tree = jax.tree.flatten(shapes)
    positions, fn = jax.tree.unflatten(tree, range(len(arrays))), shapes.fn
    value_rank = fn.event_dim
    if is_latent and not fn.support.is_discrete and value_rank > 1:
        value_rank = len(biject_to(fn.support).inverse_shape(fn.event_shape))
    kind = "residual" if is_location_family(fn) else "real"
    return _parameters(positions.fn) | {positions.value: (kind, value_rank, False)}


def event_ranks(shapes: Density, is_latent: bool) -> list[int]:
    """For each leaf, how many of its last axes belong to one element."""
    known = _event_axes(shapes, is_latent)
    return [known[i][1] if i in known else 0 for i in range(len(jax.tree.leaves(shapes)))]


def describe(shapes: Density, moves: Sequence[bool], is_latent: bool) -> Family:
    """The family of a density with these `shapes`, whose leaves depend on the path where `moves` says so."""
    arrays, tree = jax.tree.flatten(shapes)

    def from_leaves(leaves: dict[str, Array]) -> Array:
        return log_density(jax.tree.unflatten(tree, [leaves[str(i)] for i in range(len(arrays))]), is_latent)

    program = trace(from_leaves, {str(i): array for i, array in enumerate(arrays)})
    fn, parameters = shapes.fn, _event_axes(shapes, is_latent)
    is_location = is_location_family(fn)

    shape, leaves = jnp.broadcast_shapes(program.shapes.shape, shapes.weight.shape), []
    for position, array in enumerate(arrays):
        if moves[position] and str(position) in program.sources and jnp.issubdtype(array.dtype, jnp.floating):
            kind, rank, is_scale = parameters.get(position, ("real", 0, False))
            while not _broadcasts(array.shape[: array.ndim - rank], shape):  # a transform declares no event axes
                rank += 1
            leaves.append(Leaf(position, kind, array.shape[array.ndim - rank :], is_scale and is_location))

    only_residual = [leaf.kind for leaf in leaves] == ["residual"]
    is_standardised = only_residual and fn.event_dim == 0 and "scale" in vars(fn)
    has_residual = any(leaf.kind == "residual" for leaf in leaves)
    return Family(
        shape=shape,
        leaves=tuple(leaves),
        is_latent=is_latent,
        is_standardised=is_standardised,
        is_gaussian=is_standardised and has_density_of(fn, dist.Normal),
        is_concave=len(leaves) == 1 and has_density_of(fn, *_CONCAVE, *[dist.StudentT] * (not has_residual)),
    )
