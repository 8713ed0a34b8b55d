"""Which interventions the fitted DAG answers correctly for every model that the declared graph allows."""

from collections import deque
from collections.abc import Collection, Sequence
from itertools import pairwise

import networkx as nx

from pyro_causalnf.errors import listing
from pyro_causalnf.graph.condensation import Condensation, Hidden, condense, reachable
from pyro_causalnf.graph.declaration import Declaration, Node

__all__ = ["UnidentifiedError", "check_identified", "draw_path"]


class UnidentifiedError(ValueError):
    """The graph does not say enough for this model to answer the query."""


def check_identified(
    declared: Declaration, fitted: Condensation, targets: Collection[Node], outcomes: Collection[Node]
) -> None:
    """Raise unless setting `targets` in the fitted DAG gives the true joint law of `outcomes`."""
    if not fitted.blocks and not fitted.unordered:
        return
    targets = set(targets)
    outcomes = set(outcomes) - targets
    _check_order(declared, fitted, targets, outcomes)
    path = _confounding_path(fitted, targets, outcomes)
    if not path:
        return
    target, outcome = path[0], path[-1]
    reason = f"hidden causes tie them along {draw_path(fitted.latent_dag, path)}"
    if Hidden("selection") in path:
        reason = f"the rows were selected on {listing(declared.selected)}, which ties them together"
    raise UnidentifiedError(
        f"Cannot tell what setting {target!r} does to {outcome!r}: {reason}. "
        + _remedy(declared, fitted, targets, outcomes)
    )


def _check_order(declared: Declaration, fitted: Condensation, targets: set[Node], outcomes: set[Node]) -> None:
    """Refuse to set part of a block of unknown order if the rest of it bears on the outcomes."""
    split = [group for group in fitted.unordered if 0 < len(targets.intersection(group)) < len(group)]
    if not split:
        return
    # A block's members are siblings in the latent DAG, so this follows only the edges that leave the block.
    uncut = nx.restricted_view(fitted.latent_dag, targets, [])
    bearing = reachable(uncut.reverse(copy=False), outcomes)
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
    confounded = {node for block in fitted.blocks for node in block}
    earlier: set[Node] = set()
    for node in fitted.parents:
        if node in targets and node in confounded:
            path = _open_back_door(fitted.latent_dag, node, targets, outcomes, earlier)
            if path:
                return path
        earlier.add(node)
    return []


def _open_back_door(
    dag: nx.DiGraph, start: Node, targets: set[Node], outcomes: set[Node], given: set[Node]
) -> list[Node]:
    """Search by Bayes-ball, with the edges out of the targets cut. A state is a node and whether we came upwards."""
    came_from: dict[tuple[Node, bool], tuple[Node, bool]] = {}
    queue = deque([(start, True)])
    while queue:
        node, upwards = state = queue.popleft()
        if node in outcomes and node not in given:
            path = [node]
            while state != (start, True):
                state = came_from[state]
                path.append(state[0])
            return path[::-1]
        steps = []
        if node not in given and node not in targets:
            steps += [(child, False) for child in dag.succ[node]]
        if upwards != (node in given):
            steps += [(parent, True) for parent in dag.pred[node] if parent not in targets]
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


def _remedy(declared: Declaration, fitted: Condensation, targets: set[Node], outcomes: set[Node]) -> str:
    # If any adjustment works, that for the ancestors of the query which the targets do not affect does.
    dag = fitted.latent_dag
    relevant = reachable(dag.reverse(copy=False), targets | outcomes) - reachable(dag, targets)
    first = [node for node in fitted.parents if node in relevant]
    order = first + [node for node in fitted.parents if node in targets]
    if not _confounding_path(condense(declared, order), targets, outcomes):
        return (
            "The effect is identified, but not in the order that this model took for the confounded nodes. "
            f"Fit again on graph.with_order([{listing(order, limit=len(order))}])."
        )
    return (
        "The effect is not identified by adjusting for observed nodes, and the model tries no other formula, such as "
        "the front door. Measure a variable on that path, ask only about other nodes (outcomes=[...]), or change the "
        "graph if you can rule the hidden cause out."
    )
