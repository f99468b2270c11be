"""The kinds of evidence, each with its constructor, likelihood, parameters, allowed sets and findings."""
