"""The HTTP service behind `dimly serve`, which returns a saved model's predictions."""
