"""Draw missing cells from their posterior, given the observed cells of their rows."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_causalnf.mechanisms.scalar import MonotoneDistribution
from pyro_causalnf.noise import from_noise, to_noise
from pyro_causalnf.scm import StructuralModel
from pyro_causalnf.training.dataset import Dataset, chunks
from pyro_causalnf.training.gaps.pattern import Pattern

__all__ = ["Chains", "complete"]

# Step sizes in units of a node's noise. The small ones find a posterior that a nearly noiseless child pins down.
_WIDTHS = (1.0, 0.3, 0.06, 0.01)
_CANDIDATES = 8
_FIRST_CANDIDATES = 96
_BURN_IN = 5
_CARRIED_GENERATIONS = 3
_CELLS = 2**17


def complete(model: StructuralModel, data: Dataset) -> Dataset:
    """Fill each row's missing cells with one draw from their joint posterior."""
    if not data.gaps():
        return data
    chains = Chains(model, data)
    chains.burn_in()
    return chains.draw()


class Chains:
    """One Gibbs chain per row over that row's latent cells, with all rows advanced together.

    A step offers a cell several candidates, its current value among them, and keeps one in proportion to the
    likelihood. Where a child is missing too, a second step carries the child along by its noise, because a tight link
    would otherwise hold both in place.
    """

    def __init__(self, model: StructuralModel, data: Dataset) -> None:
        self.model = model
        self.pattern = Pattern(model.graph, data)
        self._weight = data.weight
        self._values = dict(data.values)
        self._position = {node: index for index, node in enumerate(model.nodes)}
        for node, missing in self.pattern.missing.items():
            self._redraw(node, missing)

    def burn_in(self) -> None:
        """Move from the starting draws, which ignore the descendants, to the posterior."""
        for node in self.pattern.latent:
            self._update(node, 1.0, _FIRST_CANDIDATES)
        for _ in range(_BURN_IN):
            self.advance()

    def advance(self) -> None:
        """Update every latent cell, at every step size."""
        for node in self.pattern.latent:
            for width in _WIDTHS if self._has_normal_noise(node) else (1.0,):
                self._update(node, width, _CANDIDATES)

    def draw(self) -> Dataset:
        """Return the current rows. Cells that no observation bears on are drawn afresh, and marked as excluded."""
        for node, missing in self.pattern.missing.items():
            self._redraw(node, missing & ~self.pattern.latent[node] if node in self.pattern.latent else missing)
        return Dataset(dict(self._values), self._weight, self.pattern.excluded)

    def _redraw(self, node: str, mask: Tensor) -> None:
        column = self._values[node] = self._values[node].clone()
        for rows in mask.nonzero()[:, 0].split(_CELLS):
            if len(rows):
                column[rows] = self._law(node, self._gather([node], rows), rows).sample().to(column.dtype)

    def _update(self, node: str, width: float, count: int) -> None:
        latent = self.pattern.latent
        plans = [(latent[node], set[str]())]
        if tied := [latent[child] for child in self._children([node]) if child in latent]:
            plans.append((latent[node] & torch.stack(tied).any(0), self._carried(node)))
        for mask, carried in plans:
            rows = mask.nonzero()[:, 0]
            for part in chunks(len(rows), _CELLS // max(count, self._level_count(node))):
                self._step(node, rows[part], width, count, carried)

    def _step(self, node: str, rows: Tensor, width: float, count: int, carried: set[str]) -> None:
        affected = self._children([node, *carried])
        current = self._gather([node, *affected], rows)
        proposed = dict(current)
        proposed[node], score = self._candidates(self._law(node, current, rows), current[node], width, count)
        for child in affected:
            law = self._law(child, proposed, rows)
            term = law.log_prob(current[child])
            if child in carried:
                follows = self.pattern.latent[child][rows]
                noise = to_noise(self._law(child, current, rows), current[child])
                proposed[child] = torch.where(follows, from_noise(law, noise), current[child])
                term = term.masked_fill(follows, 0)
            if child in self.pattern.excluded:
                term = term.masked_fill(self.pattern.excluded[child][rows], 0)
            score = score + term
        gumbel = -torch.empty_like(score).exponential_().log()
        choice = (score.nan_to_num(-math.inf) + gumbel).argmax(0, keepdim=True)
        for name in (node, *carried):
            self._values[name][rows] = proposed[name].expand(score.shape).gather(0, choice)[0]

    @staticmethod
    def _candidates(law: Distribution, value: Tensor, width: float, count: int) -> tuple[Tensor, Tensor]:
        """Return candidates, and the log-weights that they need besides the likelihood."""
        if law.has_enumerate_support:
            levels = law.enumerate_support().to(value.dtype)
            return levels, law.log_prob(levels)
        if width == 1:
            fresh = law.sample(torch.Size([count])).to(value.dtype)
        else:
            # Two steps that each keep the standard normal make the candidates exchangeable with the current value.
            keep = math.sqrt(1 - width**2)
            centre = keep * to_noise(law, value) + width * torch.randn_like(value)
            fresh = from_noise(law, keep * centre + width * torch.randn_like(value.expand(count, -1)))
        candidates = torch.cat([value[None], fresh])
        return candidates, torch.zeros_like(candidates)

    def _carried(self, node: str) -> set[str]:
        carried: set[str] = set()
        for _ in range(_CARRIED_GENERATIONS):
            carried = {child for child in self._children([node, *carried]) if child in self.pattern.latent}
        return carried

    def _children(self, nodes: Iterable[str]) -> list[str]:
        children = {str(child) for node in nodes for child in self.model.graph.children(node)}
        return sorted(children, key=self._position.__getitem__)

    def _gather(self, nodes: list[str], rows: Tensor) -> dict[str, Tensor]:
        needed = {*nodes, *(parent for node in nodes for parent in self.model.mechanism(node).parents)}
        return {name: self._values[name][rows] for name in needed}

    def _law(self, node: str, values: dict[str, Tensor], rows: Tensor) -> Distribution:
        law = self.model.mechanism(node)(values)
        return law if law.batch_shape else law.expand(rows.shape)

    def _level_count(self, node: str) -> int:
        return len(self.model.mechanism(node).domain.levels)

    def _has_normal_noise(self, node: str) -> bool:
        first = self.pattern.latent[node].new_zeros(1, dtype=torch.long)
        law = self._law(node, self._gather([node], first), first)
        return isinstance(law, MonotoneDistribution) and not law.has_enumerate_support
