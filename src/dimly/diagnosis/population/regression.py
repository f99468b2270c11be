"""From a formula and the rows' covariates to a table of coefficients. In a formula, `label` is the true class."""

import warnings
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from dimly import limits
from dimly.arrays import Array, digest, first
from dimly.diagnosis.audit import Audit
from dimly.errors import DimlyError, RowError, check_choice, listed, option, shown, suggestion, worded
from dimly.estimation import LEAST_CHECKS
from dimly.estimation.estimable import estimable_part
from dimly.estimation.regression import Coefficients, Model, Regression, Separated, checks_for
from dimly.supervision.inputs import as_column, common_index, pandas_index

LABEL = "label"
# With fewer effective checks behind a term, or fewer clusters, the intervals do not hold.
_CHECKS_A_TERM, _LEAST_CLUSTERS = 3, 5
NO_CHECKS, FEW_CHECKS, SEPARATED = (
    "no check bears on it",
    "too few checks bear on it",
    "its checks all have one outcome",
)
CHECK_MORE = worded("Check more rows, drawn at random.", "Check more rows, with dimly review.")


def regression_table(audit: Audit, formula: str, data: Any, family: str, cluster: Any, width: float | None) -> Any:
    """Return a line for each term. One that the checks cannot estimate has no figures, and a `note` that says why."""
    check_choice("family", family, ("linear", "logistic"))
    if not (width is None or (isinstance(width, Real) and 0 < width < np.inf)):
        raise DimlyError(f"{option('width', shown(width))}. Give the width that an interval may have, above 0.")
    check_enough(audit, LEAST_CHECKS)
    sample, frame = audit.sample, _covariates(audit, data)
    clusters, beliefs = cluster_numbers(audit, frame, cluster), audit.unchecked("labels")
    names, model, kind = _model(formula, frame, audit.classes, beliefs.argmax(axis=1), family == "logistic")
    truth = kind[audit.checks.truth]
    _check_terms(names, model, truth, sample.checked)
    part = estimable_part(model, truth, sample.checked)
    notes = np.select([part.is_separated, ~part.is_determined], [SEPARATED, NO_CHECKS], "").astype(object)
    _check_some_term_is_left(names, notes)
    # What the terms leave of the checks measures the errors.
    check_enough(audit, len(part.columns) + LEAST_CHECKS // 2)
    try:
        regression = Regression(part.model, truth, sample, beliefs @ np.eye(kind.max() + 1)[kind], clusters)
    except Separated as error:
        raise _separated(names[part.columns[error.term]]) from None
    found = regression.corrected()
    notes[part.columns[(found.n_checks < _CHECKS_A_TERM) & part.is_determined[part.columns]]] = FEW_CHECKS
    _check_some_term_is_left(names, notes)
    weak_alone = _from_weak_labels(audit, part.model, kind, beliefs)
    table = pd.DataFrame(_figures(audit, found, regression.from_checks_alone(), weak_alone, width), part.columns)
    table = table.reindex(range(len(names))).mask(pd.Series(notes != ""), axis=0).assign(note=notes)
    table.attrs["rows_left_out"] = part.n_rows_left_out
    return table.set_axis(pd.Index(names, name="term"))


def _figures(
    audit: Audit, found: Coefficients, alone: Coefficients, weak_alone: Array, width: float | None
) -> dict[str, Array]:
    narrowing = np.divide(alone.error, found.error, out=np.ones(len(weak_alone)), where=found.error > 0)
    columns = {"estimate": found.value, "lower": found.lower, "upper": found.upper, "error": found.error}
    columns |= {"checks_alone": alone.value, "checks_lower": alone.lower, "checks_upper": alone.upper}
    columns |= {"weak_alone": weak_alone, "worth": audit.n_measuring * narrowing**2}
    if width is not None:
        columns["more_checks"] = checks_for(width, found, audit.n_measuring, audit.sample.n_rows)
    return columns


def _check_some_term_is_left(names: list[str], notes: Array) -> None:
    """Refuse a regression of which at most the intercept can be estimated."""
    asked = [number for number, name in enumerate(names) if name != "Intercept"] or [0]
    if all(notes[asked]):
        if notes[last := asked[-1]] == SEPARATED:
            raise _separated(names[last])
        raise DimlyError(
            f"{shown(names[last])} cannot be estimated, since {notes[last]}. {CHECK_MORE} Or merge its groups."
        )


def _separated(name: str) -> DimlyError:
    return DimlyError(
        f"Among the checked rows, {shown(name)} separates the outcome completely, so its logistic coefficient has no "
        f"finite value. {CHECK_MORE} Or merge its groups, or leave it out."
    )


def check_enough(audit: Audit, least: int) -> None:
    if audit.n_measuring < least:
        raise DimlyError(
            f"{audit.n_measuring:,} checked row(s) were drawn with known chances, and this estimate needs {least:,}. "
            f"{CHECK_MORE}"
        )


def variables_in(formula: str) -> set[str]:
    """The columns that it names, apart from the class."""
    import formulaic

    try:
        parsed = formulaic.Formula(formula)
        return {str(name).split(".")[0] for name in parsed.required_variables} - {LABEL}
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        raise _unreadable(formula, error) from None


def _unreadable(formula: str, why: object) -> DimlyError:
    return DimlyError(
        f"The formula {shown(formula)} cannot be used: {str(why).splitlines()[0].rstrip('.')}. Write it as in "
        "I(label == 'yes') ~ age + C(region), with `backticks` round a name that has spaces."
    )


def _covariates(audit: Audit, data: Any) -> Any:
    frame = pd.DataFrame(data.to_pandas() if hasattr(data, "to_pandas") else data)
    if len(frame) != audit.sample.n_rows:
        raise DimlyError(f"data has {len(frame):,} rows, but X has {audit.sample.n_rows:,}. Give a line for each row.")
    common_index(audit.index if audit.n_rows == len(frame) else None, pandas_index(data), "X and data")
    return frame.reset_index(drop=True)


def _column(frame: Any, name: str) -> Any:
    if name not in frame:
        raise DimlyError(f"There is no column {shown(name)}. {suggestion(name, frame.columns)}")
    if frame[name].isna().any():
        problem = f"The column {shown(name)}, {{row}}, is empty. Fill it in, or leave the row out of the fit."
        raise RowError(problem, first(frame[name].isna()))
    return frame[name]


def cluster_numbers(audit: Audit, frame: Any, cluster: Any) -> Array | None:
    """Return each row's cluster by number, from a column of the frame or a value for each row."""
    if cluster is None:
        return None
    if not isinstance(cluster, str):
        if len(values := as_column(cluster, "cluster")) != len(frame):
            raise DimlyError(f"cluster has {len(values):,} values for {len(frame):,} rows. Give one for each row.")
        frame, cluster = pd.DataFrame({"cluster": values.to_numpy()}), "cluster"
    clusters = np.asarray(pd.factorize(_column(frame, cluster))[0])
    if (count := len(np.unique(clusters[audit.sample.checked]))) < _LEAST_CLUSTERS:
        raise DimlyError(
            f"The checks lie in {count} cluster(s) of {shown(cluster)}, and clustered errors need {_LEAST_CLUSTERS}. "
            "Make it a term of the formula instead."
        )
    return clusters


def _model(
    formula: str, frame: Any, classes: list[Any], likeliest: Array, is_logistic: bool
) -> tuple[list[str], Model, Array]:
    """Return the terms' names, the model, and each class's number there, which it shares with those that are alike."""
    import formulaic

    if not isinstance(formula, str) or "~" not in formula:
        raise _unreadable(formula, "it has no outcome before a ~")
    # A column's own name may hold a dot.
    names = [name for name in frame if isinstance(name, str) and name != LABEL and name in formula]
    for name in sorted(variables_in(formula) - {one.split(".")[0] for one in names if "." in one}):
        _column(frame, name)

    def with_class(numbers: Array) -> Any:
        labels = (
            pd.Categorical.from_codes(numbers, classes) if isinstance(classes[0], str) else np.array(classes)[numbers]
        )
        return frame[names].assign(**{LABEL: labels})

    # A category is made of the values that occur, so every class must.
    absent = np.setdiff1d(np.arange(len(classes)), likeliest)
    repeated = np.flatnonzero(pd.Series(likeliest).duplicated())[: len(absent)]
    likeliest = likeliest.copy()
    likeliest[repeated] = absent[: len(repeated)]
    versions, kind = dict[str, tuple[Array, Array]](), []
    try:
        with warnings.catch_warnings(action="ignore"):
            spec = formulaic.model_matrix(formula, with_class(likeliest), context={}, na_action="raise").model_spec
            for k in range(len(classes)):
                matrices = spec.get_model_matrix(with_class(np.full(len(frame), k)), context={})
                own = matrices.rhs.to_numpy(dtype=float), matrices.lhs.to_numpy(dtype=float)
                versions.setdefault(key := digest(own), own)
                kind.append(list(versions).index(key))
                limits.check(
                    "Rows times terms times classes",
                    len(versions) * own[0].size,
                    limits.REGRESSION_CELLS,
                    "Use fewer terms.",
                )
    except DimlyError:
        raise
    except (formulaic.errors.FormulaicError, ValueError, TypeError, AttributeError) as error:
        raise _unreadable(formula, error) from None
    terms, outcome = map(np.array, zip(*versions.values(), strict=True))
    if len(versions) == 1:
        raise DimlyError(
            f"The formula {shown(formula)} is the same for every class. In it, `label` is one of {listed(classes, 12)}."
        )
    if outcome.shape[2] != 1 or not terms.shape[2]:
        raise _unreadable(formula, "it needs one number as its outcome, and a term")
    if not (np.isfinite(terms).all() and np.isfinite(outcome).all()):
        raise _unreadable(formula, "it gives an infinite value for some row")
    if is_logistic and not np.isin(outcome, (0, 1)).all():
        raise _unreadable(formula, "a logistic outcome must be true or false")
    return list(spec.rhs.column_names), Model(terms, outcome[..., 0], is_logistic), np.array(kind)


def _check_terms(names: list[str], model: Model, truth: Array, checked: Array) -> None:
    """Refuse a term that is redundant on all rows, and an outcome that never varies."""
    every = model.terms.reshape(-1, len(names))
    triangle = np.linalg.qr(every / np.maximum(np.linalg.norm(every, axis=0), 1e-300), mode="r")
    if (is_redundant := np.abs(np.pad(np.diag(triangle), (0, len(names) - len(triangle)))) < 1e-7).any():
        raise DimlyError(
            f"{shown(names[first(is_redundant)])} is constant, or follows from the terms before it. Leave it out."
        )
    if np.ptp(model.outcome[truth, checked]) == 0:
        raise DimlyError(f"The outcome is the same on every checked row, so there is no fit. {CHECK_MORE}")


def _from_weak_labels(audit: Audit, model: Model, kind: Array, beliefs: Array) -> Array:
    """Take the majority vote for the truth, or the likeliest class where nobody voted. It is NaN if that separates."""
    labels = (audit.given.tally(np.arange(len(beliefs))) + 1e-3 * beliefs).argmax(axis=1)
    try:
        return model.solved(np.eye(len(model.terms))[:, kind[labels]])
    except Separated:
        return np.full(model.terms.shape[2], np.nan)
