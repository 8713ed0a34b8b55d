"""Draw missing cells from their posterior, given the observed cells of their rows."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributions import Distribution, Laplace

from pyro_causalnf.inference.pattern import Pattern
from pyro_causalnf.mechanisms.scalar.distribution import MonotoneDistribution, normal_log_density
from pyro_causalnf.noise import from_noise, to_noise
from pyro_causalnf.observations import Observations, chunks
from pyro_causalnf.scm import StructuralModel

__all__ = ["Chains", "complete"]

# Step sizes in units of a node's noise, for cells that the rest of their row pins down.
_SMALL_WIDTHS = (0.3, 0.06, 0.01)
# Fresh candidates come from heavier tails than the noise's, so that they reach the posterior of an unusual row.
_WIDE_SCALE = 1.5
_CANDIDATES = 8
_FIRST_CANDIDATES = 64
_FEW_CHOICES = 12
_MAX_BURN_IN = 25
_CARRIED_GENERATIONS = 12
_CELLS = 2**17


def complete(model: StructuralModel, data: Observations) -> Observations:
    """Fill each row's missing cells with one draw from their joint posterior."""
    return Chains(model, data).draw() if data.missing() else data


@dataclass
class _Proposal:
    """Candidates, on the first axis, for the nodes that move; the rows in which each does; and their log-weights."""

    values: dict[str, Tensor]
    moved: dict[str, Tensor]
    score: Tensor


class Chains:
    """One Gibbs chain per row over that row's latent cells, with all rows advanced together.

    A step offers a cell several candidates, its current value among them, and keeps one in proportion to the
    likelihood. Where a child is missing too, another step carries the missing descendants along by their noise,
    because a tight link would otherwise hold both ends in place.
    """

    def __init__(self, model: StructuralModel, data: Observations) -> None:
        self.model = model
        self.pattern = Pattern(model.graph, data)
        self._weight = data.weight
        self._values = dict(data.values)
        self._tight: dict[str, Tensor] = {}
        self._children = {node: list(map(str, model.graph.children(node))) for node in self.pattern.latent}
        self._position = {node: index for index, node in enumerate(model.nodes)}
        for node, missing in self.pattern.missing.items():
            self._redraw(node, missing)
        self._burn_in()

    def advance(self) -> None:
        """Update every latent cell."""
        for node, latent in self.pattern.latent.items():
            self._update(node, latent.nonzero()[:, 0], 1.0, _CANDIDATES)
            for width in _SMALL_WIDTHS:
                self._update(node, self._tight[node], width, _CANDIDATES)

    def draw(self) -> Observations:
        """Return the current rows. Cells that no observation bears on are drawn afresh, and marked as excluded."""
        for node, missing in self.pattern.missing.items():
            self._redraw(node, missing & ~self.pattern.latent[node] if node in self.pattern.latent else missing)
        return Observations(dict(self._values), self._weight, self.pattern.excluded)

    def _burn_in(self) -> None:
        """Move from the starting draws, which ignore the descendants, to the posterior."""
        latent = self.pattern.latent
        for node, mask in latent.items():
            rows = mask.nonzero()[:, 0]
            distribution = self._distribution(node, self._gather(node, rows[:1]), rows[:1])
            has_normal_noise = isinstance(distribution, MonotoneDistribution) and not distribution.has_enumerate_support
            self._tight[node] = rows[
                (self._update(node, rows, 1.0, _FIRST_CANDIDATES) < _FEW_CHOICES) & has_normal_noise
            ]
        if latent:
            cells_per_row = sum(int(mask.sum()) for mask in latent.values()) / int(self.pattern.latent_rows().sum())
            for _ in range(min(round(3 + 2 * cells_per_row), _MAX_BURN_IN)):
                self.advance()

    def _redraw(self, node: str, mask: Tensor) -> None:
        column = self._values[node] = self._values[node].clone()
        for rows in mask.nonzero()[:, 0].split(_CELLS):
            if len(rows):
                column[rows] = self._distribution(node, self._gather(node, rows), rows).sample().to(column.dtype)

    def _update(self, node: str, rows: Tensor, width: float, count: int) -> Tensor:
        """Take both kinds of step, and return how many of each row's candidates were in the running."""
        latent = self.pattern.latent
        size = _CELLS // max(count, len(self.model.mechanism(node).domain.levels))
        choices = torch.full_like(rows, count, dtype=torch.float64)
        for part in chunks(len(rows), size):
            tied = [latent[child][rows[part]] for child in self._children[node] if child in latent]
            if tied and len(some := torch.stack(tied).any(0).nonzero()[:, 0] + part.start):
                choices[some] = self._step(node, rows[some], width, count, _CARRIED_GENERATIONS)
            choices[part] = choices[part].minimum(self._step(node, rows[part], width, count, 0))
        return choices

    def _step(self, node: str, rows: Tensor, width: float, count: int, generations: int) -> Tensor:
        distribution = self._distribution(node, self._gather(node, rows), rows)
        candidates, score = self._candidates(distribution, self._values[node][rows], width, count)
        proposal = _Proposal({node: candidates}, {node: torch.ones_like(rows, dtype=torch.bool)}, score)
        depths = dict.fromkeys(self._children[node], 1)
        while depths:
            child = min(depths, key=self._position.__getitem__)
            depth = depths.pop(child)
            self._respond(child, rows, proposal, may_follow=depth <= generations)
            if child in proposal.values:
                depths |= {below: depth + 1 for below in self._children[child] if below not in depths}
        # A row that is impossible whatever the candidate chooses evenly among them.
        chances = score.nan_to_num(-1e300, 1e300, -1e300).softmax(0)
        choice = (chances.cumsum(0)[:-1] < torch.rand_like(chances[0])).sum(0, keepdim=True)
        for name, values in proposal.values.items():
            self._values[name][rows] = values.gather(0, choice)[0]
        return 1 / chances.square().sum(0)

    def _respond(self, node: str, rows: Tensor, proposal: _Proposal, may_follow: bool) -> None:
        """In the rows where a parent moved, let a latent cell follow by its noise, and score any other."""
        parents = [parent for parent in self.model.mechanism(node).parents if parent in proposal.values]
        if not parents:
            return
        reached = torch.stack([proposal.moved[parent] for parent in parents]).any(0)
        if node in self.pattern.excluded:
            reached &= ~self.pattern.excluded[node][rows]
        if not len(at := reached.nonzero()[:, 0]):
            return
        current, value = self._gather(node, rows[at]), self._values[node][rows[at]]
        distribution = self._distribution(
            node, current | {parent: proposal.values[parent][:, at] for parent in parents}, at
        )
        term = distribution.log_prob(value)
        if may_follow and node in self.pattern.latent and (follows := self.pattern.latent[node][rows[at]]).any():
            followed = from_noise(distribution, to_noise(self._distribution(node, current, at), value))
            proposal.values[node] = self._values[node][rows].repeat(len(proposal.score), 1)
            proposal.values[node][:, at] = torch.where(follows, followed, value)
            proposal.moved[node] = reached & self.pattern.latent[node][rows]
            term = term.masked_fill(follows, 0)
        proposal.score[:, at] += term

    @staticmethod
    def _candidates(distribution: Distribution, value: Tensor, width: float, count: int) -> tuple[Tensor, Tensor]:
        """Return candidates, and the log-weights that they need besides the likelihood."""
        if distribution.has_enumerate_support:
            levels = distribution.enumerate_support().to(value.dtype)
            return levels, distribution.log_prob(levels).to(value.dtype, copy=True)
        if not isinstance(distribution, MonotoneDistribution):
            candidates = torch.cat([value[None], distribution.sample(torch.Size([count])).to(value.dtype)])
            return candidates, torch.zeros_like(candidates)
        current = to_noise(distribution, value)
        if width == 1:
            wide = Laplace(0.0, current.new_tensor(_WIDE_SCALE), validate_args=False)
            noise = torch.cat([current[None], wide.sample(torch.Size([count, len(value)]))])
            score = normal_log_density(noise) - wide.log_prob(noise)
        else:
            # Two steps that each keep the standard normal make the candidates exchangeable with the current value.
            keep = math.sqrt(1 - width**2)
            centre = keep * current + width * torch.randn_like(current)
            noise = torch.cat([current[None], keep * centre + width * torch.randn_like(current.expand(count, -1))])
            score = torch.zeros_like(noise)
        return torch.cat([value[None], from_noise(distribution, noise[1:])]), score.to(value.dtype)

    def _gather(self, node: str, rows: Tensor) -> dict[str, Tensor]:
        return {parent: self._values[parent][rows] for parent in self.model.mechanism(node).parents}

    def _distribution(self, node: str, values: dict[str, Tensor], rows: Tensor) -> Distribution:
        distribution = self.model.mechanism(node)(values)
        return distribution if distribution.batch_shape else distribution.expand(rows.shape)
