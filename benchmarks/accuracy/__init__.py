"""Accuracy on the SCMs of the paper, on random SCMs and on hard cases, beside the peers."""
