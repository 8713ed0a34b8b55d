"""Warn when a query leaves the ground that the fitted data covered."""

from collections.abc import Collection, Mapping
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from pyro_causalnf.errors import listing, warn
from pyro_causalnf.graph import CausalGraph
from pyro_causalnf.mechanisms.ranked import as_monotone
from pyro_causalnf.mechanisms.scalar.distribution import MonotoneDistribution
from pyro_causalnf.scm import StructuralModel
from pyro_causalnf.seeding import seeded
from pyro_causalnf.tables.columns import Column, impossible

__all__ = [
    "CHECKED_ROWS",
    "TOLERATED_SHARE",
    "has_rare_noise",
    "rows_to_check",
    "warn_if_impossible",
    "warn_if_unsupported",
]

CHECKED_ROWS = 1000
TOLERATED_SHARE = 0.05  # of the rows, which may be doubtful without a warning
_FAR = 0.5  # in widths of the data's range
_RARE_NOISE = 4.0  # in standard deviations; one row in 16,000 has more
_RARE_LEVEL = 0.01
_RARE_RATIO = 0.05  # of the level's share, so that a level which is rare everywhere passes

Values = Mapping[str, Tensor]


def rows_to_check(world: Values, targets: Collection[str], count: int) -> Tensor | slice:
    """Pick about `count` rows evenly, and those where a target is most extreme."""
    column = world[next(iter(targets))]
    if len(column) <= count:
        return slice(None)
    evenly = torch.linspace(0, len(column) - 1, count, dtype=torch.float64, device=column.device).long()
    return torch.cat([evenly, *(torch.stack([world[node].argmin(), world[node].argmax()]) for node in targets)])


def warn_if_unsupported(
    model: StructuralModel, columns: Mapping[str, Column], world: Values, targets: Collection[str], factual: Values
) -> None:
    """Warn about each target that was set outside its data, or to values that rows with such parents never take.

    Args:
        model: The fitted model.
        columns: Its columns.
        world: Rows after the intervention, with at least the targets and their parents.
        targets: The nodes that were set.
        factual: The same rows before it, or nothing for a sample. A row that keeps its value is no cause for doubt.
    """
    for node in targets:
        column = columns[node]
        if column.kind == "constant":
            warn(f"{column.label!r} is constant in the data, so they say nothing about the effect of setting it.")
            continue
        moved = world[node] != factual[node] if node in factual else torch.ones_like(world[node], dtype=torch.bool)
        if not _warn_outside(column, world[node][moved].cpu().numpy(), len(moved)) and _confounded(model.graph, node):
            _warn_no_overlap(model, column, world, moved)
    if factual and any(not torch.equal(world[node], factual[node]) for node in targets):
        _warn_far_rows(model, columns, factual, targets)


def warn_if_impossible(columns: Mapping[str, Column], values: Values) -> set[str]:
    """Warn about observed values to which the model gives no probability, and return the nodes that hold any."""
    named = set()
    for node, column in columns.items():
        domain = column.domain
        if domain.levels or (domain.kind == "continuous" and domain.lower == -np.inf and domain.upper == np.inf):
            continue
        cells = values[node].cpu().numpy()
        if (outside := cells[impossible(domain, cells)]).size:
            warn(
                f"Column {column.label!r} holds {outside[0]:g}, which the model takes to be impossible ({column.kind}: "
                f"{column.describe()}), so the answers for such rows are unreliable. If it can occur, fit with "
                f"kinds={{{column.label!r}: cnf.Domain()}}."
            )
            named.add(node)
    return named


def has_rare_noise(distribution: MonotoneDistribution, value: Tensor) -> Tensor:
    """Mark the values that only an extreme noise gives."""
    low, high = distribution.noise_interval(value)
    return (low > _RARE_NOISE) | (high < -_RARE_NOISE)


def _is_closed(column: Column) -> bool:
    return bool(column.domain.levels) and not column.domain.is_open


def _excess(column: Column, values: np.ndarray) -> np.ndarray:
    """How far each value lies outside the data, in widths of their range."""
    low, high = column.span
    return np.maximum(low - values, values - high) / (high - low)


def _warn_outside(column: Column, values: np.ndarray, count: int) -> bool:
    if _is_closed(column) or not values.size:
        return False
    excess = _excess(column, values)
    if excess.max() > _FAR or (excess > 0).sum() > TOLERATED_SHARE * count:
        warn(
            f"{column.label!r} is set to {values[excess.argmax()]:.6g}, outside the data ({column.span[0]:.6g} to "
            f"{column.span[1]:.6g}). The answer is an extrapolation."
        )
        return True
    if column.domain.kind == "integer" and (fractions := values[values != np.rint(values)]).size:
        warn(f"{column.label!r} is set to {fractions[0]:.6g}, but the data hold only whole numbers. It is not rounded.")
        return True
    return False


def _warn_no_overlap(model: StructuralModel, column: Column, world: Values, moved: Tensor) -> None:
    node = str(column.label)
    mechanism, value = model.mechanism(node), world[node]
    distribution = mechanism(world)
    if column.shares:
        codes = column.domain.codes(value)
        rare = distribution.log_prob(value).exp() < (_RARE_RATIO * value.new_tensor(column.shares)[codes]).clamp(
            max=_RARE_LEVEL
        )
    elif mechanism.learner is not None and (monotone := as_monotone(distribution, mechanism.domain)) is not None:
        rare = has_rare_noise(monotone, value)
        for atom in mechanism.domain.atoms:
            # An atom is judged like a level, since its own mass keeps its noise from looking extreme.
            chance = distribution.log_prob(torch.full_like(value, atom)).exp().masked_fill(value != atom, 1)
            if (chance < _RARE_LEVEL).any():
                with seeded(0, value.device):
                    share = (model.simulate(CHECKED_ROWS, outputs=[node])[node] == atom).double().mean()
                rare |= chance < (_RARE_RATIO * share).clamp(max=_RARE_LEVEL)
    else:
        return
    rare = rare & moved
    if (affected := int(rare.sum()) / len(rare)) > TOLERATED_SHARE:
        example = column.readable(value[rare][:1].cpu().numpy()).tolist()[0]
        shown = f"{example:.6g}" if isinstance(example, float) else repr(example)
        warn(
            f"Poor overlap: in {affected:.0%} of the rows, {column.label!r} is set to a value (such as {shown}) that "
            f"the data almost never show beside such values of {listing(mechanism.parents, limit=10)}. For those rows "
            "the answer is an extrapolation."
        )


def _warn_far_rows(
    model: StructuralModel, columns: Mapping[str, Column], factual: Values, targets: Collection[str]
) -> None:
    nodes = [node for node in _inputs(model.graph, tuple(targets)) if node in factual and not _is_closed(columns[node])]
    if not nodes:
        return
    values = torch.stack([factual[node] for node in nodes]).cpu().numpy()
    low, high = np.array([columns[node].span for node in nodes]).T[..., None]
    far = (np.maximum(low - values, values - high) > _FAR * (high - low)).mean(1) > TOLERATED_SHARE
    if far.any():
        labels = [columns[node].label for node, is_far in zip(nodes, far, strict=True) if is_far]
        warn(
            f"The table's values of {listing(labels)} lie far outside the fitted data. The answer is an extrapolation."
        )


@lru_cache(maxsize=256)
def _inputs(graph: CausalGraph, targets: tuple[str, ...]) -> tuple[str, ...]:
    """The nodes that the mechanisms downstream of the targets read."""
    return tuple(dict.fromkeys(str(parent) for node in graph.descendants(targets) for parent in graph.parents(node)))


@lru_cache(maxsize=256)
def _confounded(graph: CausalGraph, target: str) -> bool:
    """Whether a cause of the target reaches one of its descendants by another route. If none does, overlap is moot."""
    tied = set(graph.ancestors(target))
    for node in graph.nodes:
        if node != target and tied.intersection(graph.parents(node)):
            tied.add(node)
    return bool(tied.intersection(graph.descendants(target)))
