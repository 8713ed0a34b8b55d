"""Batches of encoded rows parked on disk, so that each node can pass over its own columns alone."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file

from pyro_causalnf.observations import Observations, Rows

__all__ = ["Spool"]


class Spool:
    """Keeps one file per batch in `folder`, which the caller removes."""

    def __init__(self, folder: str | Path, device: str) -> None:
        self._folder = Path(folder)
        self._device = device
        self._paths: list[Path] = []

    def append(self, batch: Observations) -> None:
        """Park a batch that has no missing cells."""
        tensors = {f"value {node}": column for node, column in batch.values.items()}
        tensors |= {f"excluded {node}": mask for node, mask in batch.excluded.items()}
        if batch.weight is not None:
            tensors["weight"] = batch.weight
        self._paths.append(self._folder / f"{len(self._paths)}.safetensors")
        save_file({key: tensor.clone() for key, tensor in tensors.items()}, self._paths[-1])

    def rows(self, node: str, parents: Sequence[str]) -> Iterator[Rows]:
        """Read one node's rows back, batch by batch."""
        for path in self._paths:
            with safe_open(path, framework="pt", device=self._device) as file:
                keys = set(file.keys())
                rows = Observations(
                    {name: file.get_tensor(f"value {name}") for name in (node, *parents)},
                    file.get_tensor("weight") if "weight" in keys else None,
                    {node: file.get_tensor(f"excluded {node}")} if f"excluded {node}" in keys else {},
                ).rows(node, parents)
            if len(rows.value):
                yield rows
