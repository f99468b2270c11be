"""`dimly serve`: a saved model behind HTTP."""
