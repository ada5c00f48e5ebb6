"""A site's distribution in a standard form."""

import copy
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.transforms import biject_to

from numpyro_vkf.program.program import Program
from numpyro_vkf.solvers.linalg import solve_lower


class Density(NamedTuple):
    """A site's log density, element by element: `weight * (fn.log_prob(value) + offset)`.

    A latent site's value is unconstrained. A location family is centred, so its value is the residual.
    """

    fn: Any
    value: Array
    weight: Array  # zero where an observation is masked
    offset: Any = 0.0
    magnitude: Any = 0.0  # of the numbers that the residual is a difference of


class Summand(dist.Distribution):
    """One of the arrays that a factor adds up: a `program` of its value, its other `operands` and its `weight`."""

    support = constraints.real
    pytree_data_fields = ("program", "operands", "weight")
    pytree_aux_fields = ("is_of_a_residual",)

    def __init__(self, program: Program, operands: list[Any], weight: Array, is_of_a_residual: bool) -> None:
        self.program, self.operands, self.weight, self.is_of_a_residual = program, operands, weight, is_of_a_residual
        super().__init__(program.shapes.shape, validate_args=False)

    def log_prob(self, value: Array) -> Array:
        return self.program.run({"value": value, "operands": self.operands, "weight": self.weight})


def factor_density(log_factor: Array) -> Density:
    """As `numpyro.factor` gives."""
    return Density(dist.Unit(log_factor, validate_args=False), jnp.zeros((*log_factor.shape, 0)), jnp.ones(()))


def is_given_as_a_density(fn: Any) -> bool:
    """Whether it is a distribution over arrays that may hide a chain, which only its `log_prob` would show."""
    owner = next(cls for cls in type(fn).__mro__ if "log_prob" in vars(cls))
    may_wrap_a_chain = type(fn) in (dist.TransformedDistribution, dist.EulerMaruyama)
    return bool(fn.event_dim) and (may_wrap_a_chain or not owner.__module__.startswith("numpyro."))


def has_density_of(fn: Any, *classes: type) -> bool:
    """`isinstance`, but false for a subclass that changes the density."""
    return any(isinstance(fn, cls) and type(fn).log_prob is cls.log_prob for cls in classes)  # type: ignore[attr-defined]


def inner_distributions(fn: Any) -> Iterator[tuple[str, Any]]:
    """The distributions that `fn` is built from, each with the name of the attribute that holds it."""
    for name, value in vars(fn).items():
        for inner in value if isinstance(value, list | tuple) else [value]:
            if isinstance(inner, dist.Distribution):
                yield name, inner


def unwrap(fn: Any) -> tuple[Any, Any]:
    """The distribution under all masks, expansions and `to_event`s, and the mask on its elements."""
    masks = []
    while has_density_of(fn, dist.MaskedDistribution, dist.ExpandedDistribution, dist.Independent):
        if isinstance(fn, dist.MaskedDistribution):
            masks.append((fn._mask, fn.event_dim))
        fn = fn.base_dist
    if any(part is False for part, _ in masks):
        return fn, False
    mask: Any = True
    for part, event_dim in masks:
        mask = mask & jnp.reshape(part, jnp.shape(part) + (1,) * (event_dim - fn.event_dim))
    return fn, mask


def with_numbers_as_data(fn: Any) -> Any:
    """A prior whose plain numbers are arrays, so that editing them compiles nothing.

    Only NumPyro's own continuous families are rebuilt. A class of the user's may lose attributes on the way.
    """
    numbers = [leaf for leaf in jax.tree.leaves(fn) if type(leaf) in (int, float)]
    if not numbers or not _is_numpyros(fn) or fn.support.is_discrete:
        return fn
    with jax.core.eval_context():
        return jax.tree.map(lambda x: jax.device_put(float(x)) if type(x) in (int, float) else x, fn)


def _is_numpyros(fn: Any) -> bool:
    parts = [fn, *getattr(fn, "transforms", ())]
    is_own = all(type(part).__module__.startswith("numpyro.") for part in parts)
    return is_own and all(_is_numpyros(inner) for _, inner in inner_distributions(fn))


def observed_density(fn: Any, mask: Any, value: Array, scale: Any) -> Density:
    if mask is not True and not isinstance(fn, dist.Unit):
        seen = jnp.reshape(mask, jnp.shape(mask) + (1,) * fn.event_dim)
        value = jnp.where(seen, value, fn.support.feasible_like(value))
    weight = jnp.asarray(mask, float) * scale
    if has_density_of(fn, dist.LogNormal):
        return _centred(Density(dist.Normal(fn.loc, fn.scale), jnp.log(value), weight, -jnp.log(value)))
    return _centred(Density(fn, value, weight))


def latent_density(fn: Any, unconstrained: Array, offset: Any = 0.0) -> Density:
    if has_density_of(fn, dist.LogNormal):
        fn = dist.Normal(fn.loc, fn.scale)
    return _centred(Density(fn, unconstrained, jnp.ones(()), offset))


def with_loc(fn: Any, change: Callable[[Any], Any]) -> Any:
    """A copy with its `loc` changed. A distribution that wraps another holds a second copy of it there."""
    fn = copy.copy(fn)
    fn.loc = change(fn.loc)
    for name, inner in list(inner_distributions(fn)):
        if getattr(fn, name) is inner and "loc" in vars(inner):
            setattr(fn, name, with_loc(inner, change))
    return fn


@lru_cache(maxsize=64)
def _is_shift_invariant(tree: Any) -> bool:
    """For a distribution of the user's own, whose `loc` need not be a location."""
    with jax.core.eval_context():
        try:
            fn = jax.tree.unflatten(tree, np.linspace(0.6, 0.9, tree.num_leaves))
            residuals = np.array([-1.3, 0.4, 2.1])
            each = [with_loc(fn, partial(np.full_like, fill_value=x)).log_prob(x + residuals) for x in (0, 0.7, -2)]
        except (TypeError, ValueError, IndexError, AttributeError):  # it needs parameters of some other form
            return False
    return all(np.allclose(found, each[0], atol=1e-4) for found in each)


def is_location_family(fn: Any) -> bool:
    """Whether the density depends on the value and on `loc` only through their difference."""
    if isinstance(fn, Summand):
        return fn.is_of_a_residual
    is_real = fn.support in (constraints.real, constraints.real_vector)
    if not is_real or "loc" not in vars(fn) or isinstance(fn, dist.TransformedDistribution):
        return False
    owner = next(cls for cls in type(fn).__mro__ if "log_prob" in vars(cls))
    return owner.__module__.startswith("numpyro.") or _is_shift_invariant(jax.tree.structure(fn))


def _centred(density: Density) -> Density:
    fn = density.fn
    if not is_location_family(fn):
        return density
    residual, density = density.value - fn.loc, density._replace(magnitude=jnp.abs(density.value))
    if has_density_of(fn, dist.MultivariateNormal):  # as a product of its conditionals
        scale = jnp.diagonal(fn.scale_tril, axis1=-2, axis2=-1)
        residual = solve_lower(fn.scale_tril / scale[..., None, :], residual[..., None])[..., 0]
        return density._replace(fn=dist.Normal(0.0, scale), value=residual, weight=density.weight[..., None])
    return density._replace(fn=with_loc(fn, lambda loc: jnp.zeros(jnp.shape(loc))), value=residual)


def log_density(density: Density, is_latent: bool) -> Array:
    """The unweighted log density of each element."""
    fn, value = copy.copy(density.fn), density.value
    fn._validate_args = False
    with jax.default_matmul_precision("highest"):
        if not is_latent or isinstance(fn, Summand | dist.Unit) or fn.support.is_discrete:
            return fn.log_prob(value) + density.offset
        transform = biject_to(fn.support)
        constrained = transform(value)
        return fn.log_prob(constrained) + transform.log_abs_det_jacobian(value, constrained) + density.offset


def own_log_density(density: Density, is_latent: bool) -> list[Array]:
    """The log density, if some class in it is the user's own and so may hold a threshold. Otherwise nothing."""

    def classes(tree: Any) -> Iterator[type]:
        yield from tree.node_data()[:1] if tree.node_data() else ()
        for child in tree.children():
            yield from classes(child)

    is_stock = all(
        cls.__module__.startswith(("numpyro.", "builtins")) for cls in classes(jax.tree.structure(density.fn))
    )
    return [] if is_stock else [log_density(density, is_latent)]
