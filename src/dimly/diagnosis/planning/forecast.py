"""Define the types that the forecasts for checks and for votes share."""

from typing import NamedTuple, Protocol

import numpy as np

from dimly.arrays import Array

# The half-width of a forecast's 90% range, in standard errors.
_Z_90 = 1.645


class Gain(NamedTuple):
    """A forecast of the rise in the labels' accuracy, with a 90% range. It is NaN if there is no forecast."""

    value: float = np.nan
    lower: float = np.nan
    upper: float = np.nan

    @classmethod
    def around(cls, value: float, error: float) -> "Gain":
        """Return the forecast `value` with a 90% range, from its standard `error`."""
        return cls(float(value), float(value - _Z_90 * error), float(value + _Z_90 * error))


class Option(Protocol):
    """Something that a budget can buy for up to `n_open` rows: checks, or one voter's votes.

    `needs` names what is missing before its gain can be forecast, and is "" if nothing is.
    """

    n_open: int
    needs: str

    def gain(self, n_rows: int) -> Gain:
        """Forecast the rise in the labels' accuracy from buying this option for `n_rows` rows."""


def margins(probabilities: Array) -> Array:
    """Return each row's highest probability minus its second highest, from an array (n_rows, n_classes)."""
    second, top = np.partition(probabilities, -2, axis=1)[:, -2:].T
    return np.asarray(top - second)
