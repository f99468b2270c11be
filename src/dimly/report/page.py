"""The report: one offline HTML file, with the verdict first. Its size does not grow with the rows."""

import os
from collections.abc import Mapping
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd

from dimly.archive import replacing
from dimly.diagnosis.clusters import ClusterDiagnosis
from dimly.diagnosis.diagnosis import Diagnosis
from dimly.diagnosis.verdict import Verdict
from dimly.errors import DimlyError
from dimly.report import plots
from dimly.version import __version__

_LINES = 15
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1d2330; background: #fff; margin: 0 auto; padding: 1rem;
  max-width: 62rem; overflow-wrap: anywhere; }
h1 { font-size: 1.25rem; line-height: 1.3; margin: 0 0 .5rem; }
h2 { font-size: 1.1rem; margin: 2rem 0 0; }
.verdict { border-left: .4rem solid; border-radius: .3rem; padding: 1rem; }
.verdict ul { margin: .3rem 0; padding-left: 1.2rem; }
.good { border-color: #2e7d4f; background: #edf7f0; }
.caution { border-color: #b7791f; background: #fdf6e7; }
.bad { border-color: #c23b22; background: #fcefec; }
.note, footer { color: #555c68; margin: .2rem 0 .6rem; font-size: .92rem; }
footer { margin-top: 2.5rem; }
.parts { display: flex; flex-wrap: wrap; gap: .5rem 1.5rem; align-items: flex-start; }
figure { margin: 0; flex: 0 1 26rem; } svg { width: 100%; height: auto; }
.scroll { overflow-x: auto; max-width: 100%; }
table { border-collapse: collapse; font-size: .88rem; font-variant-numeric: tabular-nums; }
th, td { padding: .25rem .6rem; border-bottom: 1px solid #dde1e7; text-align: left; white-space: nowrap; }
summary { cursor: pointer; }
"""


def write_report(
    diagnosis: Diagnosis | ClusterDiagnosis,
    path: str | os.PathLike[str],
    *,
    shares: Mapping[str, Any] | None = None,
    row_names: Any = None,
) -> None:
    """Write the page.

    `shares` adds tables from `diagnosis.shares(by)` under their titles; `row_names` replace positions.
    """
    if not isinstance(diagnosis, Diagnosis | ClusterDiagnosis):
        raise DimlyError("write_report takes what dimly.diagnose returns. Call that first.")
    body = (
        _clusters(diagnosis)
        if isinstance(diagnosis, ClusterDiagnosis)
        else _classifier(diagnosis, shares or {}, row_names)
    )
    page = (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>dimly report</title><style>{_STYLE}</style></head>\n<body>{body}"
        f"<footer>Written by dimly {__version__}, without using any label that the model was not "
        "given.</footer></body></html>\n"
    )
    with replacing(Path(path)) as temporary:
        temporary.write_text(page, encoding="utf-8", errors="replace")


def _verdict(verdict: Verdict, more: list[str]) -> str:
    findings, assumptions = (
        "".join(f"<li>{escape(line)}</li>" for line in lines[:30])
        for lines in (verdict.findings + more, verdict.assumptions)
    )
    assumed = f"<p class='note'>It assumes that:</p><ul class='note'>{assumptions}</ul>" if assumptions else ""
    return (
        f"<section class='verdict {verdict.status}'><h1>{escape(verdict.headline)}</h1><ul>"
        f"{findings}</ul>{assumed}</section>"
    )


def _cell(value: Any) -> str:
    text = "" if pd.isna(value) is True else f"{value:.3f}" if isinstance(value, float) else str(value)
    return escape(text if len(text) <= 90 else text[:89] + "…")


def _table(frame: Any, most: int = _LINES) -> str:
    shown = frame.head(most).astype(object)
    shown = shown.loc[:, (shown.notna() & (shown != "")).any()]
    head = "".join(f"<th>{_cell(name)}</th>" for name in shown.columns)
    lines = "".join(f"<tr>{''.join(f'<td>{_cell(value)}</td>' for value in line)}</tr>" for line in shown.to_numpy())
    rest = f"<p class='note'>The first {most} of {len(frame):,}.</p>" if len(frame) > most else ""
    return f"<div class='scroll'><table><tr>{head}</tr>{lines}</table>{rest}</div>"


def _section(title: str, note: str, *parts: str) -> str:
    inner = "".join(
        f"<figure role='img' aria-label='{escape(title)}'>{part}</figure>" if part.startswith("<svg") else part
        for part in parts
    )
    return f"\n<h2>{escape(title)}</h2><p class='note'>{note}</p><div class='parts'>{inner}</div>"


def source_flags(diagnosis: Diagnosis) -> list[str]:
    """A sentence for each source that harms the others."""
    harmful = diagnosis.sources[diagnosis.sources["flag"].str.startswith("harms")]
    return [
        f"The source {name!r} harms: the others are predicted better without it. Check it, or leave it out."
        for name in harmful["source"]
    ]


def _classifier(diagnosis: Diagnosis, shares: Mapping[str, Any], row_names: Any) -> str:
    def named(table: Any) -> Any:
        top = table.head(_LINES).astype({"row": object})
        if row_names is not None:
            top["row"] = [None if pd.isna(row) else row_names[row] for row in top["row"]]
        return top

    parts = [
        _verdict(diagnosis.judgement, source_flags(diagnosis)),
        _sources(diagnosis.sources),
        _annotators(diagnosis),
    ]
    overall = {"Class shares": diagnosis.shares()} if diagnosis.has_shares else {}
    parts += [_shares(title, table) for title, table in (overall | dict(shares)).items()]
    if len(diagnosis.group_shares):
        plot = plots.against_diagonal(
            diagnosis.group_shares, "class", "predicted", "reported", ("predicted share", "reported share"), False
        )
        parts.append(
            _section(
                "Group shares", "Each group is predicted without its own totals. Good points lie near the line.", plot
            )
        )
    calibration = diagnosis.calibration[diagnosis.calibration["count"] >= 10]
    if len(calibration) > 1:
        plot = plots.against_diagonal(
            calibration,
            "source",
            "predicted",
            "observed",
            ("predicted chance of an answer", "observed frequency"),
            True,
        )
        parts.append(_section("Calibration", "Held-out answers should come as often as the model expects.", plot))
    if len(diagnosis.suspects):
        note = "The statements most likely to be wrong. <i>Doubt</i> is that chance, roughly."
        parts.append(_section("Suspects", note, _table(named(diagnosis.suspects))))
    if len(diagnosis.next):
        parts.append(
            _section("What to label next", "Answers here would settle the most.", _table(named(diagnosis.next)))
        )
    return "".join(parts)


def _sources(sources: Any) -> str:
    measured = sources.dropna(subset="worth").head(30)
    if not len(measured):
        return _section(
            "Sources", "A source's worth is measured against the others, so one alone has none.", _table(sources)
        )
    worth, margin = measured["worth"], 2 * measured["error"]
    harms = measured["flag"].str.startswith("harms")
    plot = plots.intervals(
        list(measured["source"]), worth, worth - margin, worth + margin, "worth, in log-likelihood", alarming=harms
    )
    note = "<i>Worth</i> is how much worse the other sources are predicted without this one. Below zero, it harms."
    return _section("Sources", note, plot, _table(sources, 30))


def _annotators(diagnosis: Diagnosis) -> str:
    table = diagnosis.annotators
    busiest = table.dropna(subset="accuracy").sort_values("count", ascending=False, kind="stable")[:20].sort_index()
    if not len(busiest):
        return ""
    plot = plots.intervals(
        list(busiest["annotator"]),
        busiest["accuracy"],
        busiest["lower"],
        busiest["upper"],
        "estimated accuracy",
        busiest["majority_accuracy"],
    )
    confusions = ""
    for line in busiest.head(6).itertuples():
        counts = diagnosis.confusion(line.annotator, line.source).round().astype(int)
        if len(counts) <= 20:
            counts = counts.set_axis([f"said {name}" for name in counts.columns], axis=1).reset_index()
            confusions += (
                f"<details><summary>Confusion of {_cell(line.annotator)}</summary>{_table(counts, 20)}</details>"
            )
    note = "The plot has the busiest twenty, with 95% intervals. The table has the least accurate first."
    lines = _table(
        table[["annotator", "count", "coverage", "accuracy", "majority_accuracy", "copy_of"]].rename(
            columns={"majority_accuracy": "majority"}
        )
    )
    return _section("Annotators and rules", note, plot, lines) + confusions


def _shares(title: str, table: Any) -> str:
    whole = table["group"].nunique() == 1
    top = table.head(30)
    names = (
        list(top["class"])
        if whole
        else [f"{group}: {label}" for group, label in zip(top["group"], top["class"], strict=True)]
    )
    plot = plots.intervals(names, top["adjusted"], top["lower"], top["upper"], "share, with its 95% interval")
    note = "<i>Share</i> is the model's mean probability, and <i>adjusted</i> follows the group's own evidence."
    note += " The bounds hold with no assumption." * ("bound_lower" in table and not whole)
    hidden = [name for name in ("group", "bound_lower", "bound_upper") if whole and name in table]
    return _section(title, note, plot, _table(table.drop(columns=hidden), 30))


def _clusters(diagnosis: ClusterDiagnosis) -> str:
    note = (
        "A sample of the rows on the two axes along which they vary most. Clusters that overlap here may not elsewhere."
    )
    sizes = _section("Cluster sizes", "", plots.cluster_sizes(diagnosis.clusters), _table(diagnosis.clusters, 30))
    return _verdict(diagnosis.judgement, []) + sizes + _section("Map", note, plots.cluster_map(diagnosis.map))
