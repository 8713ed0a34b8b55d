"""The order of labels, which never depends on where in a table they first appear."""

from collections.abc import Collection, Hashable, Iterable
from itertools import chain, pairwise
from numbers import Real
from typing import Any

import networkx as nx
import pandas as pd

__all__ = ["common_dtype", "has_own_order", "sorted_dtype", "sorted_labels"]

# The name of categories that were sorted here, because their source lists them in no meaningful order.
_SORTED = "sorted labels"


def sorted_labels(labels: Iterable[Hashable]) -> list[Any]:
    """Sort labels of any types: numbers, then text, then the rest.

    >>> sorted_labels(["b", 10, "a", 2.5])
    [2.5, 10, 'a', 'b']
    """
    return sorted(labels, key=_sort_key)


def _sort_key(label: Hashable) -> tuple[int, Any]:
    if isinstance(label, Real):
        return 0, label
    if isinstance(label, str):
        return 1, label
    if isinstance(label, pd.Interval):
        label = (label.left, label.right)
    return (2, tuple(map(_sort_key, label))) if isinstance(label, tuple) else (3, str(label))


def sorted_dtype(labels: Iterable[Hashable], ordered: bool = False) -> pd.CategoricalDtype:
    """Make a dtype of labels that came in no order. `ordered` says that they have one, but that it is not known."""
    categories = sorted_labels(set(labels))
    return pd.CategoricalDtype(
        pd.Index(categories, None if categories else "string", name=_SORTED, tupleize_cols=False), ordered
    )


def has_own_order(dtype: Any) -> bool:
    """Whether a dtype lists categories in an order that its source gave them."""
    return isinstance(dtype, pd.CategoricalDtype) and dtype.categories.name != _SORTED


def common_dtype(dtypes: Collection[pd.CategoricalDtype]) -> pd.CategoricalDtype:
    """Unite the dtypes of one column's parts. Their order is kept if the parts agree on it and determine it."""
    first, labels = next(iter(dtypes)), set(chain.from_iterable(dtype.categories for dtype in dtypes))
    if not any(dtype.ordered for dtype in dtypes):
        return first if all(dtype.categories.equals(first.categories) for dtype in dtypes) else sorted_dtype(labels)
    below = nx.empty_graph(list(labels), nx.DiGraph)
    for dtype in dtypes:
        below.add_edges_from(pairwise(dtype.categories) if dtype.ordered and has_own_order(dtype) else ())
    if nx.is_directed_acyclic_graph(below):
        order = list(nx.lexicographical_topological_sort(below, _sort_key))
        are_rising_numbers = all(isinstance(label, Real) for label in order) and order == sorted(order)
        if are_rising_numbers or nx.is_path(below, order):
            return pd.CategoricalDtype(order, ordered=True)
    return sorted_dtype(labels, ordered=True)
