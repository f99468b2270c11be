"""Measure the accuracy and calibration of a result, and decide which labels can be accepted unchecked."""
