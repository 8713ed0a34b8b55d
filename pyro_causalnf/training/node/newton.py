"""Gauss-Newton on a leaf's own log-density, over all of its parts at once."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from pyro_causalnf.mechanisms.leaf import Leaf
from pyro_causalnf.mechanisms.part import Part
from pyro_causalnf.training.node.curvature import log_density_and_factors
from pyro_causalnf.training.node.rows import Rows
from pyro_causalnf.training.regression.evidence import cholesky

__all__ = ["Batches", "Optimum", "Reduce", "maximise", "working_response"]

Batches = Callable[[], Iterable[Rows]]
Reduce = Callable[[Tensor], Tensor]

_ROWS_PER_BLOCK = 10_000


@dataclass(frozen=True)
class Optimum:
    """The log-density reached, and each part's effective number of weights."""

    log_density: float
    freedom: dict[Part, float]


@dataclass
class _Output:
    """One per-row output of one call to a part, and the derivatives by it: the log-density's, then each factor's."""

    part: Part
    inputs: Tensor
    position: int
    score: Tensor
    factors: list[Tensor | None]


def _differentiate(leaf: Leaf, rows: Rows) -> tuple[Tensor, list[_Output]]:
    """Rows do not interact, so one backward pass gives every row's derivative by each part's output."""
    calls: list[tuple[Part, Tensor, int]] = []
    outputs: list[Tensor] = []

    def record(part: Part, arguments: tuple[Tensor], result: Tensor | tuple[Tensor, ...]) -> object:
        is_single = isinstance(result, Tensor)
        per_row = [output.expand(len(rows)) for output in ([result] if is_single else result)]
        # A frozen part's output is not yet in the graph.
        per_row = [output if output.requires_grad else output.detach().requires_grad_() for output in per_row]
        inputs = arguments[0].detach()
        inputs = inputs.expand(-1, len(rows)) if inputs.dim() == 2 else inputs
        calls.extend((part, inputs, position) for position in range(len(per_row)))
        outputs.extend(per_row)
        return per_row[0] if is_single else tuple(per_row)

    with ExitStack() as hooks, torch.enable_grad():
        for part in leaf.parts():
            hooks.enter_context(part.register_forward_hook(record))
        log_density, factors = log_density_and_factors(leaf, rows)
        scores, *slopes = (
            torch.autograd.grad(quantity.sum(), outputs, retain_graph=True, allow_unused=True)
            for quantity in (log_density, *factors)
        )
    return log_density.detach(), [
        _Output(*call, score, list(by_factor))
        for call, score, *by_factor in zip(calls, scores, *slopes, strict=True)
        if score is not None and len(call[0].weight)
    ]


def _coupling(first: _Output, second: _Output) -> Tensor | None:
    products = [a * b for a, b in zip(first.factors, second.factors, strict=True) if a is not None and b is not None]
    return sum(products[1:], start=products[0]) if products else None


def working_response(leaf: Leaf, rows: Rows) -> tuple[Tensor, Tensor]:
    """Return, per row, Newton's step for the leaf's location and the curvature behind it."""
    output = next(o for o in _differentiate(leaf, rows)[1] if o.part is leaf.location.terms[0])
    curvature = torch.stack([slope.square() for slope in output.factors if slope is not None]).sum(0)
    curvature = curvature.clamp(min=1e-4 * float(curvature.mean()) + 1e-12)
    return output.score / curvature, curvature


def _jacobians(outputs: list[_Output]) -> Iterator[Tensor]:
    of_call: tuple[Tensor, ...] = ()
    for output in outputs:
        if output.position == 0:
            of_call = output.part.jacobians(output.inputs)
        yield of_call[output.position]


def _expand(leaf: Leaf, batches: Batches, reduce: Reduce | None) -> tuple[float, Tensor, Tensor]:
    """Sum the log-density, its gradient and its curvature over all rows."""
    parts = leaf.parts()
    ends = list(accumulate(len(part.weight) for part in parts))
    place = {part: slice(end - len(part.weight), end) for part, end in zip(parts, ends, strict=True)}
    sums = parts[0].weight.new_zeros(ends[-1] + 2, ends[-1])
    curvature, gradient, total = sums[:-2], sums[-2], sums[-1, :1]
    for rows in (block for batch in batches() for block in batch.blocks(_ROWS_PER_BLOCK)):
        log_density, outputs = _differentiate(leaf, rows)
        counts = rows.counts
        total += counts @ log_density
        # The shorter Jacobian of each pair is the one to multiply by the weights.
        pairs = sorted(zip(outputs, _jacobians(outputs), strict=True), key=lambda pair: len(pair[1]))
        for index, (first, left) in enumerate(pairs):
            gradient[place[first.part]] += left @ (counts * first.score)
            for second, right in pairs[index:]:
                if (coupling := _coupling(first, second)) is not None:
                    block = (left * (counts * coupling)) @ right.T
                    curvature[place[first.part], place[second.part]] += block
                    if second is not first:
                        curvature[place[second.part], place[first.part]] += block.T
    sums = sums if reduce is None else reduce(sums)
    return (float(sums[-1, 0]) if sums.isfinite().all() else -math.inf), sums[-2], sums[:-2]


@torch.no_grad()
def maximise(
    leaf: Leaf, batches: Batches, reduce: Reduce | None = None, max_steps: int = 25, tolerance: float = 0.1
) -> Optimum:
    """Maximise log-density plus log-prior in place, and keep the Laplace posterior in the leaf.

    Args:
        leaf: The mechanism, whose weights are the starting point.
        batches: Gives all rows afresh on every call.
        reduce: Sums a tensor over the processes that each hold some of the rows.
        max_steps: The most passes over the rows.
        tolerance: Stop when a step promises fewer nats than this.
    """
    parts = leaf.parts()
    precision = torch.cat([part.precision for part in parts])
    weights = leaf.weights()
    log_density, gradient, curvature = _expand(leaf, batches, reduce)
    if not math.isfinite(log_density):
        return Optimum(-math.inf, dict.fromkeys(parts, 0.0))
    stride = 1.0
    for _ in range(max_steps):
        ascent = gradient - precision * weights
        step = torch.cholesky_solve(ascent[:, None], cholesky(curvature, precision, 1e-10))[:, 0]
        promise = float(ascent @ step)
        if stride * promise / 2 < tolerance:
            break
        trial = weights + stride * step
        leaf.set_weights(trial)
        expansion = _expand(leaf, batches, reduce)
        gain = expansion[0] - log_density - float(precision @ (trial.square() - weights.square())) / 2
        # The top of the parabola through the start's value and slope and the trial's value.
        shortfall = stride * promise - gain
        best_stride = stride**2 * promise / 2 / shortfall if shortfall > 0 else math.inf
        if gain > 0:
            weights, (log_density, gradient, curvature) = trial, expansion
            stride = min(max(best_stride, stride / 2) * 1.2, 3 * stride, 1.0)
        else:
            stride = max(best_stride, stride / 5)
    leaf.set_weights(weights)
    identity = torch.eye(len(weights), dtype=weights.dtype, device=weights.device)
    root = torch.linalg.solve_triangular(cholesky(curvature, precision, 1e-10).T, identity, upper=True)
    leaf.posterior_root = root
    determined = (1 - precision * root.square().sum(1)).split([len(part.weight) for part in parts])
    return Optimum(log_density, {part: float(share.sum()) for part, share in zip(parts, determined, strict=True)})
