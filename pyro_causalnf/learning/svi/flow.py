"""The paper's causal flow as a learner of a table's nodes."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, Literal

import torch
from pyro.optim import PyroOptim

from pyro_causalnf.flows.conditioner import check_hidden
from pyro_causalnf.flows.mechanisms import FlowNode
from pyro_causalnf.flows.transformers import named_transformer
from pyro_causalnf.learning.learner import Learner, NodeTask, Reduce
from pyro_causalnf.learning.svi.flow_stack import Stack, stackable
from pyro_causalnf.learning.svi.flow_start import MOST_ROWS, flow_nodes, is_determined, untrained
from pyro_causalnf.learning.svi.last_layer import LastLayer
from pyro_causalnf.learning.svi.likelihood import Likelihood
from pyro_causalnf.learning.svi.loop import Loss, check_settings
from pyro_causalnf.mechanisms import Mechanism
from pyro_causalnf.observations import Batches
from pyro_causalnf.observations.rows import MAX_DENSE_LEVELS
from pyro_causalnf.observations.sampling import spread_rows
from pyro_causalnf.saving import saved_as
from pyro_causalnf.seeding import seeded

__all__ = ["Flow"]

# About this many rows give a standard error to a few percent.
_POSTERIOR_ROWS = 4000


@saved_as("Flow")
@dataclass(frozen=True)
class Flow(Learner):
    """Learns nodes as a causal normalizing flow (Javaloy, Sánchez-Martín and Valera, 2023), with Pyro's SVI.

    A numeric node's noise is u = transformer(x; conditioner(parents)), as in `CausalFlow`. For a node with levels, and
    for the chance of an atom, the conditioner gives logits. Columns need no scaling. All nodes train together, and each
    stops when its held-out rows stop gaining. Pass it to `fit` as `mechanisms=`, for all nodes or for some.

    Args:
        transformer: `"spline"` learns the shape of the noise (Durkan et al., 2019). With `"affine"` it is normal.
        hidden: The widths of each node's hidden layers.
        bins: The number of pieces in a spline.
        optimizer: A Pyro optimizer. The default is `ClippedAdam` with a decaying rate. It is not saved with a model.
        loss: A Pyro loss. The default is `Trace_ELBO`. It is not saved either.

    >>> import numpy as np, pandas as pd, pyro_causalnf as cnf
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 500))
    >>> df = pd.DataFrame({"x": x, "y": x**2 + 0.3 * noise})
    >>> scm = cnf.fit(df, [("x", "y")], mechanisms=cnf.Flow(), progress=False)
    >>> scm.counterfactual(pd.DataFrame({"x": [0.0], "y": [0.0]}), do={"x": 1.0}).round()
         x    y
    0  1.0  1.0
    """

    _: KW_ONLY
    transformer: Literal["affine", "spline"] = "spline"
    hidden: Sequence[int] = (16, 16)
    bins: int = 8
    optimizer: PyroOptim | None = None
    loss: Loss | None = None

    unsaved_arguments: ClassVar[tuple[str, ...]] = ("optimizer", "loss")

    def __post_init__(self) -> None:
        named_transformer(self.transformer, self.bins)
        check_hidden(self.hidden)
        check_settings(self.optimizer, self.loss)
        object.__setattr__(self, "hidden", tuple(self.hidden))

    @property
    def can_be_saved(self) -> bool:
        return self.optimizer is None and self.loss is None

    def fit(
        self, tasks: Sequence[NodeTask], device: torch.device, progress: bool = False
    ) -> Generator[tuple[str, Mechanism], None, None]:
        mechanisms, starts = {}, []
        bins = self.bins if self.transformer == "spline" else 0
        with torch.inference_mode(False):
            for task in sorted(tasks, key=lambda task: task.name):
                if any(domain.shape for domain in (task.domain, *task.parents.values())):
                    raise ValueError(f"Flow takes one number per row, but {task.name!r} or a parent of it has a shape.")
                for name, domain in {task.name: task.domain, **task.parents}.items():
                    if len(domain.levels) > MAX_DENSE_LEVELS:
                        raise ValueError(
                            f"{name!r} has {len(domain.levels):,} levels, and Flow takes at most {MAX_DENSE_LEVELS}. "
                            "Group its levels, or leave it and its children to the default learner."
                        )
                with seeded(task.seed):
                    rows = task.rows().to("cpu")
                    mechanism, own = untrained(task.domain, task.parents, rows[rows.counts > 0], self.hidden, bins)
                mechanisms[task.name] = mechanism.requires_grad_(False)
                starts += own
            for group in stackable(start for start in starts if start.needs_training):
                with seeded(min(task.seed for task in tasks), device):
                    Stack(group, device).train(self.optimizer, self.loss, "Training flows" if progress else None)
            for task in tasks:
                with seeded(task.seed, device):
                    self._finish(task, mechanisms[task.name], device)
        yield from mechanisms.items()

    def refit(
        self, mechanisms: Mapping[str, Mechanism], batches: Mapping[str, Batches], reduce: Reduce | None = None
    ) -> None:
        """Keep the hidden layers, and move each last layer to the mode of its posterior."""
        for node, mechanism in mechanisms.items():
            for part, likelihood in _likelihoods(node, mechanism, batches[node], reduce):
                with seeded(0, part.precision.device), torch.inference_mode(False):
                    layer = LastLayer(part, likelihood)
                    if not is_determined(part):
                        layer.maximise(self.loss)
                    layer.keep_posterior()

    def _finish(self, task: NodeTask, mechanism: Mechanism, device: torch.device) -> None:
        rows = task.rows()
        sample = rows[spread_rows(len(rows), _POSTERIOR_ROWS)]
        # The stack sees only a sample of very many rows, and spreads whole numbers out. The last layer does neither.
        is_rough = self.optimizer is None and (rows.total > MOST_ROWS or task.domain.discrete)
        seen = (rows if is_rough or rows.weight is not None else sample).to(device)
        for part, likelihood in _likelihoods(task.name, mechanism.to(device), [seen].copy):
            if is_rough and not is_determined(part):
                LastLayer(part, likelihood).maximise(self.loss)
            LastLayer(part, likelihood, rows.total / seen.total).keep_posterior()
        mechanism.to(rows.value.device).learner = self
        mechanism.history = (("trained", sample.mean_log_density(mechanism)),)


def _likelihoods(
    node: str, mechanism: Mechanism, batches: Batches, reduce: Reduce | None = None
) -> Iterator[tuple[FlowNode, Likelihood]]:
    for part, select in flow_nodes(mechanism):
        yield part, Likelihood({node: part}, {node: batches}, reduce, part.log_prior).selected(select)
