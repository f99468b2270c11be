"""What every option's forecast has in common."""

from typing import NamedTuple, Protocol

import numpy as np

from dimly.arrays import Array

# A range reaches this many standard errors from its forecast, so that it holds nine times in ten.
_ERRORS = 1.645


class Gain(NamedTuple):
    """A forecast of the rise in the labels' accuracy, with its range."""

    value: float = np.nan
    lower: float = np.nan
    upper: float = np.nan

    @classmethod
    def around(cls, value: float, error: float) -> "Gain":
        return cls(float(value), float(value - _ERRORS * error), float(value + _ERRORS * error))


class Option(Protocol):
    """Something that can be bought for up to `n_open` rows. What it `needs` first is empty if it can be forecast."""

    n_open: int
    needs: str

    def gain(self, n_rows: int) -> Gain:
        """Forecast the gain from buying so many rows."""


def margins(probabilities: Array) -> Array:
    """Return the gap between each row's two likeliest classes."""
    second, top = np.partition(probabilities, -2, axis=1)[:, -2:].T
    return np.asarray(top - second)
