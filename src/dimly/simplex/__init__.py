"""Proper losses and allowed sets: the geometry of the probability simplex."""
