"""Accuracy on real data, beside the specialist tools. Run it with `python -m benchmarks.accuracy DATA`."""
