"""Turn the results of a diagnosis into the sentences that the user reads."""
