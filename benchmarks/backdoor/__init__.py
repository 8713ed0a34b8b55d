"""Studies of variational backdoor adjustment."""
