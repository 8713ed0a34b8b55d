"""Linear SCMs: written by hand, or read from the bnlearn networks that pgmpy ships as JSON."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np
from scipy import stats

from benchmarks.truth.equation import Term, TermEquation
from benchmarks.truth.scm import TrueSCM

__all__ = ["linear_equation", "read_network"]

_TARGETS = 5


def linear_equation(slopes: Mapping[str, float], intercept: float = 0.0, law: Any = None) -> TermEquation:
    """The noise is standard normal unless `law`, a SciPy distribution, says otherwise."""
    terms = [Term(parent, "linear") for parent in slopes]
    weights = np.array([intercept, *slopes.values()])
    return TermEquation(tuple(slopes), law or stats.norm(), terms, weights, [], np.zeros(1))


def read_network(path: Path) -> TrueSCM:
    """The targets are the five nodes with the most descendants."""
    network = json.loads(path.read_text(encoding="utf-8"))
    graph = nx.DiGraph(map(tuple, network["arcs"]))
    graph.add_nodes_from(network["nodes"])
    equations = {}
    for node in nx.topological_sort(graph):
        table = network["cpds"][node]
        slopes = {parent: table["coefficients"][parent][0] for parent in graph.predecessors(node)}
        law = stats.norm(scale=np.sqrt(table["variance"][0]))
        equations[node] = linear_equation(slopes, table["coefficients"]["(Intercept)"][0], law)
    by_reach = sorted(equations, key=lambda node: -len(nx.descendants(graph, node)))
    return TrueSCM(equations, by_reach[:_TARGETS])
