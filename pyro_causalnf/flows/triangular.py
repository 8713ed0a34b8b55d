"""The interface of a transform that can be intervened on in one sweep."""

import weakref
from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping

from pyro.distributions import TransformModule
from torch import Tensor
from torch.distributions import Transform, constraints
from torch.utils.weak import WeakIdKeyDictionary

from pyro_causalnf.errors import listing
from pyro_causalnf.graph import CausalGraph

__all__ = ["Edits", "TriangularModule", "TriangularTransform", "column_order"]

Edits = Mapping[int, Callable[[Tensor], Tensor]]
"""By column, a function from the value the column would have had to the value it gets."""

# `TransformedDistribution.log_prob` asks for the noise, then for the Jacobian. The second answer waits here for as
# long as that noise tensor lives. A cache on the transform would outlive an optimizer step and break deepcopy.
_JACOBIANS = WeakIdKeyDictionary()


def column_order(graph: CausalGraph) -> tuple[Hashable, ...]:
    """Return the nodes as they lie in an array: by number if all are named by one, and otherwise causes first."""
    if all(str(node).isdecimal() for node in graph.nodes):
        return tuple(sorted(graph.nodes, key=lambda node: int(str(node))))
    return graph.nodes


# Not an ABC, whose metaclass conflicts with `PyroModule`'s.
class TriangularTransform(Transform):
    """A bijection from noise u to values x, in which each column depends only on its ancestors.

    Attributes:
        graph: The causal graph.
        nodes: The names of the columns, in their `column_order`.
    """

    domain = constraints.real_vector
    codomain = constraints.real_vector
    bijective = True
    graph: CausalGraph
    nodes: tuple[Hashable, ...]

    @abstractmethod
    def normalize(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the noise of `x`, and log |du_i / dx_i| for each column."""

    @abstractmethod
    def generate(self, u: Tensor, edits: Edits) -> Tensor:
        """Map noise to values, editing each listed column before later ones read it."""

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        """In torch's naming, `x` is the noise and `y` the values."""
        transform, source, log_slopes = _JACOBIANS.pop(x, (None, None, None))
        if transform is None or transform() is not self or source() is not y:
            _, log_slopes = self.normalize(self.checked(y))
        return -log_slopes.sum(-1)

    def _call(self, u: Tensor) -> Tensor:
        return self.generate(self.checked(u), {})

    def _inverse(self, x: Tensor) -> Tensor:
        u, log_slopes = self.normalize(self.checked(x))
        _JACOBIANS[u] = weakref.ref(self), weakref.ref(x), log_slopes
        return u

    def checked(self, tensor: Tensor) -> Tensor:
        """Return the tensor, if its last axis has one column per node."""
        if tensor.shape[-1:] != (len(self.nodes),):
            raise ValueError(
                f"Expected a last axis of {len(self.nodes)} columns, in the order {listing(self.nodes)}, "
                f"but the shape is {tuple(tensor.shape)}."
            )
        return tensor


class TriangularModule(TriangularTransform, TransformModule):
    """A `TriangularTransform` with weights."""

    @property
    def inv(self) -> TransformModule:
        """The transform from values to noise. Unlike torch's, it is a module too, with the same weights."""
        return _Inverse(self)


class _Inverse(TransformModule):
    domain = constraints.real_vector
    codomain = constraints.real_vector
    bijective = True

    def __init__(self, flow: TriangularModule) -> None:
        super().__init__()
        self.flow = flow

    @property
    def inv(self) -> TriangularModule:
        return self.flow

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -self.flow.log_abs_det_jacobian(y, x)

    def _call(self, x: Tensor) -> Tensor:
        return self.flow._inverse(x)
