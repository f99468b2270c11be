"""Compares new rows with a model's training rows, to detect out-of-distribution rows and drift."""
