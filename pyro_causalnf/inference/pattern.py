"""Which missing cells the observed ones bear on, and which of them depend on each other."""

from collections.abc import Collection
from functools import reduce

import torch
from torch import Tensor

from pyro_causalnf.graph import CausalGraph
from pyro_causalnf.observations import Observations

__all__ = ["Pattern"]


class Pattern:
    """Sorts the missing cells of a dataset into latent ones and barren ones (Shachter, 1986).

    A missing cell is latent if some descendant of it is observed in its row. A barren one adds a factor of 1 to the
    likelihood, and its posterior is its mechanism. Every attribute holds a mask of rows per node.

    Attributes:
        missing: The missing cells, for the nodes that have any, in topological order.
        latent: The latent cells, likewise.
        barren: The barren cells, likewise.
        excluded: The rows in which a node has no term in the likelihood.
    """

    def __init__(self, graph: CausalGraph, data: Observations) -> None:
        self._graph = graph
        missing = data.missing()
        self.missing = {node: _whole(node, missing[node]) for node in map(str, graph.nodes) if node in missing}
        # The rows in which a node says nothing about its parents.
        idle = {node: mask & ~self.missing.get(node, mask & False) for node, mask in data.excluded.items()}
        self.excluded, barren = dict(data.excluded), {}
        for node, mask in reversed(self.missing.items()):
            children = [idle.get(str(child), mask & False) for child in graph.children(node)]
            if (cells := reduce(Tensor.logical_and, children, mask)).any():
                barren[node] = cells
                idle[node], self.excluded[node] = cells | idle.get(node, cells), cells | self.excluded.get(node, cells)
        self._idle = idle
        self.barren: dict[str, Tensor] = dict(reversed(barren.items()))
        latent = {node: mask & ~barren[node] if node in barren else mask for node, mask in self.missing.items()}
        self.latent: dict[str, Tensor] = {node: mask for node, mask in latent.items() if mask.any()}

    def latent_rows(self) -> Tensor:
        """Mark the rows that have a latent cell. There must be one."""
        return reduce(Tensor.logical_or, self.latent.values())

    def components(self, rows: Tensor, tied: Collection[str] = ()) -> dict[str, Tensor]:
        """Label the latent cells of some rows, and their children, by their connected component in the moral graph.

        Different components of a row are independent given its observed cells. A cell outside all of them gets -1.
        The latent cells of the `tied` roots are in one component, with the label `len(self.latent)`.
        """
        labels = {
            node: torch.where(mask[rows], len(self.latent) if node in tied else index, -1)
            for index, (node, mask) in enumerate(self.latent.items())
        }
        families = {
            node: members
            for node in map(str, self._graph.nodes)
            if (members := [str(name) for name in (node, *self._graph.parents(node)) if name in labels])
        }
        joined: dict[str, Tensor] = {}
        before = None
        while before != (total := int(sum(labels.values(), rows.new_zeros(())).sum())):
            before = total
            for node, members in families.items():
                joined[node] = reduce(torch.maximum, (labels[name] for name in members))
                if node in self._idle:
                    joined[node] = joined[node].masked_fill(self._idle[node][rows], -1)
                for name in members if len(members) > 1 else ():
                    labels[name] = torch.where(labels[name] < 0, -1, labels[name].maximum(joined[node]))
        return joined


def _whole(node: str, missing: Tensor) -> Tensor:
    entries = missing.reshape(len(missing), -1)
    if not torch.equal(cells := entries.any(1), entries.all(1)):
        raise ValueError(f"In some rows {node!r} is only partly missing. Fill those entries in, or blank all of them.")
    return cells
