"""Which rows a person is asked about, and the record of what they answered. Start at `checks.py`."""
