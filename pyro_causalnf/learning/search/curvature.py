"""The Gauss-Newton curvature of a mechanism's log-density, by its weights or by its location.

Automatic differentiation gives each row's slopes by the few outputs of the parameter blocks. The blocks' own Jacobians
carry those on to the many weights.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import singledispatch
from itertools import accumulate, combinations_with_replacement
from typing import Any

import torch
from torch import Tensor

from pyro_causalnf.learning.search.design import Design
from pyro_causalnf.mechanisms.scalar.block import ParameterBlock
from pyro_causalnf.mechanisms.scalar.cumulative import Cumulative
from pyro_causalnf.mechanisms.scalar.curve import Edges
from pyro_causalnf.mechanisms.scalar.distribution import normal_log_density, normal_log_mass
from pyro_causalnf.mechanisms.scalar.numeric import Continuous, Numeric
from pyro_causalnf.mechanisms.scalar.regression import RegressionMechanism
from pyro_causalnf.mechanisms.scalar.spline import Spline
from pyro_causalnf.observations.sampling import draw_rows, leverage

__all__ = ["Linearisation", "scoring_step"]


@dataclass
class _Recorder:
    """Stands in for a block, and keeps the inputs and the per-row outputs of each call."""

    block: ParameterBlock
    calls: list[tuple[Tensor, tuple[Tensor, ...]]] = field(default_factory=list)

    def __call__(self, inputs: Tensor) -> Any:
        result = self.block(inputs)
        self.calls.append((inputs.detach(), result if isinstance(result, tuple) else (result,)))
        return result

    def apply(self, inputs: Tensor) -> Tensor:
        return self(inputs)[0]


def _recorders(design: Design) -> dict[str, _Recorder]:
    return {name: _Recorder(block) for name, block in design.blocks.items()}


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


class Linearisation:
    """The rows' slopes by the blocks' outputs, and those outputs' Jacobians: on all rows, or a `sample` of so many."""

    def __init__(self, design: Design, sample: tuple[float, torch.Generator] | None = None) -> None:
        recorders, outputs = _recorders(design), design.outputs()
        predictions = {name: _per_row(design, outputs, name) for name in design.regressors}
        with torch.enable_grad():
            factors = _factors(design.mechanism, predictions | recorders, design.rows.value)
            calls = [(recorder.block, *call) for recorder in recorders.values() for call in recorder.calls]
            slopes = _slopes(factors, [*predictions.values(), *(value for *_, results in calls for value in results)])

        rows: Tensor | slice = slice(None)
        counts = design.rows.counts
        if sample is not None:
            sensitivities = [leverage(design.inputs)] * len(predictions)
            sensitivities += [
                size for block, inputs, results in calls for size in [_block_leverage(block, inputs)] * len(results)
            ]
            shares = torch.stack(
                [slope.square().sum(0) * size for slope, size in zip(slopes, sensitivities, strict=True)]
            )
            shares = shares.mul_(counts).nan_to_num_(0, 0, 0)
            rows, inflation = draw_rows((shares.sum(1) + 1e-300).reciprocal() @ shares + 1 / len(counts), *sample)
            counts, slopes = counts[rows] * inflation, [slope[:, rows] for slope in slopes]

        blocks = design.mechanism.parameter_blocks()
        ends = list(accumulate(len(block.weight) for block in blocks))
        index = torch.arange(ends[-1], device=counts.device)
        place = {block: index[end - len(block.weight) : end] for block, end in zip(blocks, ends, strict=True)}
        places = [torch.cat([place[term] for term, _ in terms]) for terms in design.regressors.values()]
        jacobians = [torch.cat([features[:, rows] for _, features in terms]) for terms in design.regressors.values()]
        for block, inputs, results in calls:
            places += [place[block]] * len(results)
            jacobians += block.jacobians(inputs[rows])
        self.size, self.counts, self.slopes, self.places, self.jacobians = ends[-1], counts, slopes, places, jacobians
        self._location = list(design.regressors).index("location")

    def _coupling(self, first: int, second: int) -> Tensor:
        return (self.slopes[first] * self.slopes[second]).sum(0).mul_(self.counts)

    def curvature(self) -> Tensor:
        """Return the curvature by the weights, summed over the rows."""
        places, total = self.places, self.counts.new_zeros(self.size, self.size)
        # The shorter Jacobian of each pair is the one to multiply by the rows' weights.
        order = sorted(range(len(places)), key=lambda output: len(places[output]))
        for first, second in combinations_with_replacement(order, 2):
            cross = (self.jacobians[first] * self._coupling(first, second)) @ self.jacobians[second].T
            total.index_put_((places[first][:, None], places[second]), cross / (1 + (first == second)), accumulate=True)
        return total + total.T

    def with_location(self) -> tuple[Tensor, Tensor]:
        """Return each row's curvature by its location, and a (weights, rows) matrix of that by it and each weight."""
        cross = self.counts.new_zeros(self.size, len(self.counts))
        for output, (place, jacobian) in enumerate(zip(self.places, self.jacobians, strict=True)):
            cross.index_add_(0, place, jacobian * self._coupling(output, self._location))
        return self._coupling(self._location, self._location).nan_to_num(), cross


def _block_leverage(block: ParameterBlock, inputs: Tensor) -> Tensor:
    """Return, per row, one over the number of rows that bear on the same weights."""
    piece = Edges(block.knots).pieces(inputs) if isinstance(block, Spline) else inputs
    return piece.bincount().reciprocal().index_select(0, piece)


def scoring_step(design: Design) -> tuple[Tensor, Tensor]:
    """Return, per row, the Fisher scoring step for the location and its weight, as in a generalised linear model."""
    outputs = design.outputs()
    outputs["location"] = location = _per_row(design, outputs, "location")
    with torch.enable_grad():
        factors = _factors(design.mechanism, outputs | _recorders(design), design.rows.value)
        slopes = _slopes([design.log_prob(outputs), *factors], [location])[0]
    score, weight = slopes[0], slopes[1:].square().sum(0)
    weight = weight.clamp(min=1e-3 * float(weight.median()) + 1e-12)
    # A few rows on a sharp edge of the noise must not outweigh all the others.
    return score / weight, weight.clamp(max=4 * float(weight.kthvalue(1 + len(weight) * 99 // 100).values))


@singledispatch
def _factors(mechanism: RegressionMechanism, outputs: Mapping[str, Any], value: Tensor) -> list[Tensor]:
    """Return per-row quantities whose gradients' outer products sum to the curvature."""
    raise TypeError(f"A {type(mechanism).__name__} cannot be fitted by Gauss-Newton.")


@_factors.register
def _(mechanism: Numeric, outputs: Mapping[str, Any], value: Tensor) -> list[Tensor]:
    distribution = mechanism.distribution(value.shape, **outputs)
    if isinstance(distribution, Continuous):
        # For any increasing flow to a normal u with log-slope l, the Fisher information is E[du du' + dl dl'].
        return list(distribution.normalise(value))

    # An interval tells as much as a point when it is narrow, and less as the noise inside it spreads.
    low, high = distribution.noise_interval(value)
    with torch.no_grad():
        log_mass = normal_log_mass(low, high)
        at_low, at_high = ((normal_log_density(end) - log_mass).clamp(max=30).exp() for end in (low, high))
        exact = (at_low - at_high).square() + high * at_high - low * at_low
        information = torch.where(high - low < 0.1, 1.0, exact.clamp(1e-6, 1)).sqrt()
        share = (at_high + 1e-30) / (at_low + at_high + 2e-30)
    width = (high - low).clamp(min=math.ulp(1.0))
    return [information * torch.lerp(low, high, share), information * width.log()]


@_factors.register
def _(mechanism: Cumulative, outputs: Mapping[str, Any], value: Tensor) -> list[Tensor]:
    # The three terms of a level's log-probability each depend on one of: its low end, its high end, its width.
    last = len(mechanism.domain.levels) - 1
    codes = mechanism.domain.codes(value)
    location, cutpoints = outputs["location"], outputs["cutpoints"]
    low = cutpoints((codes - 1).clamp(min=0)) - location
    high = cutpoints(codes.clamp(max=last - 1)) - location
    has_low, has_high = codes > 0, codes < last
    factors = [end * (has / 2 / (end / 2).cosh()).detach() for end, has in ((low, has_low), (high, has_high))]
    if last > 1:
        width = torch.where(has_low & has_high, high - low, 40.0)
        factors.append(width / 2 / (width / 2).sinh().detach())
    return factors
