"""The model that users hold, and the two ways to get one."""

import operator
import os
from collections.abc import Mapping
from typing import Any

import torch
from pyro.optim import PyroOptim

from pyro_causalnf.diagnostics import checks, export
from pyro_causalnf.estimators import effects, fairness
from pyro_causalnf.graph import GraphLike, as_graph
from pyro_causalnf.interventions import named
from pyro_causalnf.learning.checkpoint import Checkpoint
from pyro_causalnf.learning.choice import Choice, learners_of
from pyro_causalnf.learning.cluster import Cluster
from pyro_causalnf.learning.search import Search
from pyro_causalnf.learning.svi.loop import Loss
from pyro_causalnf.seeding import new_seed
from pyro_causalnf.tables import Table, TableModel, queries, storage
from pyro_causalnf.tables.columns import Kind
from pyro_causalnf.tables.fitting import TableFit
from pyro_causalnf.tables.streams import is_stream
from pyro_causalnf.uncertainty import note_modes

__all__ = ["FlowSCM", "fit", "load"]


class FlowSCM(TableModel):
    """A structural causal model learnt from a table. Get one from `fit` or `load`.

    Its methods take and return tables. Calling it runs it as a Pyro model, with one sample site per node.

    >>> import numpy as np, pandas as pd, pyro_causalnf as cnf
    >>> t, noise = np.random.default_rng(0).normal(size=(2, 1000))
    >>> df = pd.DataFrame({"t": t, "y": 2 * t + noise})
    >>> scm = cnf.fit(df, [("t", "y")], progress=False)
    >>> scm.sample(3, do={"t": 1.0}).shape, sorted(scm())
    ((3, 2), ['t', 'y'])
    """

    sample = queries.sample
    counterfactual = queries.counterfactual
    impute = queries.impute
    log_prob = queries.log_prob
    marginal_log_prob = queries.marginal_log_prob
    abduct = queries.abduct
    save = storage.save
    effect = effects.effect
    dose_response = effects.dose_response
    mediation = effects.mediation
    attribution = effects.attribution
    sensitivity = effects.sensitivity
    bounds = effects.bounds
    placebo = effects.placebo
    to_arviz = export.to_arviz
    check = checks.check
    unfairness = fairness.unfairness


def fit(
    data: Table,
    graph: GraphLike,
    *,
    mechanisms: Choice | Mapping[Any, Choice] = None,
    optimizer: PyroOptim | None = None,
    loss: Loss | None = None,
    kinds: Mapping[Any, Kind] | None = None,
    weights: Any = None,
    counts: Any = None,
    intervened: Any = None,
    dequantize: bool = False,
    seed: int | None = 0,
    progress: bool = True,
    device: torch.device | str = "cpu",
    checkpoint: str | os.PathLike[str] | None = None,
    distributed: bool = False,
    n_jobs: int | None = None,
) -> FlowSCM:
    """Learn a mechanism for each node of a causal graph, by maximum likelihood.

    Args:
        data: A pandas or Polars DataFrame with a column per node. Other columns are ignored, and missing cells are
            integrated out. For data that outgrow memory: the path of a Parquet file or folder, or a function that
            returns an iterable of DataFrames.
        graph: A list of `(cause, effect)` pairs, a networkx DiGraph or a `CausalGraph`.
        mechanisms: How to learn all nodes, or a dict for some of them: `Flow()`, or your own function or module from
            a dict of the parents' values to a Pyro distribution (see `HandWritten`). Pyro's SVI trains these. Any other
            node gets the form that an automatic search finds best.
        optimizer: A Pyro optimizer for the nodes that SVI trains, unless their learner has its own.
        loss: Likewise, a Pyro loss.
        kinds: Overrides what is inferred for some columns: `"continuous"`, `"integer"`, `"binary"`, `"ordinal"`,
            `"categorical"`, a list of ordered levels, or a `Domain` with bounds and atoms.
        weights: Sampling weights, as a column's name or one per row. Their scale does not matter.
        counts: For a frequency table, how many rows each row stands for, as a column's name or one per row.
        intervened: For rows from experiments, the node that was set in each row (None for none), as a column's name
            or one per row. Or a dict from nodes to such masks, if a row can have several.
        dequantize: Add uniform noise to discrete columns and fit them as continuous, as the paper does.
        seed: The same seed gives the same model. With None, one is drawn from torch's global generator.
        progress: Show progress bars.
        device: Where to run the model's queries, and to fit its weights to more than 100,000 rows.
        checkpoint: A folder for finished steps. The same call resumes from it after an interruption.
        distributed: Fit together with the other processes of the `torch.distributed` group. Each passes its own
            rows, or all pass the same Parquet path.
        n_jobs: The most cores that the search uses, or -1 for all. The default is `torch.get_num_threads()`.

    Returns:
        A `FlowSCM`: a causal normalizing flow (Javaloy, Sánchez-Martín and Valera, 2023) with a mechanism per node.

    >>> import numpy as np, pandas as pd
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 500))
    >>> scm = fit(pd.DataFrame({"x": x, "y": 2 * x + noise}), [("x", "y")], progress=False)
    >>> scm.counterfactual(pd.DataFrame({"x": [0.0], "y": [1.0]}), do={"x": 1.0}).round()
         x    y
    0  1.0  3.0
    """
    cluster = Cluster(distributed)
    # A device that is not there, or has no float64, should fail now and not after the search.
    torch.zeros(1, dtype=torch.float64, device=device)
    job = TableFit(
        graph=(graph := as_graph(graph).relabel(str)),
        learners=dict.fromkeys(nodes := list(map(str, graph.nodes)), Search(n_jobs))
        | learners_of(nodes, mechanisms, optimizer, loss),
        kinds=named({} if kinds is None else kinds, "kinds"),
        weights=weights,
        counts=counts,
        intervened=intervened,
        dequantize=dequantize,
        seed=cluster.from_first(lambda: new_seed() if seed is None else operator.index(seed)),
        progress=progress and cluster.rank == 0,
        device=torch.device(device),
        checkpoint=Checkpoint(checkpoint),
    )
    parts = job.on_stream(data, cluster) if is_stream(data) or distributed else job.on_table(data)
    return _ready(FlowSCM(*parts), device)


def load(path: str | os.PathLike[str], *, device: torch.device | str = "cpu") -> FlowSCM:
    """Read a model that `FlowSCM.save` wrote. Nothing in the file is executed.

    Returns:
        The `FlowSCM`, on `device`.

    Raises:
        ValueError: The file is truncated, damaged, of another kind, or from a newer release.

    >>> import numpy as np, pandas as pd, pyro_causalnf as cnf
    >>> t, noise = np.random.default_rng(0).normal(size=(2, 1000))
    >>> df = pd.DataFrame({"t": t, "y": 2 * t + noise})
    >>> scm = cnf.fit(df, [("t", "y")], progress=False)
    >>> from tempfile import TemporaryDirectory
    >>> with TemporaryDirectory() as folder:
    ...     scm.save(f"{folder}/model.safetensors")
    ...     load(f"{folder}/model.safetensors").nodes
    ('t', 'y')
    """
    return _ready(FlowSCM(*storage.read_parts(path)), device)


def _ready(model: FlowSCM, device: torch.device | str) -> FlowSCM:
    note_modes(model)
    return model.to(device)
