"""Notices random numbers that a model draws outside its sites, from the global CPU generators."""

import ctypes
import random
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch

__all__ = ["RandomnessWatch"]

# The Mersenne Twister's state: 624 words and a position.
_TWISTER_BYTES = 4 * 625


class RandomnessWatch:
    """Watches torch's, NumPy's and Python's generators from the moment it is made."""

    def __init__(self) -> None:
        self._torch, self._others, self._has_moved = _torch_state(), (_python_state(), _numpy_state()), False

    def excusing(self, draw: Callable[[], Any]) -> Any:
        """Make a draw of our own."""
        self._has_moved |= self._torch != _torch_state()
        value = draw()
        self._torch = _torch_state()
        return value

    def has_seen_draws(self) -> bool:
        return self._has_moved or self._torch != _torch_state() or self._others != (_python_state(), _numpy_state())


def _torch_state() -> bytes:
    return torch.get_rng_state().numpy().tobytes()


def _python_state() -> object:
    _, words, spare_normal = random.getstate()
    # A draw moves the position, which comes last, or renews all the words.
    return words[0], words[-1], spare_normal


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
