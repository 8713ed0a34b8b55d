"""DOT, and dagitty's dialect of it, which adds `<-`, `<->` and attributes without values."""

from collections import ChainMap, defaultdict
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from typing import Any

from lark import Lark

from pyro_causalnf.errors import unknown
from pyro_causalnf.graph.drawing import NOT_DIRECT, Drawing

__all__ = ["parse_dot"]

_GRAMMAR = r"""
start: ("strict"i? KIND name? group ";"?) | headless
headless: _statement+
group: ("subgraph"i name?)? "{" _statement* "}"
_statement: chain | setting | ";"
setting: name "=" name
chain: _end (ARROW _end)* attributes
_end: nodes | group
nodes: node ("," node)*
node: name (":" name)*
attributes: ("[" (attribute ("," | ";")?)* "]")*
attribute: name ("=" name)?
name: WORD | HTML | QUOTED ("+" QUOTED)*

KIND.2: /(digraph|graph|dag|pdag|mag|pag)\b/i
// Circle marks are arrows too, so that `a o-> b` is not read as an edge from a node `o`.
ARROW.2: /(?<=[\w"}])[ \t]+[o∘○◦]-+[>o∘○◦]?|[<-]-+[o∘○◦](?=[ \t]+[\w"{])|@-[->@]|[<-]-@|<->|->|<-|--/
// Typeset quotes, dashes and arrows are left out of words, so that they are errors rather than nodes.
WORD: /(?:[\w.]|[^\x00-\x7f\s\u2010-\u206f\u2190-\u21ff\u2212\u27f0-\u27ff\ufeff])+|(?<![\w.])-[\d.]+/
QUOTED: /"(?:[^"\\]|\\[\s\S])*"/
HTML: /<(?!-)(?:[^<>]|<[^<>]*>)*>/
%ignore /\s+|\/\/.*|#.*|\/\*[\s\S]*?\*\//
"""

MAX_NESTING = 50
_DAGITTY_SHORT_FORMS = {"l": "latent", "u": "latent", "s": "selected", "e": "exposure", "source": "exposure"}

_Branch = Any  # a lark Tree or Token; the grammar says which


def parse_dot(text: str) -> Drawing:
    """Read DOT or dagitty text."""
    start: _Branch = _parser().parse(text)
    *header, body = start.children
    kind = header[0].lower() if header else "dag"
    if kind in ("mag", "pag"):
        raise ValueError(NOT_DIRECT.format(kind))
    # Without a header, `diagraph { ... }` would be a node followed by a group.
    statements = body.children
    if not header and statements and _is_lone(statements[0], "nodes") and any(_is_lone(s, "group") for s in statements):
        raise ValueError(
            unknown("kind of graph", _text(next(statements[0].find_data("name"))), ["dag", "digraph", "graph"])
        )
    drawing = Drawing()
    _Group(drawing, is_dagitty=kind.endswith("dag")).read(body, depth=0)
    if not header and not drawing.edges:
        raise ValueError("This is not dagitty, DOT or GML. A graph looks like `dag { age -> income }`.")
    # causal-learn numbers its nodes, and puts their names in labels.
    labels = {node.get("label") for node in drawing.nodes.values()} - {None, "", r"\N"}
    if all(map(str.isdigit, drawing.nodes)) and len(labels) == len(drawing.nodes):
        drawing.name_by_labels()
    return drawing


@cache
def _parser() -> Lark:
    return Lark(_GRAMMAR, parser="lalr")


@dataclass
class _Group:
    """A graph or subgraph: its nodes, and the defaults that `node [...]` and `edge [...]` have set in it."""

    drawing: Drawing
    is_dagitty: bool
    defaults: dict[str, ChainMap[str, str]] = field(default_factory=lambda: defaultdict(ChainMap))
    nodes: dict[str, None] = field(default_factory=dict)
    subgraphs: dict[str, "_Group"] = field(default_factory=dict)

    def read(self, body: _Branch, depth: int) -> None:
        if depth > MAX_NESTING:
            raise ValueError(f"The graph nests braces over {MAX_NESTING} deep, which is the limit. Flatten it.")
        for chain in (part for part in body.children if part.data == "chain"):
            *parts, listed = chain.children
            attributes = dict(map(_attribute, listed.children))
            word = parts[0].children[0].children[0].children[0].lower() if _is_lone(chain, "nodes") else ""
            if word == "graph" or (word in ("node", "edge") and not self.is_dagitty):
                self.defaults[word].update(attributes)
                continue
            ends = [self._read_end(end, depth) for end in parts[::2]]
            self.nodes.update(dict.fromkeys(node for end in ends for node in end))
            if len(ends) == 1:
                for node in ends[0]:
                    self.drawing.nodes[node].update(attributes)
            elif self.is_dagitty and any(end.data == "nodes" and len(end.children) > 1 for end in parts[::2]):
                raise ValueError(f"A comma on line {parts[1].line} is ambiguous. Use `;` between edges, or `{{a b}}`.")
            attributes = {**self.defaults["edge"], **attributes}
            for sources, arrow, targets in zip(ends, parts[1::2], ends[1:], strict=False):
                for source, target in product(sources, targets):
                    self.drawing.connect(source, target, arrow.strip(), attributes, arrow.line)

    def _read_end(self, end: _Branch, depth: int) -> list[str]:
        if end.data == "nodes":
            names = [_text(node.children[0]) for node in end.children]  # the rest of a node is its port
            if self.is_dagitty and any(len(node.children) > 1 for node in end.children):
                raise ValueError(f'A name with a colon, near {names[0]!r}, needs "double quotes".')
            for name in names:
                self.drawing.nodes.setdefault(name, dict(self.defaults["node"]))
            return names
        inherited = {kind: self.defaults[kind].new_child() for kind in ("node", "edge", "graph")}
        group = _Group(self.drawing, self.is_dagitty, inherited)
        if end.children and end.children[0].data == "name":  # a subgraph that is opened again keeps what it had
            group = self.subgraphs.setdefault(_text(end.children[0]), group)
        group.read(end, depth + 1)
        return list(group.nodes)


def _attribute(attribute: _Branch) -> tuple[str, str]:
    name, value, *_ = *map(_text, attribute.children), "true"
    return _DAGITTY_SHORT_FORMS.get(name.lower(), name.lower()) if value in ("true", "1") else name.lower(), value


def _is_lone(statement: _Branch, kind: str) -> bool:
    return len(statement.children) == 2 and statement.children[0].data == kind


def _text(name: _Branch) -> str:
    pieces = (token if token.type == "WORD" else token[1:-1] for token in name.children)
    return "".join(piece.replace('\\"', '"').replace("\\\n", "") for piece in pieces)
