"""Notices random numbers that a model draws outside its sites, from the global CPU generators."""

import ctypes
import random
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

__all__ = ["RandomnessWatch"]

# The Mersenne Twister's state: 624 words and a position.
_TWISTER_BYTES = 4 * 625


class RandomnessWatch:
    """Watches torch's, NumPy's and Python's generators from the moment it is made."""

    def __init__(self) -> None:
        self._torch, self._others, self._has_moved = torch.get_rng_state(), (random.getstate(), _numpy_state()), False

    def excusing(self, draw: Callable[[], Tensor]) -> Tensor:
        """Make a draw of our own."""
        self._has_moved |= not torch.equal(self._torch, torch.get_rng_state())
        value = draw()
        self._torch = torch.get_rng_state()
        return value

    def has_seen_draws(self) -> bool:
        is_same = torch.equal(self._torch, torch.get_rng_state())
        return self._has_moved or not is_same or self._others != (random.getstate(), _numpy_state())


def _numpy_state() -> object:
    """`np.random.get_state` takes as long as two sites do, so the state is read through NumPy's ctypes interface."""
    generator: Any = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(generator) is np.random.MT19937:
        state = ctypes.string_at(generator.ctypes.state_address, _TWISTER_BYTES)
        # Normals are made in pairs, and handing out the second leaves that state as it is.
        return state, _had_spare_normal(state) and np.random.get_state()[3]  # type: ignore[index]
    return repr(np.random.get_state(legacy=False))


@lru_cache(maxsize=1)
def _had_spare_normal(state: bytes) -> int:
    return np.random.get_state()[3]  # type: ignore[index]
