"""`save` and `load`, for a guide's params and for a `Filtered`."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from numpyro_vkf.errors import ModelError, StorageError
from numpyro_vkf.filtering.bank import Bank, Beliefs
from numpyro_vkf.filtering.results import Filtered, FilterState
from numpyro_vkf.guide import AutoVKF
from numpyro_vkf.params import mark_name, posterior_from, support_name
from numpyro_vkf.slips import require_params
from numpyro_vkf.storage import archive, identity
from numpyro_vkf.storage.archive import PathLike


def _settings(guide: AutoVKF) -> dict[str, Any]:
    if not isinstance(guide, AutoVKF):
        raise TypeError(f"Pass a guide, as in `load(path, AutoVKF(model))`, and not a {type(guide).__name__}.")
    return {
        "encoder": type(guide.encoder).__name__,
        "hidden_size": getattr(guide.encoder, "hidden_size", None),
        "prefix": guide.prefix,
        "local_sites": sorted(guide.data_sets.local_sites),
    }


def _name(guide: AutoVKF) -> str:
    return getattr(guide.model, "__name__", type(guide.model).__name__)


def _fingerprint(guide: AutoVKF, outlined: Any, params: dict[str, Any]) -> identity.Fingerprint:
    return identity.fingerprint(guide.model, getattr(guide.encoder, "features", None), outlined, params)


def _describe(guide: AutoVKF, params: dict[str, Any]) -> dict[str, Any]:
    if (data := guide.data_sets.known) is None and not guide.data_sets.loaded:
        raise ModelError("This guide has seen no data. Save the guide that SVI trained, or one that `load` was given.")
    if data is not None:
        posterior_from(data, params, guide.encoder, guide.prefix)  # raises for params that are missing or NaN
    if data is None or (guide.data_sets.loaded and guide.data_sets.training is None):
        return guide.data_sets.loaded | {"sites": _refreshed(guide, params)}
    notes = {"settings": _settings(guide), "model": _name(guide), "roles": guide.roles}
    notes["coefficients"] = data.reading.layout.coefficients
    try:
        outlined = identity.outline(*data.arguments)
        return notes | {"arguments": outlined, "sites": _fingerprint(guide, outlined, params)}
    except Exception:  # the model needs more of its arguments than their shapes, such as dates: go by its name
        return notes | {"arguments": None, "sites": None}


def _refreshed(guide: AutoVKF, params: dict[str, Any]) -> identity.Fingerprint | None:
    outlined = guide.data_sets.loaded["arguments"]
    return outlined and _fingerprint(guide, outlined, params)


def _migrated(params: dict[str, Any], notes: dict[str, Any], prefix: str) -> dict[str, Any]:
    """`params` in the current format. Takes from `notes` what no longer belongs there."""
    version = notes.pop("format_version")
    if version < 2 and (loc := params.get(f"{prefix}_loc")) is not None:
        # The globals had no coupling, and did not say which data they were trained on.
        params |= {f"{prefix}_coupling": jnp.zeros((2, len(loc), len(loc))), mark_name(prefix): jnp.zeros(6)}
    if version < 3:
        params |= {support_name(prefix, site): jnp.asarray(x, float) for site, x in notes.pop("supports").items()}
    return params


def save(path: PathLike, guide: AutoVKF, params: Mapping[str, Any]) -> None:
    """Write `params` to one npz file, atomically, with what `load` needs to know the guide again.

    The file holds no pickle, and of the training data only the shapes of arrays and the values of plain numbers
    and strings.

    Example::

        save("guide.npz", guide, params)
    """
    require_params(params)
    params = jax.tree.map(jnp.asarray, dict(params))
    archive.write(path, "guide", params, _describe(guide, params))


def load(path: PathLike, guide: AutoVKF) -> dict[str, Any]:
    """The params that `save` wrote, in their own shapes. Raises a `StorageError` unless they suit a guide like `guide`.

    Example::

        guide = AutoVKF(model)
        params = load("guide.npz", guide)
        now = guide.filter(params, x_new, y_new)
    """
    params, notes = archive.read(path, "guide")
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
            difference = identity.first_difference(notes["sites"], _fingerprint(guide, notes["arguments"], params))
        except Exception as error:  # whatever the model raises, the saved one did not
            difference = f"this one fails on arguments like those it was trained on ({type(error).__name__}: {error})"
    if difference:
        raise StorageError(
            f"{path} was saved for another model or encoder ('{notes['model']}'): {difference}. Load it into a guide "
            "for the model that it was trained on, or train again."
        )
    params = _migrated(params, notes, guide.prefix)
    guide.data_sets.loaded = notes
    return params


def save_filtered(path: PathLike, now: Filtered) -> None:
    """Write what `filter` or `update` returned to one npz file, atomically: every step in it, and its `state`.

    Example::

        save_filtered("now.npz", now)
    """
    state = now.state._asdict() | {"bank": now.state.bank._asdict(), "beliefs": now.state.beliefs._asdict()}
    archive.write(path, "Filtered", now._asdict() | {"state": state}, {})


def load_filtered(path: PathLike) -> Filtered:
    """The `Filtered` that `save_filtered` wrote, with the same shapes.

    Example::

        now = guide.update(params, load_filtered("now.npz"), x_next, y_next)
    """
    fields, _ = archive.read(path, "Filtered")
    state = fields.pop("state")
    state |= {"bank": Bank(**state["bank"]), "beliefs": Beliefs(**state["beliefs"])}
    return Filtered(**fields, state=FilterState(**state))
