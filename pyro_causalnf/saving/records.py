"""Objects as plain data: JSON for their structure, tensors for their numbers.

A record holds a class's tag and its constructor's arguments, which are read from attributes of the same names. Tags
and argument names are part of the saved format. Class names are not.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import Tensor, nn

__all__ = ["from_record", "saved_as", "to_record"]

T = TypeVar("T", bound=type)

_CLASSES: dict[str, type] = {}
_TAGS: dict[type, str] = {}


def saved_as(tag: str) -> Callable[[T], T]:
    """Let a class, but not its subclasses, be saved. Its `saved_attributes`, if any, are set after it is built.

    Its `unsaved_arguments`, if any, come back as their defaults.
    """

    def register(cls: T) -> T:
        _CLASSES[tag], _TAGS[cls] = cls, tag
        return cls

    return register


def to_record(root: object) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Take an object apart into a JSON-ready description and the tensors that it names."""
    tensors: dict[str, Tensor] = {}

    def describe(item: object) -> Any:
        if isinstance(item, Tensor):
            key = str(len(tensors))
            tensors[key] = item.detach().cpu().contiguous().clone()
            return {"tensor": key}
        if isinstance(item, tuple | list | nn.ModuleList | nn.ParameterList):
            return [describe(element) for element in item]
        if isinstance(item, str | int | float | None):
            return item
        if (cls := type(item)) not in _TAGS:
            raise TypeError(f"A {cls.__name__} cannot be saved, because a model's file holds no code.")
        unsaved = getattr(cls, "unsaved_arguments", ())
        names = [name for name in inspect.signature(cls).parameters if name not in unsaved]
        arguments = {name: describe(getattr(item, name)) for name in names}
        names = [name for name in getattr(cls, "saved_attributes", ()) if name not in arguments]
        attributes = {name: describe(getattr(item, name)) for name in names}
        return {"class": _TAGS[cls], "arguments": arguments, **attributes}

    return describe(root), tensors


def from_record(record: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Any:
    """Rebuild the object that `to_record` took apart."""

    def build(item: Any) -> Any:
        if isinstance(item, list):
            return tuple(build(element) for element in item)
        if not isinstance(item, Mapping):
            return item
        if "tensor" in item:
            return tensors[item["tensor"]]
        built = _CLASSES[item["class"]](**{name: build(value) for name, value in item["arguments"].items()})
        for name in item.keys() & getattr(built, "saved_attributes", ()):
            setattr(built, name, build(item[name]))
        return built

    return build(record)
