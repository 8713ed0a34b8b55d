"""The saved form of an estimator's parts."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from pyro_causalnf.estimators.backdoor import parts as forms
from pyro_causalnf.estimators.backdoor.parts import Adapter, Chain, Part
from pyro_causalnf.saving import from_record, read_tensor_file, saved_as, to_record
from pyro_causalnf.seeding import seeded

__all__ = ["parts_from_record", "parts_to_record", "read_record"]

_FORMATS = ("variational backdoor 1", "variational backdoor 2")
_SAVED_WHOLE = {getattr(forms, name) for name in forms.__all__} - {Adapter}


@saved_as("backdoor.Own")
@dataclass
class _Own:
    """What a file holds of a user's own part."""

    features: int
    context_features: int
    saved_weights: Sequence[tuple[str, Tensor]] = ()


def parts_to_record(parts: Mapping[str, Part]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Describe the parts by role. Of a part that is not one of ours, only the weights are kept."""
    saved = [
        (role, part if type(part) in _SAVED_WHOLE else _Own(part.features, part.context_features, part.saved_weights))
        for role, part in parts.items()
    ]
    record, tensors = to_record(saved)
    return {"format": _FORMATS[-1], "parts": record}, tensors


def read_record(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Read a saved estimator's file, refusing any other."""
    record, tensors = read_tensor_file(Path(path))
    if record.get("format") not in _FORMATS:
        raise ValueError(
            f"{os.fspath(path)!r} is not a backdoor estimator that this release can read. For a FlowSCM, use cnf.load."
        )
    return record, tensors


def parts_from_record(record: Any, tensors: Mapping[str, Tensor], own_parts: Mapping[str, Any]) -> dict[str, Part]:
    """Rebuild the parts, loading weights into `own_parts` where the user supplied the part."""
    try:
        # Building a network draws weights, which must not advance the caller's random stream.
        with seeded(0):
            if record["format"] == _FORMATS[0]:
                saved = [(role, _from_format_1(old, _under(role, tensors))) for role, old in record["parts"].items()]
            else:
                saved = from_record(record["parts"], tensors)
        return {role: _with_own(role, part, own_parts.get(role)) for role, part in saved}
    except (KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"The saved parts cannot be rebuilt ({type(error).__name__}: {error}).") from error


def _with_own(role: str, saved: Part | _Own, given: Any) -> Part:
    if isinstance(saved, Part):
        if given is not None:
            raise ValueError(f"The file holds the whole {role}, so do not pass {role}= to load.")
        return saved
    if given is None:
        raise ValueError(f"The {role} was your own, and code is not saved. Build it again and pass {role}= to load.")
    part = given if isinstance(given, Part) else Adapter(given, saved.features, saved.context_features)
    part.saved_weights = saved.saved_weights
    return part


def _from_format_1(old: Any, weights: Mapping[str, Tensor]) -> Part | _Own:
    """Format 1 named each part's class, and kept its weights under their own names."""
    if "widths" in old:
        return _Own(old["widths"][0], old["widths"][1], list(weights.items()))
    if old["form"] == "Chain":
        mechanisms = [from_record(own, _under(i, weights)) for i, own in enumerate(old["arguments"]["mechanisms"])]
        return Chain(mechanisms, old["arguments"]["context_features"])
    state = [[name, {"tensor": name}] for name in weights]
    return from_record({"class": f"backdoor.{old['form']}", **old, "saved_weights": state}, weights)


def _under(prefix: object, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(f"{prefix}/"): tensor for key, tensor in tensors.items() if key.startswith(f"{prefix}/")}
