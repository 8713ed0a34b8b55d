"""Finished steps of a fit, kept on disk so that an interrupted fit need not repeat them."""

import hashlib
import os
from collections.abc import Hashable
from pathlib import Path

from pyro_causalnf.mechanisms import Mechanism
from pyro_causalnf.observations import Observations
from pyro_causalnf.saving import from_record, to_record
from pyro_causalnf.saving.tensor_file import read_tensor_file, write_tensor_file

__all__ = ["Checkpoint"]


class Checkpoint:
    """A folder with one fitted mechanism per step, or nowhere if `folder` is None.

    A step's file is named by a hash of everything that the fit had read by then, so a fit to other data, or with
    other settings, never picks it up.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self._folder = None if folder is None else Path(folder)
        self._hash = hashlib.sha256()
        if self._folder is not None:
            self._folder.mkdir(parents=True, exist_ok=True)

    def depend_on(self, item: object) -> None:
        """Tie all later steps to a `Observations`, or to the `repr` of anything else."""
        if self._folder is None:
            return
        if not isinstance(item, Observations):
            self._hash.update(repr(item).encode())
            return
        self.depend_on((list(item.values), list(item.excluded)))
        for tensor in (*item.values.values(), *item.excluded.values(), item.weight):
            if tensor is not None:
                self._hash.update(tensor.cpu().contiguous().numpy().data)

    def digest(self) -> str:
        """The hash of what has been read so far."""
        return self._hash.hexdigest()

    def get(self, step: Hashable) -> Mechanism | None:
        """Return the step's result, if it was finished."""
        path = self._path(step)
        return from_record(*read_tensor_file(path)) if path is not None and path.exists() else None

    def put(self, step: Hashable, mechanism: Mechanism) -> None:
        """Keep the step's result."""
        if (path := self._path(step)) is not None:
            write_tensor_file(path, *to_record(mechanism))

    def _path(self, step: Hashable) -> Path | None:
        name = hashlib.sha256(repr((self.digest(), step)).encode()).hexdigest()[:32]
        return None if self._folder is None else self._folder / f"{name}.safetensors"
