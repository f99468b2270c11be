"""Estimate quantities of the whole population: class shares, regression coefficients and leaderboards."""
