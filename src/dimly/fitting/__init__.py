"""Annealing, channel updates, and the choice of model and penalty."""
