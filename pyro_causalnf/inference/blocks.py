"""Many small posteriors side by side: each is one row's group of latent cells that depend on each other."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from pyro.distributions import Delta
from torch import Tensor
from torch.distributions import Distribution

from pyro_causalnf.inference.pattern import Pattern
from pyro_causalnf.inference.proposals import (
    NO_QUANTILE,
    log_likelihood,
    point_width,
    propose,
    quantile,
    smooth_coordinates,
)
from pyro_causalnf.inference.ties import Conditional, Ties
from pyro_causalnf.mechanisms import Domain, Mechanism, Values
from pyro_causalnf.noise import unwrapped
from pyro_causalnf.observations import Observations
from pyro_causalnf.observations.order import hashed
from pyro_causalnf.scm import StructuralModel
from pyro_causalnf.scm.evaluator import evaluate

__all__ = ["Blocks", "State"]

# The share of a discrete node's particles that is spread evenly over its levels.
_EVENNESS = 0.25
# One value in 16,000 has this much noise.
_RARE_NOISE = 4.0


class State(NamedTuple):
    """Particles. Every tensor has blocks on its first axis and particles on its last.

    Attributes:
        scores: A coordinate per latent number, standard normal under the prior.
        values: The latent numbers.
        terms: The log-likelihood of each of the block's nodes.
        contradicts: Whether the particle misses an observed point mass, which its term only penalises.
    """

    scores: Tensor
    values: Tensor
    terms: Tensor
    contradicts: Tensor

    def pick(self, particles: Tensor) -> "State":
        return State(*(part.gather(2, particles[:, None].expand(-1, part.shape[1], -1)) for part in self))


class _Site(NamedTuple):
    """The blocks `at` which a node is latent, or is observed, with what it reads there and where it writes."""

    at: Tensor
    term: Tensor
    slots: Tensor
    value: Tensor
    fixed: Mapping[str, Tensor]
    varying: Mapping[str, tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Blocks:
    """Independent groups of latent cells. Those with fewer numbers than the widest are padded.

    Attributes:
        model: The model.
        values: The whole table.
        nodes: The nodes that take part in any block, in topological order.
        rows: Each block's row.
        latent: Blocks by nodes: the cells to draw.
        observed: Blocks by nodes: their observed children.
        ties: The roots that depend on each other.
    """

    model: StructuralModel
    values: Values
    nodes: tuple[str, ...]
    rows: Tensor
    latent: Tensor
    observed: Tensor
    ties: Ties

    @classmethod
    def find(cls, model: StructuralModel, data: Observations, pattern: Pattern, ties: Ties, rows: Tensor) -> "Blocks":
        """Split the latent cells of some rows."""
        components = pattern.components(rows, ties.roots)
        labels, count = torch.stack(list(components.values()), 1), len(pattern.latent)
        is_latent = torch.stack([pattern.latent[n][rows] if n in pattern.latent else rows < 0 for n in components], 1)
        is_used = is_latent.new_zeros(len(rows), count + 2).scatter_(1, labels + 1, True)
        row, label = is_used[:, 1:].nonzero().unbind(1)
        members, is_latent = labels[row] == label[:, None], is_latent[row]
        return cls(model, data.values, tuple(components), rows[row], members & is_latent, members & ~is_latent, ties)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Tensor) -> "Blocks":
        return replace(self, rows=self.rows[index], latent=self.latent[index], observed=self.observed[index])

    @cached_property
    def sizes(self) -> Tensor:
        """Blocks by nodes: how many coordinates the latent cells take."""
        return self.latent * self.per_node(lambda mechanism: len(smooth_coordinates(mechanism.domain)))

    @cached_property
    def dims(self) -> Tensor:
        return self.sizes.sum(1)

    @cached_property
    def used(self) -> Tensor:
        """Blocks by coordinates: which are not padding."""
        return torch.arange(int(self.dims.max()), device=self.rows.device) < self.dims[:, None]

    @property
    def is_tied(self) -> Tensor:
        """Mark the nodes that are tied roots."""
        return self.latent.new_tensor([node in self.ties.roots for node in self.nodes])

    def per_node(self, trait: Callable[[Mechanism], int]) -> Tensor:
        """Tabulate a trait of each node's mechanism."""
        return torch.tensor([trait(self.model.mechanism(node)) for node in self.nodes], device=self.rows.device)

    def draws(self, is_wanted: Callable[[Domain], bool]) -> Tensor:
        """Mark the blocks that have a latent cell with such a domain."""
        return (self.latent & self.per_node(lambda mechanism: is_wanted(mechanism.domain))).any(1)

    def keys(self) -> Tensor:
        """Return a hash that blocks share if they are the same problem."""
        read = {name for node in self.nodes for name in (node, *self.model.mechanism(node).parents)}
        columns = [self.values[node][self.rows].reshape(len(self), -1) for node in self.model.nodes if node in read]
        if self.ties.roots:
            columns.append(self.ties.scores[self.rows])
        bits = [column for matrix in columns for column in matrix.double().view(torch.int64).unbind(1)]
        return hashed([*(self.latent * 2 + self.observed).unbind(1), *bits])

    def cells(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Yield each node, the blocks in which it is latent, and its coordinates there."""
        starts = self.sizes.cumsum(1) - self.sizes
        for column in self.latent.any(0).nonzero()[:, 0].tolist():
            node, at = self.nodes[column], self.latent[:, column].nonzero()[:, 0]
            entries = torch.arange(len(smooth_coordinates(self.model.mechanism(node).domain)), device=at.device)
            yield node, at, starts[at, column, None] + entries

    def evaluate(self, scores: Tensor, evenness: float = _EVENNESS) -> State:
        """Turn coordinates into values, parents first, and score the observed children."""
        state, world = self._draw(scores, evenness)
        for node, site in self._sites[1].items():
            term, contradicts = log_likelihood(self._distribution(node, site, world), site.value)
            state.terms[site.at, site.term] = term.double()
            if contradicts is not None:
                state.contradicts[site.at, 0] |= contradicts
        state.terms.nan_to_num_(-math.inf, -math.inf, -math.inf)
        return state

    def residuals(self, scores: Tensor, noise: Tensor, discrete_too: bool = False) -> Tensor:
        """Return each continuous child's value less the one that a normal `noise` would give. Both are like `terms`."""
        state, world = self._draw(scores, _EVENNESS)
        residuals = state.terms.zero_()
        for node, site in self._sites[1].items():
            if site.value.dim() == 2 and (discrete_too or self.model.mechanism(node).domain.kind == "continuous"):
                distribution, score = unwrapped(self._distribution(node, site, world)), noise[site.at, site.term]
                with suppress(*NO_QUANTILE):
                    blur = score * point_width(site.value) if isinstance(distribution, Delta) else 0
                    residuals[site.at, site.term] = site.value - quantile(distribution, score) - blur
        return residuals

    def is_surprised(self, scores: Tensor) -> Tensor:
        """Mark the blocks in which one particle leaves some child's value far in a tail."""
        ends = scores.new_tensor([-_RARE_NOISE, _RARE_NOISE]).expand(len(self), self.num_terms, 2)
        return (self.residuals(scores.expand(-1, -1, 2), ends, discrete_too=True).sign().prod(2) > 0).any(1)

    @cached_property
    def is_continuous(self) -> Tensor:
        """Blocks by coordinates: which move a value smoothly."""
        mask = torch.zeros_like(self.used)
        for node, site in self._sites[0].items():
            mask[site.at[:, None], site.slots] = mask.new_tensor(smooth_coordinates(self.model.mechanism(node).domain))
        return mask

    def _draw(self, scores: Tensor, evenness: float) -> tuple[State, Values]:
        drawn, (blocks, _, count) = self._sites[0], scores.shape
        terms = scores.new_zeros(blocks, self.num_terms, count)
        state = State(scores, torch.zeros_like(scores), terms, torch.zeros_like(terms[:, :1], dtype=torch.bool))

        prior = self._prior
        residuals = scores.new_zeros(blocks, 0 if prior is None else prior.mean.shape[1], count)

        def draw(node: str, world: Values, _: bool) -> Tensor:
            site = drawn[node]
            own = scores[site.at[:, None], site.slots]
            if prior is not None and node in self.ties.roots:
                value, correction = self.ties.propose(node, prior, residuals, site.at, own, evenness)
            else:
                distribution = self._distribution(node, site, world)
                value, correction = propose(distribution, self.model.mechanism(node).domain, own, evenness)
            if correction is not None:
                state.terms[site.at, site.term] = correction
            value = value.to(scores)
            state.values[site.at[:, None], site.slots] = value.reshape(len(value), count, -1).movedim(2, 1)
            return value

        return state, evaluate(self.model, drawn, draw)

    def _distribution(self, node: str, site: _Site, world: Values) -> Distribution:
        parents = dict(site.fixed)
        for name, (where, source) in site.varying.items():
            value = world[name][source]
            if len(where) < len(site.at):
                value = parents[name].expand(-1, *value.shape[1:]).index_put((where,), value)
            parents[name] = value
        return self.model.mechanism(node)(parents)

    @cached_property
    def _prior(self) -> Conditional | None:
        drawn = {node: mask for node, mask in zip(self.nodes, self.latent.T, strict=True) if node in self.ties.roots}
        return self.ties.prior(self.rows, drawn) if any(map(Tensor.any, drawn.values())) else None

    @cached_property
    def num_terms(self) -> int:
        return int((self.latent | self.observed).sum(1).max())

    @cached_property
    def _sites(self) -> tuple[dict[str, _Site], dict[str, _Site]]:
        column_of = {node: column for column, node in enumerate(self.nodes)}
        terms, places = (self.latent | self.observed).cumsum(1) - 1, self.latent.cumsum(0) - 1
        cells = list(self.cells())
        is_drawn = {node for node, _, _ in cells}

        def site(node: str, at: Tensor, slots: Tensor) -> _Site:
            rows, parents, varying = self.rows[at], self.model.mechanism(node).parents, {}
            for name in is_drawn.intersection(parents):
                if len(where := self.latent[at, column_of[name]].nonzero()[:, 0]):
                    varying[name] = where, places[at[where], column_of[name]]
            fixed = {name: self.values[name][rows, None] for name in parents}
            return _Site(at, terms[at, column_of[node]], slots, self.values[node][rows, None], fixed, varying)

        children = {
            self.nodes[column]: self.observed[:, column].nonzero()[:, 0]
            for column in self.observed.any(0).nonzero()[:, 0].tolist()
        }
        return {cell[0]: site(*cell) for cell in cells}, {node: site(node, at, at) for node, at in children.items()}
