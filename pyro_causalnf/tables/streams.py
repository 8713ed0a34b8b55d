"""Tables that arrive in batches, and the sample of them from which a fit starts."""

import os
import zlib
from collections import ChainMap
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from pyro_causalnf.learning.cluster import Cluster
from pyro_causalnf.observations import chunks
from pyro_causalnf.tables.columns import MAX_LEVELS, MAX_ORDERED_LEVELS, NUMBERS
from pyro_causalnf.tables.columns.categories import common_dtype, has_own_order, sorted_dtype
from pyro_causalnf.tables.frames import Table, backend_of, named_columns, to_pandas
from pyro_causalnf.tables.study import Study

__all__ = ["Stream", "Survey", "is_stream", "survey"]

SAMPLE_ROWS = 100_000
_BATCH_CELLS = 20_000_000

_Categories: TypeAlias = dict[tuple[Hashable, ...], pd.CategoricalDtype]
"""The different categorical dtypes of the batches. Each key starts with the label of a column."""


def is_stream(data: object) -> bool:
    """Whether `fit` should read its data in batches."""
    if isinstance(data, Iterator):
        raise TypeError("A fit reads its batches twice, so pass a function that returns the iterator: lambda: ...")
    is_list = isinstance(data, list | tuple) and bool(data) and hasattr(data[0], "columns")
    return is_list or isinstance(data, str | os.PathLike) or callable(data)


class Stream:
    """Batches that can be read again, as pandas frames of bounded size.

    Args:
        source: The path or URI of a Parquet file or folder, a list of tables, a function that returns tables, or one
            table.
        names: The columns to keep.
        weights: The name of the column of weights, if any. Rows of weight 0 are skipped.
        cluster: Its processes share out the row groups of Parquet. Any other source is this process's own share.

    Attributes:
        labels: The label of every column seen so far, by its text. A batch that lacks one has it missing.
    """

    def __init__(self, source: Any, names: Collection[str], weights: Any, cluster: Cluster) -> None:
        self.backend = "pandas"
        self.weights = weights
        self.names = set(names)
        self.labels: dict[str, Hashable] = {}
        self.batch_rows = min(SAMPLE_ROWS, max(_BATCH_CELLS // len(names), SAMPLE_ROWS // 5))
        self._tables: Callable[[], Iterable[Table]]
        if isinstance(source, str | os.PathLike):
            from pyro_causalnf.tables.parquet import parquet_batches

            self._tables = lambda: parquet_batches(source, names, self.batch_rows, cluster)
        else:
            self._tables = source if callable(source) else lambda: source if is_stream(source) else [source]

    def __iter__(self) -> Iterator[pd.DataFrame]:
        for table in self._tables():
            self.backend, frame = backend_of(table), to_pandas(table)
            self.labels |= {str(label): label for label in frame.columns if str(label) not in self.labels}
            if not len(frame):
                continue
            frame = frame.set_axis([self.labels[str(label)] for label in frame.columns], axis=1).reset_index(drop=True)
            weight = Study.read(frame, (), self.weights, None).weight
            cells = {name: column for name, column in named_columns(frame, self.names).items() if column.notna().any()}
            kept = {label: cells.get(name, np.nan) for name, label in self.labels.items() if name in self.names}
            frame = pd.DataFrame(kept, frame.index, copy=False)
            if weight is not None:
                frame = frame[weight > 0]
            yield from (frame.iloc[rows] for rows in chunks(len(frame), self.batch_rows))


@dataclass(frozen=True)
class Survey:
    """What one pass over all the batches of all the processes found.

    Attributes:
        sample: A uniform sample, plus the rows that hold each column's extremes and levels.
        backend: The library of the batches.
        rows: How many rows there are.
        own_rows: How many of them this process read.
        weight_scale: What makes the weights add up to the effective number of rows.
    """

    sample: pd.DataFrame
    backend: str
    rows: int
    own_rows: int
    weight_scale: float


def survey(stream: Stream, seed: int, cluster: Cluster) -> Survey:
    """Read the stream once. Every process of the cluster gets the same sample."""
    kept: list[pd.DataFrame] = []
    categories: _Categories = {}
    sums, cutoff = np.zeros(3), 1.0
    for frame in stream:
        weight = Study.read(frame, (), stream.weights, None).weight
        sums += (len(frame), 1, 1) if weight is None else (len(frame), weight.sum(), weight @ weight)
        kept.append(_thinned(_keyed(_untyped(frame, categories), seed), cutoff))
        if sum(map(len, kept)) > 2 * stream.batch_rows:
            merged, cutoff = _merged(kept, stream.batch_rows)
            kept = [merged]
    kept = [_merged(kept, stream.batch_rows)[0]] if kept else []
    samples, all_sums, backends, all_labels, all_categories = zip(
        *cluster.gather((kept, sums, stream.backend, stream.labels, categories)), strict=True
    )
    stream.labels = dict(ChainMap(*all_labels))
    kept = list(chain.from_iterable(samples))
    sample = _merged(kept, stream.batch_rows)[0].reset_index(drop=True) if kept else pd.DataFrame()
    sample = _retyped(sample, dict(ChainMap(*all_categories)))
    # With a name absent, the unread columns are listed too, for the error that suggests one of them.
    is_complete = stream.names <= stream.labels.keys()
    labels = [label for name, label in stream.labels.items() if name in stream.names or not is_complete]
    missing = np.broadcast_to(np.nan, len(sample))
    sample = pd.DataFrame({label: sample.get(label, missing) for label in labels}, copy=False)
    rows, total, squares = np.sum(all_sums, axis=0)
    return Survey(sample, backends[0], int(rows), int(sums[0]), total / squares if squares else 1.0)


def _untyped(frame: pd.DataFrame, categories: _Categories) -> pd.DataFrame:
    """Remove what would spoil a concatenation: empty columns, decimals, and categorical dtypes, which are noted."""
    frame = frame.dropna(axis=1, how="all")
    found = {label: dtype for label, dtype in frame.dtypes.items() if isinstance(dtype, pd.CategoricalDtype)}
    categories |= {
        (label, dtype.ordered, has_own_order(dtype), *dtype.categories): dtype for label, dtype in found.items()
    }
    decimals = [label for label, cells in frame.items() if infer_dtype(cells) == "decimal"]
    return frame.astype(dict.fromkeys(found, object) | dict.fromkeys(decimals, float))


def _retyped(sample: pd.DataFrame, categories: _Categories) -> pd.DataFrame:
    """Give one dtype to each column that was categorical in some batch."""
    for label in {key[0] for key in categories}:
        dtypes = [dtype for key, dtype in categories.items() if key[0] == label]
        if unlisted := set(sample[label].dropna()).difference(*(dtype.categories for dtype in dtypes)):
            dtypes.append(sorted_dtype(unlisted))
        sample[label] = sample[label].astype(common_dtype(dtypes))
    return sample


def _keyed(frame: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Index and sort the rows by random keys, of which the lowest make a uniform sample.

    The keys are seeded by some of the batch's cells, so they are the same whichever process or library reads it.
    """
    cells = frame.iloc[:: len(frame) // 16 + 1].to_numpy(object).ravel()
    texts = sorted(str(float(cell) if isinstance(cell, Real) else cell) for cell in cells[pd.notna(cells)])
    generator = np.random.default_rng([seed % 2**64, zlib.crc32(repr(texts).encode())])
    return frame.set_axis(generator.random(len(frame))).sort_index()


def _merged(frames: list[pd.DataFrame], size: int) -> tuple[pd.DataFrame, float]:
    frame = pd.concat([frame for frame in frames if len(frame)]).sort_index()
    cutoff = float(frame.index[size]) if len(frame) > size else 1.0
    return _thinned(frame, cutoff), cutoff


def _thinned(frame: pd.DataFrame, cutoff: float) -> pd.DataFrame:
    """Keep the rows whose key is below `cutoff`, and enough others to show what each column can hold."""
    keep = np.array(frame.index < cutoff)
    if keep.all():
        return frame
    for _, cells in frame.reset_index(drop=True).items():
        present = cells.dropna()
        if infer_dtype(present) in NUMBERS and len(present := present.astype(float).dropna()):
            keep[[present.idxmin(), present.idxmax(), *present.index[present != present.round()][:1]]] = True
            if present.iloc[: 10 * MAX_ORDERED_LEVELS].nunique() > MAX_ORDERED_LEVELS:
                continue
        keep[present.drop_duplicates().index[: MAX_LEVELS + 1]] = True
    return frame[keep]
