"""A job's votes, rules, keywords and descriptions."""

import re
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array, first
from dimly.errors import DimlyError, listed, shown
from dimly.files.exports.replies import as_classes
from dimly.files.readers import read_table
from dimly.files.writing import from_inert
from dimly.jobs.dataset import Dataset
from dimly.jobs.job import names_in
from dimly.jobs.joins import items_and_rows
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
    if "classes" in spec:
        table = table.apply(lambda cells: _as_declared(cells, in_text(spec["classes"])))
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


def _as_declared(answers: Any, classes: list[str]) -> Array:
    return np.where(answers.isin(classes), answers, as_classes(answers, classes))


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
    """Files that are one voter each make one source, which stands where the first of them does."""
    specs = _read_together(dataset, spec)
    if spec is not specs[0]:
        return Supervision((), len(dataset.table))
    exports = [dataset.export(one) for one in specs]
    shared = common(dataset, spec, exports[0].items.path.stem if len(specs) == 1 else None)
    n_rows, casts, gold = len(dataset.table), [], dict[int, str]()
    stems = [export.items.path.stem for export in exports]
    for export, stem in zip(exports, stems, strict=True):
        ids, own = items_and_rows(dataset, export)
        row_of = pd.Series(pd.Index(own).get_indexer(ids), export.ids)[dataset.matched(ids, own, export.items, "items")]
        cast = export.votes[export.votes["item"].isin(row_of.index)]
        cast = cast.assign(item=cast["item"].map(row_of), label=renamed(dataset, cast["label"]))
        casts.append(cast.assign(annotator=str(export.items.path)) if stems.count(stem) > 1 else cast)
        gold |= {row_of[item]: answer for item, answer in export.gold.items() if item in row_of}
    cast, traits = pd.concat(casts, ignore_index=True), exports[0].traits
    if traits.has_replies:
        cast["label"] = _replies_as_classes(cast["label"], shared["classes"] or dataset.classes, "classes" in spec)
    elif "classes" in spec:
        cast["label"] = _as_declared(cast["label"], shared["classes"])
    options |= {"confidence": "confidence"} if "confidence" in cast else {}
    y = votes(cast, item="item", annotator="annotator", label="label", index=range(n_rows), **options, **shared)
    y = y if takes(spec, "unknown") and not traits.has_rules else as_rules(y)
    if gold:
        exports[0].notes.append(f"{len(gold):,} known answer(s) are exact labels")
        answers = renamed(dataset, [gold.get(row) for row in range(n_rows)])
        y += labels(answers, name=f"{shared['name']} gold", classes=shared["classes"], representative=False)
    return y


def _read_together(dataset: Dataset, spec: Spec) -> list[Spec]:
    def traits(one: Spec) -> tuple[bool, bool]:
        return dataset.export(one).traits.is_one_voter, dataset.export(one).traits.has_replies

    alike = [one for one in dataset.job.source if "file" in one and one | {"file": ""} == spec | {"file": ""}]
    return [one for one in alike if traits(one) == traits(spec)] if traits(spec)[0] else [spec]


def _replies_as_classes(replies: Any, classes: list[str], are_declared: bool) -> Array:
    """A class that nothing else names keeps its commonest spelling."""
    found = as_classes(replies, [*classes, *replies.value_counts().index])
    distinct = pd.Series(found, dtype=object).drop_duplicates()
    if not are_declared and len(distinct) > max(len(found) / 2, 2) and distinct.str.count(" ").median() >= 3:
        raise DimlyError(
            f"The replies are sentences, such as {shown(found[0])}, and not classes. Ask the model for the class "
            "alone, "
            "or for JSON whose field --answer names; or pass --classes a,b,c and --unknown abstain."
        )
    return found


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
    for name, cells in frame.items():
        if cells.isna().any():
            raise table.refusal(first(cells.isna()), columns[name], "is empty. Fill it in, or remove the line.")
    return frame.assign(**{"class": renamed(dataset, frame["class"])})


def read_descriptions(dataset: Dataset, spec: Spec) -> Supervision:
    """A class's several lines make one description."""
    lines = _by_class(dataset, spec, "description") if "file" in spec else None
    sentences = spec["sentences"] if lines is None else lines.groupby("class")["description"].agg(" ".join)
    return descriptions(
        sentences, **{key: value for key, value in common(dataset, spec, None).items() if key != "loss"}
    )


def phrases_and_columns(dataset: Dataset, spec: Spec) -> tuple[Any, list[str]]:
    phrases = _by_class(dataset, spec, "phrase") if "file" in spec else spec["phrases"]
    names = names_in(spec.get("column")) or [name for name, kind in dataset.feature_kinds().items() if kind == "text"]
    if not names:
        raise DimlyError(f"{dataset.table.path} has no column of free text for the keywords. Name it with --text.")
    return phrases, names


def read_keywords(dataset: Dataset, spec: Spec) -> Supervision:
    phrases, names = phrases_and_columns(dataset, spec)
    texts = pd.DataFrame({name: dataset.table.text(name) for name in names}, dtype=object)
    return keywords(texts, phrases, **common(dataset, spec, None))
