"""Measure the accuracy and value of each source, voter and rule, and find statements that look wrong."""
