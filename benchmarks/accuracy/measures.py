"""What is measured of predictions. Only these functions, and the ceilings, see the true labels."""

import numpy as np
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import confusion_matrix, roc_auc_score


def by_class(model, X, classes):
    """The model's probabilities with a column for each of `classes`, some of which it may never have seen."""
    result = np.zeros((X.shape[0], len(classes)))
    result[:, np.searchsorted(classes, model.classes_)] = model.predict_proba(X)
    return result


def calibration_error(probabilities, truth):
    """The expected gap between confidence and accuracy, over 15 bins of equal width."""
    confidence, right = probabilities.max(axis=1), probabilities.argmax(axis=1) == truth
    return np.abs(np.bincount(np.minimum(confidence * 15, 14).astype(int), confidence - right)).sum() / len(truth)


def of_probabilities(probabilities, truth):
    chance = probabilities[np.arange(len(truth)), truth]
    accuracy = float(np.mean(probabilities.argmax(axis=1) == truth))
    measures = {
        "accuracy": accuracy,
        "error": 1 - accuracy,
        "log loss": float(-np.log(np.maximum(chance, 1e-6)).mean()),
        "calibration": float(calibration_error(probabilities, truth)),
    }
    if probabilities.shape[1] == 2:
        measures["AUC"] = float(roc_auc_score(truth, probabilities[:, 1]))
    return measures


def matched_accuracy(clusters, truth):
    table = confusion_matrix(truth, clusters)
    return {"accuracy": float(table[linear_sum_assignment(-table)].sum() / len(truth))}


def averaged(results):
    results = list(results)
    return {
        name: float(np.mean([result[name] for result in results]))
        for name in results[0]
        if all(name in result for result in results)
    }
