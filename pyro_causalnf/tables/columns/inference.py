"""Decide what kind of column a Series is, or check it against the kind that the user names."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype, is_numeric_dtype

from pyro_causalnf.errors import listing, unknown
from pyro_causalnf.mechanisms import Domain
from pyro_causalnf.tables.columns.base import Column
from pyro_causalnf.tables.columns.categories import has_own_order, sorted_labels
from pyro_causalnf.tables.columns.domains import numeric_kind, wide_domain
from pyro_causalnf.tables.columns.labelled import LabelledColumn
from pyro_causalnf.tables.columns.numeric import NumericColumn, is_whole, number_dtype, to_numbers
from pyro_causalnf.tables.columns.screening import screen_identifier, screen_text, screen_total

__all__ = ["MAX_LEVELS", "MAX_ORDERED_LEVELS", "NUMBERS", "Kind", "impossible", "infer_column"]

Kind = str | Sequence[Hashable] | Domain
"""A kind's name, the levels of an ordinal column in their order, or a numeric column's whole `Domain`."""

MAX_LEVELS = 10_000
MAX_ORDERED_LEVELS = 200  # each has a threshold of its own, which no other level informs
_KINDS = ("continuous", "integer", "binary", "ordinal", "categorical")
NUMBERS = ("integer", "floating", "mixed-integer-float", "decimal")
_TIMES = ("datetime64", "datetime", "date", "timedelta64", "timedelta", "time", "period")


def infer_column(cells: pd.Series, kind: Kind | None = None, repeats: np.ndarray | None = None) -> Column:
    """Describe a column, which takes its label from the Series' name. Cell `i` stands for `repeats[i]` rows.

    >>> infer_column(pd.Series([0, 1, 1, 0], name="treated")).kind
    'binary'
    """
    label = cells.name
    if repeats is None:
        repeats = np.ones(len(cells))
    elif not repeats.all():
        cells, repeats = cells[repeats > 0], repeats[repeats > 0]
    if isinstance(kind, str) and kind not in _KINDS:
        raise ValueError(f"Column {label!r}: {unknown('kind', kind, _KINDS)}")
    if not (kind is None or isinstance(kind, str | list | tuple | Domain)):
        raise TypeError(f"The kind of {label!r} must be one of {listing(_KINDS)}, a list of levels or a Domain.")
    if not cells.notna().any():
        raise ValueError(f"Column {label!r} has no values. Leave it out of the graph, or declare it unobserved there.")
    content = infer_dtype(cells, skipna=True)
    if content in _TIMES or cells.dtype.kind in "mM":
        raise TypeError(
            f"Column {label!r} holds dates or times. Turn them into a number, such as the days since a start date, "
            "or leave the column out of the graph."
        )
    if content == "complex":
        raise TypeError(f"Column {label!r} holds complex numbers. Give their two parts a column each.")
    holds_numbers = is_numeric_dtype(cells.dtype) or content in NUMBERS
    wants_numbers = kind in ("continuous", "integer") or isinstance(kind, Domain)
    wants_labels = kind == "categorical" or isinstance(kind, list | tuple)
    infer = _numeric if wants_numbers or (holds_numbers and not wants_labels) else _labelled
    column = infer(cells, kind, repeats)
    if kind == "binary" and len(column.domain.levels) > 2:
        raise ValueError(f"Column {label!r} cannot be binary: it holds {column.describe()}.")
    return column


def impossible(domain: Domain, values: np.ndarray) -> np.ndarray:
    """Mark the values that lie outside a domain without levels. Missing ones are not marked."""
    if domain.kind == "integer":
        return (values < domain.lower) | (values > domain.upper) | (np.floor(values) < values)
    outside = (values <= domain.lower) | (values >= domain.upper)
    return outside & ~np.isin(values, domain.atoms) if domain.atoms else outside


def _tally(positions: np.ndarray, repeats: np.ndarray) -> np.ndarray:
    """Count the rows that hold each distinct value. A missing cell has position -1."""
    return np.bincount(positions + 1, repeats)[1:].astype(np.int64)


def _numeric(cells: pd.Series, kind: Kind | None, repeats: np.ndarray) -> Column:
    label, values = cells.name, to_numbers(cells, cells.name)
    distinct, positions = np.unique(values[present := ~np.isnan(values)], return_inverse=True)
    counts = _tally(positions, repeats[present])
    if not len(distinct):
        raise ValueError(f"Column {label!r} holds only NaN. Leave it out of the graph.")
    dtype = number_dtype(cells.dtype)
    span = (float(distinct[0]), float(distinct[-1]))
    if dtype.kind in "iu" and max(map(abs, span)) > max(2**53, 2**32 * (span[1] - span[0])):
        raise ValueError(f"Column {label!r} has more digits than float64 keeps. Subtract its minimum first.")
    screen_total(label, values)
    if kind is None:
        kind = numeric_kind(distinct, counts)
        if kind == "integer" or dtype.kind in "iu":
            screen_identifier(label, distinct, counts)
    if isinstance(kind, Domain):
        return NumericColumn(label, dtype, _checked(label, kind, distinct), span)
    if kind in ("binary", "ordinal") or len(distinct) == 1:
        _check_level_count(label, len(distinct), MAX_ORDERED_LEVELS)
        domain = Domain("ordinal", levels=tuple(distinct.tolist()))
        return NumericColumn(label, dtype, domain, span, tuple((counts / counts.sum()).tolist()))
    if kind == "integer" and not is_whole(distinct):
        raise ValueError(f"Column {label!r} cannot be integer: not all its values are whole numbers up to 2**53.")
    domain = wide_domain("integer" if kind == "integer" else "continuous", distinct, counts)
    return NumericColumn(label, dtype, domain, span)


def _checked(label: Hashable, domain: Domain, distinct: np.ndarray) -> Domain:
    if domain.kind not in ("continuous", "integer") or domain.levels:
        raise ValueError(f"A Domain for {label!r} must be continuous or integer. Give levels as a list instead.")
    if (outside := distinct[impossible(domain, distinct)]).size:
        raise ValueError(
            f"Column {label!r} holds {outside[0]}, which is outside {domain}. "
            "Widen the bounds, or list a value that lies on a bound among the atoms."
        )
    return replace(domain, atoms=tuple(sorted(map(float, domain.atoms))))


def _labelled(cells: pd.Series, kind: Kind | None, repeats: np.ndarray) -> Column:
    label, dtype = cells.name, cells.dtype
    try:
        positions, distinct = pd.factorize(cells)
    except (TypeError, NotImplementedError):
        raise TypeError(f"Column {label!r} holds lists or other nested values. Give each its own column.") from None
    # In an Arrow column, NaN is a value apart from null.
    tally = dict(
        compress(zip(distinct.tolist(), _tally(positions, repeats), strict=True), pd.notna(np.asarray(distinct)))
    )
    seen = sorted_labels(tally)
    if kind is None and not isinstance(dtype, pd.CategoricalDtype):
        screen_text(label, seen, np.array([tally[level] for level in seen]))
    order = _order(label, seen, dtype, kind)
    _check_level_count(label, len(seen), MAX_LEVELS if order is None else MAX_ORDERED_LEVELS)
    as_held = {level: level for level in seen}  # the order may say 1 where the cells hold 1.0
    labels = tuple(seen if order is None else [as_held[level] for level in order if level in as_held])
    shares = np.array([tally[level] for level in labels]) / sum(tally.values())
    if isinstance(dtype, pd.CategoricalDtype) and not has_own_order(dtype):
        dtype = pd.CategoricalDtype(list(labels), dtype.ordered and order is not None)
    domain = Domain("categorical" if order is None else "ordinal", levels=tuple(map(float, range(len(labels)))))
    return LabelledColumn(label, dtype, domain, (0, len(labels) - 1), tuple(shares.tolist()), labels)


def _order(label: Hashable, seen: list, dtype: Any, kind: Kind | None) -> list | None:
    """The levels from lowest to highest, or None if they have no order."""
    if isinstance(kind, list | tuple):
        listed = dict.fromkeys(kind)
        if absent := [level for level in seen if level not in listed]:
            raise ValueError(f"Column {label!r} holds {listing(absent)}, which its list of levels lacks.")
        return list(listed)
    is_ordered = getattr(dtype, "ordered", False) and kind != "categorical"
    remedy = f"List the levels, lowest first: kinds={{{label!r}: {seen}}}."
    if has_own_order(dtype):
        return dtype.categories.tolist() if len(seen) <= 2 or kind == "ordinal" or is_ordered else None
    if is_ordered and len(seen) > 1:
        raise ValueError(f"Column {label!r} is ordered, but its batches or folders do not settle the order. {remedy}")
    if len(seen) <= 2 or (kind == "ordinal" and infer_dtype(seen) in NUMBERS):
        return seen
    if kind == "ordinal":
        raise ValueError(f"Column {label!r} has no order. {remedy}")
    return None


def _check_level_count(label: Hashable, count: int, limit: int) -> None:
    if count > limit:
        raise ValueError(
            f"Column {label!r} has {count} levels, and the limit is {limit}. "
            "Group the rare ones, or leave the column out of the graph if it is an identifier."
        )
