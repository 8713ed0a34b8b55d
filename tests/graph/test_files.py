import networkx as nx
import pytest

from pyro_causalnf.graph import MAX_FILE_BYTES, read_graph

DAGITTY = """dag {
bb="0,0,1,1"
"âge du père" [exposure,pos="-1.2,0.5"]
alone
"âge du père" -> b.1 -> "say \\"hi\\"" [pos="1,1"]
}"""
DOT = """/* a study */ strict DiGraph "the study" {
  rankdir=LR; graph [splines=true] node [shape=box, width=-.5];
  alone [label=<<b>a -&gt; b</b>>]  // b.1 -> alone
  # alone -> b.1
  subgraph cluster_0 { "âge du père":e -> b.1:p:n -> "say \\"hi\\"" [label="x -> y; }"][weight=2] }
}"""
GML = """Creator "someone {1}"
# a study
graph [ directed 1
  node [ id 0 label "&#226;ge du père" ] node [ id 1 name "b.1" ] node [ id 2 label "say &quot;hi&quot;" ]
  node [ id "alone" ]
  edge [ source 0 target 1 ] edge [ source 1 target 2 ]
]"""


GRAPHML = """<?xml version="1.0" encoding="UTF-8"?>
<!-- a study -->
<graphml xmlns="http://graphml.graphdrawing.org/xmlns">
  <key id="d0" for="node" attr.name="label"/> <key id="d1" for="node" attr.name="name"/>
  <graph edgedefault="directed">
    <edge source="n0" target="n1"/> <edge source="n1" target="n2"/> <node id="alone"/>
    <node id="n0"><data key="d0">âge du père</data></node> <node id="n1"><data key="d1">b.1</data></node>
    <node id="n2"><data key="d0">say &quot;hi&quot;</data></node>
  </graph>
</graphml>"""
TETRAD = """Graph Nodes:
âge du père;alone;b.1;say "hi"

Graph Edges:
1. âge du père --> b.1 dd nl
2. b.1 --> say "hi" [b.1 --> say "hi"]:0.9000;[no edge]:0.1000;

Graph Attributes:
Score: -12.5
"""


@pytest.mark.parametrize(
    "text", [DAGITTY, DOT, GML, GRAPHML, TETRAD], ids=["dagitty", "DOT", "GML", "GraphML", "Tetrad"]
)
def test_formats_agree_as_text_and_as_windows_files(text, tmp_path):
    path = tmp_path / "study [1].txt"
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    for source in (text, path, str(path)):
        graph = read_graph(source)
        assert set(graph.nodes) == {"âge du père", "b.1", 'say "hi"', "alone"}
        assert graph.edges == (("âge du père", "b.1"), ("b.1", 'say "hi"'))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a->b<-c", {"edges": ["ab", "cb"]}),
        ("pdag { a -- b <-> c }", {"undirected": ["ab"], "bidirected": ["bc"]}),
        ("dag { {a b} -> {c, d} }", {"edges": ["ac", "ad", "bc", "bd"]}),
        ("digraph { a, b -> c }", {"edges": ["ac", "bc"]}),
        ("digraph { a -> {b -> c} }", {"edges": ["ab", "ac", "bc"]}),
        ("graph { a -- b; b -- c [dir=forward] }", {"undirected": ["ab"], "edges": ["bc"]}),
        ("digraph { a -> b [dir=back]; c -> d [dir=none] }", {"edges": ["ba"], "undirected": ["cd"]}),
        ('digraph { { edge [dir="both"]; a -> b } b -> c }', {"bidirected": ["ab"], "edges": ["bc"]}),
        ("digraph { a -> b [dir=both, arrowtail=none, arrowhead=normal] }", {"edges": ["ab"]}),
        ("digraph { a -> b [style=invis] }", {}),
        ('digraph { edge [dir=both]; a -> b [dir=""] }', {"edges": ["ab"]}),
        ('digraph { "" + "a" -> <b> [dir="bo" + "th"] }', {"bidirected": ["ab"]}),
        ("dag { a <- b -> c <-> d }", {"edges": ["ba", "bc"], "bidirected": ["cd"]}),
        ("digraph { subgraph s { a } subgraph s { b } -> c }", {"edges": ["ac", "bc"]}),
        (
            "digraph { subgraph s { edge [dir=both] } subgraph s { a -> b } b -> c }",
            {"bidirected": ["ab"], "edges": ["bc"]},
        ),
        ("digraph { subgraph p { subgraph s { a } } subgraph s { b } -> c }", {"edges": ["bc"]}),
        (
            'digraph { edge [dir=none] "a" -> "b"; edge [dir=forward] "b" -> "c"; }',
            {"undirected": ["ab"], "edges": ["bc"]},
        ),
        (
            "digraph { 0 [label=b]; 1 [label=a]; 0 -> 1 [dir=both, arrowtail=none, arrowhead=normal] }",
            {"edges": ["ba"]},
        ),
        ("digraph { 0 [label=b]; 0 -> 1 }", {"edges": ["01"]}),
        ('dag { o->a; b -> o\n o -> c d <-o; e "o"-> f }', {"edges": ["bo", "oa", "oc", "od", "of"]}),
        ("dag { a [u]; b [s]; c [latents]; d [u=2] }", {"unobserved": ["a", "c"], "selected": ["b"]}),
        (
            "Graph Nodes:\na,b,(c)\nGraph Edges:\n1. a --- b\n2. a <-> b\n3. a <-- c",
            {"edges": ["ca"], "undirected": ["ab"], "bidirected": ["ab"], "unobserved": ["c"]},
        ),
        ("dag { a [latent]; b [selected]; c [latent=false] }", {"unobserved": ["a"], "selected": ["b"]}),
        ('digraph { a; node [observed="no"]; a -> b }', {"edges": ["ab"], "unobserved": ["b"]}),
        (
            'graph [ node [ id "a" observed "no" ] node [ id "b" ] edge [ source "a" target "b" ] ]',
            {"undirected": ["ab"], "unobserved": ["a"]},
        ),
    ],
)
def test_marks_mean_something(text, expected):
    declared = read_graph(text).declared
    parts = ["edges", "undirected", "bidirected", "unobserved", "selected"]
    assert {
        part: ["".join(x) for x in getattr(declared, part)] for part in parts if getattr(declared, part)
    } == expected


def test_names_that_start_like_keywords_are_nodes():
    assert read_graph("digraph { graphs -> subgraph_size -> dag -> strictness -> nodes }").edges[1:3] == (
        ("subgraph_size", "dag"),
        ("dag", "strictness"),
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("digraph {\n a -> b\n b -> ;\n}", "line 3"),
        ("dag {\r\n a -> b\r\n wt-82 -> b\r\n}", "line 3.*double quotes"),
        ("dag {\n a \u2192 b\n}", "line 2"),
        ("dag {\n \u201ca b\u201d -> c\n}", "line 2"),
        ('dag {\n a -> b\n "c -> d\n}', "line 3"),
        ("dag {\n a -> b\n", "line 2.*ends early"),
        ("dag {\n a -> b, c -> d }", "line 2"),
        ("digraph {\n a -> b [dir=up] }", "line 2 has the unknown dir='up'"),
        ("digraph { a -> b [dir=both, arrowtail=odot] }", "circle"),
        ("digraph { a -> b }\ndigraph { b -> c }", "line 2"),
        ("mag { a -> b }", "mag"),
        ("graph [\n node [ id 0 ]\n node [ id ? ]\n]", "line 3"),
        ("graph [ node 3 ]", "node"),
        ('graph [ node [ id 0 label "a" ] node [ id 1 label "a" ] ]', "named 'a'"),
        ("dag { age:sex -> y }", "colon, near 'age'"),
        ("a b c\n", "not dagitty, DOT or GML"),
        ("diagraph { a -> b }", "'diagraph'. Did you mean 'digraph'"),
        ("admg study {\n a -> b }", "kind of graph 'admg'"),
        ("graph [ node [ id 0 ] edge [ source 0 target 1 ] ]", "ends at '1'"),
        ("graph [ node [ id 0 ] node [ id 0 ] ]", "id 0"),
        ("graph [ node [ id 0 ] ] graph [ ]", "several graphs"),
        ("<graphml>\n<graph></graphml>", "line 2"),
        ("<graphml><graph><hyperedge/></graph></graphml>", "hyperedges"),
        ("Graph Nodes:\na;b\n\nGraph Edges:\n1. a => b", "line 5"),
        ("Graph Nodes:\na;b\n\nGraph Edges:\n1. a --> c", "line 5: Unknown node 'c'"),
        ("", "empty"),
        ("dag { a -> b -> a }", "a -> b -> a"),
        pytest.param("dag " + "{" * 3000 + "a" + "}" * 3000, "limit", id="deep"),
        pytest.param("dag {" + " " * MAX_FILE_BYTES + "}", "limit", id="long"),
    ],
)
def test_errors_name_the_line_or_the_cause(text, message):
    with pytest.raises(ValueError, match=message):
        read_graph(text)


@pytest.mark.parametrize(
    "edge", ["o->", "  o-> ", "o-o", "o--", "o-->", "<-o", "--o", "<--o", "∘->", "@->", "<-@", "@-@", "@--", "--@"]
)
@pytest.mark.parametrize("text", ["a {} b", 'dag {{\n c -> "a" {} b\n}}', "digraph {{ a {} {{b c}} }}"])
def test_circle_marks_in_text_are_refused(text, edge):
    with pytest.raises(ValueError, match="circle mark"):
        read_graph(text.format(edge))


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("graph TD\n a --> b", "Mermaid"),
        ("```mermaid\nflowchart LR\n a[Age] --> b\n```", "Mermaid"),
        ("graph LR; a --- b", "Mermaid"),
        ("[A][C][B|A:C]", "bnlearn"),
        ("E E @-2.2,1.6\nD O @1.4,1.6\nZ 1 @-0.3,-0.1\n\nE D\nZ E D\n", "dagitty's older"),
        ("E E\nD O\n\nE D", "dagitty's older"),
        ('<?xml version="1.0"?>\n<gexf version="1.3"></gexf>', "GEXF"),
        ('*Vertices 2\n1 "a"\n2 "b"\n*Arcs\n1 2', "Pajek"),
        ("network unknown {\n}\nvariable a {\n type discrete [ 2 ] { yes, no };\n}", "BIF"),
        ('{"nodes": [], "links": []}', "JSON"),
        ('[["a", "b"]]', "JSON"),
        ("from,to\na,b\n", "CSV"),
    ],
)
def test_other_formats_are_named(text, name):
    with pytest.raises(ValueError, match=f"looks like (a )?{name}"):
        read_graph(text)


def test_dagittys_graph_options_are_not_a_node():
    assert read_graph('dag { graph [bb="0,0,1,1"] edge [pos="0,1"] edge -> y }').nodes == ("edge", "y")


def test_files_that_are_missing_or_in_another_encoding(tmp_path):
    path = tmp_path / "study.dot"
    with pytest.raises(FileNotFoundError):
        read_graph(str(path))
    path.write_bytes("dag {\nâge -> y }".encode("cp1252"))
    with pytest.raises(ValueError, match=r"study.dot: Line 2.*encoding="):
        read_graph(path)
    assert read_graph(path, encoding="cp1252").nodes == ("âge", "y")


@pytest.mark.parametrize(
    ("name", "nodes", "edges"),
    [
        ("Didelez_2010.txt", 7, 11),
        ("M-bias.txt", 3, 1),
        ("Shrier_2008.txt", 13, 19),
        ("mediator.txt", 4, 5),
        ("dafni.dot", 5, 3),
        ("lr91.dot", 12, 23),
        ("sachs.dot", 11, 17),
    ],
)
def test_published_files(shared_data, name, nodes, edges):
    graph = read_graph(shared_data / "graphs" / name)
    assert (len(graph.nodes), len(graph.declared.edges)) == (nodes, edges)


def test_published_gml_agrees_with_networkx(shared_data):
    path = shared_data / "graphs" / "dowhy_falsify_sachs.gml"
    assert set(read_graph(path).edges) == set(nx.read_gml(path).edges)
