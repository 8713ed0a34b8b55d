"""The Gauss-Newton curvature of a leaf's log-density, for any arrangement of parts."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import accumulate, combinations_with_replacement

import torch
from torch import Tensor

from pyro_causalnf.mechanisms.leaf import Leaf
from pyro_causalnf.mechanisms.part import Part
from pyro_causalnf.training.node.factors import curvature_factors
from pyro_causalnf.training.node.rows import Rows

__all__ = ["curvature", "working_response"]


@dataclass
class _Output:
    """One per-row output of one call to a part."""

    part: Part
    inputs: Tensor
    position: int
    value: Tensor


@contextmanager
def _recording(leaf: Leaf, num_rows: int) -> Iterator[list[_Output]]:
    """Collect the parts' outputs. Rows do not interact, so one backward pass to them gives every row's slope."""
    outputs: list[_Output] = []

    def record(part: Part, arguments: tuple[Tensor], result: Tensor | tuple[Tensor, ...]) -> object:
        per_row = [value.expand(num_rows) for value in (result if isinstance(result, tuple) else [result])]
        inputs = arguments[0].detach()
        inputs = inputs.expand(-1, num_rows) if inputs.dim() == 2 else inputs
        outputs.extend(_Output(part, inputs, position, value) for position, value in enumerate(per_row))
        return tuple(per_row) if isinstance(result, tuple) else per_row[0]

    with ExitStack() as hooks, torch.enable_grad():
        for part in leaf.parts():
            hooks.enter_context(part.register_forward_hook(record))
        yield outputs


def _slopes(quantities: list[Tensor], outputs: list[_Output]) -> list[Tensor]:
    """For each output, the (quantities, rows) matrix of derivatives by it."""
    values = [output.value for output in outputs]
    gradients = [
        torch.autograd.grad(quantity.sum(), values, retain_graph=True, materialize_grads=True)
        for quantity in quantities
    ]
    return [torch.stack(by_output).detach() for by_output in zip(*gradients, strict=True)]


def curvature(leaf: Leaf, rows: Rows) -> Tensor:
    """Return the curvature by the weights, summed over the rows."""
    with _recording(leaf, len(rows)) as outputs:
        slopes = _slopes(curvature_factors(leaf, rows), outputs)
    jacobians: list[Tensor] = []
    for output in outputs:
        if output.position == 0:
            jacobians += output.part.jacobians(output.inputs)

    parts = leaf.parts()
    ends = list(accumulate(len(part.weight) for part in parts))
    place = {part: slice(end - len(part.weight), end) for part, end in zip(parts, ends, strict=True)}
    total = rows.value.new_zeros(ends[-1], ends[-1])
    # The shorter Jacobian of each pair is the one to multiply by the rows' weights.
    order = sorted(range(len(outputs)), key=lambda index: len(jacobians[index]))
    counts = rows.counts
    for first, second in combinations_with_replacement(order, 2):
        coupling = (slopes[first] * slopes[second]).sum(0).mul_(counts)
        block = (jacobians[first] * coupling) @ jacobians[second].T
        total[place[outputs[first].part], place[outputs[second].part]] += block / (1 + (first == second))
    return total + total.T


def working_response(leaf: Leaf, rows: Rows) -> tuple[Tensor, Tensor]:
    """Return, per row, Newton's step for the leaf's location and the curvature behind it."""

    def by_location(quantities: Callable[[], list[Tensor]]) -> Tensor:
        with _recording(leaf, len(rows)) as outputs:
            return _slopes(quantities(), [o for o in outputs if o.part is leaf.location.affine])[0]

    score = by_location(lambda: [leaf(rows.parents).log_prob(rows.value)])[0]
    weight = by_location(lambda: curvature_factors(leaf, rows)).square().sum(0)
    weight = weight.clamp(min=1e-3 * float(weight.median()) + 1e-12)
    # A few rows on a sharp edge of the noise must not outweigh all the others.
    return score / weight, weight.clamp(max=4 * float(weight.kthvalue(1 + len(weight) * 99 // 100).values))
