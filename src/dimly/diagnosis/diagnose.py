"""`diagnose`, the entry point that builds the right diagnosis for a fitted estimator."""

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
from dimly.estimators.scoring import final_estimator
from dimly.fitting.state import DEFAULT_TARGET_ACCURACY
from dimly.parallel import single_threaded_blas


def diagnose(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    budget: int = 100,
    adjacency: Any = None,
    accuracy: float = DEFAULT_TARGET_ACCURACY,
    focus: Any = None,
) -> Any:
    """Assess whether a fitted model can be trusted, using the rows and evidence that it was fitted on.

    No true labels are needed. For a classifier it returns a `Diagnosis`. For a multi-label classifier, `.labels` has
    one `Diagnosis` for each label, and `.by_label` summarises them. For a clustering, the result has `verdict`,
    `clusters`, `classes`, `typical`, `drivers`, `close_pairs` and `map`.

    Parameters
    ----------
    model : A fitted dimly estimator, or a pipeline or search that ends in one.
    X, y, adjacency : The arguments that were given to `fit`.
    budget : The number of labels or tests that `.next` may ask for.
    accuracy : The target accuracy that the rows in `.accepted` must reach.
    focus : A class whose precision and recall the verdict should give first.

    Examples
    --------
    >>> import dimly
    >>> X, y = [[0], [0.1], [5], [5.1]], dimly.coarse(["pet", "pet", "fox", "fox"], {"pet": ["cat", "dog"], "fox": []})
    >>> "not determined" in dimly.diagnose(dimly.WeakClassifier().fit(X, y), X, y).verdict
    True
    """
    model, X = final_estimator(model, X)
    if not (isinstance(accuracy, Real) and 0 < accuracy < 1):
        raise DimlyError(f"accuracy={accuracy!r} must be above 0 and below 1. Give a share such as 0.95.")
    if (focus is not None or accuracy != DEFAULT_TARGET_ACCURACY) and isinstance(
        model, WeakClustering | WeakMultiLabelClassifier
    ):
        raise DimlyError("focus and accuracy do not apply to a clustering or a multi-label model. Leave them out.")
    if isinstance(model, WeakClustering):
        return ClusterDiagnosis(model, X)
    if isinstance(model, WeakMultiLabelClassifier):
        with single_threaded_blas():
            return MultiLabelDiagnosis(_audit_each_label(model, X, y), whole_number("budget", budget, 1))
    if not isinstance(model, WeakClassifier):
        raise DimlyError(f"diagnose needs a fitted dimly estimator, not {type(model).__name__}.")
    with single_threaded_blas():
        return Diagnosis(Audit(model, X, y, adjacency), whole_number("budget", budget, 1), float(accuracy), focus)


def _audit_each_label(model: WeakMultiLabelClassifier, X: Any, y: Any) -> dict[Label, Audit]:
    """Return an `Audit` of each label's binary classifier. The rows are encoded only once."""
    labels, supervisions = model.split(y, state_of(model).classes)
    audits: dict[Label, Audit] = {}
    for label, estimator, supervision in zip(labels, model.estimators_, supervisions, strict=True):
        audits[label] = Audit(estimator, X, supervision, None, audits[labels[0]].encoded if audits else None)
    return audits
