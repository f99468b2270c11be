"""Define `WeakClassifier`, the scikit-learn classifier for exact, noisy, partial and group-level labels."""

import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin
from sklearn.exceptions import DataConversionWarning
from sklearn.pipeline import Pipeline

from dimly import progress
from dimly.arrays import Array, Label, log_softmax, softmax
from dimly.errors import DimlyError, check_choice, did_you_mean, option, python_or_cli, short_repr
from dimly.estimators.base import CHOICES, WeakEstimator, settings_of, state_of, state_property, training_table
from dimly.estimators.export import export
from dimly.estimators.fit_steps import prepare, store_state, with_monitoring_summaries
from dimly.estimators.predictions import predict_rows
from dimly.estimators.scoring import accuracy, log_likelihood
from dimly.estimators.tuning import Tuning, check_tuning_installed
from dimly.features.encoder import table_for_pipeline
from dimly.fitting import procedure
from dimly.fitting.candidates import with_effort_raised_if_small
from dimly.fitting.problem import Problem
from dimly.fitting.recipes import Settings
from dimly.fitting.state import FitState
from dimly.kinds.descriptions import check_described
from dimly.kinds.labels import as_supervision
from dimly.kinds.presence_terms import log_complement
from dimly.label_model.recall import channel_tables
from dimly.models.sklearn_model import check_estimator_supported
from dimly.parallel import single_threaded_blas
from dimly.simplex.losses import ProperLoss
from dimly.supervision.classes import as_label
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import Evidence, classes_of, resolve_evidence
from dimly.supervision.groups import Groups, as_groups
from dimly.supervision.inputs import common_index, pandas_index
from dimly.supervision.order import validate_order
from dimly.supervision.roles import PseudoLabels
from dimly.supervision.target import OrdinalTarget


class WeakClassifier(ClassifierMixin, WeakEstimator[FitState]):  # type: ignore[misc]
    """A classifier that learns from weak supervision: exact, noisy, partial or group-level labels, votes and rules.

    It minimises the weighted sum of the statements' losses plus `alpha * |w|² / 2`, on columns that are divided by
    their range (García-García and Williamson, *Degrees of supervision*).

    Parameters
    ----------
    model : "auto" compares several models on held-out evidence, and averages the best. Or "linear", "kernel",
        "graph", "laplacian", "mixture", "trees", or a scikit-learn classifier that has `sample_weight` and
        `predict_proba`.
    principle : "likelihood" maximises the likelihood of the evidence, and "min_entropy" minimises the paper's eq. 24.
        "auto" is "likelihood" under log loss, and "min_entropy" under any other.
    loss : "log", "brier", "spherical", or a loss from `dimly.losses`.
    alpha : The regularisation strength. "auto" chooses it by cross-validation.
    random_state : The seed.
    unlabelled : How to use unlabelled rows: "ignore" them, "anneal" them under the paper's loss, or lower their
        "entropy". "auto" anneals where the balance or held-out evidence supports it.
    covariance : For a mixture: "full", "tied", "diagonal", "spherical" or "tied_spherical".
    max_iter : The maximum number of iterations at each annealing temperature.
    verbose : Whether to print progress on standard error.
    warm_start : Whether the next fit keeps the models and penalties, and starts from the last solution.
    embed : True, or a model's Hugging Face name or folder, to add pretrained text embeddings. True downloads
        all-MiniLM-L6-v2 once (23 MB).
    images : The columns that hold images, or a mapping from each to its model.
    order : The classes from lowest to highest, where they are ordered.
    other : The class of rows that belong to none of the others. It needs no example, rule or description.
    effort : "quick", "normal" or "thorough": how much the search tries. It counts work and not seconds, so that a
        seed gives reproducible results.
    tune : Whether to fine-tune the text model too, which implies `embed` and takes minutes. Predictions then average
        the tuned and the frozen model, unless checks show that to be worse. It needs the extra `tune`.

    Attributes
    ----------
    classes_ : The sorted classes, in the order of every array's columns.
    posterior_ : The training rows' class probabilities, given their features and their own evidence.
    probabilities_ : The training rows' probabilities from the features alone.
    channels_ : Each source's confusion matrix: how often it gives each answer for each true class.
    model_, alpha_, principle_, dependence_ : The leading model, its regularisation strength, the principle, and the
        within-group dependence that the fit used.
    converged_, n_iter_, objective_ : Whether the fit converged, and the leading model's iterations and final loss.
    notes_ : The fit's warnings.
    state_ : All of these, and the fit's findings, in one object.

    Examples
    --------
    >>> import dimly
    >>> y = dimly.candidates(["cat|lynx", "cat", None, "dog|lynx", "dog", None])
    >>> model = dimly.WeakClassifier().fit([[0], [0.1], [0.2], [5], [5.1], [5.2]], y)
    >>> model.predict([[0.3], [4.9]]).tolist()
    ['cat', 'dog']
    """

    posterior_, notes_, dependence_ = map(state_property, ("posterior", "notes", "dependence"))

    def __init__(
        self,
        model: str = "auto",
        principle: str = "auto",
        loss: str | ProperLoss = "log",
        alpha: float | str = "auto",
        random_state: Any = 0,
        *,
        unlabelled: str = "auto",
        covariance: str = "full",
        max_iter: int = 2000,
        verbose: bool = False,
        warm_start: bool = False,
        embed: Any = None,
        images: Any = None,
        order: Any = None,
        effort: str = "normal",
        other: Any = None,
        tune: bool = False,
    ) -> None:
        self.model = model
        self.principle = principle
        self.loss = loss
        self.alpha = alpha
        self.random_state = random_state
        self.unlabelled = unlabelled
        self.covariance = covariance
        self.max_iter = max_iter
        self.verbose = verbose
        self.warm_start = warm_start
        self.embed = embed
        self.images = images
        self.order = order
        self.effort = effort
        self.other = other
        self.tune = tune

    def fit(self, X: Any, y: Any, *, adjacency: Any = None) -> Self:
        """Fit the classifier to X and `y`, which is a `Supervision` or plain labels.

        `X` is an array, a sparse matrix, a data frame, or None for no features. `adjacency` is a rows-by-rows matrix of
        edge weights, which the graph models use in place of their own nearest-neighbour graph.
        """
        table, evidence, settings = read_inputs(self, X, y, adjacency)
        if self.tune:
            check_tuning_installed()
        with progress.log_to_stderr(self.verbose):
            with single_threaded_blas():
                prepared = prepare(self, table, evidence.classes, [evidence], adjacency is not None)
                encoder, table = prepared.encoder, prepared.table
                tuning = Tuning(self.embed, encoder, table, evidence, settings.seed) if self.tune else None
                problem = Problem(encoder, table, evidence, settings, prepared.last)
                state = with_monitoring_summaries(procedure.fit(problem, prepared.last), prepared, problem)
            store_state(state if tuning is None else tuning.run(state, problem, y), prepared)
        return self

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Write the fine-tuned transformer as a Hugging Face folder, with a model card that gives its accuracy."""
        export(state_of(self), Path(folder))

    @property
    def classes_(self) -> Array:
        """The sorted classes, in the order of the probability columns."""
        return np.array(state_of(self).classes)

    @property
    def channels_(self) -> dict[str, Any]:
        """Each source's confusion matrix as a data frame, by the source's name."""
        return channel_tables(state_of(self).sources, self.state_.classes)

    def predict_proba(self, X: Any) -> Array:
        """Return each row's class probabilities from the features alone, with shape (n_rows, n_classes)."""
        return self._probabilities(X)

    def predict(self, X: Any) -> Array:
        """Return each row's likeliest class from the features alone, or its median class if the classes are ordered."""
        return state_of(self).target.labels(self._probabilities(X))

    def predict_expected(self, X: Any) -> Array:
        """Return each row's expected value over ordered classes.

        A class counts as its own value if the classes are numbers, and otherwise as its rank from 1.
        """
        if not isinstance(target := state_of(self).target, OrdinalTarget):
            raise DimlyError("Only ordered classes have an expected value. Fit with order=[lowest, ..., highest].")
        return np.asarray(self._probabilities(X) @ target.values)

    def predict_posterior(self, X: Any, y: Any = None) -> Array:
        """Return each row's class probabilities, given its features and the evidence `y` about these rows.

        Each source keeps the reliability that the fit learnt, and a new voter gets the average of their source. `X` is
        None for a model without features. The fit's keywords are matched again, so a model with keywords needs no `y`.
        A fine-tuned transformer is not used here.
        """
        return predict_rows(self, X, y).posterior

    def predict_presence(self, X: Any, groups: Any) -> Any:
        """Return the probability that each group has at least one row of each class, as a data frame."""
        scores, groups = self._scores_and_groups(X, groups)
        log_absent = groups.membership @ log_complement(log_softmax(scores)).T
        exponent = np.maximum(groups.sizes, 1)[:, None] ** -self.dependence_
        return pd.DataFrame(-np.expm1(log_absent * exponent), groups.ids.rename("group"), self.classes_)

    def predict_shares(self, X: Any, groups: Any) -> Any:
        """Return a data frame, by group and class, of the expected share of the group's rows that have the class."""
        scores, groups = self._scores_and_groups(X, groups)
        self.state_.check_estimates_shares()
        groups = groups.select_by_id(groups.ids, "predict_shares")
        shares = groups.membership @ softmax(scores).T / groups.sizes[:, None]
        return pd.DataFrame(shares, groups.ids.rename("group"), self.classes_)

    def _scores_and_groups(self, X: Any, groups: Any) -> tuple[Array, Groups]:
        """Return the logits of X and the parsed groups, after checking that both describe the same rows."""
        groups, index = as_groups(groups, "groups")
        scores = state_of(self).scores(np.zeros((groups.n_rows, 0)) if X is None else X, type(self).__name__)
        if scores.shape[1] != groups.n_rows:
            raise DimlyError(
                f"X has {scores.shape[1]:,} rows, but groups has {groups.n_rows:,}. Give each row a group."
            )
        common_index(pandas_index(X), index, "X and groups")
        return scores, groups

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy on the labelled rows for plain labels, or `log_likelihood` for a `Supervision`."""
        if not isinstance(y, Supervision):
            return accuracy(self, X, y, sample_weight)
        if sample_weight is not None:
            raise DimlyError("sample_weight is for plain labels. Give each source of a Supervision its weight=.")
        return log_likelihood(self, X, y)


def read_inputs(
    model: WeakClassifier, X: Any, y: Any, adjacency: Any, classes: Any = None
) -> tuple[Any, Evidence, Settings]:
    """Validate the parameters and inputs, and return X as a table, y as `Evidence`, and the fit's settings.

    `classes` fixes the classes. By default they are those that y names.
    """
    if isinstance(model.model, str):
        check_choice("model", model.model, CHOICES["model"])
    else:
        check_estimator_supported(model.model)
    check_choice("unlabelled", model.unlabelled, CHOICES["unlabelled"])
    if not isinstance(model.tune, bool | np.bool_):
        raise DimlyError(f"tune={short_repr(model.tune)}. Give True or False, and name another encoder with embed=.")
    if model.tune and isinstance(model.model, Pipeline):
        raise DimlyError("tune=True cannot be used with a pipeline, which encodes the texts itself. Leave one out.")
    if y is None:
        raise DimlyError("fit requires y to be passed, but the target y is None. With no labels, use WeakClustering.")
    if getattr(y, "ndim", 1) == 2 and y.shape[1] == 1:
        warnings.warn("A column-vector y was passed when a 1d array was expected.", DataConversionWarning, stacklevel=3)
    pipeline_input = X if isinstance(model.model, Pipeline) else None
    table = None if X is None else training_table(X if pipeline_input is None else table_for_pipeline(X), None)
    supervision = as_supervision(y)
    table = training_table(None, supervision.n_rows) if table is None else table
    if model.order is None:
        evidence = resolve_evidence(supervision, table.shape[0], classes, _checked_other(model.other, supervision))
    elif model.other is not None:
        raise DimlyError(
            f"The catch-all class has no place in an order of classes. Leave out {python_or_cli('other=', '--other')}."
        )
    else:
        order = validate_order(model.order, classes or classes_of(supervision))
        evidence = resolve_evidence(supervision, table.shape[0], sorted(order)).with_class_order(order)
    common_index(pandas_index(table), supervision.index, "X and y")
    check_described(evidence)
    if not (any(source.weights.any() for source in evidence.sources) or evidence.of(PseudoLabels)):
        raise DimlyError(
            "y has no evidence with any weight. Label some rows, or use "
            f"{python_or_cli('WeakClustering', 'dimly cluster')}."
        )
    settings = settings_of(model, evidence.sources, adjacency, evidence.n_rows, model.unlabelled)
    settings = with_effort_raised_if_small(settings, evidence)
    return table, evidence, replace(settings, pipeline_input=pipeline_input)


def _checked_other(other: Any, y: Supervision) -> Label | None:
    """Return `other` as a label, or raise DimlyError if it is blank or differs from a class only in case or spacing."""
    if other is None:
        return None
    label, classes = as_label(other, "other"), classes_of(y)
    if not str(label).strip():
        raise DimlyError(f"{option('other')} needs a name for the class, such as 'none'.")
    if label not in classes and str(label).strip().casefold() in (str(name).strip().casefold() for name in classes):
        problem = "differs from a class only in case or spacing."
        raise DimlyError(f"{option('other', short_repr(label))} {problem} {did_you_mean(label, classes)}")
    return label
