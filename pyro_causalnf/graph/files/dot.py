"""DOT, and dagitty's dialect of it, which adds `<-`, `<->` and attributes without values."""

from functools import cache
from itertools import product
from typing import Any

from lark import Lark, Token, UnexpectedCharacters, UnexpectedToken

from pyro_causalnf.graph.files.drawing import Drawing

__all__ = ["parse_dot"]

_GRAMMAR = r"""
start: ("strict"i? KIND _name? group ";"?) | headless
headless: _statement+
group: ("subgraph"i _name?)? "{" _statement* "}"
_statement: chain | setting | ";"
setting: _name "=" (_name | HTML)
chain: _end (ARROW _end)* attributes
_end: nodes | group
nodes: node ("," node)*
node: _name (":" _name)*
attributes: ("[" (attribute ("," | ";")?)* "]")*
attribute: _name ("=" (_name | HTML))?
_name: WORD | QUOTED

KIND.2: /(digraph|graph|dag|pdag|mag|pag)\b/i
ARROW: "<->" | "->" | "<-" | "--"
// Typeset quotes, dashes and arrows are left out of words, so that they are errors rather than nodes.
WORD: /(?:[\w.]|[^\x00-\x7f\s\u2010-\u206f\u2190-\u21ff\u2212\u27f0-\u27ff\ufeff])+|(?<![\w.])-[\d.]+/
QUOTED: /"(?:[^"\\]|\\[\s\S])*"/
HTML: /<(?:[^<>]|<[^<>]*>)*>/
%ignore /\s+|\/\/.*|#.*|\/\*[\s\S]*?\*\//
"""

MAX_NESTING = 50
_DIRECTIONS = {"->": "forward", "<-": "back", "<->": "both", "--": "none"}

_Attributes = dict[str, str]
_Branch = Any  # a lark Tree or Token; the grammar says which


def parse_dot(text: str) -> Drawing:
    """Read DOT or dagitty text."""
    try:
        start: _Branch = _parser().parse(text)
    except (UnexpectedCharacters, UnexpectedToken) as error:
        raise ValueError(_explain(error, text)) from None
    *header, body = start.children
    kind = _text(header[0]).lower() if header else "dag"
    if kind in ("mag", "pag"):
        raise ValueError(f"The arrows of a {kind} do not mean direct causes. State a dag, with <-> for hidden causes.")
    reader = _Reader(is_dagitty=kind.endswith("dag"))
    reader.read_group(body, {"node": {}, "edge": {}, "graph": {}}, depth=0)
    if not header and not reader.drawing.lines:
        raise ValueError("This is not dagitty, DOT or GML. A graph looks like `dag { age -> income }`.")
    return reader.drawing


@cache
def _parser() -> Lark:
    return Lark(_GRAMMAR, parser="lalr")


class _Reader:
    """Walks the statements, keeping track of the defaults that `node [...]` and `edge [...]` set."""

    def __init__(self, is_dagitty: bool) -> None:
        self.is_dagitty = is_dagitty
        self.drawing = Drawing()

    def read_group(self, group: _Branch, defaults: dict[str, _Attributes], depth: int) -> list[str]:
        """Read the statements between braces, and return the nodes that they name."""
        if depth > MAX_NESTING:
            raise ValueError(f"The graph nests braces over {MAX_NESTING} deep, which is the limit. Flatten it.")
        defaults = dict(defaults)
        named = []
        for chain in group.children:
            if isinstance(chain, Token) or chain.data != "chain":
                continue
            *parts, listed = chain.children
            attributes = _attributes(listed)
            if keyword := self._keyword(parts):
                defaults[keyword] = defaults[keyword] | attributes
                continue
            ends = [self._read_end(end, defaults, depth) for end in parts[::2]]
            named += [node for end in ends for node in end]
            if len(ends) == 1:
                for node in ends[0]:
                    self.drawing.nodes[node].update(attributes)
            elif self.is_dagitty and any(end.data == "nodes" and len(end.children) > 1 for end in parts[::2]):
                raise ValueError(f"A comma on line {parts[1].line} is ambiguous. Use `;` between edges, or `{{a b}}`.")
            for lefts, arrow, rights in zip(ends, parts[1::2], ends[1:], strict=False):
                self._connect(lefts, arrow, rights, defaults["edge"] | attributes)
        return list(dict.fromkeys(named))

    def _keyword(self, parts: list[_Branch]) -> str | None:
        if self.is_dagitty or len(parts) > 1 or parts[0].data != "nodes":
            return None
        word = parts[0].children[0].children[0].lower()
        return word if word in ("node", "edge", "graph") else None

    def _read_end(self, end: _Branch, defaults: dict[str, _Attributes], depth: int) -> list[str]:
        if end.data == "group":
            return self.read_group(end, defaults, depth + 1)
        names = [_text(node.children[0]) for node in end.children]  # the rest of a node is its port
        for name in names:
            self.drawing.nodes.setdefault(name, dict(defaults["node"]))
        return names

    def _connect(self, lefts: list[str], arrow: Token, rights: list[str], attributes: _Attributes) -> None:
        if "invis" in attributes.get("style", ""):  # only there to steer the layout
            return
        direction = attributes.get("dir", _DIRECTIONS[arrow]).lower()
        if direction not in _DIRECTIONS.values():
            raise ValueError(f"Unknown dir={direction!r} on line {arrow.line}. Use forward, back, both or none.")
        tail = attributes.get("arrowtail", "normal") if direction in ("back", "both") else "none"
        head = attributes.get("arrowhead", "normal") if direction in ("forward", "both") else "none"
        if direction == "both" and "odot" in (tail, head):
            raise ValueError(f"The edge on line {arrow.line} has a PAG's circle mark. Say which way it points.")
        for left, right in product(lefts, rights):
            self.drawing.connect(left, right, into_left=tail != "none", into_right=head != "none")


def _attributes(listed: _Branch) -> _Attributes:
    pairs = ([*map(_text, attribute.children), "true"] for attribute in listed.children)
    return {name.lower(): value for name, value, *_ in pairs}


def _text(token: Token) -> str:
    return token[1:-1].replace('\\"', '"').replace("\\\n", "") if token.type == "QUOTED" else str(token)


def _explain(error: UnexpectedCharacters | UnexpectedToken, text: str) -> str:
    if isinstance(error, UnexpectedToken) and error.token.type == "$END":
        return f"Syntax error on line {error.line}: the graph ends early. Is a closing brace or a node missing?"
    found = error.char if isinstance(error, UnexpectedCharacters) else str(error.token)
    line = text.split("\n")[error.line - 1][max(error.column - 60, 0) : error.column + 60].strip()
    return (
        f"Syntax error on line {error.line}, column {error.column}: did not expect {found[:40]!r} in {line!r}. "
        'Edges are ->, <-, <-> and --; a name with spaces or symbols needs straight "double quotes".'
    )
