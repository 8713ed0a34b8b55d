"""Causal graphs, fully or partly known."""

from pyro_causalnf.graph.causal_graph import CausalGraph
from pyro_causalnf.graph.conversion import GraphLike, as_graph
from pyro_causalnf.graph.declaration import MAX_EDGES, MAX_NODES, Node
from pyro_causalnf.graph.estimand import Estimand
from pyro_causalnf.graph.files import MAX_FILE_BYTES, read_graph
from pyro_causalnf.graph.identification import UnidentifiedError

__all__ = [
    "MAX_EDGES",
    "MAX_FILE_BYTES",
    "MAX_NODES",
    "CausalGraph",
    "Estimand",
    "GraphLike",
    "Node",
    "UnidentifiedError",
    "as_graph",
    "read_graph",
]
