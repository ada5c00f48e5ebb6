"""The file format: an npz of numbered arrays, and a JSON header that says how they nest."""

import io
import json
import os
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_vkf.errors import StorageError

FORMAT_VERSION, _OLDEST_VERSION = 4, 3

PathLike = str | os.PathLike[str]

# What zipfile and NumPy raise for damaged bytes. A flipped flag can ask for a password, or for another compression.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, LookupError, ValueError, TypeError, OSError, RuntimeError)


def encode(tree: Any, encode_leaf: Callable[[Any], Any]) -> Any:
    """Nested dicts, lists and tuples in a form that JSON keeps whole."""
    if type(tree) is dict:
        return {"dict": [[key, encode(value, encode_leaf)] for key, value in tree.items()]}
    if type(tree) in (list, tuple):
        return {type(tree).__name__: [encode(value, encode_leaf) for value in tree]}
    if tree is not None and not jax.tree_util.all_leaves([tree]):
        raise StorageError(f"A {type(tree).__name__} cannot be saved. Nest arrays in plain dicts, lists and tuples.")
    return None if tree is None else {"leaf": encode_leaf(tree)}


def decode(encoded: Any, decode_leaf: Callable[[Any], Any]) -> Any:
    if encoded is None:
        return None
    ((kind, content),) = encoded.items()
    if kind == "dict":
        return {key: decode(value, decode_leaf) for key, value in content}
    if kind == "leaf":
        return decode_leaf(content)
    return {"list": list, "tuple": tuple}[kind](decode(value, decode_leaf) for value in content)


def write(path: PathLike, kind: str, tree: Any, notes: dict[str, Any]) -> None:
    """`path` holds either what it held before or the whole new file, whenever the process stops.

    A symbolic link is followed, and a file that is replaced keeps its mode.
    """
    arrays: dict[str, Any] = {}

    def store(leaf: Any) -> str:
        name = f"array {len(arrays)}"
        arrays[name] = np.asarray(leaf)
        return name

    header = {"format_version": FORMAT_VERSION, "kind": kind, "tree": encode(tree, store), "notes": notes}
    target = Path(path).resolve()
    partial = target.with_name(f"{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            if target.exists():  # before any data are written, which may be private
                shutil.copymode(target, partial)
            np.savez(file, allow_pickle=False, header=json.dumps(header), **arrays)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def read(path: PathLike, kind: str) -> tuple[Any, dict[str, Any], int]:
    """The tree, the notes and the format version."""
    with open(path, "rb") as file:
        try:
            archive = zipfile.ZipFile(file)

            def array(name: str) -> np.ndarray:
                # zipfile checks an entry's CRC only at its end, which `np.load` need not reach.
                return np.load(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False)

            header = json.loads(array("header").item())
            version = header["format_version"]
            is_known = _OLDEST_VERSION <= version <= FORMAT_VERSION
            tree = decode(header["tree"], array) if is_known else None
        except _DAMAGE as error:
            raise StorageError(
                f"{path} is truncated, damaged, or not a file that numpyro_vkf saved ({error}). Copy or save it again."
            ) from error
    if not is_known:
        raise StorageError(
            f"{path} has format version {version}, and this numpyro_vkf reads {_OLDEST_VERSION} to {FORMAT_VERSION}. "
            + ("Upgrade it." if version > FORMAT_VERSION else "No release wrote that format: train and save again.")
        )
    if header["kind"] != kind:
        raise StorageError(
            f"{path} holds a {header['kind']}, not a {kind}. `load` opens a guide, and `load_filtered` a Filtered."
        )
    if any(leaf.dtype == np.float64 for leaf in jax.tree.leaves(tree)) and jnp.result_type(float) != np.float64:
        raise StorageError(f"{path} was saved in float64. Call `numpyro.enable_x64()` before loading it.")
    return jax.tree.map(jnp.asarray, tree), header["notes"], version
