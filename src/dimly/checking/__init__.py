"""Sampling rows for a person to check, and the append-only record of the answers. Start reading at `checks.py`."""
