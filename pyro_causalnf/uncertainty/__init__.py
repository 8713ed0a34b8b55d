"""Other models that the data would have allowed, and how far an answer moves among them."""

from pyro_causalnf.uncertainty.base import Uncertainty
from pyro_causalnf.uncertainty.laplace import (
    Laplace,
    Steps,
    flat_weights,
    is_current,
    note_modes,
    stored_steps,
    with_posterior,
)
from pyro_causalnf.uncertainty.sandwich import keep_posterior, sandwich_steps

__all__ = [
    "Laplace",
    "Steps",
    "Uncertainty",
    "flat_weights",
    "is_current",
    "keep_posterior",
    "note_modes",
    "sandwich_steps",
    "stored_steps",
    "with_posterior",
]
