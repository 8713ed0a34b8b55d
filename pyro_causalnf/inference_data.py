"""Build ArviZ's container, whichever ArviZ is installed."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

__all__ = ["inference_data"]


def inference_data(
    groups: Mapping[str, Mapping[str, np.ndarray]], dims: Mapping[str, Sequence[str]], coords: Mapping[str, Any]
) -> Any:
    """Return an `InferenceData` under ArviZ 0.23, and a `DataTree` under ArviZ 1.

    Args:
        groups: Each group's variables. Outside `observed_data` their first axis holds independent draws, which
            become a single chain: splitting them into several would only feign a check of convergence.
        dims: The names of each variable's other axes.
        coords: The labels along some of those axes. The rest are numbered.
    """
    import arviz
    import xarray

    datasets: dict[str, Any] = {}
    for group, variables in groups.items():
        has_draws = group != "observed_data"
        arrays = {
            name: (["chain", "draw", *dims[name]], array[None]) if has_draws else (dims[name], array)
            for name, array in variables.items()
        }
        dataset = xarray.Dataset(arrays)
        labels = {dim: coords.get(str(dim), np.arange(size)) for dim, size in dataset.sizes.items()}
        datasets[group] = dataset.assign_coords(labels)
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**datasets)
    return xarray.DataTree.from_dict(datasets)
