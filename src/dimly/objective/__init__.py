"""Supervision compiled to a function of scores: loss, gradient and curvature out."""
