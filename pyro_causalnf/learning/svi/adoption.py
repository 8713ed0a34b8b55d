"""From what a user wrote to an untrained mechanism that owns all its weights, leaving the original as it was."""

import copy
import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import pyro
import torch
from pyro.nn import PyroModule
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn
from torch.distributions import constraints, transform_to

from pyro_causalnf.errors import listing
from pyro_causalnf.learning.learner import NodeTask
from pyro_causalnf.mechanisms import Domain, Equation, Mechanism, WrittenMechanism
from pyro_causalnf.mechanisms.written import OwnParams, TrainedMechanism
from pyro_causalnf.observations import Rows

__all__ = ["Adoption"]


class Adoption:
    """Adopts the equations of one fit. A `pyro.param` name or a module that several of them use stays shared."""

    def __init__(self) -> None:
        self._copies: dict[int, Any] = {}
        self._params: dict[str, tuple[nn.Parameter, constraints.Constraint]] = {}

    @torch.inference_mode(False)
    @torch.enable_grad()
    def adopt(self, equation: Equation, task: NodeTask, rows: Rows) -> Mechanism:
        """Return the node's mechanism, in float64 unless the equation itself insists on float32."""
        if strays := [parent for parent in getattr(equation, "parents", ()) if parent not in task.parents]:
            raise ValueError(f"The mechanism of {task.name!r} reads {listing(strays)}, not its parents in the graph.")
        if isinstance(equation, nn.Module):
            equation = _detached_from_pyro(copy.deepcopy(equation, self._copies), task.name).to(rows.value.device)
        try:
            return self._adopt(equation, task, rows, torch.float64)
        except RuntimeError as error:
            if "dtype" not in str(error) and "scalar type" not in str(error):
                raise
            return self._adopt(equation, task, rows, torch.float32)

    def _adopt(self, equation: Equation, task: NodeTask, rows: Rows, dtype: torch.dtype) -> Mechanism:
        parents, params = getattr(equation, "parents", list(task.parents)), OwnParams()
        align = _Align(dtype, {parent: len(task.parents[parent].shape) for parent in parents})
        probe = WrittenMechanism(parents, equation, task.domain).to(dtype)
        with pyro.poutine.block(), _Collecting(task.name, self._params, params, rows.value.new_empty(0, dtype=dtype)):
            distribution = probe(*align(probe, (rows.parents,)))
        mechanism: Mechanism
        if isinstance(equation, Mechanism) and not params.constraints:
            mechanism = equation
        else:
            mechanism = TrainedMechanism(parents, equation, task.domain, params)
        _check_rows(task.name, distribution, rows)
        _check_gradients(task.name, distribution.log_prob(rows.value), mechanism, params)
        if not mechanism.support_is_inferred:
            mechanism.domain = _domain(task.domain, distribution)
            mechanism.register_forward_pre_hook(align)
        return mechanism.eval()


@dataclass(frozen=True)
class _Align:
    """Gives the parents one dtype and one batch shape, so that an equation may stack them."""

    dtype: torch.dtype
    event_dims: Mapping[str, int]

    def __call__(self, _: nn.Module, arguments: tuple[Mapping[str, Tensor]]) -> tuple[dict[str, Tensor]]:
        values = {name: torch.as_tensor(arguments[0][name], dtype=self.dtype) for name in self.event_dims}
        cuts = {name: value.dim() - self.event_dims[name] for name, value in values.items()}
        shapes = {value.shape[: cuts[name]] for name, value in values.items()}
        if len(shapes) > 1:
            batch = torch.broadcast_shapes(*shapes)
            values = {name: value.expand(batch + value.shape[cuts[name] :]) for name, value in values.items()}
        return (values,)


class _Collecting(Messenger):
    """Turns each `pyro.param` into a weight, and refuses the statements that a mechanism cannot make."""

    def __init__(
        self, node: str, known: dict[str, tuple[nn.Parameter, constraints.Constraint]], own: OwnParams, like: Tensor
    ) -> None:
        super().__init__()
        self.node, self.known, self.own, self.like = node, known, own, like

    def _pyro_param(self, msg: Any) -> None:
        name = msg["name"]
        if name not in self.known:
            self.known[name] = self._start(name, *msg["args"][1:], constraint=msg["kwargs"]["constraint"])
        weight, constraint = self.known[name]
        weight.data = weight.data.to(self.like)
        if name not in self.own.constraints:
            self.own.add(name, weight, constraint)
        msg.update(value=self.own[name], done=True, stop=True)

    def _pyro_sample(self, msg: Any) -> None:
        if not (site_is_subsample(msg) or msg["infer"].get("_deterministic")):
            raise ValueError(
                f"The mechanism of {self.node!r} has the sample site {msg['name']!r}. A mechanism only returns its "
                "node's distribution: make a weight a pyro.param, and a hidden cause a node of the graph."
            )

    def _start(
        self, name: str, value: Any = None, *, constraint: constraints.Constraint
    ) -> tuple[nn.Parameter, constraints.Constraint]:
        if value is None:
            store = pyro.get_param_store()
            if name not in store:
                raise KeyError(f"The mechanism of {self.node!r} gives pyro.param({name!r}) no value to start from.")
            value, constraint = store[name], store.get_state()["constraints"][name]
        value = torch.as_tensor(value() if callable(value) else value).detach().to(self.like)
        unconstrained = transform_to(constraint).inv(value)
        if not unconstrained.isfinite().all():
            raise ValueError(f"pyro.param({name!r}) of {self.node!r} must start strictly inside {constraint}.")
        return nn.Parameter(unconstrained.clone(memory_format=torch.contiguous_format)), constraint


class _NoStatements(nullcontext[None]):
    """Stands in for the context in which a `PyroModule` would exchange its weights with the global store."""

    active = 0

    @property
    def param_state(self) -> dict[str, dict[str, Tensor]]:
        return {"params": {}}


def _detached_from_pyro(module: nn.Module, node: str) -> nn.Module:
    """Make a copied module plain: it leaves Pyro's store alone, and its parameters are the weights to train."""
    has_trainable = any(weight.requires_grad for weight in module.parameters())
    for member in module.modules():
        if isinstance(member, PyroModule):
            if member._pyro_samples:
                raise ValueError(
                    f"The mechanism of {node!r} has the PyroSample {listing(member._pyro_samples)}. Make it a "
                    "PyroParam: the fit finds its value, and intervals allow for its uncertainty."
                )
            vars(member)["_pyro_context"] = _NoStatements()
        for name, weight in list(member.named_parameters(recurse=False, remove_duplicate=False)):
            if has_trainable and not weight.requires_grad:
                del member._parameters[name]
                member._buffers[name] = weight.detach()
    return module.eval()


def _check_rows(node: str, distribution: Any, rows: Rows) -> None:
    if distribution.batch_shape not in ((), (1,), (len(rows),)):
        raise ValueError(
            f"The mechanism of {node!r} gives a distribution of batch shape {tuple(distribution.batch_shape)} for "
            f"{len(rows)} rows. Give one per row: the likely cause is a layer's output that needs .squeeze(-1)."
        )
    if (outside := rows.value[~distribution.support.check(rows.value).expand(len(rows))]).numel():
        raise ValueError(
            f"Column {node!r} holds {outside.flatten()[0].item():g}, which is outside {distribution.support}, the "
            f"support of its mechanism's {type(distribution).__name__}. Use a distribution that can give every value."
        )


def _check_gradients(node: str, log_density: Tensor, mechanism: Mechanism, params: OwnParams) -> None:
    """Refuse a weight that would silently stay at its start."""
    reached, seen, pending = set[int](), set[Any](), [log_density.grad_fn]
    while pending:
        if (step := pending.pop()) is not None and step not in seen:
            seen.add(step)
            reached |= {id(step.variable)} if hasattr(step, "variable") else set()
            pending += [earlier for earlier, _ in step.next_functions]
    if reached - set(map(id, mechanism.parameters())):
        raise ValueError(
            f"The mechanism of {node!r} uses weights that it does not own, such as those of a module that a function "
            "calls. To train them, put the code in the forward method of a module that holds them, and pass that "
            "module. To keep them as they are, call requires_grad_(False) on them."
        )
    names = dict(zip(map(id, params.unconstrained), params, strict=True))
    weights = [(names.get(id(weight), name), weight) for name, weight in mechanism.named_parameters()]
    if unused := [name for name, weight in weights if weight.requires_grad and id(weight) not in reached]:
        raise ValueError(
            f"No gradient reaches {listing(unused)} in the mechanism of {node!r}, so it cannot be trained. Compute "
            "with tensors, not with .item() or NumPy, and remove or freeze what is not used."
        )


def _domain(column: Domain, distribution: Any) -> Domain:
    """Return the values that the distribution can give, which may be more than the column happens to hold."""
    support = distribution.support
    if column.shape or column.kind == "categorical":
        return column
    if distribution.has_enumerate_support and column.levels:
        levels = {*column.levels, *distribution.enumerate_support(expand=False).flatten().tolist()}
        return replace(column, levels=tuple(sorted(levels)))
    lower, upper = (
        float(bound) if isinstance(bound := getattr(support, name, default), int | float) else default
        for name, default in (("lower_bound", -math.inf), ("upper_bound", math.inf))
    )
    return Domain("integer" if support.is_discrete else "continuous", lower, upper)
