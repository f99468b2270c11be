"""The scikit-learn front doors."""
