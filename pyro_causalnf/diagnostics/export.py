"""A fitted model's draws, for ArviZ."""

from collections.abc import Hashable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from pyro_causalnf.inference import complete
from pyro_causalnf.inference_data import inference_data
from pyro_causalnf.observations import Observations
from pyro_causalnf.seeding import seeded
from pyro_causalnf.tables import Do, Table, TableModel
from pyro_causalnf.tables.columns import LabelledColumn
from pyro_causalnf.tables.frames import to_pandas
from pyro_causalnf.tables.interventions import at_rows, keeping_noise
from pyro_causalnf.tables.posteriors import private_copy, weight_steps
from pyro_causalnf.tables.roots import tied_noise
from pyro_causalnf.tables.rowwise import whole_number
from pyro_causalnf.tables.study import expanded
from pyro_causalnf.uncertainty import Laplace, flat_weights

__all__ = ["to_arviz"]

MAX_CELLS = 50_000_000


def to_arviz(
    model: TableModel,
    data: Table,
    do: Do | None = None,
    *,
    outcomes: Iterable[Hashable] | None = None,
    draws: int = 200,
    counts: Any = None,
    seed: int | None = 0,
) -> Any:
    """Export draws for a table's rows to ArviZ. Each draw takes new weights from their Laplace posterior.

    | Group | Holds, for each node |
    |---|---|
    | `observed_data` | The table's values. Labels are given as codes, listed in the attribute `labels`. |
    | `posterior` | The weights of its mechanism. |
    | `posterior_predictive` | A new value, given the row's own values of its parents. |
    | `log_likelihood` | The log-probability of the row's value given its parents; 0 where a cell of these is missing. |
    | `observational` | New rows from the whole model. |
    | `interventional` | With `do`: new rows under the intervention. |
    | `counterfactual` | With `do`: what the table's rows would have been. |

    Args:
        data: The rows, which label the dimension `row`. A row of a frequency table is repeated by its count.
        do: An intervention, as for `sample`.
        outcomes: Export only these nodes.
        draws: How many. They are independent, and form a single chain.
        counts: As for `fit`. The default is the column that `fit` used.
        seed: Makes the draws repeatable.

    Returns:
        An `InferenceData` under ArviZ 0.23, and a `DataTree` under ArviZ 1. In a name, `/` becomes `_`; a node called
        `chain`, `draw` or `row` gains a `_`. The attribute `long_name` keeps the original.

    >>> import numpy as np
    >>> import pyro_causalnf as cnf
    >>> table = {"dose": np.arange(50.0), "mg/dl": np.arange(50.0) + np.random.default_rng(0).normal(size=50)}
    >>> scm = cnf.fit(table, [("dose", "mg/dl")], progress=False)
    >>> scm.to_arviz(table, draws=10)["posterior_predictive"]["mg_dl"].shape
    (1, 10, 50)
    """
    frame, draws, nodes = to_pandas(data), whole_number(draws, "draws", least=1), model.schema.outcomes(outcomes)
    with torch.no_grad(), seeded(seed, model.device):
        table = model.dataset(frame, counts=counts)
        count = len(table) if table.counts is None else int(table.counts.sum())
        if not 0 < (cells := draws * count * len(nodes)) <= MAX_CELLS:
            raise ValueError(
                f"Draws times rows times nodes is {cells:,}, and must be from 1 to {MAX_CELLS:,}. "
                "Change the rows, draws= or outcomes=."
            )
        rows, observed = expanded(table, count)
        settings = keeping_noise(model.schema, at_rows(model.encode_do(do, frame), rows))
        model.graph.check_intervention(settings, nodes)
        filled = complete(model, observed).values
        model.warn_if_unsupported(model.propagate(filled, settings), settings, filled)
        model, samples = private_copy(model, model.nodes), []
        is_fitted = model.setup.is_fitted_table(model.schema, table)
        posteriors = [
            Laplace([block])
            for node in model.nodes
            for block in weight_steps(model, node, observed, is_fitted, for_draws=True)
        ]
        for _ in range(draws):
            with ExitStack() as stack:
                for posterior in posteriors:
                    stack.enter_context(posterior.drawn())
                samples.append(_one_draw(model, observed, settings, nodes))
    groups = {
        group: {name: torch.stack([sample[group][name] for sample in samples]).cpu().numpy() for name in variables}
        for group, variables in samples[0].items()
    }
    groups["observed_data"] = {node: observed.values[node].cpu().numpy() for node in nodes}
    # A node may be called `a_weights`, as the weights of `a` are.
    groups["posterior"] = {name + "_" * (name in nodes): weights for name, weights in groups["posterior"].items()}
    dims = {node: ["row"] for node in nodes} | {name: [f"{name}_index"] for name in groups["posterior"]}
    index = frame.index[rows.cpu().numpy()]
    is_plain = index.nlevels == 1 and index.is_unique
    columns = model.schema.columns
    labels = {node: column.labels for node, column in columns.items() if isinstance(column, LabelledColumn)}
    return inference_data(groups, dims, {"row": index.to_numpy()} if is_plain else {}, labels)


def _one_draw(
    model: TableModel, observed: Observations, do: Mapping[str, Any], nodes: list[str]
) -> dict[str, dict[str, Tensor]]:
    values, count = complete(model, observed).values, len(observed)
    groups: dict[str, dict[str, Tensor]] = {"posterior": {}, "posterior_predictive": {}, "log_likelihood": {}}
    for node in nodes:
        mechanism = model.mechanism(node)
        distribution = mechanism(values).expand((count,))
        hidden = torch.stack([observed.values[name] for name in (node, *mechanism.parents)]).isnan().any(0)
        groups["posterior_predictive"][node] = distribution.sample()
        groups["log_likelihood"][node] = distribution.log_prob(values[node]).masked_fill(hidden, 0)
        if len(weights := flat_weights(mechanism)):
            groups["posterior"][f"{node}_weights"] = weights
    tied = tied_noise(model, model.copula, count)
    groups["observational"] = model.simulate(count, noise=tied, outputs=nodes)
    if do:
        groups["interventional"] = model.simulate(count, do, noise=tied, outputs=nodes)
        groups["counterfactual"] = model.propagate(values, do, outputs=nodes)
    return groups
