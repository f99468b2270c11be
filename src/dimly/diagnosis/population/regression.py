"""Fit a regression formula in which `label` is the true class, with coefficients corrected by the checks."""

import warnings
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from dimly import limits
from dimly.arrays import Array, digest, first_true
from dimly.diagnosis.audit import Audit
from dimly.errors import (
    DimlyError,
    RowError,
    check_choice,
    did_you_mean,
    format_list,
    option,
    python_or_cli,
    short_repr,
)
from dimly.estimation import MIN_CHECKS
from dimly.estimation.estimable import estimable_part
from dimly.estimation.regression import (
    Coefficients,
    Regression,
    RegressionDesign,
    SeparationError,
    checks_needed_for_width,
)
from dimly.supervision.inputs import as_column, common_index, pandas_index

# The name of the true class in a formula.
LABEL = "label"
# The intervals are not valid with fewer effective checks for a term than this, or with fewer clusters.
_MIN_CHECKS_PER_TERM, _MIN_CLUSTERS = 3, 5
# The values of the `note` column, for a term that cannot be estimated.
NO_CHECKS, FEW_CHECKS, SEPARATED = (
    "no check bears on it",
    "too few checks bear on it",
    "its checks all have one outcome",
)
CHECK_MORE = python_or_cli("Check more rows, drawn at random.", "Check more rows, with dimly review.")


def regression_table(audit: Audit, formula: str, data: Any, family: str, cluster: Any, width: float | None) -> Any:
    """Fit `formula`, and return a table of coefficients with the columns that `Diagnosis.regression` describes.

    1. Build the design matrix and the outcome for each class that a row could have.
    2. Keep the terms that the checked rows determine. The others get no figures, and a `note` that says why.
    3. Fit on the held-out probabilities of all rows, and correct the fit by the checks.
    4. For comparison, fit on the checks alone and on the weak labels alone.
    """
    check_choice("family", family, ("linear", "logistic"))
    if not (width is None or (isinstance(width, Real) and 0 < width < np.inf)):
        raise DimlyError(f"{option('width', short_repr(width))}. Give the wanted width of the intervals, above 0.")
    require_random_checks(audit, MIN_CHECKS)
    sample, frame = audit.sample, _covariates(audit, data)
    clusters, probabilities = cluster_numbers(audit, frame, cluster), audit.held_out_probabilities("labels")
    names, model, version_of_class = _build_model(
        formula, frame, audit.classes, probabilities.argmax(axis=1), family == "logistic"
    )
    truth = version_of_class[audit.checks.truth]
    _check_terms(names, model, truth, sample.checked)
    estimable = estimable_part(model, truth, sample.checked)
    notes = np.select([estimable.is_separated, ~estimable.is_determined], [SEPARATED, NO_CHECKS], "").astype(object)
    _check_some_term_is_left(names, notes)
    # The standard errors need residual degrees of freedom: more checks than terms.
    require_random_checks(audit, len(estimable.columns) + MIN_CHECKS // 2)
    try:
        regression = Regression(
            estimable.model,
            truth,
            sample,
            probabilities @ np.eye(version_of_class.max() + 1)[version_of_class],
            clusters,
        )
    except SeparationError as error:
        raise _separation_error(names[estimable.columns[error.term]]) from None
    corrected = regression.corrected()
    notes[
        estimable.columns[(corrected.n_checks < _MIN_CHECKS_PER_TERM) & estimable.is_determined[estimable.columns]]
    ] = FEW_CHECKS
    _check_some_term_is_left(names, notes)
    weak_alone = _naive_coefficients(audit, estimable.model, version_of_class, probabilities)
    table = pd.DataFrame(
        _coefficient_columns(audit, corrected, regression.from_checks_alone(), weak_alone, width), estimable.columns
    )
    table = table.reindex(range(len(names))).mask(pd.Series(notes != ""), axis=0).assign(note=notes)
    table.attrs["rows_left_out"] = estimable.n_rows_left_out
    return table.set_axis(pd.Index(names, name="term"))


def _coefficient_columns(
    audit: Audit, corrected: Coefficients, checks_alone: Coefficients, weak_alone: Array, width: float | None
) -> dict[str, Array]:
    """Return the numeric columns of the regression table. `worth` is how many checks alone would be as precise."""
    error_ratio = np.divide(
        checks_alone.error, corrected.error, out=np.ones(len(weak_alone)), where=corrected.error > 0
    )
    columns = {
        "estimate": corrected.value,
        "lower": corrected.lower,
        "upper": corrected.upper,
        "error": corrected.error,
    }
    columns |= {
        "checks_alone": checks_alone.value,
        "checks_lower": checks_alone.lower,
        "checks_upper": checks_alone.upper,
    }
    columns |= {"weak_alone": weak_alone, "worth": audit.n_random_checks * error_ratio**2}
    if width is not None:
        columns["more_checks"] = checks_needed_for_width(width, corrected, audit.n_random_checks, audit.sample.n_rows)
    return columns


def _check_some_term_is_left(names: list[str], notes: Array) -> None:
    """Raise DimlyError if no term other than the intercept can be estimated, or a lone intercept cannot."""
    asked = [number for number, name in enumerate(names) if name != "Intercept"] or [0]
    if all(notes[asked]):
        if notes[last := asked[-1]] == SEPARATED:
            raise _separation_error(names[last])
        raise DimlyError(
            f"{short_repr(names[last])} cannot be estimated, since {notes[last]}. {CHECK_MORE} Or merge its groups."
        )


def _separation_error(name: str) -> DimlyError:
    """Return the error for a logistic term that separates the outcome on the checked rows."""
    return DimlyError(
        f"Among the checked rows, {short_repr(name)} separates the outcome completely, so its logistic coefficient has "
        f"no finite value. {CHECK_MORE} Or merge its groups, or leave it out."
    )


def require_random_checks(audit: Audit, minimum: int) -> None:
    """Raise DimlyError if fewer than `minimum` checks were drawn at random and answered."""
    if audit.n_random_checks < minimum:
        raise DimlyError(
            f"{audit.n_random_checks:,} checked row(s) were drawn at random, but this estimate needs {minimum:,}. "
            f"{CHECK_MORE}"
        )


def variables_in(formula: str) -> set[str]:
    """Return the names of the columns that `formula` uses, other than `label`."""
    import formulaic

    try:
        parsed = formulaic.Formula(formula)
        return {str(name).split(".")[0] for name in parsed.required_variables} - {LABEL}
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        raise _formula_error(formula, error) from None


def _formula_error(formula: str, why: object) -> DimlyError:
    """Return the error for a formula that cannot be used, with the reason and an example."""
    return DimlyError(
        f"The formula {short_repr(formula)} cannot be used: {str(why).splitlines()[0].rstrip('.')}. Write it as in "
        "I(label == 'yes') ~ age + C(region), with `backticks` around a name that has spaces."
    )


def _covariates(audit: Audit, data: Any) -> Any:
    """Return `data` as a DataFrame indexed from 0, or raise DimlyError if its rows do not match those of X."""
    frame = pd.DataFrame(data.to_pandas() if hasattr(data, "to_pandas") else data)
    if len(frame) != audit.sample.n_rows:
        raise DimlyError(f"data has {len(frame):,} rows, but X has {audit.sample.n_rows:,}. Give a line for each row.")
    common_index(audit.index if audit.n_rows == len(frame) else None, pandas_index(data), "X and data")
    return frame.reset_index(drop=True)


def _complete_column(frame: Any, name: str) -> Any:
    """Return a column of `frame`, or raise DimlyError if it is absent or has a missing value."""
    if name not in frame:
        raise DimlyError(f"There is no column {short_repr(name)}. {did_you_mean(name, frame.columns)}")
    if frame[name].isna().any():
        problem = f"The column {short_repr(name)}, {{row}}, is empty. Fill it in, or leave the row out of the fit."
        raise RowError(problem, first_true(frame[name].isna()))
    return frame[name]


def cluster_numbers(audit: Audit, frame: Any, cluster: Any) -> Array | None:
    """Return each row's cluster index, for clustered standard errors, or None if `cluster` is None.

    `cluster` is a column of `frame`, or a value for each row. DimlyError is raised if the checks lie in too few
    clusters.
    """
    if cluster is None:
        return None
    if not isinstance(cluster, str):
        if len(values := as_column(cluster, "cluster")) != len(frame):
            raise DimlyError(f"cluster has {len(values):,} values for {len(frame):,} rows. Give one for each row.")
        frame, cluster = pd.DataFrame({"cluster": values.to_numpy()}), "cluster"
    clusters = np.asarray(pd.factorize(_complete_column(frame, cluster))[0])
    if (count := len(np.unique(clusters[audit.sample.checked]))) < _MIN_CLUSTERS:
        raise DimlyError(
            f"The checks lie in {count} cluster(s) of {short_repr(cluster)}, but clustered errors need "
            f"{_MIN_CLUSTERS}. Leave out the cluster, or in a regression make it a term of the formula."
        )
    return clusters


def _build_model(
    formula: str, frame: Any, classes: list[Any], likeliest: Array, is_logistic: bool
) -> tuple[list[str], RegressionDesign, Array]:
    """Evaluate `formula` on all rows once for each class, as if every row had that class.

    Classes that give the same design matrix and outcome share one version of them. Return the terms' names, the
    `RegressionDesign` that holds the versions, and each class's index among the versions.
    """
    import formulaic

    if not isinstance(formula, str) or "~" not in formula:
        raise _formula_error(formula, "it has no outcome before a ~")
    # A column's name may contain a dot, which `variables_in` takes for an attribute access.
    names = [name for name in frame if isinstance(name, str) and name != LABEL and name in formula]
    for name in sorted(variables_in(formula) - {column.split(".")[0] for column in names if "." in column}):
        _complete_column(frame, name)

    def with_class(numbers: Array) -> Any:
        """Return the formula's columns, with `label` set to the classes at these indices."""
        labels = (
            pd.Categorical.from_codes(numbers, classes) if isinstance(classes[0], str) else np.array(classes)[numbers]
        )
        return frame[names].assign(**{LABEL: labels})

    # formulaic takes a category's levels from the values that occur, so every class must occur on some row.
    absent = np.setdiff1d(np.arange(len(classes)), likeliest)
    repeated = np.flatnonzero(pd.Series(likeliest).duplicated())[: len(absent)]
    likeliest = likeliest.copy()
    likeliest[repeated] = absent[: len(repeated)]
    versions, version_of_class = dict[str, tuple[Array, Array]](), []
    try:
        with warnings.catch_warnings(action="ignore"):
            spec = formulaic.model_matrix(formula, with_class(likeliest), context={}, na_action="raise").model_spec
            for k in range(len(classes)):
                matrices = spec.get_model_matrix(with_class(np.full(len(frame), k)), context={})
                version = matrices.rhs.to_numpy(dtype=float), matrices.lhs.to_numpy(dtype=float)
                versions.setdefault(key := digest(version), version)
                version_of_class.append(list(versions).index(key))
                limits.check(
                    "Rows times terms times classes",
                    len(versions) * version[0].size,
                    limits.REGRESSION_CELLS,
                    "Use fewer terms.",
                )
    except DimlyError:
        raise
    except (formulaic.errors.FormulaicError, ValueError, TypeError, AttributeError) as error:
        raise _formula_error(formula, error) from None
    terms, outcome = map(np.array, zip(*versions.values(), strict=True))
    if len(versions) == 1:
        raise DimlyError(
            f"The formula {short_repr(formula)} is the same for every class. In it, `label` is one of "
            f"{format_list(classes, 12)}."
        )
    if outcome.shape[2] != 1 or not terms.shape[2]:
        raise _formula_error(formula, "it needs one number as its outcome, and at least one term")
    if not (np.isfinite(terms).all() and np.isfinite(outcome).all()):
        raise _formula_error(formula, "it gives an infinite value for some row")
    if is_logistic and not np.isin(outcome, (0, 1)).all():
        raise _formula_error(formula, "a logistic outcome must be true or false")
    return (
        list(spec.rhs.column_names),
        RegressionDesign(terms, outcome[..., 0], is_logistic),
        np.array(version_of_class),
    )


def _check_terms(names: list[str], model: RegressionDesign, truth: Array, checked: Array) -> None:
    """Raise DimlyError if a term is collinear with earlier ones, or the outcome is constant on the checks."""
    design = model.terms.reshape(-1, len(names))
    triangle = np.linalg.qr(design / np.maximum(np.linalg.norm(design, axis=0), 1e-300), mode="r")
    if (is_redundant := np.abs(np.pad(np.diag(triangle), (0, len(names) - len(triangle)))) < 1e-7).any():
        raise DimlyError(
            f"{short_repr(names[first_true(is_redundant)])} is constant, or follows from the terms before it. Leave it "
            "out."
        )
    if np.ptp(model.outcome[truth, checked]) == 0:
        raise DimlyError(f"The outcome is the same on every checked row, so nothing can be fitted. {CHECK_MORE}")


def _naive_coefficients(audit: Audit, model: RegressionDesign, version_of_class: Array, probabilities: Array) -> Array:
    """Return the naive coefficients, which treat the majority vote as the true class.

    The most probable class breaks ties, and stands in where nobody voted. The result is NaN if those labels separate a
    logistic outcome.
    """
    labels = (audit.given.tally(np.arange(len(probabilities))) + 1e-3 * probabilities).argmax(axis=1)
    try:
        return model.solve(np.eye(len(model.terms))[:, version_of_class[labels]])
    except SeparationError:
        return np.full(model.terms.shape[2], np.nan)
