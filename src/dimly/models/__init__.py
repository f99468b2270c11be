"""Maps from features to scores. No model knows a kind of supervision."""
