"""Compile the evidence into a function from class scores to a loss, its gradient and its curvature."""
