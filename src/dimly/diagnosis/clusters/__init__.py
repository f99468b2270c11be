"""What a clustering has found: whether its clusters are real, and what to call them."""
