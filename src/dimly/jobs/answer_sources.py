"""A job's votes, rules, keywords and descriptions."""

import re
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array, first
from dimly.errors import DimlyError, listed
from dimly.files.exports import Export
from dimly.files.readers import read_table
from dimly.files.writing import from_inert
from dimly.jobs.dataset import Dataset
from dimly.jobs.job import names_in
from dimly.jobs.row_sources import cells_of, common, in_text, renamed
from dimly.jobs.schema import Spec, takes
from dimly.kinds.ballots import votes
from dimly.kinds.descriptions import descriptions
from dimly.kinds.keywords import keywords
from dimly.kinds.labels import labels
from dimly.kinds.rules import as_rules, rules
from dimly.supervision.core import Supervision


def read_votes_or_rules(dataset: Dataset, spec: Spec) -> Supervision:
    """Votes or rules: columns of DATA, or a file of their own."""
    options = {key: spec[key] for key in ("unknown",) if key in spec}
    if "file" in spec:
        return _of_export(dataset, spec, options)
    names = dataset.matching(spec["columns"])
    table = pd.DataFrame({name: cells_of(dataset, name, spec["kind"]) for name in names}, dtype=object)
    if "confidence" in spec:
        scores = dataset.matching(spec["confidence"])
        pairs = zip(_voters_of(scores, names), scores, strict=True)
        options["confidence"] = pd.DataFrame(
            {voter: dataset.table.numbers(dataset.claim(name, "confidences")) for voter, name in pairs}
        )
    options["missing"] = in_text(spec["missing"]) if "missing" in spec else None
    build: Any = votes if takes(spec, "unknown") else rules
    y: Supervision = build(table, **options, **common(dataset, spec, None))
    return y


def _voters_of(scores: list[str], voters: list[str]) -> list[str]:
    """The voter of each column of confidences: by what their names have of their own, or else by their order."""

    def own_parts(names: list[str]) -> list[str]:
        words = [re.split(r"[\W_]+", name.casefold()) for name in names]
        return [
            " ".join(word for word in one if len(names) == 1 or not all(word in other for other in words))
            for one in words
        ]

    parts, found = dict(zip(own_parts(voters), voters, strict=True)), []
    for name in scores:
        spaced = " " + " ".join(re.split(r"[\W_]+", name.casefold())) + " "
        found.append(parts.get(max((part for part in parts if f" {part} " in spaced), key=len, default="?")))
    if None not in found and len(set(found)) == len(found):
        return list(map(str, found))
    if len(scores) != len(voters):
        raise DimlyError(
            f"Which of the voters {listed(voters)} have the confidences {listed(scores)}? Give one --confidence for "
            "each --vote, in the same order."
        )
    return voters


def _of_export(dataset: Dataset, spec: Spec, options: Spec) -> Supervision:
    export = dataset.export(spec)
    ids, index = _items_and_rows(dataset, export)
    known = export.ids[dataset.matched(ids, index, export.items, "items")]
    cast = export.votes[export.votes["item"].isin(known)]
    item_of = dict(zip(export.ids, ids, strict=True))
    cast = cast.assign(item=cast["item"].map(item_of), label=renamed(dataset, cast["label"]))
    shared = common(dataset, spec, export.items.path.stem)
    options |= {"confidence": "confidence"} if "confidence" in cast else {}
    y = votes(cast, item="item", annotator="annotator", label="label", index=index, **options, **shared)
    y = y if takes(spec, "unknown") else as_rules(y)
    if export.gold:
        gold = {item_of[item]: answer for item, answer in export.gold.items()}
        export.notes.append(f"{len(gold):,} known answer(s) are exact labels")
        answers = renamed(dataset, [gold.get(item) for item in index])
        y += labels(answers, name=f"{shared['name']} gold", classes=shared["classes"], representative=False)
    return y


def _by_class(dataset: Dataset, spec: Spec, what: str) -> Any:
    """A file with the header `class,WHAT`."""
    table = read_table(spec["file"], dataset.job.options(spec), all_text=True)
    dataset.files.append(table)
    columns = {name.casefold(): name for name in table.names}
    if not {"class", what} <= set(columns):
        raise DimlyError(f"{table.path} has the columns {listed(table.names)}. Give it the header class,{what}.")
    frame = pd.DataFrame({"class": table.keys([columns["class"]]), what: table.text(columns[what])}, dtype=object).map(
        from_inert, na_action="ignore"
    )
    for name in (name for name in frame if frame[name].isna().any()):
        raise table.refusal(first(frame[name].isna()), columns[name], "is empty. Fill it in, or remove the line.")
    return frame.assign(**{"class": renamed(dataset, frame["class"])})


def read_descriptions(dataset: Dataset, spec: Spec) -> Supervision:
    """A class's several lines make one description."""
    lines = _by_class(dataset, spec, "description") if "file" in spec else None
    sentences = spec["sentences"] if lines is None else lines.groupby("class")["description"].agg(" ".join)
    return descriptions(
        sentences, **{key: value for key, value in common(dataset, spec, None).items() if key != "loss"}
    )


def read_keywords(dataset: Dataset, spec: Spec) -> Supervision:
    phrases = _by_class(dataset, spec, "phrase") if "file" in spec else spec["phrases"]
    names = names_in(spec.get("column")) or [name for name, kind in dataset.feature_kinds().items() if kind == "text"]
    if not names:
        raise DimlyError(f"{dataset.table.path} has no column of free text for the keywords. Name it with --text.")
    texts = pd.DataFrame({name: dataset.table.text(name) for name in names}, dtype=object)
    return keywords(texts, phrases, **common(dataset, spec, None))


def _items_and_rows(dataset: Dataset, export: Export) -> tuple[Array, Array]:
    """The export's items and the data's rows, as ids of one kind."""
    table, positions = dataset.table, np.arange(len(dataset.table)).astype(str).astype(object)
    if export.key and all(name in table.names for name in export.key) and dataset.ids in ([], export.key):
        key = export.key
    elif export.key and len(dataset.ids) == len(export.key):
        key = dataset.ids
    elif export.key == ["row"]:
        return export.ids, positions
    elif export.key:
        raise DimlyError(
            f"{export.items.path} names its items in {listed(export.key)}. Name the same in {table.path} with --id."
        )
    else:
        # pandas writes a matrix's column numbers as its first line.
        first_line = export.votes[export.votes["item"] == "0"]["label"].tolist()
        numbered = first_line == [str(j) for j in range(len(first_line))]
        if len(export.ids) != len(table):
            hint = "Remove its first line if that only numbers the columns, or give" if numbered else "Give"
            raise DimlyError(
                f"{export.items.path} has {len(export.ids):,} rows and no ids, but {table.path} has {len(table):,}. "
                f"{hint} both files an id column."
            )
        return export.ids, positions
    for name in key:
        dataset.claim(name, "id")
    index = table.keys(key)
    repeated = pd.Series(index).duplicated().to_numpy() | pd.isna(index)
    if repeated.any():
        raise table.refusal(
            first(repeated), key[-1], "is empty or repeated, so votes cannot join on it. Name the ids with --id."
        )
    dataset.ids = list(key)
    return export.ids, index
