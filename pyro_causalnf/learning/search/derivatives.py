"""The Gauss-Newton curvature of a mechanism's log-density, for any arrangement of parts."""

from dataclasses import dataclass, field
from itertools import accumulate, combinations_with_replacement
from typing import Any

import torch
from torch import Tensor

from pyro_causalnf.learning.search.design import Design
from pyro_causalnf.learning.search.factors import curvature_factors
from pyro_causalnf.mechanisms.scalar.block import ParameterBlock
from pyro_causalnf.mechanisms.scalar.curve import Edges
from pyro_causalnf.mechanisms.scalar.spline import Spline
from pyro_causalnf.observations.sampling import draw_rows, reach

__all__ = ["curvature", "working_response"]


@dataclass
class _Tap:
    """Stands in for a part, and keeps the inputs and the per-row outputs of each call."""

    part: ParameterBlock
    calls: list[tuple[Tensor, tuple[Tensor, ...]]] = field(default_factory=list)

    def __call__(self, inputs: Tensor) -> Any:
        result = self.part(inputs)
        self.calls.append((inputs.detach(), result if isinstance(result, tuple) else (result,)))
        return result

    def apply(self, inputs: Tensor) -> Tensor:
        return self(inputs)[0]


def _taps(design: Design) -> dict[str, _Tap]:
    return {name: _Tap(part) for name, part in design.parts.items()}


def _per_row(design: Design, outputs: dict[str, Any], name: str) -> Tensor:
    return outputs[name].detach().expand(len(design.rows)).requires_grad_()


def _slopes(quantities: list[Tensor], values: list[Tensor]) -> list[Tensor]:
    """For each value, the (quantities, rows) matrix of derivatives by it.

    Rows do not interact, so one backward pass gives every row's slope.
    """
    gradients = [
        torch.autograd.grad(quantity.sum(), values, retain_graph=True, materialize_grads=True)
        if quantity.requires_grad
        else tuple(map(torch.zeros_like, values))
        for quantity in quantities
    ]
    return [torch.stack(by_value) for by_value in zip(*gradients, strict=True)]


def curvature(design: Design, sample: tuple[float, torch.Generator] | None = None) -> Tensor:
    """Return the curvature by the weights, summed over the rows, or estimated from a `sample` of about so many."""
    taps, outputs = _taps(design), design.outputs()
    predictions = {name: _per_row(design, outputs, name) for name in design.regressors}
    with torch.enable_grad():
        factors = curvature_factors(design.mechanism, predictions | taps, design.rows.value)
        calls = [(tap.part, inputs, results) for tap in taps.values() for inputs, results in tap.calls]
        slopes = _slopes(factors, [*predictions.values(), *(value for *_, results in calls for value in results)])

    rows: Tensor | slice = slice(None)
    counts = design.rows.counts
    if sample is not None:
        sensitivities = [reach(design.inputs)] * len(predictions)
        sensitivities += [
            rarity for part, inputs, results in calls for rarity in [_rarity(part, inputs)] * len(results)
        ]
        shares = torch.stack([slope.square().sum(0) * size for slope, size in zip(slopes, sensitivities, strict=True)])
        shares = shares.mul_(counts).nan_to_num_(0, 0, 0)
        rows, inflation = draw_rows((shares.sum(1) + 1e-300).reciprocal() @ shares + 1 / len(counts), *sample)
        counts, slopes = counts[rows] * inflation, [slope[:, rows] for slope in slopes]

    parts = design.mechanism.parameter_blocks()
    ends = list(accumulate(len(part.weight) for part in parts))
    index = torch.arange(ends[-1], device=counts.device)
    place = {part: index[end - len(part.weight) : end] for part, end in zip(parts, ends, strict=True)}
    places = [torch.cat([place[term] for term, _ in terms]) for terms in design.regressors.values()]
    jacobians = [torch.cat([features[:, rows] for _, features in terms]) for terms in design.regressors.values()]
    for part, inputs, results in calls:
        places += [place[part]] * len(results)
        jacobians += part.jacobians(inputs[rows])

    total = counts.new_zeros(ends[-1], ends[-1])
    # The shorter Jacobian of each pair is the one to multiply by the rows' weights.
    order = sorted(range(len(places)), key=lambda output: len(places[output]))
    for first, second in combinations_with_replacement(order, 2):
        coupling = (slopes[first] * slopes[second]).sum(0).mul_(counts)
        block = (jacobians[first] * coupling) @ jacobians[second].T
        total.index_put_((places[first][:, None], places[second]), block / (1 + (first == second)), accumulate=True)
    return total + total.T


def _rarity(part: ParameterBlock, inputs: Tensor) -> Tensor:
    """Return, per row, one over the number of rows that bear on the same weights."""
    piece = Edges(part.knots).pieces(inputs) if isinstance(part, Spline) else inputs
    return piece.bincount().reciprocal().index_select(0, piece)


def working_response(design: Design) -> tuple[Tensor, Tensor]:
    """Return, per row, Newton's step for the mechanism's location and the curvature behind it."""
    outputs = design.outputs()
    outputs["location"] = location = _per_row(design, outputs, "location")
    with torch.enable_grad():
        factors = curvature_factors(design.mechanism, outputs | _taps(design), design.rows.value)
        slopes = _slopes([design.log_prob(outputs), *factors], [location])[0]
    score, weight = slopes[0], slopes[1:].square().sum(0)
    weight = weight.clamp(min=1e-3 * float(weight.median()) + 1e-12)
    # A few rows on a sharp edge of the noise must not outweigh all the others.
    return score / weight, weight.clamp(max=4 * float(weight.kthvalue(1 + len(weight) * 99 // 100).values))
