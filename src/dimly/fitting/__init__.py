"""From encoded rows and evidence to a `FitState`. Start at `procedure.py`."""
