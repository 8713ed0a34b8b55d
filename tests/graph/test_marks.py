"""Causal marks as yEd, Gephi, DoWhy, pgmpy, causal-learn and networkx write them."""

from itertools import combinations
from types import SimpleNamespace

import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyro_causalnf.graph import CausalGraph, UnidentifiedError, as_graph, read_graph

CAUSE = CausalGraph([("t", "y")])
REVERSED = CausalGraph([("y", "t")])
CONFOUNDED = CausalGraph(bidirected=[("t", "y")])
UNKNOWN = CausalGraph(undirected=[("t", "y")])
BOW = CausalGraph([("t", "y")], bidirected=[("t", "y")])


def gml(*edges, header="directed 1", nodes=""):
    listed = "".join(f"edge [ source 0 target 1 {edge} ]\n" for edge in edges)
    return f'graph [ {header} node [ id 1 label "y" ] node [ id 0 label "t" ] {nodes}\n{listed} ]'


def graphml(body, default="directed", keys=""):
    return (
        '<graphml xmlns="http://graphml.graphdrawing.org/xmlns" xmlns:y="http://www.yworks.com/xml/graphml">'
        f'<key id="d" for="all" yfiles.type="graphics"/>{keys}<graph edgedefault="{default}">{body}</graph></graphml>'
    )


def yed_node(key, label):
    shape = f"<y:ShapeNode><y:NodeLabel>{label}<y:LabelModel/></y:NodeLabel><y:Shape type='ellipse'/></y:ShapeNode>"
    return f'<node id="{key}"><data key="d">{shape}</data></node>'


def yed_edge(tail, head, source="n0", target="n1"):
    line = f'<y:PolyLineEdge><y:Arrows source="{tail}" target="{head}"/></y:PolyLineEdge>'
    return f'<edge source="{source}" target="{target}"><data key="d">{line}</data></edge>'


def every_carrier(graph):
    """Read a networkx graph as it is, and through each file format that keeps attributes."""

    def listed(attributes):
        return " ".join(f'{name}="{value}"' for name, value in attributes.items())

    nodes = "".join(f"{node} [{listed(found)}]\n" for node, found in graph.nodes(data=True))
    edges = "".join(f"{a} -> {b} [{listed(found)}]\n" for a, b, found in graph.edges(data=True))
    yield lambda: as_graph(graph)
    yield lambda: read_graph(f"digraph {{ {nodes} {edges} }}")
    yield lambda: read_graph("\n".join(nx.generate_gml(graph)))
    yield lambda: read_graph("\n".join(nx.generate_graphml(graph)))


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"weight": 2.5, "type": "dotted", "arrowhead": "tee"}, CAUSE),
        ({"dir": "back"}, REVERSED),
        ({"Dir": "Both"}, CONFOUNDED),
        ({"dir": "both", "arrowhead": "none", "arrowtail": "vee"}, REVERSED),
        ({"arrowhead": "none"}, UNKNOWN),
        ({"directed": False}, UNKNOWN),
        ({"directed": False, "bidirected": True}, CONFOUNDED),
        ({"bidirected": False}, CAUSE),
        ({"type": "bidirected"}, CONFOUNDED),
        ({"Type": "Undirected"}, UNKNOWN),
        ({"edge_type": "<->"}, CONFOUNDED),
        ({"style": "invis"}, CausalGraph(nodes=["t", "y"])),
        ({"arrowhead": "odot"}, "circle"),
        ({"arrowtail": "odot"}, "circle"),
        ({"edge_type": "o->"}, "circle"),
        ({"dir": "both", "arrowtail": "diamond"}, "'diamond'"),
        ({"dir": "back", "type": "bidirected"}, "disagree"),
        ({"confounded": True}, "'confounded'"),
        ({"bidirected": "maybe"}, "'maybe'"),
    ],
)
def test_an_edges_attributes_mean_the_same_everywhere(attributes, expected):
    for read in every_carrier(nx.DiGraph([("t", "y", attributes)])):
        if isinstance(expected, str):
            with pytest.raises(ValueError, match=f"edge from 't' to 'y'.*{expected}"):
                read()
        else:
            assert read() == expected


@pytest.mark.parametrize(
    ("attributes", "role"),
    [
        ({"observed": "no"}, "unobserved"),
        ({"Observed": False}, "unobserved"),
        ({"latent": 1.0}, "unobserved"),
        ({"hidden": True}, "unobserved"),
        ({"role": "Latent"}, "unobserved"),
        ({"observed": "yes", "latent": 0, "selected": ""}, None),
        ({"selected": True}, "selected"),
        ({"exposure": "yes"}, "treatments"),
    ],
)
def test_a_nodes_attributes_mean_the_same_everywhere(attributes, role):
    graph = nx.DiGraph([("u", "t"), ("u", "y")])
    graph.nodes["u"].update(attributes)
    for read in every_carrier(graph):
        assert read() == CausalGraph(graph.edges, **({role: ["u"]} if role else {}))


@pytest.mark.parametrize(
    ("tail", "head", "expected"),
    [
        ("none", "standard", CAUSE),
        ("none", "t_shape", CAUSE),
        ("white_delta", "none", REVERSED),
        ("standard", "delta", CONFOUNDED),
        ("none", "none", UNKNOWN),
        ("transparent_circle", "standard", "circle"),
        ("crows_foot_many", "standard", "crows_foot_many"),
    ],
)
def test_yeds_arrows_are_read_as_drawn(tail, head, expected):
    arrows = " ".join(f'{end}Arrow "{shape}"' for end, shape in [("source", tail), ("target", head)] if shape != "none")
    text = gml(f'graphics [ fill "#000000" {arrows} ]', header="hierarchic 1 directed 1")
    for read in [
        lambda: read_graph(text),
        lambda: as_graph(nx.parse_gml(text)),
        lambda: read_graph(graphml(yed_node("n0", "t") + yed_node("n1", "y") + yed_edge(tail, head))),
    ]:
        if isinstance(expected, str):
            with pytest.raises(ValueError, match=expected):
                read()
        else:
            assert read() == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (gml("graphics [ width 2 ]"), CAUSE),
        ('Creator "yFiles"\n' + gml("graphics [ width 2 ]"), UNKNOWN),
        (gml('graphics [ arrow "first" ]'), REVERSED),
        (gml('graphics [ arrow "both" ]'), CONFOUNDED),
        (gml('graphics [ targetArrow "standard" ]', header=""), CAUSE),
        (gml("", 'graphics [ sourceArrow "standard" targetArrow "standard" ]'), BOW),
        (gml("directed 1", header="directed 0"), CAUSE),
        (gml("id 7 value 1.0 directed 0", header='Creator "Gephi" directed 1'), UNKNOWN),
        (gml("", nodes='node [ id 2 label "t" isGroup 1 ]'), CAUSE),
        (
            'graph [ directed 1 node [ id n0 LabelGraphics [ text "t" ] ] node [ id y ] edge [ source n0 target y ] ]',
            CAUSE,
        ),
        (graphml('<node id="t"/><node id="y"/><edge source="t" target="y" directed="false"/>'), UNKNOWN),
        (graphml('<node id="t"/><node id="y"/><edge source="y" target="t" directed="true"/>', "undirected"), REVERSED),
        (
            graphml(
                '<node id="t"/><node id="y"/><edge source="t" target="y"/>',
                keys='<key id="k" for="edge" attr.name="dir"><default>both</default></key>',
            ),
            CONFOUNDED,
        ),
        (
            graphml(
                f'<node id="box" yfiles.foldertype="folder"><graph>{yed_node("n0", "t")}</graph></node>'
                + yed_node("n1", "y")
                + yed_edge("none", "standard")
                + yed_edge("standard", "standard")
            ),
            BOW,
        ),
    ],
    ids=lambda value: "",
)
def test_what_editors_write(text, expected):
    assert read_graph(text) == expected


def test_what_cannot_be_told_is_refused():
    marked = nx.DiGraph([("u", "y")])
    marked.nodes["u"]["observed"] = "partly"
    live = '<data key="d"><s:PolylineEdgeStyle xmlns:s="http://www.yworks.com/xml/yfiles-for-html/2.0/xaml"/></data>'
    drawn = graphml(yed_node("n0", "t") + yed_node("n1", "y") + yed_edge("standard", "standard"))
    for attempt, message in [
        (lambda: as_graph(nx.parse_graphml(drawn)), "networkx dropped the arrowheads"),
        (lambda: as_graph(marked), "'u' has observed='partly'"),
        (lambda: as_graph(nx.Graph([("t", "y", {"dir": "forward"})])), "forgets which end"),
        (lambda: as_graph(nx.Graph([("t", "y", {"marks": {"t": "-", "y": ">"}})])), "MAG"),
        (lambda: read_graph(gml("", nodes="node [ id 2 isGroup 1 ] edge [ source 2 target 1 ]")), "group"),
        (lambda: read_graph(gml('directed 0 graphics [ targetArrow "standard" ]')), "disagree"),
        (lambda: read_graph(graphml(f'<edge source="t" target="y">{live}</edge>')), "yFiles"),
        (lambda: read_graph("Graph Nodes:\nt;y\n\nGraph Edges:\n1. t o-> y"), "line 5 has a PAG's circle"),
    ]:
        with pytest.raises(ValueError, match=message):
            attempt()


def test_pgmpys_roles_and_kinds_of_edge():
    admg = nx.MultiDiGraph([("t", "y", {"type": "directed"})])
    admg.add_edges_from([("t", "y"), ("y", "t")], type="bidirected")
    assert as_graph(admg) == BOW
    pdag = nx.DiGraph([("t", "y"), ("y", "t")])
    pdag.undirected_edges = {("y", "t")}
    assert as_graph(pdag) == UNKNOWN
    dag = nx.DiGraph([("u", "t"), ("v", "t")])
    dag.nodes["u"]["roles"], dag.nodes["t"]["roles"], dag.latents = {"latents"}, {"exposures"}, {"v"}
    assert as_graph(dag) == CausalGraph(dag.edges, unobserved=["u", "v"], treatments=["t"])


def test_defaults_and_quotes_that_networkx_keeps_from_a_file():
    assert as_graph(nx.DiGraph([("t", "y")], edge={"dir": '"both"'})) == CONFOUNDED
    graph = nx.DiGraph([("u", "t", {"latent": True})], node_default={"latent": True})
    graph.nodes["t"]["latent"] = False
    assert as_graph(graph) == CausalGraph([("u", "t")], unobserved=["u"])


@pytest.mark.parametrize(
    ("at_t", "at_y", "expected"),
    [(-1, 1, CAUSE), (1, -1, REVERSED), (1, 1, CONFOUNDED), (-1, -1, UNKNOWN), (4, 5, BOW)],
)
def test_causal_learns_endpoints(at_t, at_y, expected):
    matrix = np.array([[0, at_t], [at_y, 0]])
    assert CausalGraph.from_adjacency(matrix, ["t", "y"], rows="endpoints") == expected
    learnt = SimpleNamespace(
        graph=matrix, get_node_names=lambda: ["t", "y"], get_nodes=list, get_graph_edges=list, is_pag=lambda: False
    )
    assert as_graph(learnt) == as_graph(SimpleNamespace(G=learnt)) == expected
    learnt.is_pag = lambda: True
    with pytest.raises(ValueError, match="PAG"):
        as_graph(learnt)


def test_a_signed_matrix_is_not_taken_for_weights_nor_weights_for_one():
    for matrix, rows, message in [
        ([[0, -1], [1, 0]], "causes", "causal-learn"),
        ([[0, 2], [1, 0]], "effects", "causal-learn"),
        ([[0, 2], [1, 0]], "endpoints", "circle"),
        ([[0, 1], [0, 0]], "endpoints", "not causal-learn's"),
    ]:
        with pytest.raises(ValueError, match=message):
            CausalGraph.from_adjacency(matrix, rows=rows, cycles="unknown")
    assert CausalGraph.from_adjacency([[0, -1], [0, 0]], ["t", "y"], rows="causes") == CAUSE
    assert CausalGraph.from_adjacency([[0, 1], [1, 0]], rows="causes", cycles="unknown").blocks == ((0, 1),)


def test_confounding_survives_a_trip_through_networkx():
    with pytest.raises(UnidentifiedError):
        as_graph(BOW.to_networkx()).check_intervention(["t"], ["y"])


NAMES = list("fbdace")
ENDS = {"-->": ("none", "standard"), "<->": ("standard", "standard"), "---": ("none", "none")}


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.sampled_from(list(combinations(NAMES, 2))), st.sampled_from(list(ENDS))), max_size=9),
    st.sets(st.sampled_from(NAMES[:4])),
    st.randoms(use_true_random=False),
)
def test_neither_the_format_nor_the_order_of_nodes_edges_or_ends_matters(edges, latent, random):
    edge_lists = [[pair for pair, kind in edges if kind == wanted] for wanted in ENDS]
    truth = CausalGraph(
        edge_lists[0], bidirected=edge_lists[1], undirected=edge_lists[2], nodes=NAMES, unobserved=latent
    )
    nodes = random.sample(NAMES, len(NAMES))
    drawn = [
        (b, a, *ENDS[kind][::-1]) if random.random() < 0.5 else (a, b, *ENDS[kind])
        for (a, b), kind in random.sample(edges, len(edges))
    ]
    graph = nx.MultiDiGraph()
    graph.add_nodes_from((node, {"latent": node in latent}) for node in nodes)
    graph.add_edges_from((a, b, {"dir": "both", "arrowtail": tail, "arrowhead": head}) for a, b, tail, head in drawn)
    arrows = [
        (a, ("-" if tail == "none" else "<") + "-" + ("-" if head == "none" else ">"), b) for a, b, tail, head in drawn
    ]
    tetrad = ["Graph Nodes:", ";".join(f"({node})" if node in latent else node for node in nodes), "Graph Edges:"]
    tetrad += [f"1. {a} {arrow} {b}" for a, arrow, b in arrows]
    dagitty = [f"{node} [latent={node in latent}]" for node in nodes]
    dagitty += [f"{a} {arrow.replace('--', '-', 1)} {b}" for a, arrow, b in arrows]
    random.shuffle(dagitty)
    texts = ["\n".join(tetrad), "dag { " + "; ".join(dagitty) + " }"]
    for same in [*(read() for read in every_carrier(graph)), *map(read_graph, texts)]:
        assert same == truth and (same.edges, same.blocks) == (truth.edges, truth.blocks)
