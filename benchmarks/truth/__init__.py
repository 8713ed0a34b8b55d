"""SCMs whose noise is known, so that true counterfactuals owe nothing to the code under test."""
