"""The learner of mechanisms that the user writes."""

import copy
from collections.abc import Generator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Self

import torch
from pyro.optim import PyroOptim
from torch import Tensor

from pyro_causalnf.errors import listing
from pyro_causalnf.learning.learner import Learner, NodeTask, Reduce, sharing_weights
from pyro_causalnf.learning.svi.adoption import Adoption
from pyro_causalnf.learning.svi.curvature import Curvature
from pyro_causalnf.learning.svi.likelihood import Likelihood, is_frequency_table
from pyro_causalnf.learning.svi.loop import (
    HELD_OUT_SHARE,
    Loss,
    check_settings,
    minibatches,
    private_store,
    split_rows,
    train,
)
from pyro_causalnf.learning.svi.quasi_newton import QuasiNewton
from pyro_causalnf.learning.svi.restarts import best_of_starts
from pyro_causalnf.learning.svi.screening import check_density, check_rows, check_rowwise, check_trend
from pyro_causalnf.mechanisms import Equation, Mechanism
from pyro_causalnf.observations import Batches, Rows
from pyro_causalnf.seeding import seeded

__all__ = ["HandWritten"]

# A gain in log-likelihood that moves no estimate by more than a few thousandths of its standard error.
_CONVERGED_NATS = 1e-6
# An optimizer with a learning rate creeps, so its gains count only down to a tenth of a standard error.
_CREEPING_NATS = 0.005
# Up to this many weights, outside a network, cannot overfit enough to be worth holding rows out.
_FEW_WEIGHTS = 48
_MOST_WEIGHTS_FOR_HESSIAN = 300
_MOST_STEPS = 500
_MOST_MINIBATCHES = 20_000
_BATCH_ROWS = 4096


@dataclass(frozen=True, eq=False)
class HandWritten(Learner):
    """Trains a mechanism that you wrote, with Pyro's SVI on the node's sample site.

    `fit` wraps functions and modules in it. Use it yourself to give one node its own optimizer or loss.
    A copy is trained, and your object stays as it was. With the default optimizer, the weights reach the maximum of the
    likelihood in any units, or the fit raises. A network, or over 48 weights, stops early once held-out rows show
    overfitting.

    Args:
        equation: A function or a module from a dict of the parents' values to a Pyro distribution. Its `pyro.param`s
            and its parameters are trained. With none, the mechanism is taken as stated.
        optimizer: A Pyro optimizer, which steps on minibatches. The default is a quasi-Newton method on all rows.
        loss: A Pyro loss. The default, `Trace_ELBO`, is here the negative log-likelihood per row.

    >>> import pandas as pd, pyro, pyro.distributions as dist, pyro_causalnf as cnf, torch
    >>> def price(parents):
    ...     return dist.Normal(pyro.param("slope", torch.tensor(1.0)) * parents["area"], 1.0)
    >>> area = pd.Series(range(40, 80)) + 0.5
    >>> df = pd.DataFrame({"area": area, "price": 1000 * area})
    >>> scm = cnf.fit(df, [("area", "price")], mechanisms={"price": cnf.HandWritten(price)}, progress=False)
    >>> round(float(scm.mechanism("price").params["slope"]))
    1000
    """

    equation: Equation
    _: KW_ONLY
    optimizer: PyroOptim | None = None
    loss: Loss | None = None
    _by_node: Mapping[str, "HandWritten"] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        check_settings(self.optimizer, self.loss)

    @classmethod
    def together(cls, learners: Mapping[str, Self]) -> Self:
        """Make one learner of several, so that the weights which their nodes share are trained as one."""
        team = copy.copy(next(iter(learners.values())))
        object.__setattr__(team, "_by_node", learners)
        return team

    def fit(
        self, tasks: Sequence[NodeTask], device: torch.device, progress: bool = False
    ) -> Generator[tuple[str, Mechanism], None, None]:
        adoption, mechanisms, rows = Adoption(), {}, {}
        seeds = {task.name: task.seed for task in tasks}
        for task in tasks:
            with seeded(task.seed), torch.inference_mode(False):
                rows[task.name] = (own := task.rows())[own.counts > 0]
                mechanisms[task.name] = adoption.adopt(self.of(task.name).equation, task, rows[task.name])
        for nodes in sharing_weights(mechanisms):
            likelihood = Likelihood({node: mechanisms[node] for node in nodes}, {n: [rows[n]].copy for n in nodes})
            has_weights = any(weight.requires_grad for weight in mechanisms[nodes[0]].parameters())
            if has_weights:
                with seeded(seeds[min(nodes)], rows[nodes[0]].value.device):
                    self.of(*nodes)._train(likelihood, f"Training {listing(nodes)}" if progress else None)
            for node in nodes:
                mechanism = mechanisms[node].requires_grad_(False)
                check_density(node, mechanism, rows[node])
                check_rowwise(node, mechanism, rows[node])
                if has_weights and self.of(*nodes).optimizer is None and _lacks_hessian(_weights(likelihood)):
                    check_trend(node, mechanism, rows[node])
                mechanism.learner = self if has_weights else None
                mechanism.history = (("trained" if has_weights else "stated", rows[node].mean_log_density(mechanism)),)
                yield node, mechanism

    def refit(
        self, mechanisms: Mapping[str, Mechanism], batches: Mapping[str, Batches], reduce: Reduce | None = None
    ) -> None:
        for nodes in sharing_weights(mechanisms):
            likelihood = Likelihood({n: mechanisms[n] for n in nodes}, {n: batches[n] for n in nodes}, reduce)
            with seeded(0, next(mechanisms[nodes[0]].parameters()).device):
                try:
                    _raise_if(self.of(*nodes)._maximise(likelihood, patience=2), likelihood)
                except ValueError:
                    # A later batch may hold a value that the first fit never saw.
                    for node, rows in likelihood.blocks():
                        check_rows(node, mechanisms[node](rows.parents), rows)
                    raise

    def of(self, *nodes: str) -> "HandWritten":
        """Return the learner that these nodes had before `together`."""
        first, *others = (self._by_node[node] if self._by_node else self for node in nodes)
        if any(other.optimizer is not first.optimizer or other.loss is not first.loss for other in others):
            raise ValueError(f"{listing(nodes)} share weights, so give them the same optimizer and the same loss.")
        return first

    def _train(self, likelihood: Likelihood, progress: str | None) -> None:
        if self.optimizer is not None:
            self._descend(likelihood, self.optimizer, progress)
            return
        weights = _weights(likelihood)
        landscape = likelihood.optimizer(weights, self.loss)
        curvature, maximise = (
            Curvature(likelihood, list(weights.values())),
            partial(self._maximise, likelihood, progress),
        )
        errors = None if _may_overfit(weights) else curvature.standard_errors
        with private_store(weights.values()):
            failure = best_of_starts(landscape, maximise, errors, _CREEPING_NATS / likelihood.count())
        _raise_if(failure, likelihood)

    def _maximise(self, likelihood: Likelihood, progress: str | None = None, patience: int = 10) -> str | None:
        """Go to the maximum of the likelihood, unless the weights overfit on the way. Return why it failed, if so."""
        weights = _weights(likelihood)
        stopped_early = False
        if may_overfit := _may_overfit(weights):
            kept, held = (likelihood.selected(partial(_part, side)) for side in (0, 1))
            optimizer = self._quasi_newton(kept, _CREEPING_NATS)
            stopped_early = train(
                kept,
                weights,
                optimizer.steps(4 * _MOST_STEPS),
                held.mean,
                optimizer,
                loss=optimizer.loss_and_grads,
                check_every=5,
                patience=patience,
                progress=progress,
            ).stopped_early
        if not may_overfit or (optimizer.has_converged and not _is_network(weights)):
            optimizer = self._quasi_newton(likelihood, _CONVERGED_NATS)
            optimizer.run(_MOST_STEPS, progress)
            stopped_early = False
        if optimizer.has_bad_gradient:
            return (
                "the log-density or its gradient is not finite. Look for a log, a root or a division at 0, or for a "
                "learnt scale where the parents leave no noise"
            )
        if optimizer.is_blocked and not stopped_early:
            return "it ran into weights that the distribution refuses. Constrain them, as with constraints.positive"
        if not (optimizer.has_converged or stopped_early):
            return "the likelihood kept rising. Start nearer, rescale the columns, or pass optimizer="
        return None

    def _quasi_newton(self, likelihood: Likelihood, nats: float) -> QuasiNewton:
        weights = _weights(likelihood)
        curvature, count = Curvature(likelihood, list(weights.values())), _count(weights)
        if _lacks_hessian(weights):
            return likelihood.optimizer(weights, self.loss, [curvature.diagonal], nats)
        whole = [curvature.hessian, curvature.information]
        return likelihood.optimizer(weights, self.loss, whole, nats, renew_every=5 + count // 10)

    def _descend(self, likelihood: Likelihood, optimizer: PyroOptim, progress: str | None) -> None:
        """Step the user's optimizer on minibatches."""
        weights, kept, held = _weights(likelihood), likelihood, likelihood
        if _may_overfit(weights):
            kept, held = (likelihood.selected(partial(_part, side)) for side in (0, 1))
        rows = {node: next(iter(batches())) for node, batches in kept.batches.items()}
        total, whole = kept.count(), kept.optimizer(weights, self.loss)

        def batch(*positions: Tensor) -> tuple[dict[str, Rows], dict[str, float]]:
            drawn = {node: own[at] for (node, own), at in zip(rows.items(), positions, strict=True)}
            return drawn, {node: len(rows[node]) / len(drawn[node]) / total for node in rows}

        positions = (minibatches(len(own), _BATCH_ROWS, own.value.device) for own in rows.values())
        training = train(
            kept,
            weights,
            islice(map(batch, *positions), _MOST_MINIBATCHES),
            held.mean if held is not kept else lambda: -whole.loss_at(whole.point),
            optimizer,
            loss=self.loss,
            patience=8,
            tolerance=_CREEPING_NATS / total,
            averaging=0.9,
            progress=progress,
        )
        if not training.stopped_early:
            raise ValueError(
                f"The fit of {listing(rows)} did not converge in {_MOST_MINIBATCHES:,} steps of your optimizer. Raise "
                "its learning rate, or leave out optimizer= for one that needs none."
            )


def _weights(likelihood: Likelihood) -> dict[str, Tensor]:
    """Name each weight once, as the user did, for optimizers whose settings depend on the name."""
    names: dict[Tensor, str] = {}
    for node, mechanism in likelihood.mechanisms.items():
        if (params := getattr(mechanism, "params", None)) is not None and hasattr(params, "unconstrained"):
            names |= zip(params.unconstrained, params, strict=True)
        for name, weight in mechanism.named_parameters():
            names.setdefault(weight, f"{node}.{name.removeprefix('equation.')}")
    return {name: weight for weight, name in names.items()}


def _count(weights: Mapping[str, Tensor]) -> int:
    return sum(weight.numel() for weight in weights.values())


def _is_network(weights: Mapping[str, Tensor]) -> bool:
    return sum(weight.dim() > 1 for weight in weights.values()) > 1


def _lacks_hessian(weights: Mapping[str, Tensor]) -> bool:
    return _is_network(weights) or _count(weights) > _MOST_WEIGHTS_FOR_HESSIAN


def _may_overfit(weights: Mapping[str, Tensor]) -> bool:
    return _is_network(weights) or _count(weights) > _FEW_WEIGHTS


def _raise_if(failure: str | None, likelihood: Likelihood) -> None:
    if failure is not None:
        raise ValueError(f"The fit of {listing(likelihood.mechanisms)} did not converge: {failure}.")


def _part(side: int, rows: Rows) -> Rows:
    """Return the rows to train on (0) or to hold out (1), the same on every call."""
    with seeded(0):
        if is_frequency_table(rows):
            # The rows of a frequency table are cells, so it is their counts that are split.
            held = torch.binomial(rows.counts.floor().cpu(), torch.tensor([HELD_OUT_SHARE]).double()).to(rows.value)
            return replace(rows, weight=(weight := held if side else rows.counts - held))[weight > 0]
        return rows[split_rows(len(rows))[side].to(rows.value.device)]
