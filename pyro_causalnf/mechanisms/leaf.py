"""A mechanism that is fitted in one piece, and remembers how sure it is of its weights."""

import copy
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from pyro_causalnf.mechanisms.base import Mechanism
from pyro_causalnf.mechanisms.domain import Domain
from pyro_causalnf.mechanisms.inputs import Inputs
from pyro_causalnf.mechanisms.part import Part
from pyro_causalnf.mechanisms.regressor import Regressor

__all__ = ["Leaf", "draw_mechanism"]

ModuleT = TypeVar("ModuleT", bound=nn.Module)


class Leaf(Mechanism):
    """A mechanism made of `Part`s. Other learnt mechanisms are made of leaves.

    Attributes:
        location: The function of the parents that shifts the node's latent number.
        posterior_root: R such that R R' is the Laplace covariance of all weights, in the order of `weights()`.
    """

    posterior_root: Tensor | None

    def __init__(self, inputs: Inputs, domain: Domain, location: Regressor, posterior_root: Tensor | None) -> None:
        super().__init__(inputs.parents, domain)
        self.inputs = inputs
        self.location = location
        self.register_buffer("posterior_root", posterior_root)

    def parts(self) -> list[Part]:
        """List the parts by name, so that the order does not depend on when each was added."""
        return [part for _, part in sorted(self.named_modules(), key=lambda item: item[0]) if isinstance(part, Part)]

    def weights(self) -> Tensor:
        """Return a copy of all weights as one vector."""
        return parameters_to_vector(part.weight for part in self.parts()).detach()

    def set_weights(self, weights: Tensor) -> None:
        parts = self.parts()
        for part, weight in zip(parts, weights.split([len(part.weight) for part in parts]), strict=True):
            part.weight.detach().copy_(weight)


def draw_mechanism(mechanism: ModuleT) -> ModuleT:
    """Copy a learnt mechanism, or a model of them, with its weights drawn from their Laplace posterior.

    The form and the hidden units' directions stay as they were chosen.
    """
    drawn = copy.deepcopy(mechanism)
    for leaf in drawn.modules():
        if isinstance(leaf, Leaf) and leaf.posterior_root is not None:
            leaf.set_weights(leaf.weights() + leaf.posterior_root @ torch.randn_like(leaf.posterior_root[0]))
    return drawn
