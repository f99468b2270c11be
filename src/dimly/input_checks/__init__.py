"""Check X and y before a fit for leaking columns, confounded columns, and labels that are not a random sample."""
