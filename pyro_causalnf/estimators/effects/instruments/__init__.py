"""Effects of a treatment that shares a hidden cause with the outcome, by way of an instrument."""

from pyro_causalnf.estimators.effects.instruments.answers import InstrumentEffect, instrument_doses, instrument_effect

__all__ = ["InstrumentEffect", "instrument_doses", "instrument_effect"]
