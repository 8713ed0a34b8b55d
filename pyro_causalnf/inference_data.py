"""Build ArviZ's container, whichever ArviZ is installed."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from numbers import Real
from typing import Any

import numpy as np

__all__ = ["inference_data"]


def inference_data(
    groups: Mapping[str, Mapping[str, np.ndarray]],
    dims: Mapping[str, Sequence[str]],
    coords: Mapping[str, Any],
    labels: Mapping[str, Iterable[object]] | None = None,
    has_chains: bool = False,
) -> Any:
    """Return an `InferenceData` under ArviZ 0.23, and a `DataTree` under ArviZ 1. Both can be written to netCDF.

    Args:
        groups: Each group's variables. Outside `observed_data` their first axis holds independent draws, which
            become a single chain: splitting them into several would only feign a check of convergence.
        dims: The names of each variable's other axes.
        coords: The labels along some of those axes. The rest are numbered.
        labels: What the codes of some variables stand for.
        has_chains: The arrays have an axis of chains before that of the draws.
    """
    import arviz
    import xarray

    dim_names = _netcdf_names(chain(*dims.values()), taken=["chain", "draw"])
    names = _netcdf_names(dims, taken=["chain", "draw", *dim_names.values()])
    ticks = {dim_names[dim]: (dim_names[dim], _storable(values), {"long_name": dim}) for dim, values in coords.items()}
    datasets: dict[str, Any] = {}
    for group, variables in groups.items():
        arrays = {}
        for name, array in variables.items():
            axes = [dim_names[dim] for dim in dims[name]]
            if group != "observed_data":
                axes, array = ["chain", "draw", *axes], array if has_chains else array[None]
            meanings = {"labels": list(map(str, labels[name]))} if labels and name in labels else {}
            arrays[names[name]] = (axes, array, {"long_name": name, **meanings})
        dataset = xarray.Dataset(arrays)
        datasets[group] = dataset.assign_coords(
            {dim: ticks.get(str(dim), np.arange(n)) for dim, n in dataset.sizes.items()}
        )
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**datasets)
    return xarray.DataTree.from_dict(datasets)


def _netcdf_names(names: Iterable[str], taken: Iterable[str]) -> dict[str, str]:
    """Replace what netCDF reads as a path, and add underscores to a name until it is free."""
    allowed = {name: re.sub(r"[/\0]|^\.{0,2}$", "_", name) for name in names}
    used = set(taken)
    for name in sorted(allowed, key=lambda name: (allowed[name] != name, name)):
        while allowed[name] in used:
            allowed[name] += "_"
        used.add(allowed[name])
    return allowed


def _storable(labels: Any) -> np.ndarray:
    """Keep numbers and NumPy's dates, and write other labels, such as intervals, as text."""
    array = np.asarray(labels)
    if array.dtype == object and all(isinstance(label, Real) for label in array):
        array = np.array(array.tolist())
    return np.array(list(map(str, array))) if array.dtype == object else array
