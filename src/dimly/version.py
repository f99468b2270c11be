"""The version number of dimly."""

__version__ = "0.2.0"
