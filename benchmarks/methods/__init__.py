"""Every method under comparison, as a function from a task to a fitted estimator."""

from functools import partial
from pkgutil import resolve_name

from benchmarks.task import Fit

__all__ = ["METHODS", "load_method"]

# Imported on demand: the peers are optional, and importing zuko changes torch's global settings.
_SOURCES: dict[str, tuple[str, dict[str, object]]] = {
    "default": ("default:fit", {}),
    "svi-flow": ("default:fit_flow", {}),
    "floor": ("floor:fit", {}),
    "least-squares": ("least_squares:fit", {}),
    "gaussian-process": ("gaussian_process:fit", {}),
    "dowhy": ("dowhy_gcm:fit", {}),
    "causalflows-maf": ("causalflows_peer:fit", {}),
    "causalflows-nsf": ("causalflows_peer:fit", {"spline": True}),
    "flow": ("own_flows:fit", {}),
    "flow-spline": ("own_flows:fit", {"transformer": "spline"}),
    "flow-learnt-normal": ("own_flows:fit", {"learn_base": True}),
    "flow-laplace": ("own_flows:fit", {"base": "laplace"}),
    "flow-learnt-laplace": ("own_flows:fit", {"base": "laplace", "learn_base": True}),
    "carefl": ("own_flows:fit_carefl", {}),
    "vaca": ("vaca:fit", {}),
}
METHODS = list(_SOURCES)


def load_method(name: str) -> Fit:
    path, options = _SOURCES[name]
    return partial(resolve_name(f"{__name__}.{path}"), **options)
