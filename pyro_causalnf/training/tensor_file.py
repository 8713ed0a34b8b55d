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
            # The copies outlive the memory map, so the file may be replaced afterwards.
            return json.loads((file.metadata() or {})[_KEY]), {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        reason = "it has no record of a model" if isinstance(error, KeyError) else error
        raise ValueError(
            f"{str(path)!r} is truncated, damaged, or not a file that pyro_causalnf saved ({reason})."
        ) from None
