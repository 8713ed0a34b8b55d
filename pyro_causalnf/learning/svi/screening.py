"""Refuse a hand-written mechanism whose fit would be silently wrong."""

from contextlib import suppress
from typing import Any

import pyro
import torch
from torch import Tensor

from pyro_causalnf.errors import listing
from pyro_causalnf.mechanisms import Mechanism
from pyro_causalnf.mechanisms.written import OwnParams
from pyro_causalnf.observations import Rows

__all__ = ["check_density", "check_gradients", "check_rows", "check_rowwise", "check_trend"]

# A network's usual start suits inputs and outputs that lie within this factor of 1.
_USUAL_SIZE = 10.0
# A trend that holds this share of the residuals' variance, beyond what chance gives, was missed and not just blurred.
_MISSED_SHARE, _CHANCE = 0.1, 30.0
# A statistic of the batch shows in nearly any row, and by far more than float32 rounds.
_PROBED_ROWS, _ROUNDING = 6, 1e-5


def check_rows(node: str, distribution: Any, rows: Rows) -> None:
    """Refuse a distribution that is not one per row, or that cannot give some row's value."""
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


def check_gradients(node: str, log_density: Tensor, mechanism: Mechanism, params: OwnParams) -> None:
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
            "calls. To train them, call pyro.module on it in the function. To keep them as they are, call "
            "requires_grad_(False) on them."
        )
    names = dict(zip(map(id, params.unconstrained), params, strict=True))
    weights = [(names.get(id(weight), name), weight) for name, weight in mechanism.named_parameters()]
    if unused := [name for name, weight in weights if weight.requires_grad and id(weight) not in reached]:
        raise ValueError(
            f"No gradient reaches {listing(unused)} in the mechanism of {node!r}, so it cannot be trained. Compute "
            "with tensors, not with .item() or NumPy, and remove or freeze what is not used."
        )


def check_density(node: str, mechanism: Mechanism, rows: Rows) -> None:
    """Refuse a fit under which some row is impossible, or infinitely likely."""
    log_density = mechanism(rows.parents).log_prob(rows.value)
    if (bad := ~log_density.isfinite()).any():
        raise ValueError(
            f"The mechanism of {node!r} gives the value {rows.value[bad].flatten()[0].item():g} a log-density of "
            f"{log_density[bad][0].item()}. Use a distribution that can give every value, or start its weights nearer."
        )


def check_rowwise(node: str, mechanism: Mechanism, rows: Rows) -> None:
    """Refuse a mechanism that gives a row another density among copies of itself than among other rows."""
    columns = [column.reshape(len(rows), -1).sum(1) for column in (rows.value, *rows.parents.values())]
    extremes = rows[torch.stack([at for column in columns for at in (column.argmin(), column.argmax())])]

    def log_density(batch: Rows, at: int) -> Tensor:
        return mechanism(batch.parents).log_prob(batch.value)[at]

    def is_kept(at: int) -> bool:
        # Batches of one size round alike.
        copies = extremes[torch.full((len(extremes),), at, device=rows.value.device)]
        return torch.allclose(log_density(extremes, at), log_density(copies, at), atol=_ROUNDING, rtol=_ROUNDING)

    # Code that holds a column of its own fails on any other number of rows.
    with pyro.settings.context(validate_distributions_torch=False), suppress(RuntimeError):
        if all(map(is_kept, range(min(len(extremes), _PROBED_ROWS)))):
            return
    raise ValueError(
        f"The mechanism of {node!r} does not depend on each row's parents alone, so it would change with the rows of "
        "a query. The likely cause is a statistic of a parent, such as .mean() or .std(), a column from outside, or a "
        "random draw. Compute statistics once, outside the mechanism, and make any other column a parent."
    )


def check_trend(node: str, mechanism: Mechanism, rows: Rows) -> None:
    """Refuse a network on columns in raw units that leaves a parabola in its residuals: its units have saturated."""
    columns = {name: column for name, column in {**rows.parents, node: rows.value}.items() if column.dim() == 1}
    sizes = {name: float(column.square().mean().sqrt()) for name, column in columns.items()}
    raw = [name for name, size in sizes.items() if size > _USUAL_SIZE or 0 < size < _USUAL_SIZE**-2]
    if not raw or node not in columns or len(columns) == 1:
        return
    try:
        mean = mechanism(rows.parents).mean
    except NotImplementedError:
        return
    inputs = torch.stack([columns[name] for name in columns if name != node], 1)
    inputs = ((inputs - inputs.mean(0)) / inputs.std(0)).nan_to_num().clamp(-4, 4)
    root = rows.counts.sqrt()[:, None]
    design = (root * torch.cat([torch.ones_like(root), inputs, inputs.square()], 1)).cpu()
    residual = (root * (rows.value - mean)[:, None]).cpu()
    missed = (design @ torch.linalg.lstsq(design, residual.nan_to_num(), driver="gelsd").solution).square().sum()
    # A nearly perfect fit leaves smooth residuals, which are no failure.
    left = residual.square().sum() + 1e-6 * rows.total * rows.value.var().cpu()
    if missed / left > _MISSED_SHARE + (_CHANCE + 2 * design.shape[1]) / rows.total:
        raise ValueError(
            f"The network of {node!r} did not converge: a parabola in its parents explains {missed / left:.0%} of what "
            f"it leaves. The likely cause is the units of {listing(raw)}. Standardise the inputs and scale the outputs "
            "in its forward method, or use cnf.Flow(), which does so itself."
        )
