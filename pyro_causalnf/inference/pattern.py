"""Which missing cells the observed ones bear on."""

from functools import reduce

from torch import Tensor

from pyro_causalnf.graph import CausalGraph
from pyro_causalnf.observations import Observations

__all__ = ["Pattern"]


class Pattern:
    """Sorts the missing cells of a dataset into latent ones and ones that integrate out by themselves.

    A missing cell is latent if some descendant of it is observed in its row. Any other one adds a factor of 1 to
    the likelihood, and its posterior is its mechanism.

    Attributes:
        missing: The missing cells, for the nodes that have any, in topological order.
        latent: The latent cells, for the nodes that have any, in topological order.
        excluded: The rows in which a node has no term in the likelihood.
    """

    def __init__(self, graph: CausalGraph, data: Observations) -> None:
        missing = data.missing()
        self.missing = {str(node): missing[str(node)] for node in graph.nodes if node in missing}
        self.excluded = dict(data.excluded)
        latent = {}
        for node in reversed([str(node) for node in graph.nodes if node in self.missing]):
            idle = [self.excluded.get(str(child)) for child in graph.children(node)]
            masks = [mask for mask in idle if mask is not None]
            if len(masks) < len(idle):
                latent[node] = self.missing[node]
                continue
            barren = reduce(Tensor.logical_and, masks, self.missing[node])
            self.excluded[node] = barren | self.excluded.get(node, barren)
            latent[node] = self.missing[node] & ~barren
        self.latent: dict[str, Tensor] = {node: mask for node, mask in reversed(latent.items()) if mask.any()}

    def latent_rows(self) -> Tensor:
        """Mark the rows that have a latent cell. There must be one."""
        return reduce(Tensor.logical_or, self.latent.values())
