"""Build a job's sources of votes, rules, keywords and class descriptions."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array
from dimly.errors import DimlyError, format_list, short_repr
from dimly.files.by_class import read_by_class
from dimly.files.exports.replies import (
    REPLY_WITHOUT_ANSWER,
    Reply,
    find_class,
    json_fields,
    match_to_classes,
    read_reply,
    strip_decoration,
)
from dimly.files.readers import read_table
from dimly.jobs.dataset import Dataset
from dimly.jobs.joins import rows_of_items
from dimly.jobs.keys import Names, Toml
from dimly.jobs.sources.cells import apply_renames, common_arguments, labels_as_text, read_label_column
from dimly.jobs.spec import ExportSpec, FileSpec
from dimly.kinds.ballots import votes
from dimly.kinds.descriptions import descriptions
from dimly.kinds.keywords import keywords
from dimly.kinds.labels import labels
from dimly.kinds.rules import as_rules, rules
from dimly.supervision.core import Supervision


class _VotersSpec(ExportSpec):
    """Base class for votes and rules, which come from columns of DATA or from an export file."""

    columns: Names = []

    required_keys = ("file columns",)

    def build_order(self, dataset: Dataset) -> int:
        """Build a language model's replies last, since they are matched to the classes of all other sources."""
        return 2 if self.file is not None and dataset.export(self).traits.has_replies else 0

    def _read_columns(self, dataset: Dataset) -> Any:
        """Return the source's columns of DATA as a data frame of labels, with one column for each voter."""
        names = dataset.matching_columns(self.columns)
        table = pd.DataFrame({name: read_label_column(dataset, name, self.kind) for name in names}, dtype=object)
        return (
            table
            if self.classes is None
            else table.apply(lambda cells: _match_declared_classes(cells, labels_as_text(self.classes)))
        )


class VotesSpec(_VotersSpec):
    """Votes from people or language models, optionally with their confidences."""

    kind: str = "votes"
    confidence: Names = []
    unknown: str = "error"

    @property
    def export_keywords(self) -> Toml:
        """The keyword arguments for `read_votes`, including the export's confidence field."""
        return super().export_keywords | {"confidence": next(iter(self.confidence), None)}

    def build_order(self, dataset: Dataset) -> int:
        """Build votes from columns last too, since a column may hold a language model's replies."""
        return 2 if self.file is None else super().build_order(dataset)

    def claim_columns(self, dataset: Dataset) -> None:
        """Exclude the columns of votes and confidences from the features, if they are in DATA."""
        for names, role in ((self.columns, self.kind), (self.confidence, "confidences")) if self.file is None else ():
            for name in dataset.matching_columns(names):
                dataset.claim(name, role)

    def build(self, dataset: Dataset) -> Supervision:
        """Return the votes from the export file, or from the columns of DATA.

        For columns, the steps are:

        1. Extract the answer from any cell that holds a language model's whole reply.
        2. Match the answers to the classes, allowing for differences in spelling.
        3. Pair each column of confidences with its voter.
        4. Note the rows whose reply has no readable answer.
        """
        if self.file is not None:
            return _build_from_export(dataset, self, self.unknown, are_rules=False)
        table, confidence = self._read_columns(dataset), None
        cells, classes = (
            pd.Series(table.to_numpy().ravel(), dtype=object),
            labels_as_text(self.classes) or dataset.job.order or dataset.classes,
        )
        answers = _extract_answers(cells, classes, self.label)
        if count := (cells.notna() & answers.isna()).sum():
            dataset.table.notes.append(f"left out as {REPLY_WITHOUT_ANSWER}: {count:,} vote(s)")
        matched = _match_replies(answers, classes, self.missing)
        if (is_changed := answers.notna() & (cells != matched)).any():
            dataset.table.notes.append(
                f"{is_changed.sum():,} vote(s) are read as the class that they spell: "
                f"{format_list(cells[is_changed].unique(), 3)}"
            )
        table = pd.DataFrame(matched.reshape(table.shape), columns=table.columns, dtype=object)
        if confidence_columns := dataset.matching_columns(self.confidence):
            pairs = zip(_match_confidences(confidence_columns, list(table)), confidence_columns, strict=True)
            confidence = pd.DataFrame({voter: dataset.table.numbers(name) for voter, name in pairs})
        arguments = common_arguments(dataset, self, None)
        y = votes(table, missing=labels_as_text(self.missing), confidence=confidence, unknown=self.unknown, **arguments)
        is_unread = (cells.notna() & answers.isna()).to_numpy().reshape(table.shape)
        unanswered = {
            name: np.union1d(np.flatnonzero(rows), y.unanswered.get(name, ())).astype(int)
            for name, rows in zip(table, is_unread.T, strict=True)
        }
        return replace(y, unanswered=unanswered)


class RulesSpec(_VotersSpec):
    """The outputs of rules (labelling functions), each of which labels some rows and abstains on the rest."""

    kind: str = "rules"

    def build(self, dataset: Dataset) -> Supervision:
        """Return the rules' outputs from the export file, or from the columns of DATA."""
        if self.file is not None:
            return _build_from_export(dataset, self, "error", are_rules=True)
        return rules(
            self._read_columns(dataset), missing=labels_as_text(self.missing), **common_arguments(dataset, self, None)
        )


def _match_declared_classes(answers: Any, classes: list[str]) -> Array:
    """Return the answers, with each loose match of a declared class replaced by that class's exact spelling."""
    return np.where(answers.isin(classes), answers, match_to_classes(answers, classes))


def _match_confidences(confidence_columns: list[str], voters: list[str]) -> list[str]:
    """Return the voter that each column of confidences belongs to.

    Columns are matched by the words that distinguish the voters' names, or else by their order.
    """

    def distinctive_words(names: list[str]) -> list[str]:
        """Return each name in lower case, without the words that all the names share."""
        words = [re.split(r"[\W_]+", name.casefold()) for name in names]
        return [
            " ".join(word for word in name_words if len(names) == 1 or not all(word in other for other in words))
            for name_words in words
        ]

    voter_by_words, matched = dict(zip(distinctive_words(voters), voters, strict=True)), []
    for name in confidence_columns:
        spaced = " " + " ".join(re.split(r"[\W_]+", name.casefold())) + " "
        matched.append(
            voter_by_words.get(max((part for part in voter_by_words if f" {part} " in spaced), key=len, default="?"))
        )
    if None not in matched and len(set(matched)) == len(matched):
        return list(map(str, matched))
    if len(confidence_columns) != len(voters):
        raise DimlyError(
            f"Which of the voters {format_list(voters)} have the confidences {format_list(confidence_columns)}? "
            "Give one --confidence for each --vote, in the same order."
        )
    return voters


def _build_from_export(dataset: Dataset, spec: ExportSpec, unknown: str, are_rules: bool) -> Supervision:
    """Build votes or rules from an export file, plus exact labels from its gold answers.

    Files that hold one voter each are merged into one source. The first of their specs builds that source, and the
    others return an empty one.
    """
    specs = _specs_to_merge(dataset, spec)
    if spec is not specs[0]:
        return Supervision((), len(dataset.table))
    exports = [dataset.export(member) for member in specs]
    arguments = common_arguments(dataset, spec, exports[0].items.path.stem if len(specs) == 1 else None)
    n_rows, vote_tables, gold = len(dataset.table), [], dict[int, str]()
    stems = [export.items.path.stem for export in exports]
    for export, stem in zip(exports, stems, strict=True):
        row_of = rows_of_items(dataset, export)
        vote_table = export.votes.join(row_of, on="item", how="inner").reset_index(drop=True)
        vote_table = vote_table.assign(item=vote_table.pop("row"), label=apply_renames(dataset, vote_table["label"]))
        vote_tables.append(vote_table.assign(annotator=str(export.items.path)) if stems.count(stem) > 1 else vote_table)
        gold |= {row_of[item]: answer for item, answer in export.gold.items() if item in row_of}
    vote_table, traits = pd.concat(vote_tables, ignore_index=True), exports[0].traits
    if not len(vote_table) and not gold and any(len(export.votes) or export.format == "stored" for export in exports):
        # All of the export's rows have left the table or were forgotten.
        return Supervision((), n_rows)
    if traits.has_replies:
        vote_table["label"] = _match_export_replies(
            vote_table["label"], arguments["classes"] or dataset.classes, spec.classes is not None
        )
    elif spec.classes is not None:
        vote_table["label"] = _match_declared_classes(vote_table["label"], arguments["classes"])
    options: Toml = {"confidence": "confidence" if "confidence" in vote_table else None, "unknown": unknown}
    y = votes(
        vote_table, item="item", annotator="annotator", label="label", index=range(n_rows), **options, **arguments
    )
    y = as_rules(y) if are_rules or traits.has_rules else y
    if gold:
        exports[0].notes.append(f"{len(gold):,} known answer(s) are exact labels")
        answers = apply_renames(dataset, [gold.get(row) for row in range(n_rows)])
        y += labels(answers, name=f"{arguments['name']} gold", classes=arguments["classes"], representative=False)
    return y


def _specs_to_merge(dataset: Dataset, spec: ExportSpec) -> list[ExportSpec]:
    """Return the specs whose files form one source with that of `spec`, including `spec` itself.

    Files are merged if each holds a single voter and their specs differ only in the file.
    """

    def traits(export_spec: ExportSpec) -> tuple[bool, bool]:
        """Return whether an export is one voter's, and whether it holds a language model's replies."""
        return dataset.export(export_spec).traits.is_one_voter, dataset.export(export_spec).traits.has_replies

    alike = [other for other in dataset.export_specs if other.model_copy(update={"file": spec.file}) == spec]
    return [other for other in alike if traits(other) == traits(spec)] if traits(spec)[0] else [spec]


def _extract_answers(cells: Any, classes: list[str], field: str | None) -> Any:
    """Return the cells, with each language model's whole reply replaced by its answer, or by None if it has none.

    A whole reply may have reasoning, JSON, or an explanation with the answer on its last line. `field` names the
    answer's JSON field.
    """
    full_replies = [
        cell for cell in cells.dropna().unique() if cell not in classes and re.search(r"\n|^\W*[<{]\s*[\"a-z]|: ", cell)
    ]
    parsed = {cell: read_reply(Reply(cell), field if json_fields(Reply(cell)) else None) for cell in full_replies}
    # Each parsed reply is a tuple of its answer, its confidence, and any reason for failure.
    return (
        cells.map(lambda cell: cell if cell not in parsed else None if parsed[cell][2] else parsed[cell][0]).astype(
            object
        )
        if parsed
        else cells
    )


def _match_replies(replies: Any, classes: list[str], missing: Any = None) -> Array:
    """Match free-text replies to the classes, ignoring case, quotes and a final full stop.

    Replies that match no known class are unified under their commonest spelling, preferring one without quotes or a
    full stop. The marker `missing` is kept as it is.
    """
    distinct, classes = replies.value_counts().index, list(dict.fromkeys(classes))
    spellings = [*classes, *sorted(distinct, key=lambda reply: reply != strip_decoration(reply))]
    class_of = {
        reply: reply if reply in (*classes, labels_as_text(missing)) else find_class(reply, classes) or loose
        for reply, loose in zip(distinct, match_to_classes(distinct, spellings), strict=True)
    }
    return np.where(replies.isna(), np.array(None), replies.map(class_of).to_numpy(dtype=object))


def _match_export_replies(replies: Any, classes: list[str], are_declared: bool) -> Array:
    """Match an export's replies to the classes. Raise DimlyError if they are sentences and no class is declared."""
    matched = _match_replies(replies, classes)
    distinct = pd.Series(matched, dtype=object).drop_duplicates()
    if not are_declared and len(distinct) > max(len(matched) / 2, 2) and distinct.str.count(" ").median() >= 3:
        raise DimlyError(
            f"The replies are sentences, such as {short_repr(matched[0])}, and not classes. Ask the model for the "
            "class alone, or for JSON whose field --answer names; or pass --classes a,b,c and --unknown abstain."
        )
    return matched


def _read_class_file(dataset: Dataset, spec: FileSpec, what: str) -> Any:
    """Read a source's file with the columns `class` and `what`. The class names are not renamed."""
    table = read_table(str(spec.file), dataset.job.read_options(spec), all_text=True)
    dataset.files.append(table)
    return read_by_class(table, what)


class KeywordsSpec(FileSpec):
    """Phrases for each class, from a file or from the job, which act as rules on the text columns."""

    kind: str = "keywords"
    phrases: Toml = {}
    column: Names = []

    required_keys = ("file phrases",)

    def build_order(self, dataset: Dataset) -> int:
        """Build keywords after the ordinary sources, since they search the text columns that no source has claimed."""
        return 1

    def inline(self, dataset: Dataset) -> "KeywordsSpec":
        """Return a copy that lists its phrases and text columns explicitly, and so needs no file."""
        phrases = self.phrases
        if self.file is not None:
            lines = _read_class_file(dataset, self, "phrase")
            phrases = lines.groupby(apply_renames(dataset, lines["class"]), sort=False)["phrase"].agg(list).to_dict()
        names = self.column or [name for name, kind in dataset.feature_kinds().items() if kind == "text"]
        if not names:
            raise DimlyError(f"{dataset.table.path} has no column of free text for the keywords. Name it with --text.")
        return self.model_copy(update={"file": None, "phrases": phrases, "column": names})

    def build(self, dataset: Dataset) -> Supervision:
        """Search the text columns for the phrases, and return the matches as rules."""
        spec = self.inline(dataset)
        texts = pd.DataFrame({name: dataset.table.text(name) for name in spec.column}, dtype=object)
        has_siblings = sum(isinstance(other, KeywordsSpec) for other in dataset.job.source) > 1
        name = self.path.stem if self.path and has_siblings else None
        return keywords(texts, spec.phrases, **common_arguments(dataset, self, name))


class DescriptionsSpec(FileSpec):
    """A description of each class in words, from a file or from the job."""

    kind: str = "descriptions"
    sentences: Toml = {}

    required_keys = ("file sentences",)

    def lines(self, dataset: Dataset) -> list[tuple[str, str]]:
        """Return pairs of a class name, not yet renamed, and one line of its description."""
        if self.file is None:
            return [
                (name, line)
                for name, lines in self.sentences.items()
                for line in (lines if isinstance(lines, list) else [lines])
            ]
        return list(_read_class_file(dataset, self, "description").itertuples(index=False, name=None))

    def build(self, dataset: Dataset) -> Supervision:
        """Return a source with one description for each class."""
        lines = self.lines(dataset)
        sentences = joined_descriptions(apply_renames(dataset, [label for label, _ in lines]), lines)
        return descriptions(
            sentences, **{key: value for key, value in common_arguments(dataset, self, None).items() if key != "loss"}
        )


def joined_descriptions(classes: Iterable[str], lines: list[tuple[str, str]]) -> dict[str, str]:
    """Join each class's lines into one description, sorted by class. `classes` has the class of each line."""
    texts = pd.Series([text for _, text in lines], dtype=object)
    return dict(texts.groupby(np.array(list(classes), dtype=object)).agg(" ".join))


SPECS = (VotesSpec, RulesSpec, KeywordsSpec, DescriptionsSpec)
