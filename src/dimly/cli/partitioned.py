"""`dimly fit` and `dimly predict` on a folder of Parquet files."""

import json
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

import dimly
from dimly.cli.job import Job, Spec, loss_in, names_in
from dimly.cli.printing import say, working
from dimly.cli.row_sources import in_text, outcomes
from dimly.cli.runs import OUTPUTS
from dimly.errors import DimlyError, listed, shown
from dimly.files import ReadOptions, Table, read_table, read_tallies
from dimly.files.writing import check_not_inputs, staged_folder

try:
    from dimly import distributed
    from dimly.distributed.driver import partition_files
except ImportError as error:
    raise DimlyError(str(error).replace("dimly.distributed", "A folder of Parquet files")) from error

_KEYWORDS = {
    "labels": ("noise", "missing"),
    "candidates": (),
    "excluded": (),
    "coarse": ("parents",),
    "votes": ("missing",),
    "counts": ("noise_sd",),
    "proportions": ("sample_size",),
    "presence": ("sensitivity", "specificity", "dependence"),
    "balance": (),
}
_LAYOUT = {"kind", "column", "columns", "file", "group", "shares", "read", "total", "positive", "negative"}


@dataclass(frozen=True)
class _FileReader:
    """Features as the kinds that the first file showed, and every other column as text."""

    kinds: dict[str, str]
    text: list[str]

    def __call__(self, path: Path) -> Any:
        table = read_table(path, ReadOptions(totals_row=False), keep_empty_rows=True)
        return table.features(self.kinds).assign(
            **{name: pd.Series(table.keys([name]), dtype=object) for name in self.text}
        )


def _keywords(spec: Spec) -> Spec:
    known = (*_KEYWORDS.get(spec["kind"], ()), "name", "classes", "weight")
    # A number may not name a column here.
    columns = [key for key in known if isinstance(spec.get(key), str) and key not in ("name", "noise", "missing")]
    odd = [key for key in spec if key not in (*_LAYOUT, *known)] + columns
    if spec["kind"] not in _KEYWORDS or odd or (spec["kind"] in ("votes", "presence") and "file" in spec):
        what = f"{spec['kind']} with {listed(odd or ['file'])}" if spec["kind"] in _KEYWORDS else spec["kind"]
        raise DimlyError(f"The command line cannot take {what} for a folder. Use dimly.distributed.fit in Python.")
    return {
        key: in_text(spec[key]) if key in ("parents", "classes", "missing") else spec[key]
        for key in known
        if key in spec
    }


def _row_evidence(specs: list[Spec], frame: Any) -> Any:
    return sum(
        getattr(dimly, spec["kind"])(frame[spec.get("column") or spec["columns"]], **_keywords(spec)) for spec in specs
    )


def _group_source(job: Job, spec: Spec, first: Table) -> distributed.GroupSource:
    keywords, key = _keywords(spec), names_in(spec.get("group"))
    if spec["kind"] == "presence":
        _, keywords["positive"], keywords["negative"] = outcomes(first, spec["column"], spec)
        found: Any = spec["column"]
    else:
        table = read_table(spec["file"], job.options(spec))
        key = key or [name for name in table.names if name in first.names]
        tallies = read_tallies(table, key, columns=spec.get("columns"), total=spec.get("total")) if key else None
        found = None if tallies is None else tallies.values
    if len(key) != 1:
        raise DimlyError(
            f"{spec['kind']} on a folder needs exactly one group column, but has {shown(key)}. Name it with --group."
        )
    return distributed.GroupSource(getattr(dimly, spec["kind"]), key[0], found, keywords)


def fit(job: Job, out: Path, scheduler: str | None, checkpoint: Path | None) -> None:
    check_not_inputs((out / name for name in OUTPUTS), job.inputs)
    folder = Path(str(job.data))
    first = read_table(partition_files(folder)[0], ReadOptions(totals_row=False))
    of_rows = [spec for spec in job.source if spec["kind"] not in ("counts", "proportions", "presence", "balance")]
    groups = [
        _group_source(job, spec, first) for spec in job.source if spec["kind"] in ("counts", "proportions", "presence")
    ]
    balances = [dimly.balance(spec["shares"], **_keywords(spec)) for spec in job.source if spec["kind"] == "balance"]
    for spec in of_rows:
        _keywords(spec)
    text = [name for spec in of_rows for name in names_in(spec.get("column") or spec["columns"])]
    text += [name for one in groups for name in (one.column, one.table) if isinstance(name, str)]
    job.id = job.id or [name for name in first.names if name.lower() == "id"]
    for name in (*text, *job.id, *job.ignore):
        first.column(name)
    kinds = {
        name: job.columns.get(name) or first.kind(name)
        for name in first.names
        if name not in (*text, *job.id, *job.ignore)
    }
    say(f"Features: {listed(kinds, 8)}. Evidence: {listed(dict.fromkeys(text))}.")
    parameters: dict[str, Any] = job.model | {"loss": loss_in(job.model.get("loss", "log"))}
    model = dimly.WeakClassifier(random_state=job.seed, **parameters)
    with staged_folder(out, OUTPUTS) as stage:
        with working("Fitting"):
            distributed.fit(
                model,
                folder,
                features=list(kinds),
                rows=partial(_row_evidence, of_rows) if of_rows else None,
                groups=groups,
                balance=sum(balances[1:], balances[0]) if balances else None,
                scheduler=scheduler,
                checkpoint=checkpoint,
                read=_FileReader(kinds, text),
            )
        model.state_ = replace(model.state_, id_columns=tuple(job.id))
        model.save(stage / "model.dimly")
        (stage / "job.toml").write_text(job.as_toml(out), "utf-8")
        summary = {
            "model": model.model_,
            "alpha": model.alpha_,
            "converged": model.converged_,
            "classes": model.classes_.tolist(),
        }
        (stage / "summary.json").write_text(json.dumps(summary | {"features": kinds}, indent=2) + "\n", "utf-8")
    say(f"Model: {model.model_} with alpha {model.alpha_:.3g}{'' if model.converged_ else ', not converged'}", "bold")
    say(f"Wrote model.dimly, job.toml, summary.json to {out}. For predictions, run dimly predict on the folder.")


def predict(model_file: Path, folder: Path, out: Path, ids: list[str], scheduler: str | None) -> None:
    model = dimly.load(model_file)
    if not isinstance(model, dimly.WeakClassifier) or not model.state_.encoder.names:
        raise DimlyError(f"{model_file} is not a classifier with named features. Predict one file at a time.")
    ids = ids or list(model.state_.id_columns)
    reader = _FileReader(dict(zip(model.state_.encoder.names, model.state_.encoder.kinds, strict=True)), ids)
    with working("Predicting"):
        count = distributed.predict(model, folder, out, keep=ids, scheduler=scheduler, read=reader)
    say(f"Wrote {count:,} predictions to {out}", "bold")
