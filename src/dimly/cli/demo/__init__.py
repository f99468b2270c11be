"""`dimly demo`. Its weak labels are simulated, so that it needs no download."""
