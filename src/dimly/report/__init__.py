"""Render a diagnosis as an HTML report, with its tables and plots."""
