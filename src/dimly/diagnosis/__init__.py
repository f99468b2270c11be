"""Whether to trust a result, judged without true labels, and what to do next."""
