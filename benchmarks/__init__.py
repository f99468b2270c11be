"""Measurements of dimly beside its peers. Nothing here is imported by the package."""
