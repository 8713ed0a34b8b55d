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


@pytest.mark.parametrize("text", [DAGITTY, DOT, GML], ids=["dagitty", "DOT", "GML"])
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
        ("digraph {\n a -> b [dir=up] }", "'up' on line 2"),
        ("digraph { a -> b [dir=both, arrowtail=odot] }", "circle"),
        ("digraph { a -> b }\ndigraph { b -> c }", "line 2"),
        ("mag { a -> b }", "mag"),
        ("graph [\n node [ id 0 ]\n node [ id ? ]\n]", "line 3"),
        ("graph [ node 3 ]", "node"),
        ('graph [ node [ id 0 label "a" ] node [ id 1 label "a" ] ]', "named 'a'"),
        ("a,b\n1,2\n", "not dagitty, DOT or GML"),
        ("", "empty"),
        ("dag { a -> b -> a }", "a -> b -> a"),
        pytest.param("dag " + "{" * 3000 + "a" + "}" * 3000, "limit", id="deep"),
        pytest.param("dag {" + " " * MAX_FILE_BYTES + "}", "limit", id="long"),
    ],
)
def test_errors_name_the_line_or_the_cause(text, message):
    with pytest.raises(ValueError, match=message):
        read_graph(text)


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
