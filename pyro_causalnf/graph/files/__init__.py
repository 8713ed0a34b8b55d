"""Graph files: dagitty, DOT and GML."""

from pyro_causalnf.graph.files.reading import MAX_FILE_BYTES, read_graph

__all__ = ["MAX_FILE_BYTES", "read_graph"]
