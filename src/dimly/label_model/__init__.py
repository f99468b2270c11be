"""The label model: how far to trust each source and the features, and the posterior. Start at `model.py`."""
