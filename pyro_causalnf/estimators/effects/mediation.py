"""Split an effect by the paths that carry it."""

from collections.abc import Collection, Hashable, Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from pyro_causalnf.errors import listing
from pyro_causalnf.estimators.effects.outcome import Outcome
from pyro_causalnf.estimators.effects.population import Population
from pyro_causalnf.estimators.effects.query import Method, Query
from pyro_causalnf.estimators.effects.report import Report, comparison
from pyro_causalnf.estimators.effects.result import Effect, checked_level
from pyro_causalnf.estimators.effects.route import Route
from pyro_causalnf.estimators.effects.scales import Scale, check_scale, difference, linked, reporting, scale_title
from pyro_causalnf.estimators.effects.worlds import Worlds
from pyro_causalnf.seeding import seeded
from pyro_causalnf.tables import Do, Table, TableModel

__all__ = ["mediation"]

Path = tuple[str, ...]


def mediation(
    model: TableModel,
    data: Table,
    outcome: Hashable,
    do: Do,
    versus: Do | None = None,
    *,
    mediators: Hashable | Iterable[Hashable] | None = None,
    paths: Iterable[Sequence[Hashable]] | None = None,
    among: Any = None,
    by: Any = None,
    scale: Scale = "difference",
    event: Any = None,
    weights: Any = None,
    counts: Any = None,
    selected_on_outcome: bool | None = None,
    level: float = 0.95,
    method: Method = "auto",
    seed: int | None = 0,
) -> Effect:
    """Split an average effect into its natural direct and indirect parts, or by any set of paths.

    The parts are those of Pearl (2001), and of Avin, Shpitser and Pearl (2005) for paths.

    The direct effect sets `do` while the mediators keep the values they have under `versus`. The indirect effect is
    what remains of the total. Where `effect` is doubly robust, the outcome's residuals correct each part.

    Args:
        mediators: The nodes that carry the indirect effect. The default is all between treatment and outcome.
            They may share hidden causes with each other.
        paths: Instead, lists of nodes from a treatment to the outcome. `do` then acts along these paths only, and
            `versus` along all others.

    The other arguments are those of `effect`.

    Returns:
        Estimates labelled `total`, `direct` and `indirect`; with `paths`, `total`, `paths` and `rest`.

    >>> import numpy as np, pandas as pd, pyro_causalnf as cnf
    >>> t, u, v = np.random.default_rng(0).normal(size=(3, 2000))
    >>> df = pd.DataFrame({"t": t, "m": 2 * t + u}).assign(y=lambda df: df.t + df.m + v)
    >>> scm = cnf.fit(df, [("t", "m"), ("m", "y"), ("t", "y")], progress=False)
    >>> scm.mediation(df, "y", do={"t": 1}, versus={"t": 0}).estimate.round().to_dict()
    {'total': 3.0, 'direct': 1.0, 'indirect': 2.0}
    """
    measure, level = Outcome.read(model, outcome, event), checked_level(level)
    check_scale(scale, measure)
    if mediators is not None and paths is not None:
        raise ValueError("Give either mediators or paths, not both.")
    with torch.no_grad(), seeded(seed, model.device):
        population = Population.read(model, data, among, by, weights, counts=counts)
        query = Query.read(model, data, outcome, [do, versus], population, selected_on_outcome)
        route = query.route
        joint = _read_mediators(model, route, mediators) if paths is None else ()
        model.graph.check_paths(route.treatments, route.outcome, joint)
        if tied := [node for node in route.treatments if node in route.responding]:
            raise ValueError(f"{tied[0]!r} responds to another treatment. Give it a value in both do and versus.")
        if paths is None:
            names, mixed = ["direct", "indirect"], partial(_past, joint)
        else:
            names, mixed = ["paths", "rest"], partial(_along, _read_paths(model, route, paths))

        def compared(worlds: Worlds) -> list[dict[str, Tensor]]:
            treated, control = map(worlds.causes, worlds.scenarios)
            return [treated, mixed(worlds, control), control]

        robust = query.is_robust(method, route.responding[:-1])
        averages = query.mixed_means(compared, measure, robust)
    return Report(query, robust, averages.dof, level).effect(
        f"{scale_title(scale, measure.name)}, {comparison(query, do, versus)}",
        *difference(*linked(scale, averages.mean, averages.deviations()), [0, 1, 0], [2, 2, 1]),
        [pd.Index(["total", *names], name="part")],
        **reporting(scale, measure),
    )


def _past(mediators: Collection[str], worlds: Worlds, control: dict[str, Tensor]) -> dict[str, Tensor]:
    """Let the treatment act past the mediators, which stay as they are in the control world."""
    return worlds.causes(worlds.scenarios[0], kept={node: control[node] for node in mediators})


def _along(paths: Collection[Path], worlds: Worlds, control: dict[str, Tensor]) -> dict[str, Tensor]:
    """Let the treatment act along some paths. A node takes a value of its own for each way on to the outcome."""
    ends = {path[start:] for path in paths for start in range(len(path))}
    treated = worlds.start(worlds.scenarios[0])

    def causes(end: Path) -> dict[str, Tensor]:
        reached = [way for way in ends if way[1:] == end]
        return control | {
            way[0]: treated[way[0]] if way in paths else worlds.value(way[0], causes(way)) for way in sorted(reached)
        }

    return causes((worlds.route.outcome,))


def _read_mediators(model: TableModel, route: Route, given: Any) -> Sequence[str]:
    between = route.responding[:-1]
    if not between:
        raise ValueError(f"No node lies between the treatment and {route.outcome!r}, so the whole effect is direct.")
    if given is None:
        return between
    nodes = [model.schema.node(label) for label in (given if pd.api.types.is_list_like(given) else [given])]
    if not nodes or not set(nodes) <= set(between):
        raise ValueError(
            f"The mediators must lie between treatment and outcome, as {listing(between)} do: got {nodes}."
        )
    return nodes


def _read_paths(model: TableModel, route: Route, given: Iterable[Sequence[Hashable]]) -> set[Path]:
    paths = set()
    for labels in given:
        if not pd.api.types.is_list_like(labels):
            raise TypeError(f"paths must be a list of lists of nodes, like [['t', 'm', 'y']], but it holds {labels!r}.")
        path = tuple(map(model.schema.node, labels))
        if len(path) < 2 or path[0] not in route.treatments or path[-1] != route.outcome:
            raise ValueError(f"The path {list(labels)} must start at a treatment and end at {route.outcome!r}.")
        for cause, node in pairwise(path):
            if cause not in model.graph.parents(node) or node in route.treatments:
                raise ValueError(f"The path {list(labels)} needs {cause!r} -> {node!r}, which is absent or cut by do.")
        paths.add(path)
    if not paths:
        raise ValueError("paths must hold at least one path.")
    return paths
