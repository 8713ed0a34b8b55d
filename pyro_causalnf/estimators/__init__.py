"""Estimators built on a fitted model."""
