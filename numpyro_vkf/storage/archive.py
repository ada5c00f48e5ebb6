"""The file format: an npz of numbered arrays, and a JSON header that says how they nest."""

import json
import os
import uuid
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_vkf.errors import StorageError

FORMAT_VERSION = 3

PathLike = str | os.PathLike[str]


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
    """`path` holds either what it held before or the whole new file, whenever the process stops."""
    arrays: dict[str, Any] = {}

    def store(leaf: Any) -> str:
        arrays[name := f"array {len(arrays)}"] = np.asarray(leaf)
        return name

    header = {"format_version": FORMAT_VERSION, "kind": kind, "tree": encode(tree, store), "notes": notes}
    partial = Path(f"{os.fspath(path)}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            np.savez(file, allow_pickle=False, header=json.dumps(header), **arrays)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: PathLike, kind: str) -> tuple[Any, dict[str, Any]]:
    """The tree, and the notes with the file's `format_version`."""
    with open(path, "rb") as file:
        try:
            archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
            header = json.loads(archive["header"].item())
            version = header["format_version"]
            tree = decode(header["tree"], archive.__getitem__) if version <= FORMAT_VERSION else None
        except (zipfile.BadZipFile, EOFError, KeyError, ValueError, OSError) as error:
            raise StorageError(
                f"{path} is truncated, damaged, or not a file that numpyro_vkf saved ({error}). Copy or save it again."
            ) from error
    if version > FORMAT_VERSION:
        raise StorageError(
            f"{path} has format version {version}, and this numpyro_vkf reads up to {FORMAT_VERSION}. Upgrade it."
        )
    if header["kind"] != kind:
        raise StorageError(
            f"{path} holds a {header['kind']}, not a {kind}. `load` opens a guide, and `load_filtered` a Filtered."
        )
    if any(leaf.dtype == np.float64 for leaf in jax.tree.leaves(tree)) and jnp.result_type(float) != np.float64:
        raise StorageError(f"{path} was saved in float64. Call `numpyro.enable_x64()` before loading it.")
    return jax.tree.map(jnp.asarray, tree), header["notes"] | {"format_version": version}
