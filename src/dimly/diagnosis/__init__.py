"""Judge whether a fitted model and its labels can be trusted.

Start at `diagnose.py`. Each subpackage answers one question, from the held-out predictions in an `Audit`.
"""
