"""Diagnose a clustering: test whether its clusters are real, and name them."""
