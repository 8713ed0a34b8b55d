"""The interface through which estimators learn how unsure a fit is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from torch import Tensor

__all__ = ["Uncertainty"]


class Uncertainty(ABC):
    """Stands for the other models that the data would have allowed. It changes one model in place, and restores it."""

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of deviations."""

    @abstractmethod
    def deviations(self, read: Callable[[], Tensor]) -> Iterator[Tensor]:
        """Yield independent errors of what `read` computes from the model. Their products add up to its covariance."""

    @abstractmethod
    def drawn(self) -> AbstractContextManager[None]:
        """Within the block, make the model a random one of the others."""
