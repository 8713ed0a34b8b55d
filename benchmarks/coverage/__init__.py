"""How often the intervals of effects cover the truth."""
