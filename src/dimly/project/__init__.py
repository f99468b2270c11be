"""A folder of results, and every command on it. No other code writes into such a folder. Start at `project.py`."""
