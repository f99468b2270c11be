"""Write the report: one offline HTML file with the verdict first, whose size does not grow with the rows."""

import os
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import pandas as pd

from dimly.archive import atomic_write
from dimly.diagnosis.accuracy.by_batch import BatchAccuracy
from dimly.diagnosis.clusters.diagnosis import ClusterDiagnosis
from dimly.diagnosis.diagnosis import Diagnosis
from dimly.diagnosis.multilabel import MultiLabelDiagnosis
from dimly.diagnosis.planning.plan import Plan
from dimly.errors import DimlyError
from dimly.report import plots, tables
from dimly.version import __version__

# The most suspect statements, and rows to label next, that the report lists.
_MAX_LINES = 10


def write_report(
    diagnosis: Diagnosis | MultiLabelDiagnosis | ClusterDiagnosis,
    path: str | os.PathLike[str],
    *,
    shares: Mapping[str, Any] | None = None,
    row_names: Any = None,
    title: str | None = None,
    districts: Any = None,
    notes: Sequence[str] = (),
    batches: BatchAccuracy | None = None,
    plan: Plan | None = None,
    in_folder: bool = False,
) -> None:
    """Write a diagnosis as one HTML page that needs no network.

    Parameters
    ----------
    diagnosis : The result of `diagnose`.
    path : The file to write.
    shares : Tables from `diagnosis.shares(by)`, keyed by their titles.
    row_names : A name for each row, to show in place of its position.
    title : The name of the data set, for the page's title.
    districts : A table from `diagnosis.districts(by)`.
    notes : Sentences on how the labels were made, to show in the section on that.
    batches : The accuracy of each batch, from `dimly update`.
    plan : The forecast from `dimly plan`.
    in_folder : Whether to explain the other files of a result's folder.

    Examples
    --------
    >>> import dimly
    >>> import tempfile
    >>> X, y = [[0], [0.1], [5], [5.1]], ["cat", "cat", "dog", "dog"]
    >>> model = dimly.WeakClassifier().fit(X, y)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     dimly.write_report(dimly.diagnose(model, X, y), f"{folder}/report.html", title="pets")
    """
    if not isinstance(diagnosis, Diagnosis | MultiLabelDiagnosis | ClusterDiagnosis):
        raise DimlyError("write_report needs the result of dimly.diagnose(model, X, y). Call that first.")
    # A Series would look its values up by its index, and not by position.
    row_names = None if row_names is None else list(row_names)
    values: dict[str, Any] = {"diagnosis": diagnosis, "judgement": diagnosis.judgement, "flags": []}
    if isinstance(diagnosis, ClusterDiagnosis):
        template = "clusters.html"
    elif isinstance(diagnosis, MultiLabelDiagnosis):
        template = "labels.html"
        values |= {
            "voters": tables.without_rules(diagnosis.annotators, diagnosis.rules),
            "suspects": _with_row_names(diagnosis.suspects.head(_MAX_LINES), row_names),
        }
    else:
        template, suspects = "classifier.html", diagnosis.suspects.query("doubt >= 0.3").head(_MAX_LINES)
        values |= {
            "judgement": diagnosis.verdict_with_shares((shares or {}).values()),
            "flags": harmful_source_warnings(diagnosis),
            "voters": tables.without_rules(diagnosis.annotators, diagnosis.rules),
            "districts": districts,
            "row_names": row_names,
            "notes": notes,
            "batches": batches,
            "plan": plan,
            "in_folder": in_folder,
            "asked_shares": shares or {},
            "shares": {"Class shares": diagnosis.shares()} if diagnosis.has_shares else {},
            "suspects": _with_row_names(diagnosis.with_text(suspects), row_names),
            "next": _with_row_names(diagnosis.with_text(diagnosis.next.head(_MAX_LINES)), row_names),
        }
    page = _render(template, f"dimly report on {title}" if title else "dimly report", **values)
    with atomic_write(Path(path)) as temporary:
        temporary.write_text(page, encoding="utf-8", errors="replace")


class EstimateSection(NamedTuple):
    """One section of the page of estimates: a title, a note, a table (`lines`) and a plot as SVG."""

    title: str
    note: str
    lines: Any
    plot: str


def estimates_page(title: str, parts: Sequence[EstimateSection], methods: str) -> str:
    """Return the HTML page of `dimly estimate`: a section for each of `parts`, and then the methods."""
    return _render("estimates.html", f"dimly estimates on {title}", judgement=None, parts=parts, methods=methods)


@cache
def _templates() -> jinja2.Environment:
    """Return the Jinja environment, in which templates can call the modules `plots` and `tables`."""
    templates = jinja2.Environment(loader=jinja2.PackageLoader("dimly.report"), autoescape=True, trim_blocks=True)
    templates.filters |= {"cell": _format_cell, "filled": _drop_empty_columns}
    templates.globals |= {"plots": plots, "tables": tables, "version": __version__}
    return templates


def _render(template: str, title: str, **values: Any) -> str:
    """Render an HTML template with these values."""
    return _templates().get_template(template).render(title=title, **values)


def _format_cell(value: Any) -> str:
    """Format a value as at most 200 characters of text. A missing value is empty, and a float has 3 decimals."""
    text = "" if pd.isna(value) is True else f"{value:.3f}" if isinstance(value, float) else str(value)
    return text if len(text) <= 200 else text[:199] + "…"


def _drop_empty_columns(frame: Any) -> Any:
    """Return the table without the columns that are empty on every line."""
    frame = frame.astype(object)
    return frame.loc[:, (frame.notna() & (frame != "")).any()]


def _with_row_names(table: Any, row_names: Any) -> Any:
    """Return the table with each position in its `row` column replaced by the row's name, if there are names."""
    top = table.astype({"row": object})
    return (
        top if row_names is None else top.assign(row=[None if pd.isna(row) else row_names[row] for row in top["row"]])
    )


def harmful_source_warnings(diagnosis: Diagnosis) -> list[str]:
    """Return a warning for each source that is shown to make the result worse."""
    harmful = diagnosis.sources[diagnosis.sources["flag"].str.startswith("harms")]
    return [
        f"The source {name!r} is harmful: the result is better without it. Check it, or leave it out."
        for name in harmful["source"]
    ]
