"""`diagnose`: whether to trust a model, from the evidence alone."""

from numbers import Real
from typing import Any

from dimly.arrays import Label
from dimly.diagnosis.audit import Audit
from dimly.diagnosis.clusters.diagnosis import ClusterDiagnosis
from dimly.diagnosis.diagnosis import Diagnosis
from dimly.diagnosis.multilabel import MultiLabelDiagnosis
from dimly.errors import DimlyError
from dimly.estimators.base import state_of, whole_number
from dimly.estimators.classifier import WeakClassifier
from dimly.estimators.clustering import WeakClustering
from dimly.estimators.multilabel import WeakMultiLabelClassifier
from dimly.estimators.scoring import unwrapped
from dimly.fitting.state import USUAL_TARGET
from dimly.parallel import single_threaded_blas


def diagnose(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    budget: int = 100,
    adjacency: Any = None,
    accuracy: float = USUAL_TARGET,
    focus: Any = None,
) -> Any:
    """Judge a fitted model by the rows and the evidence that it was fitted on. No true label is needed.

    It returns a `Diagnosis`. For several labels a row, `.labels` has one for each, and `.by_label` sums them up.
    For a clustering it has `verdict`, `clusters`, `classes`, `typical`, `drivers`, `close_pairs` and `map`.

    Parameters
    ----------
    model : A fitted estimator of dimly's, or a pipeline or search that ends in one.
    X, y, adjacency : What was given to `fit`.
    budget : The number of labels or tests that `.next` may ask for.
    accuracy : What the rows in `.accepted` must reach.
    focus : A class whose precision and recall the verdict should lead with.

    Examples
    --------
    >>> import dimly
    >>> X, y = [[0], [0.1], [5], [5.1]], dimly.coarse(["pet", "pet", "fox", "fox"], {"pet": ["cat", "dog"], "fox": []})
    >>> "not determined" in dimly.diagnose(dimly.WeakClassifier().fit(X, y), X, y).verdict
    True
    """
    model, X = unwrapped(model, X)
    if not (isinstance(accuracy, Real) and 0 < accuracy < 1):
        raise DimlyError(f"accuracy={accuracy!r} is no share above 0 and below 1. Give one such as 0.95.")
    if (focus is not None or accuracy != USUAL_TARGET) and isinstance(model, WeakClustering | WeakMultiLabelClassifier):
        raise DimlyError("A focus and a target accuracy need one class a row. Leave them out.")
    if isinstance(model, WeakClustering):
        return ClusterDiagnosis(model, X)
    if isinstance(model, WeakMultiLabelClassifier):
        with single_threaded_blas():
            return MultiLabelDiagnosis(_audits(model, X, y), whole_number("budget", budget, 1))
    if not isinstance(model, WeakClassifier):
        raise DimlyError(f"diagnose needs a fitted WeakClassifier or WeakClustering, not {type(model).__name__}.")
    with single_threaded_blas():
        return Diagnosis(Audit(model, X, y, adjacency), whole_number("budget", budget, 1), float(accuracy), focus)


def _audits(model: WeakMultiLabelClassifier, X: Any, y: Any) -> dict[Label, Audit]:
    labels, parts = model.split(y, state_of(model).classes)
    audits: dict[Label, Audit] = {}
    for label, one, part in zip(labels, model.estimators_, parts, strict=True):
        audits[label] = Audit(one, X, part, None, audits[labels[0]].encoded if audits else None)
    return audits
