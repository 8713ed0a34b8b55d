"""Read a graph from a file or from text."""

import os
import re

from lark import UnexpectedCharacters, UnexpectedToken

from pyro_causalnf.graph.causal_graph import CausalGraph, Cycles
from pyro_causalnf.graph.files.dot import parse_dot
from pyro_causalnf.graph.files.gml import parse_gml
from pyro_causalnf.graph.files.graphml import parse_graphml
from pyro_causalnf.graph.files.tetrad import parse_tetrad

__all__ = ["MAX_FILE_BYTES", "read_graph"]

MAX_FILE_BYTES = 5_000_000

# How each format opens. Anything else is read as DOT or dagitty.
_PARSERS = {
    r'(?:\s++|#.*+|\w++\s++(?:"[^"]*+"|[\d.]++))*+graph\s*+\[': parse_gml,
    r"(?s)\s*+(?:<[?!].*?)?<graphml\b": parse_graphml,
    r"\s*+Graph Nodes:": parse_tetrad,
}
# How the formats that are not read open, to name them when a text cannot be parsed.
_OTHER_FORMATS = {
    r"(?:\s++|%%.*+|```.*+|(?s:---.*?---))*+(?:flowchart|graph\s++(?:TB|TD|BT|LR|RL)\b(?!\s*+\{))": (
        "Mermaid. Write its edges as `dag { a -> b }`"
    ),
    r'\s*+"?\[[^][,]++\]\s*+(?:\[|"?\s*+$)': "a bnlearn model string. Save the network with write.dot()",
    r"\s*+(?:\S++ +[1AEOU]++(?: +@\S++)? *+\n)++\s*\n\w": (
        "dagitty's older format. Paste it into dagitty, and copy the model code that starts with `dag {`"
    ),
    r"(?s)\s*+(?:<[?!].*?)?<gexf\b": "GEXF. Export the graph as GraphML or GML",
    r"(?i)\s*+\*(?:vertices|network)": "Pajek's format. Export the graph as GraphML or GML",
    r"\s*+network\s[^{]*+\{": "BIF. Read it with pgmpy, and pass that model as the graph",
    r'\s*+(?:\{\s*+"[^"]*+"\s*+:|\[\s*+[\[{])': "JSON. Load it, and pass a list of (cause, effect) pairs",
    r"\s*+(?:[^\n,;\t{<>]*+(?:[,;\t][^\n,;\t{<>]*+)++\n){2}": (
        "a CSV table. Load it, and pass a list of (cause, effect) pairs or use CausalGraph.from_adjacency"
    ),
}


def read_graph(source: str | os.PathLike[str], *, cycles: Cycles = "error", encoding: str = "utf-8") -> CausalGraph:
    """Read a graph in dagitty's format, DOT, GML, GraphML or Tetrad's text. The content decides which.

    Args:
        source: A path, or the graph's text.
        cycles: `"unknown"` makes each directed cycle a block instead of an error.
        encoding: The file's text encoding.

    Returns:
        The graph, with the hidden causes, undirected edges and unobserved nodes that the file marks.

    Raises:
        ValueError: The text has a syntax error, or a mark with no single causal meaning, such as a PAG's circle.

    >>> read_graph('dag { U [latent]; "blood pressure" <- age -> U -> stroke }').edges
    (('age', 'stroke'), ('age', 'blood pressure'))
    """
    if (
        isinstance(source, str)
        and re.search(r"[{\[\n<>]|\s[-o@]-[-o@]?\s|^\s*$", source)
        and not os.path.isfile(source)
    ):
        _check_length(len(source))
        return _parse(source, cycles)
    path = os.fspath(source)
    with open(path, "rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    try:
        _check_length(len(content))
        return _parse(content.decode(encoding), cycles)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}: Line {line} is not {encoding} text. Save the file as UTF-8, or name its encoding, "
            "as in encoding='cp1252' or encoding='utf-16'."
        ) from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _check_length(length: int) -> None:
    if length > MAX_FILE_BYTES:
        raise ValueError(f"The graph's text is over the limit of {MAX_FILE_BYTES:,} bytes. Pass an edge list instead.")


def _parse(text: str, cycles: Cycles) -> CausalGraph:
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    if not text.strip():
        raise ValueError("The graph's text is empty. A graph looks like `dag { age -> income }`.")
    parse = next((parse for opening, parse in _PARSERS.items() if re.match(opening, text)), parse_dot)
    try:
        drawing = parse(text)
    except (UnexpectedCharacters, UnexpectedToken, ValueError) as error:
        for opening, advice in _OTHER_FORMATS.items():
            if parse is parse_dot and re.match(opening, text):
                raise ValueError(f"read_graph does not read this format, which looks like {advice}.") from None
        raise ValueError(error if isinstance(error, ValueError) else _explain(error, text)) from None
    return CausalGraph(**drawing.arguments(), cycles=cycles)


def _explain(error: UnexpectedCharacters | UnexpectedToken, text: str) -> str:
    if isinstance(error, UnexpectedToken) and error.token.type == "$END":
        return f"Syntax error on line {error.line}: the graph ends early. Is a closing bracket or a node missing?"
    found = error.char if isinstance(error, UnexpectedCharacters) else str(error.token)
    line = text.split("\n")[error.line - 1][max(error.column - 60, 0) : error.column + 60].strip()
    return (
        f"Syntax error on line {error.line}, column {error.column}: did not expect {found[:40]!r} in {line!r}. "
        'A name with spaces or symbols needs straight "double quotes". In dagitty, edges are ->, <-, <-> and --.'
    )
