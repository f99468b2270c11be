"""Model selection and the final fit, from encoded rows and evidence to a `FitState`. Start at `procedure.py`."""
