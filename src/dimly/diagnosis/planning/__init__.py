"""What to pay for next: forecasts of what more checks or another voter would gain."""
