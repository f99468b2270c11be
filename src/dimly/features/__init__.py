"""Encode a table's columns as a matrix of numbers."""
