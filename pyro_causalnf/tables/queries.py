"""Queries that take and return tables. Each works through its rows in chunks, and is a method of `FlowSCM`."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_causalnf import inference
from pyro_causalnf.errors import unknown
from pyro_causalnf.graph import UnidentifiedError
from pyro_causalnf.inference import complete
from pyro_causalnf.interventions import Intervention, is_function
from pyro_causalnf.observations import Observations
from pyro_causalnf.seeding import seeded
from pyro_causalnf.tables.columns import Cells, LabelledColumn
from pyro_causalnf.tables.devices import moved
from pyro_causalnf.tables.evidence import formula_for, formula_rows, intervened, read_given, swept_rows, warn_if_far
from pyro_causalnf.tables.frames import (
    Table,
    assemble,
    backend_of,
    from_pandas,
    named_arrays,
    series_from_pandas,
    to_pandas,
)
from pyro_causalnf.tables.interventions import Do, at_rows, keeping_noise, read_do
from pyro_causalnf.tables.model import TableModel
from pyro_causalnf.tables.results import Results
from pyro_causalnf.tables.rowwise import whole_number
from pyro_causalnf.tables.support import warn_if_impossible

__all__ = ["abduct", "counterfactual", "impute", "log_prob", "marginal_log_prob", "sample"]


def sample(
    model: TableModel,
    n: int,
    do: Do | None = None,
    *,
    given: Mapping[Any, Any] | None = None,
    outcomes: Iterable[Hashable] | None = None,
    seed: int | None = None,
) -> Table:
    """Draw new rows, as observed or under an intervention, and optionally given evidence.

    Args:
        n: How many rows.
        do: For each node to set: a value; one value per row; a function from a Series of the values that the node
            would have taken to new ones; a torch distribution; or a dict from values to their probabilities.
        given: For each node that is observed in the intervened world: a value, or one value per row. Unlike `do`, it
            also tells about the node's causes.
        outcomes: Return only these columns. Where a graph has hidden causes, it may identify some and not others.
        seed: Makes the draw repeatable. Calls with the same `n` and `seed`, and no `given`, share their noise.

    Returns:
        A table with the fitted table's names, dtypes and library. Where the query needed a formula such as the front
        door, a pandas frame has it in `attrs["formula"]`.

    Raises:
        UnidentifiedError: No formula gives this distribution. See `graph.identify`.
        ValueError: The evidence is impossible, or its posterior did not converge.

    >>> import numpy as np, pyro_causalnf as cnf
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 2000))
    >>> scm = cnf.fit(pd.DataFrame({"x": x, "y": 2 * x + noise}), [("x", "y")], progress=False)
    >>> round(float(scm.sample(2000, do={"x": 1.0}, seed=0).y.mean()))
    2
    >>> round(float(scm.sample(2000, given={"y": 2.5}, seed=0).x.mean()))
    1
    """
    n, wanted = whole_number(n, "n", least=0), model.schema.outcomes(outcomes)
    results, index = Results(model, n), pd.RangeIndex(n)
    with torch.no_grad(), seeded(seed, model.device):
        settings = read_do(model.schema, do, index, model.device, by_label=False)
        if evidence := read_given(model, given, n, settings):
            _require_shared("given=", do)
        estimand = None
        if not _is_swept(model, settings, [*wanted, *evidence]):
            estimand = formula_for(model, settings, set(wanted) - set(evidence), evidence)
        for rows in model.chunks(n):
            count, here = rows.stop - rows.start, at_rows(settings, rows)
            seen = {node: value[rows] for node, value in evidence.items()}
            world = (
                formula_rows(model, estimand, count, seen, here) if estimand else swept_rows(model, count, seen, here)
            )
            warn_if_far(model, world, () if rows.start else evidence)
            results.write(rows, world, wanted)
            results.witness(world, settings, {})
    results.warn()
    arrays = [model.schema.columns[node].decode(results.values.get(node, np.empty(0))) for node in wanted]
    frame = assemble(arrays, model.schema.labels(wanted), index)
    if estimand:
        frame.attrs["formula"] = str(estimand)
    return from_pandas(frame, model.schema.backend)


def counterfactual(
    model: TableModel,
    data: Table,
    do: Do,
    *,
    num_samples: int | None = None,
    outcomes: Iterable[Hashable] | None = None,
    seed: int | None = None,
) -> Table:
    """Say what each row would have been under an intervention.

    It abducts each node's noise, intervenes, and predicts (Pearl, 2009, chapter 7).
    The answer is a random draw where a discrete node responds, and where cells are missing or columns absent:
    those are drawn from their posterior given the rest of the row.

    Args:
        data: The factual rows. Columns that are not nodes are passed through unchanged.
        do: As for `sample`. A Series is paired with the rows by its index.
        num_samples: Give this many draws per row, numbered by a last index level `draw`.
        outcomes: Return only these columns.
        seed: Makes the draws repeatable.

    Returns:
        A table with the index, names, dtypes and library of `data`. A dtype is widened if it cannot hold the answer.

    >>> import numpy as np, pyro_causalnf as cnf
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 2000))
    >>> scm = cnf.fit(pd.DataFrame({"x": x, "y": 2 * x + noise}), [("x", "y")], progress=False)
    >>> round(float(scm.counterfactual({"x": 0.0, "y": 0.5}, {"x": 1.0}).y.iloc[0]), 1)
    2.5
    """
    frame, wanted = to_pandas(data), model.schema.outcomes(outcomes)
    with torch.no_grad(), seeded(seed, model.device):
        settings = read_do(model.schema, do, frame.index, model.device)
        model.graph.check_intervention(settings, wanted)
        if num_samples is not None:
            frame, settings = _repeated(frame, settings, whole_number(num_samples, "num_samples", least=1))
        cells, results = model.schema.find(frame), Results(model, len(frame))
        changing = {*settings, *model.affected(settings)}
        for rows, observed in _encoded_chunks(model, cells):
            missing = observed.missing()
            factual = complete(model, observed).values if missing else observed.values
            world = model.propagate(factual, keeping_noise(model.schema, at_rows(settings, rows)))
            results.write(rows, world, (node for node in wanted if node in changing or node in missing), cells)
            results.witness(world, settings, factual)
    results.warn()
    return from_pandas(results.merged(frame, cells, wanted, keep_others=outcomes is None), backend_of(data), data)


def impute(model: TableModel, data: Table, *, num_samples: int | None = None, seed: int | None = None) -> Table:
    """Fill missing cells, and add absent columns, with draws from their posterior given the rest of each row.

    Args:
        data: The rows. Their observed cells are returned unchanged.
        num_samples: Give this many draws per row, numbered by a last index level `draw`.
        seed: Makes the draws repeatable.

    Returns:
        A table like `data`, with a column for every node and no missing cell in those.

    Raises:
        ValueError: A row's observed cells are impossible, or its posterior did not converge.

    >>> import numpy as np, pyro_causalnf as cnf
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 2000))
    >>> scm = cnf.fit(pd.DataFrame({"x": x, "y": 2 * x + noise}), [("x", "y")], progress=False)
    >>> round(float(scm.impute({"y": 2.5}, num_samples=1000, seed=0).x.mean()))
    1
    """
    return counterfactual(model, data, {}, num_samples=num_samples, seed=seed)


def log_prob(model: TableModel, data: Table, do: Do | None = None, *, seed: int | None = 0) -> Any:
    """Return each row's log-probability as a Series: a density in the data's units, or a mass where discrete.

    Args:
        data: The rows. Missing cells and absent columns are integrated out.
        do: Score the rows under this intervention. A node set to a value takes it, whatever its column holds, and
            adds no term. A node set to a distribution is scored by that.
        seed: For the numerical integration over missing cells.

    Returns:
        A Series with the index and library of `data`.

    Raises:
        ValueError: The integral over a row's missing cells did not converge.

    >>> import numpy as np, pyro_causalnf as cnf
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 2000))
    >>> scm = cnf.fit(pd.DataFrame({"x": x, "y": 2 * x + noise}), [("x", "y")], progress=False)
    >>> round(float(scm.log_prob({"y": 0.0}).iloc[0]), 1)  # y is normal with variance 5
    -1.7
    """
    frame = to_pandas(data)
    with torch.no_grad(), seeded(seed, model.device):
        settings = read_do(model.schema, do, frame.index, model.device)
        model.graph.check_intervention(settings)
        _require_shared("log_prob", do)
        return _scores(model, data, frame.index, model.schema.find(frame), settings)


def marginal_log_prob(
    model: TableModel,
    data: Table,
    outcomes: Hashable | Iterable[Hashable],
    do: Do,
    *,
    num_samples: int = 500,
    seed: int | None = 0,
) -> Any:
    """Return log p(outcomes | do) for each row, with all other nodes integrated out.

    Unlike `log_prob`, it needs the graph to identify only these outcomes.

    Args:
        data: Rows with the outcomes. Other columns are ignored.
        outcomes: The column or columns to score jointly.
        do: A value, or one per row, for each node to set.
        num_samples: The number of importance samples to start from. A row gets more until its estimate is accurate.
        seed: Makes the samples repeatable.

    Returns:
        A Series with the index and library of `data`.

    >>> import numpy as np, pyro_causalnf as cnf
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 2000))
    >>> scm = cnf.fit(pd.DataFrame({"x": x, "y": 2 * x + noise}), [("x", "y")], progress=False)
    >>> round(float(scm.marginal_log_prob({"y": 2.0}, "y", do={"x": 1.0}).iloc[0]), 1)
    -0.9
    """
    frame, num_samples = to_pandas(data), whole_number(num_samples, "num_samples", least=1)
    scored = model.schema.outcomes([] if outcomes is None else outcomes)  # type: ignore[arg-type]
    cells = named_arrays(frame, scored)
    if absent := [node for node in scored if node not in cells]:
        raise KeyError(unknown("column", absent[0], frame.columns))
    with torch.no_grad(), seeded(seed, model.device):
        settings = read_do(model.schema, do, frame.index, model.device)
        for node, given in settings.items():
            if node in scored:
                raise ValueError(f"{node!r} is both an outcome and set by do. Leave one out.")
            if not isinstance(given, Tensor):
                raise TypeError(
                    f"Set {node!r} to a value, or one per row. This query takes no function or distribution."
                )
        model.graph.check_intervention(settings, scored)
        if settings and len(frame):
            nearby = {*settings, *(parent for node in settings for parent in model.mechanism(node).parents)}
            model.warn_if_unsupported(model.simulate(len(frame), settings, outputs=nearby), settings)
        return _scores(model, data, frame.index, cells, settings, num_samples=num_samples)


def abduct(model: TableModel, data: Table, *, seed: int | None = None) -> Table:
    """Return each row's exogenous noise, which is standard normal and independent if the model is right.

    The noise of a discrete or missing cell is a draw from its posterior. An unordered category has one Gumbel noise
    per level, in columns named `node[level]`.

    Returns:
        A table of floats with the index and library of `data`.

    >>> import numpy as np, pyro_causalnf as cnf
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 2000))
    >>> scm = cnf.fit(pd.DataFrame({"x": x, "y": 2 * x + noise}), [("x", "y")], progress=False)
    >>> round(float(scm.abduct({"x": 1.0, "y": 3.0}).y.iloc[0]))
    1
    """
    frame = to_pandas(data)
    nodes = model.schema.columns
    columns = pd.Index([label for node in nodes for label in _noise_labels(model, node)])
    noise = np.empty((len(columns), len(frame)))
    with torch.no_grad(), seeded(seed, model.device):
        for rows, observed in _encoded_chunks(model, model.schema.find(frame)):
            drawn = model.infer_noise(complete(model, observed).values)
            noise[:, rows] = torch.cat([drawn[node].reshape(len(observed), -1).T for node in nodes]).cpu().numpy()
    return from_pandas(pd.DataFrame(noise.T, frame.index, columns, copy=False), backend_of(data))


def _is_swept(model: TableModel, targets: Iterable[str], outcomes: Iterable[str]) -> bool:
    """Whether setting nodes in the fitted DAG gives their true effect."""
    try:
        model.graph.check_intervention(targets, outcomes)
    except UnidentifiedError:
        return False
    return True


def _encoded_chunks(model: TableModel, cells: Mapping[str, Cells]) -> Iterator[tuple[slice, Observations]]:
    count = len(next(iter(cells.values())))
    unnamed, device = model.schema.columns, model.device
    for rows in model.chunks(count):
        values = model.schema.encode({node: column[rows] for node, column in cells.items()})
        if named := warn_if_impossible(unnamed, values):
            unnamed = {node: column for node, column in unnamed.items() if node not in named}
        yield rows, Observations(moved(values, device))


def _score(
    model: TableModel, observed: Observations, settings: Mapping[str, Intervention], num_samples: int = 256
) -> Tensor:
    if not observed.missing() or any(map(is_function, settings.values())):
        terms = model.log_probs(observed.values, settings).values()
        return sum(terms, torch.zeros(len(observed), dtype=torch.float64, device=model.device))
    return inference.marginal_log_prob(*intervened(model, observed, settings), num_samples)


def _scores(
    model: TableModel,
    data: Table,
    index: pd.Index,
    cells: Mapping[str, Cells],
    settings: Mapping[str, Intervention],
    **options: int,
) -> Any:
    total = np.empty(len(index))
    for rows, observed in _encoded_chunks(model, cells):
        total[rows] = _score(model, observed, at_rows(settings, rows), **options).cpu().numpy()
    return series_from_pandas(pd.Series(total, index, name="log_prob", copy=False), backend_of(data))


def _require_shared(query: str, do: Do | None) -> None:
    if varying := [label for label, given in (do or {}).items() if getattr(given, "batch_shape", ())]:
        raise ValueError(f"{query} needs one distribution for all rows, but do[{varying[0]!r}] has one per row.")


def _noise_labels(model: TableModel, node: str) -> list[Hashable]:
    column = model.schema.columns[node]
    if isinstance(column, LabelledColumn) and column.domain.kind == "categorical":
        return [f"{node}[{level}]" for level in column.labels]
    return [column.label]


def _repeated(
    frame: pd.DataFrame, settings: Mapping[str, Intervention], count: int
) -> tuple[pd.DataFrame, dict[str, Intervention]]:
    rows = torch.arange(len(frame)).repeat_interleave(count)
    draws = pd.Index(np.tile(np.arange(count), len(frame)), name="draw")
    return frame.take(rows.numpy()).set_index(draws, append=True), at_rows(settings, rows)
