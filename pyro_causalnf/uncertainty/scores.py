"""Each row's gradient of its log-density in a mechanism's weights."""

import warnings

import torch
from torch import Tensor
from torch.func import functional_call, grad, vmap

from pyro_causalnf.mechanisms import Mechanism, Values
from pyro_causalnf.observations import chunks
from pyro_causalnf.uncertainty.laplace import weights_of

__all__ = ["scores"]

# A batched backward pass costs the square of its rows.
_ROWS_PER_PASS = 64


@torch.inference_mode(False)
def scores(mechanism: Mechanism, parents: Values, value: Tensor) -> Tensor:
    """Return a (rows, weights) matrix. A user's code may branch on its values, so only ours runs under `vmap`."""
    parents, value = {name: column.clone() for name, column in parents.items()}, value.clone()
    blocks = (_by_vmap if mechanism.is_pure else _by_backward)(mechanism, parents, value)
    return torch.cat([block.reshape(len(value), -1).double() for block in blocks], 1).nan_to_num(0, 0, 0)


def _by_vmap(mechanism: Mechanism, parents: Values, value: Tensor) -> list[Tensor]:
    def log_density(weights: Values, row: Values, own: Tensor) -> Tensor:
        distribution = functional_call(mechanism, dict(weights), ({name: x[None] for name, x in row.items()},))
        return distribution.log_prob(own[None]).sum()

    weights = {name: weight.detach() for name, weight in mechanism.named_parameters()}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        found = vmap(grad(log_density), (None, 0, 0))(weights, parents, value)
    return [found[name] for name in sorted(found)]


@torch.enable_grad()
def _by_backward(mechanism: Mechanism, parents: Values, value: Tensor) -> list[Tensor]:
    weights = weights_of(mechanism)
    blocks, flags = [w.new_zeros(len(value), *w.shape) for w in weights], [w.requires_grad for w in weights]
    try:
        mechanism.requires_grad_()
        for rows in chunks(len(value), _ROWS_PER_PASS):
            log_density = mechanism({name: x[rows] for name, x in parents.items()}).log_prob(value[rows])
            if log_density.requires_grad:
                unit = torch.eye(len(log_density)).to(log_density)
                found = torch.autograd.grad(log_density, weights, unit, allow_unused=True, is_grads_batched=True)
                for block, gradient in zip(blocks, found, strict=True):
                    block[rows] = 0 if gradient is None else gradient
    finally:
        for weight, flag in zip(weights, flags, strict=True):
            weight.requires_grad_(flag)
    return blocks
