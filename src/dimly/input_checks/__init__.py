"""Checks of X and y before a fit: leaking columns, confounded columns, and labels that are no random sample."""
