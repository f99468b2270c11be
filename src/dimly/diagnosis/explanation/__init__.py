"""Explain a result: what marks each class, which classes are confused, and what the leftover rows are about."""
