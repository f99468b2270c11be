"""The label model, which weights the sources and the features to give the posterior. Start at `model.py`."""
