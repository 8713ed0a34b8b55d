"""The distribution of a flow's noise."""

import math

import torch
from pyro.distributions import Laplace, Normal, StudentT, TorchDistribution
from torch import Tensor, nn

from pyro_causalnf.errors import unknown
from pyro_causalnf.flows.pickling import PicklableModule
from pyro_causalnf.flows.priors import require_fixed
from pyro_causalnf.mechanisms.scalar.distribution import normal_log_density

__all__ = ["Base"]

_FAMILIES = ("normal", "laplace", "student")


class Base(PicklableModule):
    """Independent noise per column: standard normal, standard Laplace, or Student-t with four degrees of freedom.

    If `learnt`, each column's location, scale and degrees of freedom start there and are trained.
    """

    settings: Tensor

    def __init__(self, family: str, columns: int, learnt: bool) -> None:
        super().__init__()
        if family not in _FAMILIES:
            raise ValueError(unknown("base", family, _FAMILIES))
        self.family = family
        start = [0.0, 0.0, math.log(4)] if family == "student" else [0.0, 0.0]
        settings = torch.tensor(start)[:, None].repeat(1, columns)
        if learnt:
            self.settings = nn.Parameter(settings)
        else:
            self.register_buffer("settings", settings)

    def forward(self, column: int | slice = slice(None)) -> TorchDistribution:
        """Return the distribution of one column, or of several as a batch."""
        if "settings" not in self._buffers:
            require_fixed(self, self.settings)
        location, log_scale, *log_df = self.settings[..., column].unbind(-2 if isinstance(column, slice) else -1)
        if self.family == "student":
            return StudentT(log_df[0].exp(), location, log_scale.exp(), validate_args=False)
        return (Normal if self.family == "normal" else Laplace)(location, log_scale.exp(), validate_args=False)

    def log_prob(self, noise: Tensor) -> Tensor:
        """Return each column's log-density."""
        if self.family != "normal":
            return self().log_prob(noise)
        # Half as many passes over the rows as `Normal.log_prob` makes.
        location, log_scale = self.settings.unbind(-2)
        return normal_log_density((noise - location) / log_scale.exp(), -log_scale)
