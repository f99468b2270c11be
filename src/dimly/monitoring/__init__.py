"""Comparing new rows with a model's training rows: out-of-distribution rows, and drift."""
