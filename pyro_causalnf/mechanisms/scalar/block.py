"""The learnable pieces that mechanisms are made of."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor, nn

__all__ = ["ParameterBlock"]


class ParameterBlock(nn.Module, ABC):
    """A function of rows with one flat vector of weights, and a zero-mean Gaussian prior on them.

    Knowing its own Jacobian is what lets any arrangement of blocks be fitted by Gauss-Newton.
    """

    precision: Tensor

    def __init__(self, weight: Tensor, precision: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.clone())
        self.register_buffer("precision", precision.clone())

    @abstractmethod
    def function(self) -> Any:
        """Return the block at its present weights, as a plain object that is cheaper to use than a module."""

    @abstractmethod
    def jacobians(self, inputs: Tensor) -> tuple[Tensor, ...]:
        """Differentiate each output of `forward(inputs)` by the weights, as a (weights, rows) matrix."""
