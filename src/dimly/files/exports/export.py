"""Define `Export`, which every tool's reader returns, and build one from a table with a line for each answer."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array, first_true
from dimly.errors import DimlyError, format_list, short_repr
from dimly.files.table import Table
from dimly.kinds.ballots import votes
from dimly.kinds.labels import labels
from dimly.kinds.rules import as_rules
from dimly.supervision.core import Supervision


@dataclass(frozen=True)
class ExportTraits:
    """Properties of an export that follow from the tool's layout, and decide how its votes are used."""

    # The file holds one voter's votes, and is merged with other such files into one source.
    is_one_voter: bool = False
    # The answers are a language model's free text, which is matched to the classes loosely.
    has_replies: bool = False
    # The voters are rules, which fire on some items and abstain on the rest.
    has_rules: bool = False
    # The items have no id, and are told apart by their content.
    is_keyed_by_content: bool = False


@dataclass
class Export:
    """The votes and items in a labelling tool's export. `read_votes` returns one, and has an example.

    Attributes
    ----------
    votes : A data frame with a row for each vote, and the columns `item`, `annotator` and `label`.
    ids : The items' ids, in order of first appearance.
    items : A `Table` of the items' fields.
    key : The fields that identify an item. It is empty if items are matched by position.
    gold : The known true label by item id, where the export has one.
    traits : Properties that follow from the tool's layout, such as whether the voters are rules.
    """

    format: str
    votes: Any
    ids: Array
    items: Table
    key: list[str]
    gold: dict[str, str] = field(default_factory=dict)
    traits: ExportTraits = field(default_factory=ExportTraits)

    @property
    def notes(self) -> list[str]:
        """Remarks on how the file was read."""
        return self.items.notes

    def supervision(self) -> Supervision:
        """Return the votes as a `Supervision` with a row for each of `ids`, and any gold answers as exact labels."""
        y = votes(
            self.votes,
            item="item",
            annotator="annotator",
            label="label",
            index=self.ids,
            confidence=self.votes.get("confidence"),
        )
        y = as_rules(y) if self.traits.has_rules else y
        return (
            y + labels([self.gold.get(item) for item in self.ids], name="gold", representative=False)
            if self.gold
            else y
        )


@dataclass(frozen=True)
class AnswerLines:
    """An export as a table with a line for each answer, before it is reduced to votes.

    `key` has the columns that identify an item. `fields` maps the items' columns in `table` to their names without the
    tool's prefix. Each array has a value for each line: `left_out` is the reason why the line does not count, `gold` is
    the item's true label, and `times` is when the answer was given.
    """

    table: Table
    key: list[str]
    fields: dict[str, str]
    annotators: Array
    answers: Array
    left_out: Array | None = None
    gold: Array | None = None
    confidence: Array | None = None
    times: Array | None = None
    traits: ExportTraits = field(default_factory=ExportTraits)

    def as_export(self, format: str, missing: Any, answers_in: str) -> Export:
        """Build an `Export` with the latest valid answer of each annotator on each item.

        Lines that are left out, are empty or hold the abstention mark `missing` give no vote. `answers_in` names the
        column of answers in messages.
        """
        table, ids = self.table, self.table.keys(self.key)
        if pd.isna(ids).any():
            raise table.cell_error(
                first_true(pd.isna(ids)), self.key[0], "names no item. Fill it in, or remove the row."
            )
        answers = pd.DataFrame({"item": ids, "annotator": self.annotators, "label": self.answers}, dtype=object)
        if self.confidence is not None:
            answers["confidence"] = self.confidence
        reasons = pd.Series(self.left_out, answers.index, dtype=object)
        table.notes += [
            f"left out as {reason}: {count:,} answer(s)" for reason, count in reasons.value_counts().items()
        ]
        is_vote = (
            reasons.isna() & answers["label"].notna() & (answers["label"] != abstention_mark(missing))
        ).to_numpy()
        if (nameless := is_vote & pd.isna(self.annotators)).any():
            raise DimlyError(f"{table.path}, {table.locate(first_true(nameless))} names no annotator. Fill it in.")
        check_not_nested(table, self.answers, answers_in)
        gold = (
            {} if self.gold is None else {item: answer for item, answer in zip(ids, self.gold, strict=True) if answer}
        )
        first_lines = np.flatnonzero(~pd.Series(ids).duplicated())
        items = table.take(first_lines)
        items = replace(items, columns={plain: items.columns[name] for name, plain in self.fields.items()})
        voters = format_list(answers["annotator"][is_vote].unique(), 3)
        table.notes.append(
            f"{format} layout: items in {format_list(self.key)}, answers in {short_repr(answers_in)}, by {voters}"
        )
        key = [self.fields[name] for name in self.key]
        return Export(format, self._keep_latest(answers[is_vote]), ids[first_lines], items, key, gold, self.traits)

    def _keep_latest(self, answers: Any) -> Any:
        """Keep each annotator's latest answer on each item, by its time or else by its position in the file."""
        times = pd.to_datetime(pd.Series(self.times, dtype=object), errors="coerce", utc=True, format="ISO8601")
        order = times.reindex(answers.index).sort_values(kind="stable", na_position="first").index
        is_superseded = answers.loc[order].duplicated(["item", "annotator"], keep="last").sort_index()
        if is_superseded.any():
            self.table.notes.append(
                f"{is_superseded.sum():,} answer(s) were replaced by a later one from the same annotator"
            )
        return answers[~is_superseded].reset_index(drop=True)


def abstention_mark(missing: Any) -> str:
    """Return the abstention mark as text, or "" if there is none."""
    return "" if missing is None else str(missing)


def check_not_nested(table: Table, answers: Array, column: str) -> None:
    """Raise DimlyError if any answer is a JSON object, which means that the file's layout is unknown."""
    nested = pd.Series(answers, dtype="str").str.match(r'\[?\s*\{\s*["}]', na=False).to_numpy(dtype=bool)
    if nested.any():
        raise DimlyError(
            f"{table.path}, {table.locate(first_true(nested))}: {short_repr(column)} is nested, in no layout that "
            "dimly knows. Write a table with the columns item, annotator and label."
        )
