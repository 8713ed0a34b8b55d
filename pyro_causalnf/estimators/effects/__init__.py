"""Causal effects with intervals, their parts, and tests of how far to trust them."""

from pyro_causalnf.estimators.effects.attribution import Attribution, attribution
from pyro_causalnf.estimators.effects.bounds import Bounds, bounds
from pyro_causalnf.estimators.effects.doses import dose_response
from pyro_causalnf.estimators.effects.instruments import InstrumentEffect
from pyro_causalnf.estimators.effects.mediation import mediation
from pyro_causalnf.estimators.effects.placebo import Placebo, placebo
from pyro_causalnf.estimators.effects.result import Effect
from pyro_causalnf.estimators.effects.sensitivity import Sensitivity, sensitivity
from pyro_causalnf.estimators.effects.total import effect

__all__ = [
    "Attribution",
    "Bounds",
    "Effect",
    "InstrumentEffect",
    "Placebo",
    "Sensitivity",
    "attribution",
    "bounds",
    "dose_response",
    "effect",
    "mediation",
    "placebo",
    "sensitivity",
]
