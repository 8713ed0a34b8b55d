import json
import pickle

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyro_causalnf.graph import MAX_NODES, CausalGraph, as_graph

pairs = st.lists(st.tuples(st.integers(0, 11), st.integers(0, 11)).filter(lambda edge: edge[0] < edge[1]), max_size=20)


@given(pairs.filter(bool))
def test_a_dag_agrees_with_networkx(edges):
    graph, peer = as_graph(edges), nx.DiGraph(edges)
    assert set(graph.edges) == set(edges) and not graph.blocks
    assert all(graph.nodes.index(a) < graph.nodes.index(b) for a, b in edges)
    assert list(map(set, graph.generations)) == list(map(set, nx.topological_generations(peer)))
    for node in peer:
        assert set(graph.descendants([node])) == nx.descendants(peer, node)
        assert set(graph.ancestors(node)) == nx.ancestors(peer, node)
        assert (set(graph.parents(node)), set(graph.children(node))) == (set(peer.pred[node]), set(peer[node]))


@given(pairs, pairs, pairs, st.randoms(use_true_random=False))
def test_the_graph_is_the_same_however_it_is_listed_stored_or_labelled(edges, undirected, bidirected, random):
    marks = {"nodes": range(12), "unobserved": [3], "treatments": [5]}
    graph = CausalGraph(edges, undirected=undirected[:2], bidirected=bidirected[:4], **marks)
    shuffled = CausalGraph(
        random.sample(edges, len(edges)),
        undirected=[pair[::-1] for pair in undirected[:2]],
        bidirected=bidirected[:4][::-1],
        **marks,
    )
    for same in [
        shuffled,
        CausalGraph.from_dict(json.loads(json.dumps(graph.to_dict()))),
        pickle.loads(pickle.dumps(graph)),
        graph.relabel(lambda node: f"x{-node % 12}").relabel(lambda name: -int(name[1:]) % 12),
    ]:
        assert same == graph and same.edges == graph.edges and same.blocks == graph.blocks


def test_isolated_nodes_are_kept_and_numbers_in_names_sort_as_numbers():
    peer = nx.DiGraph([("x10", "x11")])
    peer.add_node("x2")
    assert as_graph(peer).nodes == ("x2", "x10", "x11")


def test_a_long_chain_needs_no_recursion():
    graph = CausalGraph([(i, i + 1) for i in range(3000)], unobserved=range(1, 2000))
    assert graph.parents(2000) == (0,) and len(graph.descendants(0)) == 1001


def test_a_cycle_is_printed_unless_it_is_declared():
    edges = [("x", "a"), ("a", "b"), ("b", "c"), ("c", "a"), ("c", "y")]
    with pytest.raises(ValueError, match="a -> b -> c -> a"):
        as_graph(edges)
    graph = as_graph(edges, cycles="unknown")
    assert graph.blocks == (("a", "b", "c"),) and graph.relabel(str) == graph
    assert graph.parents("c") == ("x", "a", "b") and graph.parents("y") == ("a", "b", "c")


def test_condensing_absorbs_the_cycles_that_it_creates():
    graph = CausalGraph([("a", "m"), ("m", "b")], blocks=[["a", "b"]])
    assert graph.blocks == (("a", "b", "m"),)


def test_orderings_and_tiers():
    assert CausalGraph.from_ordering(["c", "a", "b"]).edges == (("c", "a"), ("c", "b"), ("a", "b"))
    tiers = CausalGraph.from_tiers([["z"], ["b", "a"], ["y"]])
    assert tiers.nodes == ("z", "a", "b", "y") and tiers.blocks == (("a", "b"),) and len(tiers.edges) == 6


@pytest.mark.parametrize("wrap", [list, np.array, torch.tensor])
def test_an_adjacency_matrix_needs_its_orientation(wrap):
    matrix = wrap([[0, 1], [0, 0]])
    assert CausalGraph.from_adjacency(matrix, ["a", "b"], rows="causes").edges == (("a", "b"),)
    assert CausalGraph.from_adjacency(matrix, rows="effects").edges == ((1, 0),)
    for attempt in (as_graph, CausalGraph.from_adjacency):
        with pytest.raises((TypeError, ValueError), match="orientation"):
            attempt(matrix)


def test_an_adjacency_table_brings_its_labels():
    table = pd.DataFrame([[False, True], [False, False]], index=["b", "a"], columns=["b", "a"])
    assert CausalGraph.from_adjacency(table, rows="causes").edges == (("b", "a"),)
    with pytest.raises(ValueError, match="same order"):
        CausalGraph.from_adjacency(table.sort_index(), rows="causes")


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: as_graph([]), ValueError, "no observed nodes"),
        (lambda: as_graph(["ab", "cd"]), TypeError, "'ab'"),
        (lambda: as_graph({"a": ["b"]}), TypeError, "dict"),
        (lambda: as_graph([("a", "a")]), ValueError, "a -> a"),
        (lambda: as_graph([("age", "y")]).check_intervention(["agee"]), KeyError, "Did you mean 'age'"),
        (lambda: CausalGraph([("u", "y")], unobserved=["u"]).check_intervention(["u"]), KeyError, "unobserved"),
        (lambda: CausalGraph([("u", "y")], unobserved=["v"]), KeyError, "'v'"),
        (lambda: CausalGraph([("age", "y")], unobserved="age"), TypeError, r"\['age'\]"),
        (lambda: CausalGraph.from_ordering(["a", "b", "a"]), ValueError, "'a' appears twice"),
        (lambda: as_graph([(1, "1")]).relabel(str), ValueError, "'1' appears twice"),
        (lambda: CausalGraph(nodes=range(MAX_NODES + 1)), ValueError, "limit"),
        (lambda: CausalGraph.from_ordering(range(5000)), ValueError, "limit"),
        (lambda: CausalGraph(blocks=[range(5000)]), ValueError, "limit"),
    ],
)
def test_mistakes_are_named(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()


def test_the_edges_of_a_networkx_graph_are_an_edge_list():
    assert as_graph(nx.DiGraph([("b", "a")]).edges).edges == (("b", "a"),)
