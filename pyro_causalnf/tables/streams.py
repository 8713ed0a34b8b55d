"""Tables that arrive in batches, and the sample of them from which a fit starts."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_float_dtype, is_numeric_dtype

from pyro_causalnf.learning.cluster import Cluster
from pyro_causalnf.observations import chunks
from pyro_causalnf.tables.columns import MAX_LEVELS
from pyro_causalnf.tables.frames import Table, backend_of, to_pandas
from pyro_causalnf.tables.study import Study

__all__ = ["Stream", "Survey", "is_stream", "survey"]

SAMPLE_ROWS = 100_000
_BATCH_CELLS = 20_000_000


def is_stream(data: object) -> bool:
    """Whether `fit` should read its data in batches."""
    if isinstance(data, Iterator):
        raise TypeError("A fit reads its batches twice, so pass a function that returns the iterator: lambda: ...")
    is_list = isinstance(data, list | tuple) and bool(data) and hasattr(data[0], "columns")
    return is_list or isinstance(data, str | os.PathLike) or callable(data)


class Stream:
    """Batches that can be read again, as pandas frames of bounded size.

    Args:
        source: A Parquet file or folder, a list of tables, a function that returns tables, or one table.
        names: The columns to keep.
        weights: The name of the column of weights, if any. Rows of weight 0 are skipped.
        cluster: Its processes share out the row groups of Parquet. Any other source is this process's own share.
    """

    def __init__(self, source: Any, names: Collection[str], weights: Any, cluster: Cluster) -> None:
        self.backend = "pandas"
        self.weights = weights
        self._names = set(names)
        self.batch_rows = min(SAMPLE_ROWS, max(_BATCH_CELLS // len(names), SAMPLE_ROWS // 5))
        self._tables: Callable[[], Iterable[Table]]
        if isinstance(source, str | os.PathLike):
            self._tables = lambda: _parquet_batches(Path(source), names, self.batch_rows, cluster)
        else:
            self._tables = source if callable(source) else lambda: source if is_stream(source) else [source]

    def __iter__(self) -> Iterator[pd.DataFrame]:
        for table in self._tables():
            self.backend, frame = backend_of(table), to_pandas(table)
            if self._names <= set(map(str, frame.columns)):
                frame = frame.loc[:, [str(label) in self._names for label in frame.columns]]
            if (weight := Study.read(frame, (), self.weights, None).weight) is not None:
                frame = frame[weight > 0]
            yield from (frame.iloc[rows] for rows in chunks(len(frame), self.batch_rows))


def _parquet_batches(path: Path, names: Collection[str], size: int, cluster: Cluster) -> Iterator[pd.DataFrame]:
    import pyarrow
    import pyarrow.dataset

    try:
        dataset = pyarrow.dataset.dataset(path, format="parquet", partitioning="hive")
    except pyarrow.ArrowInvalid as error:
        raise ValueError(
            f"{str(path)!r} is not Parquet. Read other formats into a DataFrame first. ({error})"
        ) from None
    # With a name absent, all columns are read so that the error can list them.
    columns = (
        [name for name in dataset.schema.names if name in names] if set(names) <= set(dataset.schema.names) else None
    )
    groups = (group for file in dataset.get_fragments() for group in file.split_by_row_group())
    for number, group in enumerate(groups):
        if number % cluster.size == cluster.rank:
            for batch in group.to_batches(dataset.schema, columns=columns, batch_size=size, batch_readahead=1):
                yield batch.to_pandas()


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
    sums, cutoff = np.zeros(3), 1.0
    for frame in stream:
        weight = Study.read(frame, (), stream.weights, None).weight
        sums += (len(frame), 1, 1) if weight is None else (len(frame), weight.sum(), weight @ weight)
        kept.append(_thinned(_keyed(frame, seed), cutoff))
        if sum(map(len, kept)) > 2 * stream.batch_rows:
            merged, cutoff = _merged(kept, stream.batch_rows)
            kept = [merged]
    shares = cluster.gather(([_merged(kept, stream.batch_rows)[0]] if kept else [], sums, stream.backend))
    kept = [frame for frames, _, _ in shares for frame in frames]
    rows, total, squares = np.sum([share[1] for share in shares], axis=0)
    sample = _merged(kept, stream.batch_rows)[0].reset_index(drop=True) if kept else pd.DataFrame()
    return Survey(sample, shares[0][2], int(rows), int(sums[0]), total / squares if squares else 1.0)


def _keyed(frame: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Index and sort the rows by random keys, of which the lowest make a uniform sample.

    The keys are seeded by the batch itself, so they are the same whichever process reads it.
    """
    digest = pd.util.hash_pandas_object(frame.iloc[:: len(frame) // 16 + 1], index=False).tolist()
    return frame.set_axis(np.random.default_rng([seed % 2**64, *digest]).random(len(frame))).sort_index()


def _merged(frames: list[pd.DataFrame], size: int) -> tuple[pd.DataFrame, float]:
    frame = pd.concat(frames).sort_index()
    cutoff = float(frame.index[size]) if len(frame) > size else 1.0
    return _thinned(frame, cutoff), cutoff


def _thinned(frame: pd.DataFrame, cutoff: float) -> pd.DataFrame:
    """Keep the rows whose key is below `cutoff`, and enough others to show what each column can hold."""
    keep = np.array(frame.index < cutoff)
    if keep.all():
        return frame
    for _, cells in frame.reset_index(drop=True).items():
        present = cells.dropna()
        if is_numeric_dtype(cells.dtype) and len(present):
            keep[[present.idxmin(), present.idxmax()]] = True
            if is_float_dtype(cells.dtype):
                keep[(present != present.round()).idxmax()] = True
            if present.iloc[: 10 * MAX_LEVELS].nunique() > MAX_LEVELS:
                continue
        keep[present.drop_duplicates().index[: MAX_LEVELS + 1]] = True
    return frame[keep]
