"""Checks of a fitted model against a table."""

from pyro_causalnf.diagnostics.checks.check import check
from pyro_causalnf.diagnostics.checks.report import Checks

__all__ = ["Checks", "check"]
