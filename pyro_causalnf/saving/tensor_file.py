"""A safetensors file that also holds a JSON record and a checksum, written atomically."""

import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

__all__ = ["read_tensor_file", "write_tensor_file"]

_KEY = "pyro_causalnf"


def write_tensor_file(path: Path, record: Mapping[str, Any], tensors: dict[str, Tensor]) -> None:
    """Write the file whole or not at all. It keeps the permissions of a file that it replaces, and follows a link."""
    text = json.dumps(record)
    content = safetensors.torch.save(tensors, {_KEY: text, "sha256": _checksum(text, tensors)})
    target = path.resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {str(path)!r}: its folder does not exist.")
    if (replaces := target.exists()) and not target.is_file():
        raise FileExistsError(f"Cannot write {str(path)!r}: it is a folder or a device. Give the name of a file.")
    partial, mode = target.with_name(f".{secrets.token_hex(8)}.partial"), 0o200 if replaces else 0o666
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if replaces:
                _copy_permissions(target, partial)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _copy_permissions(old: Path, new: Path) -> None:
    status = old.stat()
    if (status.st_uid, status.st_gid) != (new.stat().st_uid, new.stat().st_gid):
        with suppress(PermissionError):
            os.chown(new, -1, status.st_gid)
            os.chown(new, status.st_uid, -1)
    if new.stat().st_gid == status.st_gid:
        shutil.copystat(old, new)  # with any access control list
    else:
        new.chmod(status.st_mode & 0o700)  # the old group's rights must not pass to another


def read_tensor_file(path: Path, newest: int | None = None) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Read and verify what `write_tensor_file` wrote, refusing a record whose `version` is above `newest`."""
    name = repr(str(path))
    if not path.is_file():
        raise FileNotFoundError(f"There is no file at {name}.")
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            # Copies outlive the memory map, so the file may be replaced afterwards.
            tensors = {key: file.get_tensor(key).clone() for key in sorted(file.keys())} if _KEY in metadata else {}
        record = json.loads(metadata.get(_KEY, "null"))
        if not isinstance(record, dict):
            raise ValueError("it has no record of a model")
    except (safetensors.SafetensorError, ValueError, RecursionError) as error:
        raise ValueError(f"{name} is truncated, damaged, or not saved by pyro_causalnf ({error}).") from None
    if newest is not None and isinstance(version := record.get("version"), int) and version > newest:
        raise ValueError(
            f"{name} has format version {version}, newer than the {newest} that this release reads. "
            "Upgrade pyro-causalnf."
        )
    if metadata.get("sha256") != _checksum(metadata[_KEY], tensors):
        raise ValueError(f"{name} is damaged: its contents do not match their checksum.")
    return record, tensors


def _checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for key, tensor in sorted(tensors.items()):
        digest.update(f"{key} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().double().numpy().tobytes())
    return digest.hexdigest()
