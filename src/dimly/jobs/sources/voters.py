"""Votes, rules, keywords and descriptions."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array
from dimly.errors import DimlyError, listed, shown
from dimly.files.by_class import read_by_class
from dimly.files.exports.replies import UNREAD, Reply, as_classes, bare, class_in, fields_of, read_reply
from dimly.files.readers import read_table
from dimly.jobs.dataset import Dataset
from dimly.jobs.joins import rows_of_items
from dimly.jobs.keys import Names, Toml
from dimly.jobs.sources.cells import cells_of, common, in_text, renamed
from dimly.jobs.spec import ExportSpec, FileSpec
from dimly.kinds.ballots import votes
from dimly.kinds.descriptions import descriptions
from dimly.kinds.keywords import keywords
from dimly.kinds.labels import labels
from dimly.kinds.rules import as_rules, rules
from dimly.supervision.core import Supervision


class _VotersSpec(ExportSpec):
    """Columns of DATA, or a file of their own."""

    columns: Names = []

    needs = ("file columns",)

    def turn(self, dataset: Dataset) -> int:
        """Replies take their spelling from all the other sources."""
        return 2 if self.file is not None and dataset.export(self).traits.has_replies else 0

    def _table(self, dataset: Dataset) -> Any:
        names = dataset.matching(self.columns)
        table = pd.DataFrame({name: cells_of(dataset, name, self.kind) for name in names}, dtype=object)
        return table if self.classes is None else table.apply(lambda cells: _as_declared(cells, in_text(self.classes)))


class VotesSpec(_VotersSpec):
    kind: str = "votes"
    confidence: Names = []
    unknown: str = "error"

    @property
    def export_keywords(self) -> Toml:
        return super().export_keywords | {"confidence": next(iter(self.confidence), None)}

    def turn(self, dataset: Dataset) -> int:
        """A column may hold replies too."""
        return 2 if self.file is None else super().turn(dataset)

    def claim(self, dataset: Dataset) -> None:
        for names, role in ((self.columns, self.kind), (self.confidence, "confidences")) if self.file is None else ():
            for name in dataset.matching(names):
                dataset.claim(name, role)

    def build(self, dataset: Dataset) -> Supervision:
        if self.file is not None:
            return _of_export(dataset, self, self.unknown, are_rules=False)
        table, confidence = self._table(dataset), None
        cells, classes = (
            pd.Series(table.to_numpy().ravel(), dtype=object),
            in_text(self.classes) or dataset.job.order or dataset.classes,
        )
        answers = _answers_in(cells, classes, self.label)
        if count := (cells.notna() & answers.isna()).sum():
            dataset.table.notes.append(f"left out as {UNREAD}: {count:,} vote(s)")
        matched = _as_replies(answers, classes, self.missing)
        if (is_changed := answers.notna() & (cells != matched)).any():
            dataset.table.notes.append(
                f"{is_changed.sum():,} vote(s) are read as the class that they spell: "
                f"{listed(cells[is_changed].unique(), 3)}"
            )
        table = pd.DataFrame(matched.reshape(table.shape), columns=table.columns, dtype=object)
        if scores := dataset.matching(self.confidence):
            pairs = zip(_voters_of(scores, list(table)), scores, strict=True)
            confidence = pd.DataFrame({voter: dataset.table.numbers(name) for voter, name in pairs})
        shared = common(dataset, self, None)
        y = votes(table, missing=in_text(self.missing), confidence=confidence, unknown=self.unknown, **shared)
        is_unread = (cells.notna() & answers.isna()).to_numpy().reshape(table.shape)
        unanswered = {
            name: np.union1d(np.flatnonzero(rows), y.unanswered.get(name, ())).astype(int)
            for name, rows in zip(table, is_unread.T, strict=True)
        }
        return replace(y, unanswered=unanswered)


class RulesSpec(_VotersSpec):
    kind: str = "rules"

    def build(self, dataset: Dataset) -> Supervision:
        if self.file is not None:
            return _of_export(dataset, self, "error", are_rules=True)
        return rules(self._table(dataset), missing=in_text(self.missing), **common(dataset, self, None))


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


def _of_export(dataset: Dataset, spec: ExportSpec, unknown: str, are_rules: bool) -> Supervision:
    """Files that are one voter each make one source, which stands where the first of them does."""
    specs = _read_together(dataset, spec)
    if spec is not specs[0]:
        return Supervision((), len(dataset.table))
    exports = [dataset.export(one) for one in specs]
    shared = common(dataset, spec, exports[0].items.path.stem if len(specs) == 1 else None)
    n_rows, casts, gold = len(dataset.table), [], dict[int, str]()
    stems = [export.items.path.stem for export in exports]
    for export, stem in zip(exports, stems, strict=True):
        row_of = rows_of_items(dataset, export)
        cast = export.votes.join(row_of, on="item", how="inner").reset_index(drop=True)
        cast = cast.assign(item=cast.pop("row"), label=renamed(dataset, cast["label"]))
        casts.append(cast.assign(annotator=str(export.items.path)) if stems.count(stem) > 1 else cast)
        gold |= {row_of[item]: answer for item, answer in export.gold.items() if item in row_of}
    cast, traits = pd.concat(casts, ignore_index=True), exports[0].traits
    if not len(cast) and not gold and any(len(export.votes) or export.format == "stored" for export in exports):
        # All its rows have left, or are forgotten.
        return Supervision((), n_rows)
    if traits.has_replies:
        cast["label"] = _replies_as_classes(
            cast["label"], shared["classes"] or dataset.classes, spec.classes is not None
        )
    elif spec.classes is not None:
        cast["label"] = _as_declared(cast["label"], shared["classes"])
    options: Toml = {"confidence": "confidence" if "confidence" in cast else None, "unknown": unknown}
    y = votes(cast, item="item", annotator="annotator", label="label", index=range(n_rows), **options, **shared)
    y = as_rules(y) if are_rules or traits.has_rules else y
    if gold:
        exports[0].notes.append(f"{len(gold):,} known answer(s) are exact labels")
        answers = renamed(dataset, [gold.get(row) for row in range(n_rows)])
        y += labels(answers, name=f"{shared['name']} gold", classes=shared["classes"], representative=False)
    return y


def _read_together(dataset: Dataset, spec: ExportSpec) -> list[ExportSpec]:
    def traits(one: ExportSpec) -> tuple[bool, bool]:
        return dataset.export(one).traits.is_one_voter, dataset.export(one).traits.has_replies

    alike = [one for one in dataset.export_specs if one.model_copy(update={"file": spec.file}) == spec]
    return [one for one in alike if traits(one) == traits(spec)] if traits(spec)[0] else [spec]


def _answers_in(cells: Any, classes: list[str], field: str | None) -> Any:
    """A cell may hold a model's whole reply: its thoughts, JSON, or an explanation and a last line."""
    whole = [
        one for one in cells.dropna().unique() if one not in classes and re.search(r"\n|^\W*[<{]\s*[\"a-z]|: ", one)
    ]
    read = {one: read_reply(Reply(one), field if fields_of(Reply(one)) else None) for one in whole}
    return (
        cells.map(lambda one: one if one not in read else None if read[one][2] else read[one][0]).astype(object)
        if read
        else cells
    )


def _as_replies(replies: Any, classes: list[str], missing: Any = None) -> Array:
    """A class that nothing else names keeps its commonest spelling, if that is not merely wrapped."""
    distinct, classes = replies.value_counts().index, list(dict.fromkeys(classes))
    spellings = [*classes, *sorted(distinct, key=lambda one: one != bare(one))]
    found = {
        one: one if one in (*classes, in_text(missing)) else class_in(one, classes) or loose
        for one, loose in zip(distinct, as_classes(distinct, spellings), strict=True)
    }
    return np.where(replies.isna(), np.array(None), replies.map(found).to_numpy(dtype=object))


def _replies_as_classes(replies: Any, classes: list[str], are_declared: bool) -> Array:
    found = _as_replies(replies, classes)
    distinct = pd.Series(found, dtype=object).drop_duplicates()
    if not are_declared and len(distinct) > max(len(found) / 2, 2) and distinct.str.count(" ").median() >= 3:
        raise DimlyError(
            f"The replies are sentences, such as {shown(found[0])}, and not classes. Ask the model for the class "
            "alone, "
            "or for JSON whose field --answer names; or pass --classes a,b,c and --unknown abstain."
        )
    return found


def _by_class(dataset: Dataset, spec: FileSpec, what: str) -> Any:
    """Read a file with the header `class,WHAT`. The classes are as written."""
    table = read_table(str(spec.file), dataset.job.options(spec), all_text=True)
    dataset.files.append(table)
    return read_by_class(table, what)


class KeywordsSpec(FileSpec):
    kind: str = "keywords"
    phrases: Toml = {}
    column: Names = []

    needs = ("file phrases",)

    def turn(self, dataset: Dataset) -> int:
        """They read the text that no other source has claimed."""
        return 1

    def inline(self, dataset: Dataset) -> "KeywordsSpec":
        """With its phrases and its columns written out."""
        phrases = self.phrases
        if self.file is not None:
            lines = _by_class(dataset, self, "phrase")
            phrases = lines.groupby(renamed(dataset, lines["class"]), sort=False)["phrase"].agg(list).to_dict()
        names = self.column or [name for name, kind in dataset.feature_kinds().items() if kind == "text"]
        if not names:
            raise DimlyError(f"{dataset.table.path} has no column of free text for the keywords. Name it with --text.")
        return self.model_copy(update={"file": None, "phrases": phrases, "column": names})

    def build(self, dataset: Dataset) -> Supervision:
        spec = self.inline(dataset)
        texts = pd.DataFrame({name: dataset.table.text(name) for name in spec.column}, dtype=object)
        has_siblings = sum(isinstance(one, KeywordsSpec) for one in dataset.job.source) > 1
        name = self.path.stem if self.path and has_siblings else None
        return keywords(texts, spec.phrases, **common(dataset, self, name))


class DescriptionsSpec(FileSpec):
    kind: str = "descriptions"
    sentences: Toml = {}

    needs = ("file sentences",)

    def lines(self, dataset: Dataset) -> list[tuple[str, str]]:
        """Return each class as it is written, with a line of its description."""
        if self.file is None:
            return list(self.sentences.items())
        return list(_by_class(dataset, self, "description").itertuples(index=False, name=None))

    def build(self, dataset: Dataset) -> Supervision:
        lines = self.lines(dataset)
        sentences = joined_descriptions(renamed(dataset, [label for label, _ in lines]), lines)
        return descriptions(
            sentences, **{key: value for key, value in common(dataset, self, None).items() if key != "loss"}
        )


def joined_descriptions(classes: Iterable[str], lines: list[tuple[str, str]]) -> dict[str, str]:
    """Return one description for each class, in sorted order. `classes` has the class of each of the `lines`."""
    texts = pd.Series([text for _, text in lines], dtype=object)
    return dict(texts.groupby(np.array(list(classes), dtype=object)).agg(" ".join))


SPECS = (VotesSpec, RulesSpec, KeywordsSpec, DescriptionsSpec)
