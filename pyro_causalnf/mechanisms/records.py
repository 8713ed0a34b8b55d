"""Learnt mechanisms as plain data: JSON for their structure, tensors for their numbers.

A record names a class and its constructor's arguments. These names are part of the saved format: changing one
needs a migration.
"""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from pyro_causalnf.mechanisms.base import Mechanism
from pyro_causalnf.mechanisms.centred import Centred
from pyro_causalnf.mechanisms.cumulative import Cumulative, Cutpoints
from pyro_causalnf.mechanisms.domain import Domain
from pyro_causalnf.mechanisms.inflated import Inflated
from pyro_causalnf.mechanisms.inputs import Inputs
from pyro_causalnf.mechanisms.numeric import Numeric
from pyro_causalnf.mechanisms.regressor import Regressor
from pyro_causalnf.mechanisms.reshaped import Reshaped
from pyro_causalnf.mechanisms.spline import Spline
from pyro_causalnf.mechanisms.stages import Link
from pyro_causalnf.mechanisms.stepwise import Stepwise
from pyro_causalnf.mechanisms.terms import Affine, Monomials, Ridges

__all__ = ["from_record", "to_record"]

_MECHANISMS = (Centred, Cumulative, Inflated, Numeric, Reshaped, Stepwise)
_COMPONENTS = (Affine, Cutpoints, Domain, Inputs, Link, Monomials, Regressor, Ridges, Spline)
_CLASSES: dict[str, type] = {cls.__name__: cls for cls in _MECHANISMS + _COMPONENTS}


def to_record(mechanism: Mechanism) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Take a learnt mechanism apart into a JSON-ready description and the tensors that it names."""
    tensors: dict[str, Tensor] = {}

    def describe(item: object) -> Any:
        if isinstance(item, Tensor):
            key = str(len(tensors))
            tensors[key] = item.detach().cpu().contiguous().clone()
            return {"tensor": key}
        if isinstance(item, tuple | list | nn.ModuleList):
            return [describe(element) for element in item]
        if isinstance(item, str | int | float | None):
            return item
        cls = type(item)
        if cls not in _CLASSES.values():
            raise TypeError(f"Only learnt mechanisms can be saved, and a {cls.__name__} is not one.")
        arguments = {name: describe(getattr(item, name)) for name in inspect.signature(cls).parameters}
        return {"class": cls.__name__, "arguments": arguments}

    return {**describe(mechanism), "history": describe(mechanism.history)}, tensors


def from_record(record: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Mechanism:
    """Rebuild the mechanism that `to_record` took apart."""

    def build(item: Any) -> Any:
        if isinstance(item, list):
            return tuple(build(element) for element in item)
        if not isinstance(item, Mapping):
            return item
        if "tensor" in item:
            return tensors[item["tensor"]]
        return _CLASSES[item["class"]](**{name: build(value) for name, value in item["arguments"].items()})

    mechanism = build(record)
    mechanism.history = list(build(record["history"]))
    return mechanism
