"""Versioned npz files without pickle. docs/long-runs.md describes the format."""

import collections
import dataclasses
import enum
import json
import os
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

FORMAT_VERSION = 1
PathLike = str | os.PathLike[str]
Class = TypeVar("Class", bound=type)

_STORABLE: dict[str, type] = {}


def storable(cls: Class) -> Class:
    """Let `save` and `load` handle a dataclass or an enum. Its name and fields become part of the format."""
    _STORABLE[cls.__name__] = cls
    return cls


def write(path: PathLike, header: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    """Replace `path` in one step, so that a crash leaves the old file or the new one, whole."""
    path = Path(path).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    text = json.dumps({"format": "ksd_jax", "version": FORMAT_VERSION, **header})
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        with open(draft := Path(folder, "draft"), "wb") as file:
            np.savez(file, allow_pickle=False, header=text, **arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def read(path: PathLike, kind: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The header and the arrays of a file of this kind."""
    with open(Path(path).expanduser(), "rb") as file:
        try:
            arrays = dict(np.lib.npyio.NpzFile(file))
            header = json.loads(str(arrays.pop("header")))
            version, found = header["version"], header["kind"]
        except (EOFError, KeyError, OSError, ValueError, zipfile.BadZipFile) as error:
            raise ValueError(
                f"{path} is truncated, damaged or not a ksd_jax file. It was left untouched: use another path."
            ) from error
    if version > FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}, which needs a newer ksd_jax.")
    if found != kind:
        raise ValueError(f"{path} holds a {found}, not a {kind}. It was left untouched: use another path.")
    return header, arrays


def _encode(node: Any, arrays: dict[str, np.ndarray]) -> Any:
    def fields(names: Any) -> dict[str, Any]:
        return {name: _encode(getattr(node, name), arrays) for name in names}

    name = type(node).__name__
    if isinstance(node, enum.Enum):
        return {"enum": name, "member": node.name}
    if isinstance(node, np.ndarray | np.generic | jax.Array):
        key = f"array_{len(arrays)}"
        arrays[key] = np.asarray(node)
        return {"array": key, "jax": isinstance(node, jax.Array)}
    if node is None or isinstance(node, bool | int | float | str):
        return node
    if isinstance(node, Mapping):
        return {"dict": [[_encode(key, arrays), _encode(value, arrays)] for key, value in node.items()]}
    if dataclasses.is_dataclass(node):
        kind = "class" if _STORABLE.get(name) is type(node) else "record"
        return {kind: name, "fields": fields(field.name for field in dataclasses.fields(node))}
    if hasattr(node, "_fields"):
        return {"record": name, "fields": fields(node._fields)}
    if isinstance(node, list | tuple):
        return {"list" if isinstance(node, list) else "tuple": [_encode(item, arrays) for item in node]}
    raise TypeError(f"Cannot store a {name} without pickle. Convert it to a dict of arrays first.")


def _decode(node: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    match node:
        case {"array": key, "jax": on_device}:
            array = arrays[key]
            # With x64 off, JAX would round float64. Such an array stays with NumPy.
            keeps_precision = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
            return jax.device_put(array) if on_device and keeps_precision else array[()]
        case {"enum": name, "member": member}:
            return getattr(_STORABLE[name], member)
        case {"dict": items}:
            return {_decode(key, arrays): _decode(value, arrays) for key, value in items}
        case {"list": items}:
            return [_decode(item, arrays) for item in items]
        case {"tuple": items}:
            return tuple(_decode(item, arrays) for item in items)
        case {"fields": fields}:
            cls = _STORABLE[node["class"]] if "class" in node else collections.namedtuple(node["record"], fields)
            return cls(**{name: _decode(value, arrays) for name, value in fields.items()})
    return node


def save(path: PathLike, result: Any) -> None:
    """Write a result to `path` as versioned npz, atomically."""
    arrays: dict[str, np.ndarray] = {}
    write(path, {"kind": "result", "value": _encode(result, arrays)}, arrays)


def load(path: PathLike) -> Any:
    """Read what `save` wrote. No code runs, so your own record classes come back as named tuples."""
    header, arrays = read(path, "result")
    return _decode(header["value"], arrays)
