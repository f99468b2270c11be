"""Estimators and confidence intervals for all rows from a sample of checked rows. They use only arrays, not models."""

from dimly.estimation.means import Estimate, binomial, mean, ratio
from dimly.estimation.sample import CONFIRMING_CHECKS, LEAST_CHECKS, Sample, Stakes
from dimly.estimation.sequential import RISK, is_contradicted
from dimly.estimation.thresholds import ChecksNeeded, Threshold, threshold

__all__ = [
    "CONFIRMING_CHECKS",
    "LEAST_CHECKS",
    "RISK",
    "ChecksNeeded",
    "Estimate",
    "Sample",
    "Stakes",
    "Threshold",
    "binomial",
    "is_contradicted",
    "mean",
    "ratio",
    "threshold",
]
