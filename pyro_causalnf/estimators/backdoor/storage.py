"""The saved form of an estimator: its parts' structure as JSON and their weights as tensors, in one file."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pyro_causalnf.estimators.backdoor import parts as forms
from pyro_causalnf.estimators.backdoor.parts import Adapter, Part
from pyro_causalnf.estimators.backdoor.parts.base import under
from pyro_causalnf.saving.tensor_file import read_tensor_file
from pyro_causalnf.seeding import seeded

__all__ = ["parts_from_record", "parts_to_record", "read_record"]

_FORMAT = "variational backdoor 1"
_FORMS: dict[str, type[Part]] = {
    form.__name__: form
    for form in (
        forms.BernoulliMLP,
        forms.Chain,
        forms.Flow,
        forms.GaussianMLP,
        forms.LinearGaussian,
        forms.Mixture,
        forms.VAE,
    )
}


def parts_to_record(parts: Mapping[str, Part]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Describe the parts by role. Of a part that is not one of ours, only the weights are kept."""
    records: dict[str, Any] = {}
    tensors = {}
    for role, part in parts.items():
        if type(part) in _FORMS.values():
            arguments, weights = part.to_record()
            records[role] = {"form": type(part).__name__, "arguments": arguments}
        else:
            weights, records[role] = part.state_dict(), {"widths": [part.features, part.context_features]}
        for name, weight in weights.items():
            tensors[f"{role}/{name}"] = weight.cpu().clone(memory_format=torch.contiguous_format)
    return {"format": _FORMAT, "parts": records}, tensors


def read_record(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Read a saved estimator's file, refusing any other."""
    record, tensors = read_tensor_file(Path(path))
    if record.get("format") != _FORMAT:
        raise ValueError(
            f"{os.fspath(path)!r} is not a backdoor estimator that this release can read. For a FlowSCM, use cnf.load."
        )
    return record, tensors


def parts_from_record(
    record: Mapping[str, Any], tensors: Mapping[str, Tensor], own_parts: Mapping[str, Any]
) -> dict[str, Part]:
    """Rebuild the parts, loading weights into `own_parts` where the user supplied the part."""
    try:
        # Building a network draws weights, which must not advance the caller's random stream.
        with seeded(0):
            return {role: _part(role, own, under(role, tensors), own_parts) for role, own in record["parts"].items()}
    except (KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"The saved parts cannot be rebuilt ({type(error).__name__}: {error}).") from error


def _part(role: str, record: Mapping[str, Any], weights: Mapping[str, Any], own_parts: Mapping[str, Any]) -> Part:
    if "form" in record:
        if role in own_parts:
            raise ValueError(f"The file holds the whole {role}, so do not pass {role}= to load.")
        return _FORMS[record["form"]].from_record(record["arguments"], weights)
    if role not in own_parts:
        raise ValueError(f"The {role} was your own, and code is not saved. Build it again and pass {role}= to load.")
    given = own_parts[role]
    part = given if isinstance(given, Part) else Adapter(given, *record["widths"])
    part.load_state_dict(weights)
    return part
