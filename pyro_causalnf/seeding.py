"""Reproducible randomness that leaves the caller's random state as it was, whatever other threads do."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

__all__ = ["generator", "new_seed", "normal", "permutation", "seeded", "stratified", "uniform"]

_GENERATORS: ContextVar[dict[str, torch.Generator] | None] = ContextVar("generators", default=None)
# Users' functions and torch's distributions can only draw from the global generator, so blocks take turns with it.
_GLOBAL_GENERATOR = threading.RLock()
# Keeps the global stream apart from the private one.
_OTHER_STREAM = 0x5DEECE66D


@contextmanager
def seeded(seed: int | None, device: torch.device | str = "cpu") -> Iterator[None]:
    """Run a block on generators seeded with `seed`. With None it keeps those in force, by default torch's own."""
    with _GLOBAL_GENERATOR:
        if seed is None:
            yield
            return
        seed, devices = int(seed), [device for device in [torch.device(device)] if device.type == "cuda"]
        token = _GENERATORS.set({d.type: torch.Generator(d).manual_seed(seed) for d in [torch.device("cpu"), *devices]})
        try:
            with torch.random.fork_rng(devices=devices):
                torch.default_generator.manual_seed(seed ^ _OTHER_STREAM)
                for gpu in devices:
                    with torch.cuda.device(gpu):
                        torch.cuda.manual_seed(seed ^ _OTHER_STREAM)
                yield
        finally:
            _GENERATORS.reset(token)


def generator(device: torch.device | str = "cpu") -> torch.Generator | None:
    """Return the generator of the enclosing `seeded` block, which no other thread can advance. None means torch's."""
    generators = _GENERATORS.get()
    return generators.get(torch.device(device).type) if generators else None


def uniform(shape: Sequence[int], like: Tensor) -> Tensor:
    """Draw from [0, 1), in the dtype and on the device of `like`."""
    return torch.rand(tuple(shape), dtype=like.dtype, device=like.device, generator=generator(like.device))


def normal(shape: Sequence[int], like: Tensor) -> Tensor:
    """Draw standard normals, in the dtype and on the device of `like`."""
    return torch.randn(tuple(shape), dtype=like.dtype, device=like.device, generator=generator(like.device))


def permutation(count: int, device: torch.device | str = "cpu") -> Tensor:
    """Draw an order of `range(count)`."""
    return torch.randperm(count, device=device, generator=generator(device))


def stratified(shape: Sequence[int], like: Tensor) -> Tensor:
    """Draw uniforms that cover (0, 1) evenly along the first axis, which makes a few draws as good as many."""
    lattice = permutation(shape[0], like.device).to(like).reshape(-1, *[1] * (len(shape) - 1)) / shape[0]
    return ((lattice + uniform(shape[1:], like)) % 1).clamp(min=1e-12)


def new_seed() -> int:
    """Draw a seed for a nested block or a learner."""
    return int(torch.randint(2**31, (), generator=generator()))
