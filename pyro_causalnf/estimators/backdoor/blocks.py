"""Arrays in, checked flat rows out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_causalnf.mechanisms import Domain
from pyro_causalnf.tables.columns.domains import numeric_kind, wide_domain

__all__ = ["Block", "as_rows", "paired"]

# Covariances take memory in proportion to the square of this.
_MAX_COLUMNS = 4096
# A bound is real if this share of the rows lie within half a standard deviation of it.
_CROWD = 0.02


@dataclass(frozen=True)
class Block:
    """The training rows of x, y or z.

    Attributes:
        rows: Float64, with one flat row each.
        shape: The shape that one row was given in.
        domains: The values that each column can take.
    """

    rows: Tensor
    shape: tuple[int, ...]
    domains: tuple[Domain, ...]

    @classmethod
    def read(cls, name: str, given: Any, device: torch.device | None = None) -> "Block":
        """Check an array, and infer its columns' kinds as `cnf.fit` does."""
        if isinstance(given, Block):
            return given
        tensor = _numbers(name, given, device)
        if not tensor.dim() or not tensor.numel():
            raise ValueError(f"{name} must have rows on its first axis, but its shape is {tuple(tensor.shape)}.")
        rows = tensor.reshape(len(tensor), -1)
        if rows.shape[1] > _MAX_COLUMNS:
            raise ValueError(
                f"{name} has {rows.shape[1]:,} numbers in a row; the limit is {_MAX_COLUMNS:,}. Check that rows are on "
                "the first axis, or shrink the images."
            )
        return cls(rows, tuple(tensor.shape[1:]), tuple(map(_domain, rows.cpu().numpy().T)))

    def __getitem__(self, rows: Tensor) -> "Block":
        return replace(self, rows=self.rows.index_select(0, rows))

    def beside(self, other: "Block") -> "Block":
        """Join the columns of two blocks."""
        domains = self.domains + other.domains
        return Block(torch.cat([self.rows, other.rows], 1), (len(domains),), domains)

    def emptied(self) -> "Block":
        """Return the same rows with no columns: the context of a prior."""
        return Block(self.rows[:, :0], (0,), ())

    def as_outcome(self) -> "Block":
        """Drop the bounds that no rows crowd against, since an intervention may well carry the outcome past them."""
        domains = []
        for domain, column in zip(self.domains, self.rows.T, strict=True):
            if domain != Domain() and not domain.discrete:
                room = torch.minimum(column - domain.lower, domain.upper - column)
                domain = domain if (room < column.std() / 2).double().mean() > _CROWD else Domain()
            domains.append(domain)
        return replace(self, domains=tuple(domains))

    def as_latent(self, most_levels: int) -> "Block":
        """Make every column a set of levels or a whole line, since prior and encoder must agree on their support."""
        domains = []
        for domain, column in zip(self.domains, self.rows.T, strict=True):
            if domain.discrete and not domain.levels and len(levels := column.unique()) <= most_levels:
                domain = Domain("ordinal", levels=tuple(levels.tolist()))
            domains.append(domain if domain.levels else Domain())
        return replace(self, domains=tuple(domains))


def as_rows(name: str, given: Any, shape: Sequence[int], device: torch.device) -> Tensor:
    """Read a query's rows, or one row, of the fitted `shape`."""
    tensor, shape, width = _numbers(name, given, device), tuple(shape), math.prod(shape)
    is_flat = tensor.shape[1:] == (width,) or (width == 1 and tensor.dim() <= 1)
    if not (is_flat or shape in (tensor.shape, tensor.shape[1:])):
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, but the estimator was fitted on rows of shape {shape}. "
            "Put rows on the first axis."
        )
    return tensor.reshape(-1, width)


def paired(**blocks: Tensor) -> list[Tensor]:
    """Give blocks the same number of rows, by repeating those that have one."""
    counts = {len(block) for block in blocks.values()} - {1} or {1}
    if len(counts) > 1:
        found = ", ".join(f"{name} has {len(block)}" for name, block in blocks.items())
        raise ValueError(f"The numbers of rows differ: {found}. Give one row for each case.")
    return [block.expand(*counts, -1) for block in blocks.values()]


def _numbers(name: str, given: Any, device: torch.device | None) -> Tensor:
    try:
        numbers = given if isinstance(given, Tensor) else torch.from_numpy(np.require(given, np.float64, ["C", "W"]))
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of numbers ({error}). For labels, use cnf.fit_backdoor.") from None
    tensor = numbers.detach().to(device, torch.float64)
    if not tensor.sum().isfinite():
        row = int((~tensor.isfinite()).byte().argmax()) // tensor.shape[1:].numel()
        raise ValueError(f"{name} holds NaN or infinite values, first in row {row}. Drop those rows or fill them in.")
    return tensor


def _domain(column: np.ndarray) -> Domain:
    distinct, counts = np.unique(column, return_counts=True)
    kind = numeric_kind(distinct, counts)
    return Domain(kind, levels=tuple(distinct.tolist())) if kind == "ordinal" else wide_domain(kind, distinct, counts)
