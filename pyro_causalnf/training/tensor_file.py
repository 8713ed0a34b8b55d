"""A safetensors file that also holds a JSON record, written atomically."""

import json
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

__all__ = ["read_tensor_file", "write_tensor_file"]

_KEY = "pyro_causalnf"


def write_tensor_file(path: Path, record: Mapping[str, Any], tensors: dict[str, Tensor]) -> None:
    """Write the file whole or not at all: a failure leaves what was at `path` untouched."""
    content = safetensors.torch.save(tensors, {_KEY: json.dumps(record)})
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {str(path)!r}: its folder does not exist.")
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_tensor_file(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Read what `write_tensor_file` wrote. Nothing in the file is executed."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file at {str(path)!r}.")
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            record = json.loads((file.metadata() or {}).get(_KEY, "null"))
            if not isinstance(record, dict):
                raise ValueError("it has no record of a model")
            # Copies outlive the memory map, so the file may be replaced afterwards.
            return record, {key: file.get_tensor(key).clone() for key in sorted(file.keys())}
    except (safetensors.SafetensorError, ValueError, RecursionError) as error:
        raise ValueError(f"{str(path)!r} is truncated, damaged, or not saved by pyro_causalnf ({error}).") from None
