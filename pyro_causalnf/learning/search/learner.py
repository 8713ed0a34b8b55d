"""The default learner of observed scalar nodes."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import torch

from pyro_causalnf.learning.cores import run_on_cores, run_on_threads
from pyro_causalnf.learning.learner import Learner, NodeTask, Reduce
from pyro_causalnf.learning.search.fit import fit_mechanism, refit_mechanism
from pyro_causalnf.mechanisms import Domain, Mechanism
from pyro_causalnf.observations import Batches, Rows
from pyro_causalnf.saving import saved_as

__all__ = ["Search"]


@saved_as("Search")
@dataclass(frozen=True)
class Search(Learner):
    """Chooses each node's form from the data, and fits its weights by Gauss-Newton."""

    @property
    def can_be_saved(self) -> bool:
        return True

    def fit(
        self, tasks: Sequence[NodeTask], device: torch.device, progress: bool = False
    ) -> Generator[tuple[str, Mechanism], None, None]:
        jobs = (partial(_fit, task.name, task.domain, task.parents, task.rows(), task.seed, device) for task in tasks)
        with closing(run_on_cores(jobs, len(tasks), len(tasks[0].rows()))) as fitted:
            for name, mechanism in fitted:
                mechanism.learner = self
                yield name, mechanism.requires_grad_(False)

    def refit(
        self, mechanisms: Mapping[str, Mechanism], batches: Mapping[str, Batches], reduce: Reduce | None = None
    ) -> None:
        jobs = [partial(refit_mechanism, mechanisms[node], batches[node], reduce) for node in mechanisms]
        if len(jobs) == 1 or reduce is not None:
            for job in jobs:
                job()
        else:
            list(run_on_threads(jobs, len(jobs), sum(map(len, next(iter(batches.values()))()))))


def _fit(
    name: str, domain: Domain, parents: Mapping[str, Domain], rows: Rows, seed: int, device: torch.device
) -> tuple[str, Mechanism]:
    return name, fit_mechanism(domain, parents, rows, seed, device)
