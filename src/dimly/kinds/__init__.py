"""One file for each kind of evidence: its constructors, likelihood, parameters, paper reading and findings."""
