"""Tells one model from another without its data: by its log densities on stand-in arguments of the same shapes.

Saved files hold these numbers, so the stand-ins must never change, and nothing here may use the guide's own front end.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import handlers
from numpyro.distributions.transforms import biject_to
from numpyro.infer.util import compute_log_probs

from numpyro_vkf.frontend.sites import HANDLER_LOCK
from numpyro_vkf.storage.archive import decode, encode

_LARGEST = 10**6  # numbers in an argument; past it, only the names of the sites are compared

Fingerprint = dict[str, float | None]  # None where the stand-ins gave no finite number


def outline(args: tuple, kwargs: dict[str, Any]) -> Any:
    """The arguments with each array replaced by its shape and kind, for JSON."""

    def outline_leaf(leaf: Any) -> Any:
        if isinstance(leaf, bool | int | float | str):
            return leaf
        if hasattr(leaf, "columns"):
            return {"columns": [[name, outline_leaf(leaf[name].to_numpy())] for name in leaf.columns]}
        if hasattr(leaf, "iloc"):
            return {"series": outline_leaf(leaf.to_numpy())}
        sample = np.ravel(leaf[:100] if np.ndim(leaf) else leaf)
        kind = sample.dtype.kind
        is_whole = kind == "f" and np.array_equal(sample, sample.round(), equal_nan=True)
        return {"shape": np.shape(leaf), "kind": "whole" if is_whole else {"b": "bool", "f": "float"}.get(kind, "int")}

    return encode((args, kwargs), outline_leaf)


def _pattern(shape: tuple[int, ...], offset: int) -> np.ndarray:
    return 0.25 + 0.5 * ((np.arange(math.prod(shape)) * 0.618 + offset * 0.414) % 1).reshape(shape)


def fingerprint(model: Callable, features: Callable | None, outlined: Any, params: dict[str, Any]) -> Fingerprint:
    """Each sample site's log density at a fixed point, and a checksum of the encoder's `features`."""
    positions, sizes = itertools.count(), [0]

    def stand_in(leaf: Any) -> Any:
        if not isinstance(leaf, dict):
            return leaf
        if "shape" not in leaf:
            import pandas  # only a model that was trained on a table needs it

            if "series" in leaf:
                return pandas.Series(np.asarray(stand_in(leaf["series"])))
            return pandas.DataFrame({name: np.asarray(stand_in(column)) for name, column in leaf["columns"]})
        sizes.append(math.prod(shape := tuple(leaf["shape"])))
        pattern = _pattern(shape if sizes[-1] <= _LARGEST else (), next(positions))
        values = {"float": pattern, "whole": 1.0 * (pattern > 0.5), "int": 1 * (pattern > 0.5), "bool": pattern > 0}
        return jnp.broadcast_to(jnp.asarray(values[leaf["kind"]]), shape)

    def fixed_value(site: dict) -> Array | None:
        if site["type"] != "sample" or site["value"] is not None:
            return None
        support, shape = site["fn"].support, site["fn"].shape(site["kwargs"]["sample_shape"])
        if support.is_discrete:
            return jnp.asarray(support.feasible_like(jnp.zeros(shape, int)), int)
        transform = biject_to(support)
        return transform(0.3 + 0.2 * jnp.cos(1.0 * sum(jnp.indices(transform.inverse_shape(shape)))))

    args, kwargs = decode(outlined, stand_in)

    def measure() -> dict[str, Array]:
        fixed = handlers.substitute(handlers.seed(model, 0), substitute_fn=fixed_value)
        numbers = {f"site '{name}'": x for name, x in compute_log_probs(fixed, args, kwargs, params)[0].items()}
        if features is not None:
            inputs = jnp.asarray(features(*args, **kwargs), float)
            numbers["the encoder's features"] = jnp.mean(jnp.sin(inputs + jnp.arange(inputs.shape[-1])))
        return numbers

    with HANDLER_LOCK:
        if not 0 < max(sizes) <= _LARGEST:  # a model with no array among its arguments closes over its data
            return dict.fromkeys(jax.eval_shape(measure))
        return {name: float(x) if np.isfinite(x) else None for name, x in jax.jit(measure)().items()}


def first_difference(saved: Fingerprint, found: Fingerprint) -> str | None:
    for name in sorted(saved.keys() ^ found.keys()):
        return f"only the {'saved' if name in saved else 'given'} one has {name}"
    for name, value in saved.items():
        other = found[name]
        if value is not None and other is not None and not math.isclose(value, other, rel_tol=1e-3, abs_tol=1e-4):
            return f"they differ in {name}"
    return None
