"""From what a user wrote to an untrained mechanism that owns all its weights, leaving the original as it was."""

import copy
import math
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import pyro
import torch
from pyro.nn import PyroModule
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn
from torch.distributions import constraints, transform_to

from pyro_causalnf.errors import listing
from pyro_causalnf.learning.learner import NodeTask
from pyro_causalnf.learning.svi.screening import check_gradients, check_rows
from pyro_causalnf.mechanisms import Domain, Equation, Mechanism, WrittenMechanism
from pyro_causalnf.mechanisms.written import Answering, OwnParams, TrainedMechanism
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
        if isinstance(equation, Mechanism) and (strays := set(equation.parents).difference(task.parents)):
            raise ValueError(
                f"The mechanism of {task.name!r} reads {listing(sorted(strays))}, not its parents in the graph."
            )
        if isinstance(equation, nn.Module):
            equation = _detached_from_pyro(copy.deepcopy(equation, self._copies), task.name).to(rows.value.device)
        try:
            return self._adopt(equation, task, rows, torch.float64)
        except RuntimeError:
            # Code that calls .float() mixes dtypes. Any other error comes again.
            return self._adopt(equation, task, rows, torch.float32)

    def _adopt(self, equation: Equation, task: NodeTask, rows: Rows, dtype: torch.dtype) -> Mechanism:
        parents, params = equation.parents if isinstance(equation, Mechanism) else list(task.parents), OwnParams()
        align = _Align(dtype, {parent: len(task.parents[parent].shape) for parent in parents})
        probe = WrittenMechanism(parents, equation, task.domain).to(dtype)
        collecting = _Collecting(task.name, self._params, params, rows.value.new_empty(0, dtype=dtype))
        # The start may overflow in large units, which training mends.
        with pyro.settings.context(validate_distributions_torch=False), pyro.poutine.block(), collecting:
            try:
                distribution = probe(*align(probe, (rows.parents,)))
            except (TypeError, RuntimeError) as error:
                error.add_note(
                    f"The mechanism of {task.name!r} is called with one dict, which holds a tensor of many rows for "
                    "each parent, and must return a Pyro distribution."
                )
                raise
        mechanism: Mechanism
        if isinstance(equation, Mechanism) and not params.constraints:
            mechanism = equation
        else:
            mechanism = TrainedMechanism(parents, equation, task.domain, params)
        check_rows(task.name, distribution, rows)
        check_gradients(task.name, distribution.log_prob(rows.value), mechanism, params)
        if any(weight.requires_grad for weight in mechanism.parameters()):
            _make_frozen_weights_buffers(mechanism)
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


class _Collecting(Answering):
    """Turns each `pyro.param` into a weight, and refuses the statements that a mechanism cannot make."""

    def __init__(
        self, node: str, known: dict[str, tuple[nn.Parameter, constraints.Constraint]], own: OwnParams, like: Tensor
    ) -> None:
        super().__init__(own)
        self.node, self.known, self.like = node, known, like

    def _pyro_param(self, msg: Any) -> None:
        name = msg["name"]
        if name not in self.known:
            self.known[name] = self._start(name, *msg["args"][1:], constraint=msg["kwargs"]["constraint"])
        weight, constraint = self.known[name]
        weight.data = weight.data.to(self.like)
        if name not in self.params.constraints:
            self.params.add(name, weight, constraint)
        super()._pyro_param(msg)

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
    """Make a copied module plain: it leaves Pyro's store alone, and draws nothing at random."""
    for member in module.modules():
        if isinstance(member, PyroModule):
            if member._pyro_samples:
                raise ValueError(
                    f"The mechanism of {node!r} has the PyroSample {listing(member._pyro_samples)}. Make it a "
                    "PyroParam: the fit finds its value, and intervals allow for its uncertainty."
                )
            vars(member)["_pyro_context"] = _NoStatements()
    return module.eval()


def _make_frozen_weights_buffers(module: nn.Module) -> None:
    """A fitted mechanism is all frozen, so only this keeps later fits from moving what the user froze."""
    for member in module.modules():
        for name, weight in list(member.named_parameters(recurse=False, remove_duplicate=False)):
            if not weight.requires_grad:
                del member._parameters[name]
                member._buffers[name] = weight.detach()


def _domain(column: Domain, distribution: Any) -> Domain:
    """Return the values that the distribution can give, which may be more than the column happens to hold."""
    support = distribution.support
    if column.shape:
        return column
    if distribution.has_enumerate_support and column.levels:
        # A binomial whose number of trials varies has no one list of values.
        with suppress(NotImplementedError):
            levels = {*column.levels, *distribution.enumerate_support(expand=False).flatten().tolist()}
            return replace(column, levels=tuple(sorted(map(float, levels))))
    lower, upper = (
        float(bound) if isinstance(bound := getattr(support, name, default), int | float) else default
        for name, default in (("lower_bound", -math.inf), ("upper_bound", math.inf))
    )
    return Domain("integer" if support.is_discrete else "continuous", lower, upper)
