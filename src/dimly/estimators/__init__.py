"""The scikit-learn estimators, with their cross-validation, scoring, prediction, saving and loading."""
