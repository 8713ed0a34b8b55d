"""Fit every mechanism of a graph. The likelihood splits by node, except where cells are missing."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from tempfile import TemporaryDirectory
from typing import TypeVar

import numpy as np
import torch
from tqdm import tqdm

from pyro_causalnf.graph import CausalGraph
from pyro_causalnf.inference import Pattern
from pyro_causalnf.learning.checkpoint import Checkpoint
from pyro_causalnf.learning.cluster import Cluster
from pyro_causalnf.learning.em import completed, expectation_maximisation, starting_rows
from pyro_causalnf.learning.learner import Learner, NodeTask, by_learner, sharing_weights
from pyro_causalnf.learning.search import Search
from pyro_causalnf.learning.spool import Spool
from pyro_causalnf.mechanisms import Domain, Mechanism
from pyro_causalnf.observations import Observations, chunks
from pyro_causalnf.scm import StructuralModel
from pyro_causalnf.seeding import permutation, seeded

__all__ = ["Trainer"]

T = TypeVar("T")

_MAX_EM_ROWS = 100_000
_CPU = torch.device("cpu")


@dataclass
class Trainer:
    """Fits mechanisms to tensors. The result depends on the data and the seed alone, also after a resumption.

    Attributes:
        graph: A graph whose nodes are strings.
        domains: The values that each node can take.
        learners: What fits each node. The default is the search.
        seed: The source of all the fit's randomness.
        progress: Whether to show progress bars.
        checkpoint: Where finished steps are kept.
        device: Where to pass over many rows. Data and results are on the CPU.
    """

    graph: CausalGraph
    domains: Mapping[str, Domain]
    seed: int = 0
    progress: bool = False
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    device: torch.device = _CPU
    learners: Mapping[str, Learner] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._parents = {str(node): [str(parent) for parent in self.graph.parents(node)] for node in self.graph.nodes}
        seeds = np.random.SeedSequence(self.seed % 2**64).generate_state(len(self._parents))
        self._node_seeds = dict(zip(self._parents, seeds.tolist(), strict=True))
        self._learners = {node: self.learners.get(node, Search()) for node in self._parents}
        # Code cannot be saved or compared, so its nodes are trained again when a fit resumes.
        self._saved = {node: learner for node, learner in self._learners.items() if learner.can_be_saved}
        self.checkpoint.depend_on((self._parents, self.domains, self.seed, self._saved))

    def fit(self, data: Observations) -> dict[str, Mechanism]:
        """Choose and fit each node's mechanism on rows that fit in memory."""
        self.checkpoint.depend_on(data)
        latent = Pattern(self.graph, data).latent
        if latent and len(data) > _MAX_EM_ROWS:
            with seeded(self.seed):
                sample = data[permutation(len(data))[:_MAX_EM_ROWS]]
            return self.refit(self.fit(sample), (data[part] for part in chunks(len(data), _MAX_EM_ROWS)))
        mechanisms = self._choose("Fitting", list(self._parents), data)
        # What was learnt stands in for the code, which the later steps depend on.
        self.checkpoint.depend_on([mechanisms[node].history for node in mechanisms if node not in self._saved])
        touched = {node for node, parents in self._parents.items() if latent.keys() & {node, *parents}}
        if tied := [node for group in _trained_groups(mechanisms) if touched.intersection(group) for node in group]:
            # Complete rows may be unlike the rest, so the forms are chosen again once missing cells can be drawn.
            mechanisms |= self._settle("Imputing", tied, mechanisms, data)
            with seeded(self.seed):
                filled = completed(StructuralModel(self.graph, mechanisms), data)
            mechanisms |= self._choose("Fitting again", tied, filled)
            mechanisms |= self._settle("Imputing again", tied, mechanisms, data)
        return mechanisms

    def refit(
        self, mechanisms: dict[str, Mechanism], batches: Iterable[Observations], cluster: Cluster | None = None
    ) -> dict[str, Mechanism]:
        """Keep the forms of mechanisms fitted to a sample, and fit their weights to all the rows.

        The batches are read once. Their missing cells are drawn once, from the posterior under `mechanisms`.
        In a cluster each process brings its own batches, and all return the same mechanisms.
        """
        cluster, model = cluster or Cluster(), StructuralModel(self.graph, mechanisms)
        with TemporaryDirectory(prefix="pyro_causalnf_") as folder:
            spool = Spool(folder, str(self.device))
            with seeded(self.seed + cluster.rank):
                for batch in self._track("Reading batches", batches):
                    self.checkpoint.depend_on(batch)
                    spool.append(completed(model, batch))
            self.checkpoint.depend_on(cluster.gather(self.checkpoint.digest()))
            refitted = dict(mechanisms)
            for nodes in self._track("Fitting all rows", _trained_groups(mechanisms)):
                if kept := cluster.from_first(partial(self.checkpoint.get, ("all rows", nodes[0]))):
                    refitted[nodes[0]] = kept
                    continue
                own = {node: mechanisms[node].to(self.device) for node in nodes}
                rows = {node: partial(spool.rows, node, own[node].parents) for node in nodes}
                own[nodes[0]].learner.refit(own, rows, cluster.sum if cluster.size > 1 else None)
                for mechanism in own.values():
                    mechanism.cpu()
                if cluster.rank == 0:
                    self._keep("all rows", own)
        return refitted

    def _choose(self, stage: str, nodes: Sequence[str], data: Observations) -> dict[str, Mechanism]:
        def task(node: str) -> NodeTask:
            parents, seed = self._parents[node], self._node_seeds[node]
            rows = partial(starting_rows, data, node, parents, seed)
            return NodeTask(node, self.domains[node], {parent: self.domains[parent] for parent in parents}, rows, seed)

        def fit_all() -> Generator[tuple[str, Mechanism], None, None]:
            for learner, own in by_learner({node: self._learners[node] for node in pending}):
                yield from learner.fit(list(map(task, own)), self.device, self.progress)

        done = {node: kept for node in nodes if (kept := self.checkpoint.get((stage, node))) is not None}
        pending = [node for node in nodes if node not in done]
        with closing(fit_all()) as fitted:
            for _, (node, mechanism) in zip(self._track(stage, pending), fitted, strict=True):
                self._keep(stage, {node: mechanism})
                done[node] = mechanism
        return {node: done[node] for node in nodes}

    def _settle(
        self, stage: str, nodes: Sequence[str], mechanisms: Mapping[str, Mechanism], data: Observations
    ) -> dict[str, Mechanism]:
        kept = {node: done for node in nodes if (done := self.checkpoint.get((stage, node))) is not None}
        if len(kept) == len(nodes):
            return kept
        with seeded(self.seed):
            expectation_maximisation(StructuralModel(self.graph, mechanisms), data, nodes, partial(self._track, stage))
        return self._keep(stage, {node: mechanisms[node] for node in nodes})

    def _keep(self, stage: str, mechanisms: dict[str, Mechanism]) -> dict[str, Mechanism]:
        for node in mechanisms.keys() & self._saved.keys():
            self.checkpoint.put((stage, node), mechanisms[node])
        return mechanisms

    def _track(self, stage: str, steps: Iterable[T]) -> Iterable[T]:
        return tqdm(steps, desc=stage, leave=False) if self.progress else steps


def _trained_groups(mechanisms: Mapping[str, Mechanism]) -> list[list[str]]:
    """Group the nodes that share weights, leaving out those that the user states."""
    return sharing_weights({node: mechanism for node, mechanism in mechanisms.items() if mechanism.learner is not None})
