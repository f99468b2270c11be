"""Whether to trust a result. Each subpackage answers one question from an `Audit`. Start at `diagnose.py`."""
