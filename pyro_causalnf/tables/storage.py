"""The saved form of a model: graph, columns and mechanisms as JSON, weights as tensors, in one file."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from pyro_causalnf.graph import CausalGraph
from pyro_causalnf.learning.search import Search
from pyro_causalnf.mechanisms import Mechanism
from pyro_causalnf.saving import from_record, to_record
from pyro_causalnf.saving.tensor_file import read_tensor_file, write_tensor_file
from pyro_causalnf.tables.columns.records import column_from_record, column_to_record
from pyro_causalnf.tables.model import TableModel
from pyro_causalnf.tables.schema import Schema
from pyro_causalnf.tables.setup import Setup

__all__ = ["FORMAT_VERSION", "read_parts", "save"]

FORMAT_VERSION = 2


def save(model: TableModel, path: str | os.PathLike[str]) -> None:
    """Write the model to one file, which `cnf.load` reads back.

    The file holds no training rows and no pickled code. It replaces what was at `path` only once it is complete,
    and keeps that file's permissions.

    Raises:
        TypeError: A mechanism is hand-written, or a label is not text, a number or an interval.

    >>> import pandas as pd, pyro_causalnf as cnf, tempfile
    >>> scm = cnf.fit(pd.DataFrame({"answer": ["yes", "no"] * 10}), cnf.CausalGraph(nodes=["answer"]), progress=False)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     scm.save(f"{folder}/model.safetensors")
    ...     cnf.load(f"{folder}/model.safetensors").kinds
    {'answer': 'binary'}
    """
    mechanisms, tensors = [], dict[str, Tensor]()
    for position, node in enumerate(model.nodes):
        try:
            mechanism, own = to_record(model.mechanism(node))
        except TypeError as error:
            raise TypeError(f"Cannot save node {node!r}. {error} Learn it with cnf.Flow() or the default.") from None
        mechanisms.append(mechanism)
        tensors |= {f"{position}/{key}": tensor for key, tensor in own.items()}
    record = {
        "version": FORMAT_VERSION,
        "graph": model.graph.to_dict(),
        "columns": [column_to_record(column) for column in model.schema.columns.values()],
        "backend": model.schema.backend,
        "setup": asdict(model.setup),
        "mechanisms": mechanisms,
    }
    write_tensor_file(Path(path), record, tensors)


def read_parts(path: str | os.PathLike[str]) -> tuple[CausalGraph, dict[str, Mechanism], Schema, Setup]:
    """Read what `save` wrote, as the arguments of a `TableModel`."""
    record, tensors = read_tensor_file(Path(path), FORMAT_VERSION)
    try:
        return _parts(record, tensors)
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise ValueError(
            f"{os.fspath(path)!r} does not describe a valid model ({type(error).__name__}: {error})."
        ) from error


def _parts(record: Any, tensors: Mapping[str, Tensor]) -> tuple[CausalGraph, dict[str, Mechanism], Schema, Setup]:
    graph = CausalGraph.from_dict(record["graph"])
    own: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        position, key = name.split("/", 1)
        own.setdefault(position, {})[key] = tensor
    mechanisms = {
        str(node): from_record(mechanism, own.get(str(position), {}))
        for position, (node, mechanism) in enumerate(zip(graph.nodes, record["mechanisms"], strict=True))
    }
    for mechanism in mechanisms.values():
        if record["version"] == 1 and mechanism.learner is None:
            mechanism.learner = Search()  # the only one in format 1
    columns = {str(column.label): column for column in map(column_from_record, record["columns"])}
    return graph, mechanisms, Schema(columns, record["backend"]), Setup(**record["setup"])
