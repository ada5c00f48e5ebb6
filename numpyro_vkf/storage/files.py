"""`save` and `load`, for a guide's params and for a `Filtered`."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from numpyro_vkf.errors import ModelError, StorageError
from numpyro_vkf.guide import AutoVKF, with_params
from numpyro_vkf.online.gaussian_sum import Components, Predictions
from numpyro_vkf.online.results import Filtered, FilterState
from numpyro_vkf.storage import archive
from numpyro_vkf.storage.archive import PathLike
from numpyro_vkf.storage.fingerprint import Fingerprint, fingerprint, first_difference, outline
from numpyro_vkf.variational.params import require_finite, require_suitable

# The names that a file gives to the fields of a `FilterState`'s two parts.
_COMPONENTS, _PREDICTIONS = ("globals_", "coefficients", "log_weights"), ("pair", "remainder", "root", "memory")


def _settings(guide: AutoVKF) -> dict[str, Any]:
    if not isinstance(guide, AutoVKF):
        raise TypeError(f"Pass a guide, as in `load(path, AutoVKF(model))`, and not a {type(guide).__name__}.")
    return {
        "encoder": type(guide.encoder).__name__,
        "hidden_size": getattr(guide.encoder, "hidden_size", None),
        "prefix": guide.prefix,
        "local_sites": sorted(guide.parser.local_sites),
    }


def _name(guide: AutoVKF) -> str:
    return getattr(guide.model, "__name__", type(guide.model).__name__)


def _fingerprint(guide: AutoVKF, outlined: Any, params: dict[str, Any]) -> Fingerprint:
    return fingerprint(guide.model, getattr(guide.encoder, "features", None), outlined, params)


def _describe(guide: AutoVKF, params: dict[str, Any]) -> dict[str, Any]:
    settings, prototype, loaded = _settings(guide), guide.prototype, guide.loaded
    require_finite(params)
    if prototype is None:
        if not loaded:
            raise ModelError(
                "This guide has seen no data. Save the guide that SVI trained, or one that `load` was given."
            )
        return loaded | {"sites": loaded["arguments"] and _fingerprint(guide, loaded["arguments"], params)}
    trained = with_params(guide, params)
    require_suitable(params, trained.names, prototype.param_names, prototype.roles)
    notes = {"settings": settings, "model": _name(guide), "roles": guide.roles}
    notes["linear_params"] = trained.hints.linear_params
    try:
        outlined = outline(*prototype.arguments)
        return notes | {"arguments": outlined, "sites": _fingerprint(guide, outlined, params)}
    except Exception:  # the model needs more of its arguments than their shapes, such as dates: go by its name
        return notes | {"arguments": None, "sites": None}


def _from_format_3(notes: dict[str, Any]) -> dict[str, Any]:
    """Its guide found the linear per-series parameters numerically, so it may have some that the analysis cannot."""
    nonlinear = notes.pop("coefficients")
    linear = [name for name, role in notes["roles"].items() if role == "series" and name not in nonlinear]
    return notes | {"linear_params": linear}


def save(path: PathLike, guide: AutoVKF, params: Mapping[str, Any]) -> None:
    """Write `params` to one npz file, atomically, with what `load` needs to know the guide again.

    The file holds no pickle, and of the training data only a hash, the shapes of arrays, and the values of plain
    numbers and strings.

    Example::

        save("guide.npz", guide, params)
    """
    params = jax.tree.map(jnp.asarray, dict(with_params(guide, params).params))
    archive.write(path, "guide", params, _describe(guide, params))


def load(path: PathLike, guide: AutoVKF) -> dict[str, Any]:
    """The params that `save` wrote, in their own shapes. Raises a `StorageError` unless they suit a guide like `guide`.

    Example::

        guide = AutoVKF(model)
        params = load("guide.npz", guide)
        now = guide.filter(params, x_new, y_new)
    """
    params, notes, version = archive.read(path, "guide")
    for name, value in _settings(guide).items():
        if notes["settings"][name] != value:
            raise StorageError(
                f"{path} was saved from a guide whose {name} is {notes['settings'][name]!r}, not {value!r}. Build the "
                "guide with the arguments that it was trained with."
            )
    if notes["sites"] is None:
        difference = None if notes["model"] == _name(guide) else f"this one is named '{_name(guide)}'"
    else:
        try:
            difference = first_difference(notes["sites"], _fingerprint(guide, notes["arguments"], params))
        except Exception as error:  # whatever the model raises, the saved one did not
            difference = f"this one fails on arguments like those it was trained on ({type(error).__name__}: {error})"
    if difference:
        raise StorageError(
            f"{path} was saved for another model or encoder ('{notes['model']}'): {difference}. Load it into a guide "
            "for the model that it was trained on, or train again."
        )
    guide.loaded = _from_format_3(notes) if version == 3 else notes
    return params


def save_filtered(path: PathLike, now: Filtered) -> None:
    """Write what `filter` or `update` returned to one npz file, atomically: every step in it, and its `state`.

    Example::

        save_filtered("now.npz", now)
    """
    components, predictions, steps, signature = now.state
    parts = {"bank": dict(zip(_COMPONENTS, components)), "beliefs": dict(zip(_PREDICTIONS, predictions))}
    archive.write(path, "Filtered", now._asdict() | {"state": parts | {"steps": steps, "signature": signature}}, {})


def load_filtered(path: PathLike) -> Filtered:
    """The `Filtered` that `save_filtered` wrote, with the same shapes.

    Example::

        now = guide.update(params, load_filtered("now.npz"), x_next, y_next)
    """
    fields = archive.read(path, "Filtered")[0]
    state = fields.pop("state")
    parts = Components(*map(state["bank"].get, _COMPONENTS)), Predictions(*map(state["beliefs"].get, _PREDICTIONS))
    return Filtered(**fields, state=FilterState(*parts, state["steps"], state["signature"]))
