"""The default learner of observed scalar nodes."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral

import torch

from pyro_causalnf.learning.cores import run_on_cores, run_on_threads
from pyro_causalnf.learning.learner import Learner, NodeTask, Reduce
from pyro_causalnf.learning.search.fit import fit_mechanism, refit_mechanism
from pyro_causalnf.mechanisms import Domain, Mechanism
from pyro_causalnf.observations import Batches, Rows
from pyro_causalnf.observations.rows import MAX_DENSE_LEVELS
from pyro_causalnf.saving import saved_as

__all__ = ["Search"]


@saved_as("Search")
@dataclass(frozen=True)
class Search(Learner):
    """The default learner: it chooses each node's form from the data, and fits its weights by Gauss-Newton.

    Forms are averaged by Mallows' criterion (Hansen, 2007), with penalties set by the marginal likelihood (MacKay,
    1992). `fit` yields a mechanism per node, each with a Laplace posterior.

    Args:
        n_jobs: The most cores to use: -1 for all, -2 for all but one. None follows `torch.get_num_threads()`.

    >>> x = torch.linspace(-1, 1, 200, dtype=torch.float64)
    >>> Search(n_jobs=1).fit_one("y", Domain(), {"x": Domain()}, Rows({"x": x}, x * x)).describe()
    'exact, polynomial'
    """

    # Checkpoints are named by a learner's repr, and the cores do not change what is in them.
    n_jobs: int | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.n_jobs is not None:
            if not isinstance(self.n_jobs, Integral) or self.n_jobs == 0:
                raise ValueError(f"n_jobs must be a number of cores, -1 for all of them, or None. Got {self.n_jobs!r}.")
            object.__setattr__(self, "n_jobs", int(self.n_jobs))

    @property
    def can_be_saved(self) -> bool:
        return True

    def fit(
        self, tasks: Sequence[NodeTask], device: torch.device, progress: bool = False
    ) -> Generator[tuple[str, Mechanism], None, None]:
        for task in tasks:
            if task.parents and (count := len(task.domain.levels)) > MAX_DENSE_LEVELS:
                raise ValueError(
                    f"{task.name!r} has {count:,} levels, and a node with parents can have at most {MAX_DENSE_LEVELS}. "
                    "Group its levels, or remove the edges into it. Effects of its children do not need those edges."
                )
        jobs = (partial(_fit, task.name, task.domain, task.parents, task.rows(), task.seed, device) for task in tasks)
        with closing(run_on_cores(jobs, len(tasks), len(tasks[0].rows()), self.n_jobs)) as fitted:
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
            num_rows = sum(map(len, next(iter(batches.values()))()))
            list(run_on_threads(jobs, len(jobs), num_rows, self.n_jobs))


def _fit(
    name: str, domain: Domain, parents: Mapping[str, Domain], rows: Rows, seed: int, device: torch.device
) -> tuple[str, Mechanism]:
    return name, fit_mechanism(domain, parents, rows, seed, device)
