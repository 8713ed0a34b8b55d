"""Causal normalizing flows for Pyro."""
