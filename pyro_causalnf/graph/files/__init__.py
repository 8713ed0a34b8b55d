"""Graph files: dagitty, DOT, GML, GraphML and Tetrad's text."""

from pyro_causalnf.graph.files.reading import MAX_FILE_BYTES, read_graph

__all__ = ["MAX_FILE_BYTES", "read_graph"]
