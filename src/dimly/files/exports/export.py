"""`Export`: what every tool's reader gives, and the way to it from a line for each answer."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array, first
from dimly.errors import DimlyError, listed, shown
from dimly.files.table import Table
from dimly.kinds.ballots import votes
from dimly.kinds.labels import labels
from dimly.kinds.rules import as_rules
from dimly.supervision.core import Supervision


@dataclass(frozen=True)
class ExportTraits:
    # The file is one voter, and joins others like it as one source.
    is_one_voter: bool = False
    # The answers are a language model's own words, which match a class loosely.
    has_replies: bool = False
    has_rules: bool = False
    # The items have no id, and are told apart by their content.
    is_keyed_by_content: bool = False


@dataclass
class Export:
    """What `read_votes` returns, which has an example.

    Attributes
    ----------
    votes : In the long form: `item`, `annotator` and `label`.
    ids : The items, in order of first appearance.
    items : A `Table` of their own fields.
    key : The fields that identify them. It is empty where they match by position.
    gold : The known answers.
    traits : What else the tool's layout shows.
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
        return self.items.notes

    def supervision(self) -> Supervision:
        """The votes, and any known answers as exact labels, with a row for each of `ids`."""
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
class Lines:
    """A file with a line for each answer. `fields` maps the items' own columns in `table` to their plain names.

    The arrays have a value for each line. `left_out` has the reason why a line does not count, and `gold` a known
    answer.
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
        table, ids = self.table, self.table.keys(self.key)
        if pd.isna(ids).any():
            raise table.refusal(first(pd.isna(ids)), self.key[0], "names no item. Fill it in, or remove the row.")
        cast = pd.DataFrame({"item": ids, "annotator": self.annotators, "label": self.answers}, dtype=object)
        if self.confidence is not None:
            cast["confidence"] = self.confidence
        reasons = pd.Series(self.left_out, cast.index, dtype=object)
        table.notes += [f"left out as {why}: {count:,} answer(s)" for why, count in reasons.value_counts().items()]
        counts = (reasons.isna() & cast["label"].notna() & (cast["label"] != marker(missing))).to_numpy()
        if (nameless := counts & pd.isna(self.annotators)).any():
            raise DimlyError(f"{table.path}, {table.locate(first(nameless))} names no annotator. Fill it in.")
        refuse_nested(table, self.answers, answers_in)
        gold = {} if self.gold is None else {one: known for one, known in zip(ids, self.gold, strict=True) if known}
        firsts = np.flatnonzero(~pd.Series(ids).duplicated())
        items = table.take(firsts)
        items = replace(items, columns={plain: items.columns[name] for name, plain in self.fields.items()})
        voters = listed(cast["annotator"][counts].unique(), 3)
        table.notes.append(f"{format} layout: items in {listed(self.key)}, answers in {shown(answers_in)}, by {voters}")
        key = [self.fields[name] for name in self.key]
        return Export(format, self._newest(cast[counts]), ids[firsts], items, key, gold, self.traits)

    def _newest(self, cast: Any) -> Any:
        """One answer for each item and annotator: by its time, or else by its place in the file."""
        times = pd.to_datetime(pd.Series(self.times, dtype=object), errors="coerce", utc=True, format="ISO8601")
        order = times.reindex(cast.index).sort_values(kind="stable", na_position="first").index
        again = cast.loc[order].duplicated(["item", "annotator"], keep="last").sort_index()
        if again.any():
            self.table.notes.append(
                f"{again.sum():,} answer(s) were followed by another from the same annotator; the last counts"
            )
        return cast[~again].reset_index(drop=True)


def marker(missing: Any) -> str:
    return "" if missing is None else str(missing)


def refuse_nested(table: Table, answers: Array, column: str) -> None:
    nested = pd.Series(answers, dtype="str").str.match(r'\[?\s*\{\s*["}]', na=False).to_numpy(dtype=bool)
    if nested.any():
        raise DimlyError(
            f"{table.path}, {table.locate(first(nested))}: {shown(column)} is nested, in no layout that dimly knows. "
            "Write a table with the columns item, annotator and label."
        )
