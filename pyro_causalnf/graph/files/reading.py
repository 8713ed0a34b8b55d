"""Read a graph from a file or from text."""

import os
import re

from pyro_causalnf.graph.causal_graph import CausalGraph, Cycles
from pyro_causalnf.graph.files.dot import parse_dot
from pyro_causalnf.graph.files.gml import is_gml, parse_gml

__all__ = ["MAX_FILE_BYTES", "read_graph"]

MAX_FILE_BYTES = 5_000_000


def read_graph(source: str | os.PathLike[str], *, cycles: Cycles = "error", encoding: str = "utf-8") -> CausalGraph:
    """Read a graph in dagitty's format, DOT or GML. The content decides which, not the file's name.

    Args:
        source: A path, or the graph's text.
        cycles: `"unknown"` makes each directed cycle a block instead of an error.
        encoding: The file's text encoding.

    >>> read_graph('dag { U [latent]; "blood pressure" <- age -> U -> stroke }').edges
    (('age', 'stroke'), ('age', 'blood pressure'))
    """
    if isinstance(source, str) and re.search(r"[{\[\n]|->|<-|\s--\s|^\s*$", source) and not os.path.isfile(source):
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
    return (parse_gml if is_gml(text) else parse_dot)(text).to_graph(cycles)
