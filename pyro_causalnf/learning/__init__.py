"""Fitting mechanisms and whole models by maximum likelihood."""
