"""Refuses gradients that cross a discrete node.

A discrete value is a step function of its parents and weights. Autograd sees only the flat parts, and would leave the
node's share out of the gradient of an average. The refusal comes in the backward pass, so other gradients are free.
"""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor, nn

__all__ = ["guarded", "guarded_like", "inputs_of", "is_guarded", "leaves"]

_Steps: TypeAlias = dict[str, list[Tensor]]
"""By discrete node, the differentiable tensors that decide its value."""

_PLAIN = frozenset({bool, int, float, str, type(None), torch.Size})


def inputs_of(distribution: Any) -> list[Tensor]:
    """List the differentiable tensors that decide a discrete value. For any other value the list is empty."""
    if not torch.is_grad_enabled() or not _has_steps(distribution):
        return []
    # A deferred distribution that was never computed holds its mechanism and its parents instead.
    is_deferred = hasattr(distribution, "mechanism")
    return _differentiable(vars(distribution).get("base_dist", distribution) if is_deferred else distribution)


def leaves(tensors: Iterable[Tensor]) -> set[Tensor]:
    """Return the leaves of autograd's graph that the tensors were computed from."""
    found, seen = {tensor for tensor in tensors if tensor.is_leaf}, set()
    nodes: list[Any] = [tensor.grad_fn for tensor in tensors]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            found.update([node.variable] if hasattr(node, "variable") else [])
            nodes += [earlier for earlier, _ in node.next_functions]
    return found


def guarded(name: str, value: Tensor, inputs: list[Tensor]) -> Tensor:
    """Return a node's value, such that a gradient through it to any of the inputs raises."""
    return _Discrete.wrap(value, {name: inputs}) if inputs else value


def is_guarded(value: Tensor) -> bool:
    return type(value) is _Discrete


def guarded_like(value: Tensor, parents: Iterable[Any]) -> Tensor:
    """Pass the parents' guards on to a value. Its mechanism may have read them where autograd does not follow."""
    steps = {name: inputs for parent in parents if is_guarded(parent) for name, inputs in parent.steps.items()}
    return _attach(value, steps) if steps else value


def _differentiable(holder: Any) -> list[Tensor]:
    """Find the tensors that an object holds and that require a gradient. It is far quicker than a `log_prob`."""
    # A domain holds only plain numbers, but many.
    found, seen, items = [], {id(getattr(holder, "domain", None))}, [holder]
    for item in items:
        if type(item) in _PLAIN or id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, Tensor):
            if item.requires_grad:
                found.append(item)
        elif isinstance(item, nn.Module):
            items += (*item._parameters.values(), *item._modules.values())
        elif isinstance(item, (list, tuple)):
            items += item
        else:
            items += (item if isinstance(item, dict) else getattr(item, "__dict__", {})).values()
    return found


def _has_steps(distribution: Any) -> bool:
    mechanism = getattr(distribution, "mechanism", None)
    domain = mechanism.domain if mechanism and mechanism.support_is_inferred else getattr(distribution, "domain", None)
    if domain is not None:
        # A point mass leaves a learnt value continuous in its noise.
        return domain.kind != "continuous"
    if hasattr(distribution, "base_dist"):
        return _has_steps(distribution.base_dist)
    try:
        return not distribution.has_rsample and bool(getattr(distribution.support, "is_discrete", False))
    except NotImplementedError:
        return False


def _refuse(steps: _Steps) -> NoReturn:
    raise ValueError(
        f"This gradient passes through the discrete node {next(iter(steps))!r}, whose jumps autograd cannot see. "
        "Compare two settings on the same noise instead, or set that node too. If you want only a gradient that "
        "does not cross it, ask torch.autograd.grad for that one, or freeze the weights."
    )


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, steps: _Steps, value: Tensor, *inputs: Tensor) -> Tensor:
        ctx.steps, ctx.count = steps, len(inputs)
        return torch.zeros_like(value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        # A column that is stacked beside the one in question gets a gradient of zero.
        if gradient.any():
            _refuse(ctx.steps)
        return (None,) * (2 + ctx.count)


def _attach(value: Tensor, steps: _Steps) -> Tensor:
    if is_guarded(value) or not value.is_floating_point():
        return _Discrete.wrap(value, steps)
    return value + _Refusal.apply(steps, value.detach(), *(tensor for inputs in steps.values() for tensor in inputs))


def _mapped(function: Callable[[Tensor], Tensor], item: Any) -> Any:
    if type(item) is dict:
        return {key: _mapped(function, part) for key, part in item.items()}
    if type(item) in (list, tuple):
        return type(item)(_mapped(function, part) for part in item)
    return function(item) if isinstance(item, Tensor) else item


class _Discrete(Tensor):
    """A discrete value, or a function of it alone. Autograd would lose it in `b == 1` or `table[kind]`.

    It joins autograd's graph, behind a refusal, when it first meets another tensor in a floating-point result.
    """

    plain: Tensor
    steps: _Steps

    @classmethod
    def wrap(cls, value: Any, steps: _Steps) -> Tensor:
        if type(value) is cls:
            value, steps = value.plain, value.steps | steps
        value = value.detach()
        wrapped = value.as_subclass(cls)
        wrapped.plain, wrapped.steps = value, steps
        return wrapped

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors: list[Any] = []
        _mapped(lambda tensor: tensors.append(tensor) or tensor, (args, kwargs))  # type: ignore[func-returns-value]
        ours = [tensor for tensor in tensors if type(tensor) is cls]
        steps = {name: inputs for tensor in ours for name, inputs in tensor.steps.items()}
        if function is Tensor.backward:
            _refuse(steps)
        is_alone = len(ours) == len(tensors)
        is_index = not all(tensor.plain.is_floating_point() for tensor in ours)

        def unwrap(tensor: Any) -> Tensor:
            if type(tensor) is not cls:
                return tensor
            joins = not is_alone and tensor.plain.is_floating_point()
            return _attach(tensor.plain, tensor.steps) if joins else tensor.plain

        def follow(result: Tensor) -> Tensor:
            if is_alone:
                return cls.wrap(result, steps)
            return _attach(result, steps) if is_index or not result.is_floating_point() else result

        args, kwargs = _mapped(unwrap, (args, kwargs or {}))
        result = function(*args, **kwargs)
        if function is Tensor.__setitem__ and is_index and args[0].is_floating_point():
            args[0].add_(_attach(torch.zeros_like(args[0]), steps))
        return result if function in (Tensor.detach, Tensor.data.__get__) else _mapped(follow, result)  # type: ignore[attr-defined]
