"""A flow's mechanisms before training, with their rows in the form that training reads."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyro_causalnf.flows.mechanisms import FlowLevels, FlowNode, FlowNumeric, NodeConditioner
from pyro_causalnf.flows.transformers import AffineTransformer, SplineTransformer
from pyro_causalnf.learning.search.location import links
from pyro_causalnf.learning.svi.likelihood import is_frequency_table
from pyro_causalnf.learning.svi.loop import split_rows
from pyro_causalnf.mechanisms import Domain, Mechanism
from pyro_causalnf.mechanisms.scalar.inflated import Inflated
from pyro_causalnf.mechanisms.scalar.inputs import Inputs
from pyro_causalnf.observations import Rows
from pyro_causalnf.observations.rows import MAX_DENSE_LEVELS, centre_and_spread
from pyro_causalnf.seeding import normal, uniform

__all__ = ["MOST_ROWS", "Start", "flow_nodes", "is_determined", "untrained"]

_BINARY = Domain("ordinal", levels=(0.0, 1.0))
# The hidden layers are trained on a sample of this size. The last layer then sees all rows.
MOST_ROWS = 200_000
# An ordered node's parents move this many smooth patterns of its logits.
_MOST_ORDERED_CONTRASTS = 11
# A node that its parents determine still needs a density. In standard deviations of the node.
_LEAST_SPREAD = 1e-7


@dataclass(frozen=True)
class Start:
    """An untrained mechanism and its rows, of which the first `kept` are to train on and the rest are held out.

    Attributes:
        table: The target, its width, the weight and each standardised input, as `(lines, rows)`. The target is a
            level's code or a standardised value. That of an integer is spread evenly over its width.
        needs_training: Whether the start leaves anything to learn.
    """

    mechanism: FlowNode
    table: Tensor
    kept: int
    needs_training: bool


def untrained(
    domain: Domain, parents: Mapping[str, Domain], rows: Rows, hidden: Sequence[int], bins: int
) -> tuple[Mechanism, list[Start]]:
    """Build a node's mechanism, and list the parts of it that are trained. A gate splits off each atom."""
    if not domain.atoms:
        start = _start(domain, parents, _sample(rows), hidden if parents else [0] * len(hidden), bins)
        return start.mechanism, [start]
    atom, *others = domain.atoms
    rest_domain = replace(domain, atoms=tuple(others))
    if domain.kind == "integer":
        lower, upper = domain.lower + (atom == domain.lower), domain.upper - (atom == domain.upper)
        rest_domain = replace(rest_domain, lower=lower, upper=upper)
    rest_rows = _without(atom, rows)
    gate, gate_starts = untrained(_BINARY, parents, _whether(atom, rows), hidden, bins)
    rest, rest_starts = untrained(rest_domain, parents, rest_rows if len(rest_rows) else rows, hidden, bins)
    return Inflated(domain, gate, rest), gate_starts + rest_starts  # type: ignore[arg-type]


def flow_nodes(
    mechanism: Mechanism, select: Callable[[Rows], Rows] = lambda rows: rows
) -> Iterator[tuple[FlowNode, Callable[[Rows], Rows]]]:
    """Yield each part of what `untrained` built, with the function that picks its rows from the node's."""
    if isinstance(mechanism, FlowNode):
        yield mechanism, select
    elif isinstance(mechanism, Inflated):
        atom = mechanism.domain.atoms[0]
        yield from flow_nodes(mechanism.gate, lambda rows: _whether(atom, select(rows)))
        yield from flow_nodes(mechanism.rest, lambda rows: _without(atom, select(rows)))


def is_determined(node: FlowNode) -> bool:
    """Whether a line through the parents leaves no noise, so that training could only do harm."""
    return getattr(node, "spread", math.inf) <= _LEAST_SPREAD


def _whether(atom: float, rows: Rows) -> Rows:
    return replace(rows, value=(rows.value == atom).to(rows.value.dtype))


def _without(atom: float, rows: Rows) -> Rows:
    return rows[rows.value != atom]


def _sample(rows: Rows) -> Rows:
    """Resample systematically if there are too many rows, or if each stands for several that a split must part."""
    if len(rows) <= MOST_ROWS and not is_frequency_table(rows):
        return rows
    count, reached = min(round(rows.total), MOST_ROWS), rows.counts.cumsum(0)
    points = (torch.arange(count).to(reached) + 0.5) * (reached[-1] / count)
    return replace(rows[torch.searchsorted(reached, points)], weight=None)


def _start(domain: Domain, parents: Mapping[str, Domain], rows: Rows, hidden: Sequence[int], bins: int) -> Start:
    kept, held = split_rows(len(rows))
    inputs = rows.inputs(dict(sorted(parents.items())), MAX_DENSE_LEVELS)
    rows = rows[torch.cat([kept, held])]
    matrix = inputs(rows.parents)[0].expand(-1, len(rows))
    mechanism: FlowNode
    if domain.levels:
        mechanism = _levels(domain, inputs, rows, hidden)
        target, width = domain.codes(rows.value), torch.zeros_like(rows.value)
        needs_training = bool(parents) and len(domain.levels) > 1
    else:
        mechanism = _numeric(domain, inputs, rows, matrix, len(kept), hidden, bins)
        half = 0.5 * (domain.kind == "integer")
        low, high = (mechanism.link.apply(rows.value + shift) for shift in (-half, half))
        target = (low - mechanism.line[0] - mechanism.line[1:] @ matrix) / mechanism.spread
        width, needs_training = (high - low) / mechanism.spread, not is_determined(mechanism)
    return Start(
        mechanism, torch.cat([torch.stack([target, width, rows.counts]), matrix]).float(), len(kept), needs_training
    )


def _levels(domain: Domain, inputs: Inputs, rows: Rows, hidden: Sequence[int]) -> FlowLevels:
    count = len(domain.levels)
    # Half a row at each level keeps a level that these rows lack possible.
    tally = domain.codes(rows.value).bincount(rows.counts, minlength=count) + 0.5
    # Cosines are orthonormal contrasts. Damping the fast ones tells the prior that neighbouring levels are alike.
    speeds = torch.arange(1, max(count, 2)).to(tally)
    contrasts = (torch.pi * (torch.arange(count).to(tally)[:, None] + 0.5) * speeds / count).cos() * 2**0.5
    if domain.kind == "ordinal":
        contrasts = (contrasts / speeds)[:, :_MOST_ORDERED_CONTRASTS].contiguous()
    conditioner = _conditioner(inputs, hidden, contrasts.shape[1], contrasts.shape[1])
    return FlowLevels(inputs, domain, conditioner, _unit_precision(conditioner), tally.log(), contrasts)


def _numeric(
    domain: Domain, inputs: Inputs, rows: Rows, matrix: Tensor, kept: int, hidden: Sequence[int], bins: int
) -> FlowNumeric:
    """Standardise with the link under which a line and normal noise fit best."""
    design, fits = torch.cat([torch.ones_like(rows.value)[None], matrix]), []
    jitter = uniform(rows.value.shape, rows.value) - 0.5 if domain.kind == "integer" else 0.0
    for link in links(domain, rows):
        target, log_slope = link(rows.value + jitter)
        line = _ridge(design[:, :kept], target[:kept], rows.counts[:kept])
        residual = target - line @ design
        centre, spread = centre_and_spread(residual) if residual.abs().max() > _LEAST_SPREAD else (0.0, 0.0)
        line[0] += centre
        size = (rows.counts @ residual.square() / rows.total).sqrt().clamp(min=_LEAST_SPREAD)
        fits.append((float(rows.counts @ (log_slope - size.log()).expand(len(rows))), link, line, spread))
    _, link, line, spread = max(fits, key=lambda fit: fit[0])
    conditioner = _conditioner(inputs, hidden, (SplineTransformer(bins) if bins else AffineTransformer).size, 1)
    precision = _unit_precision(conditioner)
    return FlowNumeric(inputs, domain, conditioner, precision, link, line, max(spread, _LEAST_SPREAD), bins)


def _ridge(design: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    """Regress on `(inputs, rows)` with a unit normal prior, estimating the noise's variance along the way."""
    values, vectors = torch.linalg.eigh((design * weight) @ design.T)
    values = values.clamp(min=0)
    projected, variance = vectors.T @ (design @ (weight * target)), 1.0
    for _ in range(6):
        line = vectors @ (projected / (values + variance))
        dof = weight.sum() - (values / (values + variance)).sum()
        variance = float(weight @ (target - line @ design).square() / dof.clamp(min=1) + 1e-12 * values[-1])
    return line


def _conditioner(inputs: Inputs, hidden: Sequence[int], outputs: int, linear: int) -> NodeConditioner:
    """Start with random hidden layers, and outputs of zero."""
    like, widths = inputs.centre, [len(inputs.centre), *hidden]
    shapes = list(zip(widths[1:], widths[:-1], strict=True))
    weights = [normal((1, *shape), like) / math.sqrt(shape[1] or 1) for shape in shapes]
    biases = [normal((1, shape[0], 1), like) * (1.0 if layer == 0 else 0.3) for layer, shape in enumerate(shapes)]
    return NodeConditioner(
        [*weights, like.new_zeros(1, outputs, widths[-1])],
        [*biases, like.new_zeros(1, outputs, 1)],
        like.new_zeros(1, linear, widths[0]),
    )


def _unit_precision(conditioner: NodeConditioner) -> Tensor:
    return torch.cat([torch.ones_like(weight).flatten() for weight in conditioner.last_layer().values()])
