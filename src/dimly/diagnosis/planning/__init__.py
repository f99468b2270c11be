"""Forecast how much accuracy more checks or more votes would add, to decide how to spend a budget."""
