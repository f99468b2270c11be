"""The version number of dimly."""

__version__ = "0.3.0"
