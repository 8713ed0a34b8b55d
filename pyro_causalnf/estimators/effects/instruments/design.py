"""The nodes' roles in a query with an instrument, checked against the graph, and regressions among them."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import networkx as nx
import torch
from torch import Tensor

from pyro_causalnf.errors import listing
from pyro_causalnf.estimators.effects.outcome import Outcome
from pyro_causalnf.estimators.effects.population import Population
from pyro_causalnf.estimators.effects.query import Query
from pyro_causalnf.graph import CausalGraph, UnidentifiedError
from pyro_causalnf.graph.condensation import ancestry, reachable
from pyro_causalnf.graph.identification import draw_path, open_path
from pyro_causalnf.learning.search import Search
from pyro_causalnf.learning.search.levels import BINARY
from pyro_causalnf.mechanisms import Domain, Mechanism
from pyro_causalnf.observations import Rows
from pyro_causalnf.tables import Do, Table, TableModel

__all__ = ["Design", "confounded_query", "learn", "projected", "require_baseline_groups", "response_domain"]

# Standard errors by which an instrument must move rows between groups; chance does so once in 16,000 times.
_CLEAR_SHIFT = 4.0
_ROUNDING = 1e-10


def confounded_query(
    model: TableModel, data: Table, outcome: Hashable, scenarios: Sequence[Do | None], population: Population
) -> Query:
    """Read a query that the fitted DAG need not answer. Its model serves only to encode, check and impute rows."""
    fitted, unlinked = model.with_mechanisms({}), model.with_mechanisms({})
    fitted.graph = CausalGraph(model.graph.edges, nodes=model.nodes, order=model.nodes)
    # An instrument that leaves no overlap is the best kind, so only the values' ranges are checked.
    unlinked.graph = CausalGraph(nodes=model.nodes)
    fitted.warn_if_unsupported = unlinked.warn_if_unsupported  # type: ignore[method-assign]
    query = Query.read(fitted, data, outcome, scenarios, population)
    for node in (*query.route.treatments, query.route.outcome):
        if population.data.values[node].isnan().all():
            raise ValueError(f"This answer is estimated from the rows, and they have no values of {node!r}.")
        if node in population.data.excluded and population.data.excluded[node].any():
            raise ValueError(f"An experiment set {node!r} in some rows. Pass only the rows where it was not set.")
    return query


@dataclass(frozen=True)
class Design:
    """An instrument, its treatment and the outcome.

    Attributes:
        covariates: Nodes given which the instrument is valid. Those it does not need add precision.
        tied: Those of them that are not independent of the instrument.
    """

    model: TableModel
    instrument: str
    treatment: str
    outcome: str
    covariates: tuple[str, ...]
    tied: tuple[str, ...]

    @classmethod
    def read(cls, model: TableModel, query: Query, label: Hashable) -> "Design":
        """Find the treatment among the nodes that are set, and check in the graph that `label` is its instrument."""
        if isinstance(label, list | set):
            raise TypeError(f"instrument must name one node, not {label!r:.60}.")
        instrument, outcome, dag = model.schema.node(label), query.route.outcome, model.graph.latent_dag
        targets = [node for node in model.nodes if any(node in do for do in query.scenarios)]
        if instrument in (outcome, *targets):
            raise ValueError(f"{label!r} is the instrument, so it cannot also be set or be the outcome.")
        if query.population.data.values[instrument].isnan().all():
            raise ValueError(f"The table has no values of the instrument {label!r}.")
        treatment, *others = sorted(targets, key=lambda node: not dag.pred[node])
        covariates = _covariates(model.graph, instrument, treatment, outcome)
        for node in others:
            if dag.pred[node] or reachable(dag, [node]).intersection(covariates) - {node}:
                raise UnidentifiedError(
                    f"One instrument serves one treatment, so {treatment!r} and {node!r} cannot both be set. "
                    "Only a node that has no causes, and causes no other covariate, can be set beside the treatment."
                )
        tied = tuple(node for node in covariates if open_path(dag, [instrument], [node], ()))
        return cls(model, instrument, treatment, outcome, covariates, covariates if tied else ())

    def domains(self, nodes: Sequence[str]) -> dict[str, Domain]:
        return {node: self.model.mechanism(node).domain for node in nodes}

    def regress(self, rows: Population, value: Tensor, domain: Domain, parents: Sequence[str]) -> Mechanism:
        return learn(rows.data.values, rows, value, domain, self.domains(parents))


def learn(
    values: Mapping[str, Tensor], rows: Population, value: Tensor, domain: Domain, parents: Mapping[str, Domain]
) -> Mechanism:
    """Fit any column to some of `values` with the default learner."""
    return Search().fit_one("", domain, parents, Rows({n: values[n] for n in parents}, value, rows.data.weight))


def response_domain(design: Design, measure: Outcome) -> Domain:
    """Return the domain on which to learn the outcome's mean. That of a count is smooth only if it is not rounded."""
    domain = design.model.mechanism(design.outcome).domain
    return BINARY if measure.event is not None else Domain() if domain.kind == "integer" else domain


def projected(targets: Tensor, basis: Tensor, weight: Tensor) -> Tensor:
    """Return the fitted values of weighted least squares. Both matrices have a column per row of the table."""
    basis = basis / basis.norm(dim=1, keepdim=True).clamp(min=1e-300)
    weighted = basis * weight
    return targets @ weighted.T @ torch.linalg.pinv(weighted @ basis.T, hermitian=True, rtol=_ROUNDING) @ basis


def require_baseline_groups(design: Design, rows: Population, contrast: Tensor) -> None:
    """Refuse groups that depend on the instrument. `contrast` is a function of it with mean 0 given the covariates."""
    terms = rows.members() * rows.weight * contrast
    if (terms.sum(1).abs() > _CLEAR_SHIFT * (terms / rows.copies.sqrt()).norm(dim=1)).any():
        raise ValueError(
            f"among or by picks rows by something that depends on {design.instrument!r}, such as the treatment, and "
            "within such a group it is no instrument. Pick rows by what was settled before it."
        )


def _covariates(graph: CausalGraph, instrument: str, treatment: str, outcome: str) -> tuple[str, ...]:
    dag, found = graph.latent_dag, graph.instruments(treatment, outcome)
    after = reachable(dag, [instrument, treatment]) | {outcome}
    before = ancestry(dag, [instrument, treatment, outcome]) - after
    wide = {node for node in graph.nodes if node in before} | set(found.get(instrument, ()))
    path = open_path(dag, [instrument], [outcome], wide, cut=[treatment])
    if instrument not in found:
        if instrument in reachable(dag, [treatment]):
            reason = "it is an effect of the treatment"
        elif path:
            reason = f"it reaches the outcome along {draw_path(dag, path)}"
        else:
            reason = "it does not bear on the treatment, or the order of the nodes is not known"
        offer = f"The graph offers {listing(found)}." if found else "The graph offers no instrument."
        raise UnidentifiedError(
            f"{instrument!r} is no instrument for the effect of {treatment!r} on {outcome!r}: {reason}. {offer}"
        )
    is_valid = not path and not nx.is_d_separator(dag, {instrument}, {treatment}, wide)
    return tuple(str(node) for node in graph.nodes if node in (wide if is_valid else found[instrument]))
