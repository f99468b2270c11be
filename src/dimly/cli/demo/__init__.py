"""`dimly demo`: a whole project on simulated tickets, which needs no download and no server."""
