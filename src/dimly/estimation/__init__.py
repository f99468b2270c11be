"""Estimators and confidence intervals for all rows from a sample of checked rows. They use only arrays, not models."""

from dimly.estimation.means import Z_95, Estimate, mean, ratio, wilson_interval
from dimly.estimation.sample import CONFIRMING_CHECKS, MIN_CHECKS, Sample, SamplingPriorities
from dimly.estimation.sequential import RISK, is_contradicted
from dimly.estimation.thresholds import ChecksNeeded, Threshold, find_threshold

__all__ = [
    "CONFIRMING_CHECKS",
    "MIN_CHECKS",
    "RISK",
    "Z_95",
    "ChecksNeeded",
    "Estimate",
    "Sample",
    "SamplingPriorities",
    "Threshold",
    "find_threshold",
    "is_contradicted",
    "mean",
    "ratio",
    "wilson_interval",
]
