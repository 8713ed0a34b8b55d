"""Which interventions the fitted DAG answers correctly for every model that the declared graph allows."""

from collections import deque
from collections.abc import Collection, Sequence
from itertools import pairwise

import networkx as nx

from pyro_causalnf.errors import listing
from pyro_causalnf.graph.condensation import Condensation, Hidden, ancestry, condense, reachable
from pyro_causalnf.graph.declaration import Declaration, Node
from pyro_causalnf.graph.estimand import Estimand
from pyro_causalnf.graph.id_algorithm import find_estimand

__all__ = ["UnidentifiedError", "check_identified", "draw_path", "find_instruments", "identify", "open_path"]

# Each costs a run of the ID algorithm, only to word a refusal.
_SUGGESTED_OUTCOMES = 10


class UnidentifiedError(ValueError):
    """The graph does not say enough for this model to answer the query. The message gives the reason.

    >>> from pyro_causalnf import read_graph
    >>> read_graph("dag { t -> y; t <-> y }").check_intervention(["t"])  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    pyro_causalnf.graph.identification.UnidentifiedError: Cannot tell ... hidden causes tie them along t <-> y. ...
    """


def check_identified(
    declared: Declaration, fitted: Condensation, targets: Collection[Node], outcomes: Collection[Node]
) -> None:
    """Raise unless setting `targets` in the fitted DAG gives the true joint distribution of `outcomes`."""
    if not fitted.blocks and not fitted.unordered:
        return
    targets = set(targets)
    outcomes = set(outcomes) - targets
    _check_order(declared, fitted, targets, outcomes)
    if path := _confounding_path(fitted, targets, outcomes):
        raise UnidentifiedError(
            f"{_reason(declared, fitted, path)} {_remedy(declared, fitted, targets, outcomes, path)}"
        )


def identify(
    declared: Declaration,
    fitted: Condensation,
    targets: Collection[Node],
    outcomes: Collection[Node],
    given: Collection[Node],
    natural: Collection[Node],
) -> Estimand:
    """Return a formula for P(outcomes | do(targets), given), or raise with the reason and what can be done."""
    asked = {*outcomes, *given} - set(targets)
    _check_order(declared, fitted, set(targets), asked)
    if estimand := find_estimand(declared, fitted, targets, outcomes, given, natural):
        return estimand
    if find_estimand(declared, fitted, targets, outcomes):
        cause = f"given {listing(given)}" if given else "where a node is set by a function of its own value"
        raise UnidentifiedError(
            f"Hidden causes leave the effect of {listing(targets)} on {listing(outcomes)} open {cause}. It is "
            "identified for the whole population, if all rows get the same value or distribution."
        )
    path = _confounding_path(fitted, set(targets), asked)
    if not path:
        raise UnidentifiedError(f"Hidden causes leave the effect of {listing(targets)} on {listing(outcomes)} open.")
    raise UnidentifiedError(f"{_reason(declared, fitted, path)} {_offers(declared, fitted, targets, asked, path)}")


def _reason(declared: Declaration, fitted: Condensation, path: Sequence[Node]) -> str:
    reason = f"hidden causes tie them along {draw_path(fitted.latent_dag, path)}"
    if Hidden("selection") in path:
        reason = f"the rows were selected on {listing(declared.selected)}, which ties them together"
    return f"Cannot tell what setting {path[0]!r} does to {path[-1]!r}: {reason}."


def _check_order(declared: Declaration, fitted: Condensation, targets: set[Node], outcomes: set[Node]) -> None:
    """Refuse to set part of a block of unknown order if the rest of it bears on the outcomes."""
    split = [group for group in fitted.unordered if 0 < len(targets.intersection(group)) < len(group)]
    if not split:
        return
    # A block's members are siblings in the latent DAG, so this follows only the edges that leave the block.
    bearing = ancestry(nx.restricted_view(fitted.latent_dag, targets, []), outcomes)
    for group in split:
        if loose := [node for node in group if node in bearing]:
            hidden = set(group) & set(declared.unobserved)
            raise UnidentifiedError(
                f"Cannot set {listing(node for node in group if node in targets)} alone: the causal order inside the "
                f"block {listing(group)} is unknown, and the answer depends on whether {listing(loose)} would "
                f"respond. {'State' if hidden else 'Set the whole block, or state'} the direction of its edges."
            )


def _confounding_path(fitted: Condensation, targets: set[Node], outcomes: set[Node]) -> list[Node]:
    """Apply the sequential back-door criterion, and return a path that breaks it, if there is one.

    A sweep of the fitted DAG computes the g-formula, which adjusts each target for the nodes before it.
    """
    at_risk = {node for block in fitted.blocks for node in block if node in targets}
    earlier: set[Node] = set()
    for node in fitted.parents:
        if node in at_risk and (path := open_path(fitted.latent_dag, [node], outcomes, earlier, cut=targets)):
            return path
        earlier.add(node)
    return []


def find_instruments(
    declared: Declaration, fitted: Condensation, treatment: Node, outcome: Node
) -> dict[Node, tuple[Node, ...]]:
    """Return each instrument with its conditioning set. The separator nearest the outcome works if any does."""
    dag, position = fitted.latent_dag, {node: index for index, node in enumerate(fitted.parents)}
    allowed = position.keys() - reachable(declared.possible_causes(), [treatment, outcome])
    relevant = allowed & reachable(dag, ancestry(dag, [treatment, outcome]))
    severed = nx.DiGraph(dag)
    severed.remove_edges_from(dag.out_edges(treatment))
    found = {}
    for node in sorted(relevant, key=position.__getitem__):
        given = nx.find_minimal_d_separator(severed, {outcome}, {node}, restricted=allowed - {node})
        if given is not None and open_path(severed, [node], [treatment], given):
            found[node] = tuple(sorted(given, key=position.__getitem__))
    return found


def open_path(
    dag: nx.DiGraph,
    sources: Sequence[Node],
    ends: Collection[Node],
    given: Collection[Node],
    cut: Collection[Node] = (),
) -> list[Node]:
    """Return a path from a source to an end that is open given `given`, or an empty list if they are d-separated.

    This is Bayes-ball (Shachter, 1998), without the edges out of `cut`. networkx tests d-separation, but shows no path.
    """
    # A state is a node, and whether the ball came to it from a child.
    came_from: dict[tuple[Node, bool], tuple[Node, bool] | None] = {(node, True): None for node in sources}
    queue = deque(came_from)
    while queue:
        node, upwards = state = queue.popleft()
        if node in ends and node not in given:
            path = {node: None}
            while previous := came_from[state]:
                state = previous
                while state[0] in path:  # drop a detour, down to a collider's given descendant and back
                    path.popitem()
                path[state[0]] = None
            return list(reversed(path))
        steps = [] if node in given or node in cut else [(child, False) for child in dag.succ[node]]
        if upwards != (node in given):
            steps += [(parent, True) for parent in dag.pred[node] if parent not in cut]
        for step in steps:
            if step not in came_from:
                came_from[step] = state
                queue.append(step)
    return []


def draw_path(dag: nx.DiGraph, path: Sequence[Node]) -> str:
    """Write a path of the latent DAG with its arrows, and each unnamed hidden cause as `<->`."""
    text = str(path[0])
    for previous, node in pairwise(path):
        if not isinstance(node, Hidden):
            arrow = "<->" if isinstance(previous, Hidden) else "->" if dag.has_edge(previous, node) else "<-"
            text += f" {arrow} {node}"
    return text


def _remedy(
    declared: Declaration, fitted: Condensation, targets: set[Node], outcomes: set[Node], path: Sequence[Node]
) -> str:
    # If any adjustment works, that for the ancestors of the query which the targets do not affect does.
    dag = fitted.latent_dag
    relevant = ancestry(dag, targets | outcomes) - reachable(dag, targets)
    first = [node for node in fitted.parents if node in relevant]
    order = first + [node for node in fitted.parents if node in targets]
    if not _confounding_path(condense(declared, order), targets, outcomes):
        return (
            "The effect is identified, but not in the order that this model took for the confounded nodes. "
            f"Fit again on graph.with_order([{listing(order, limit=len(order))}])."
        )
    if find_estimand(declared, fitted, targets, outcomes):
        return (
            "The graph identifies the distribution under this intervention, which effect, dose_response and sample "
            "compute. It does not identify single rows' counterfactuals, and other queries need an adjustment set."
        )
    return _offers(declared, fitted, targets, outcomes, path)


def _offers(
    declared: Declaration, fitted: Condensation, targets: Collection[Node], outcomes: set[Node], path: Sequence[Node]
) -> str:
    """Say what can still be asked about an effect that no formula gives."""
    treatment, outcome = path[0], path[-1]
    if len(outcomes) > 1:
        effects = [node for node in reversed(fitted.parents) if node in outcomes][:_SUGGESTED_OUTCOMES]
        downstream = reachable(fitted.latent_dag, targets)
        effects = [node for node in effects if node in downstream]
        outcome = outcome if outcome in downstream or not effects else effects[0]
        if alone := [node for node in effects if find_estimand(declared, fitted, targets, [node])]:
            return (
                f"The joint effect is not identified, but that on {alone[0]!r} is: sample(..., outcomes={alone[:1]})."
            )
    call = f"df, {outcome!r}, do=..., versus=..."
    text = "The effect is not identified by the graph alone. "
    if len(targets) == 1 and (instruments := list(find_instruments(declared, fitted, treatment, outcome))):
        text += (
            f"It offers {listing(instruments)} as an instrument: scm.effect({call}, instrument={instruments[0]!r}). "
        )
    return text + (
        f"For a discrete treatment and a bounded outcome, scm.bounds({call}) gives the range that the data allow. "
        "Or measure a variable on that path, ask only about other nodes (outcomes=[...]), or change the graph if you "
        "can rule the hidden cause out."
    )
