"""`votes`, and the reading of any table of answers: wide, long or sparse."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from dimly.arrays import Array, first
from dimly.errors import DimlyError, check_choice, classes_option, listed, shown, suggestion, warn, worded
from dimly.kinds.votes import Votes
from dimly.supervision.classes import Classes, Vocabulary, factorise, masks_of, members_of
from dimly.supervision.core import Supervision
from dimly.supervision.inputs import SORTED_ITEMS, as_column, common_index, id_index, numbers_of, pandas_index
from dimly.supervision.options import finish, place

# What a language model or its server says in place of an answer.
# Nobody would name a class so.
_REFUSAL = re.compile(
    r"^\W*(as an ai\b|(i['’]?m |i am )?sorry, |i apologi[sz]e\b|i(['’]m| am)? (cannot|can['’]t|unable to|not able to) "
    r"(answer|assist|classify|comply|determine|help|label|provide)\b)",
    re.I,
)
# These may be classes too.
_NO_ANSWER = re.compile(
    r"\b(errors?|unable|abstain|cannot|can't|sorry|unsure|unknown|unclear|refus\w+|timeout|n/a)\b", re.I
)


class Cells(NamedTuple):
    """A line for each vote: its row, the number of its voter, its answer and perhaps its score."""

    rows: Array
    voters: Array
    values: Any
    names: list[Any]
    n_rows: int
    index: Any = None
    confidence: Array | None = None


def votes(
    table: Any,
    *,
    item: Any = None,
    annotator: Any = None,
    label: Any = None,
    index: Any = None,
    missing: Any = None,
    confidence: Any = None,
    unknown: str = "error",
    name: str | None = None,
    classes: Classes = None,
    weight: Any = None,
    loss: Any = None,
) -> Supervision:
    """Answers from annotators or language models, whose reliability is learnt. A vote may be a set, such as "a|b".

    Parameters
    ----------
    table : A row for each row of X, and a column for each voter. It may be sparse.
    item, annotator, label : Naming these columns selects the long form, with a line for each vote.
    index : In the long form, the items in the order of X's rows. By default they are sorted.
    missing : A further value that marks no vote, such as -1.
    confidence : Each vote's own score, higher where it is surer: a table like the first, or a column of the long
        form.
    unknown : "error" or "abstain": what an answer outside `classes` means.
    name, classes, weight, loss : As for every source: see `Supervision`.

    Examples
    --------
    >>> import dimly
    >>> dimly.votes({"a": ["cat", "dog", None], "b": ["cat", "cat|dog", None]})
    Supervision(3 rows; votes: 2 rows)
    """
    vocabulary = Vocabulary(place("votes", name), classes, missing)
    where = vocabulary.where
    vocabulary.other_fix = f" To drop such answers, pass {_abstain()}."
    check_choice(f"{where}: unknown", unknown, ("error", "abstain"))
    if item is None and annotator is None and label is None:
        if index is not None:
            raise DimlyError(f"{where}: index= belongs to the long form. Name item=, annotator= and label=.")
        cells = wide_cells(table, vocabulary)
        if confidence is not None:
            cells = cells._replace(confidence=_wide_confidence(confidence, cells, f"{where}: confidence"))
    else:
        cells = _long_cells(_as_frame(table, where), item, annotator, label, confidence, index, where)
    usable = _without_strays(cells, vocabulary, unknown)
    source = Votes(kind="votes", name=name, **ballots_of(usable, vocabulary))
    is_lost = (usable.values.isna() & cells.values.notna()).to_numpy()
    voters, rows = cells.voters[is_lost], cells.rows[is_lost]
    unanswered = {str(cells.names[voter]): rows[voters == voter] for voter in np.unique(voters)}
    return replace(finish(source, cells.n_rows, cells.index, weight, loss), unanswered=unanswered)


def ballots_of(cells: Cells, vocabulary: Vocabulary) -> dict[str, Any]:
    """The fields of a `Voted`."""
    codes, answers = vocabulary.read(cells.values, sets=True, rows=cells.rows)
    own = vocabulary.classes(member for answer in answers for member in answer)
    vocabulary.warn_of_marker(own)
    cast = codes >= 0
    voted, statement = np.unique(cells.rows[cast], return_inverse=True)
    scores, level = np.zeros(1), 0
    if cells.confidence is not None and cast.any():
        scores, level = np.unique(cells.confidence[cast], return_inverse=True)  # type: ignore[assignment]
    shape = max(len(cells.names), 1), max(len(answers), 1), len(scores)
    kinds, ballot = np.unique(
        np.ravel_multi_index((cells.voters[cast], codes[cast], level), shape), return_inverse=True
    )
    voter, answer, score = np.unravel_index(kinds, shape)
    return {
        "classes": own,
        "rows": voted,
        "ballots": sparse.csr_array((np.ones(len(ballot)), (statement, ballot)), shape=(len(voted), len(kinds))),
        "ballot_annotator": voter,
        "ballot_mask": masks_of(answers, own)[answer],
        "ballot_confidence": None if cells.confidence is None else scores[score],
        "annotators": tuple(one if isinstance(one, str | int) else str(one) for one in cells.names),
    }


def _as_frame(table: Any, where: str) -> Any:
    try:
        return pd.DataFrame(table, dtype=object if isinstance(table, list | tuple | dict) else None)
    except (TypeError, ValueError) as error:
        raise DimlyError(f"{where}: give a table with a column for each voter ({error}).") from error


def wide_cells(table: Any, vocabulary: Vocabulary) -> Cells:
    """In a sparse matrix the stored cells are the answers, unless another value than 0 marks an abstention."""
    where = vocabulary.where
    if sparse.issparse(table):
        if vocabulary.markers == [None] or vocabulary.says_nothing(0):
            stored = sparse.coo_array(table)
            return Cells(
                stored.row, stored.col.astype(int), pd.Series(stored.data), list(range(table.shape[1])), table.shape[0]
            )
        table = table.toarray()
    frame = _as_frame(table, where)
    names = list(frame.columns)
    if len(set(names)) < len(names):
        raise DimlyError(f"{where}: two columns have one name. Give each voter one column.")
    if any(str(column).lower() in ("task", "item", "worker", "annotator") for column in names):
        raise DimlyError(
            f"{where}: the columns {listed(names)} look like the long form, but each would be read as "
            "an annotator. Name item=, annotator= and label=, or make the items the table's index."
        )
    # Column by column, so that a table of gaps costs no memory.
    columns = [column for _, column in frame.items()]
    filled = [np.flatnonzero(column.notna() & ~column.isin(vocabulary.markers)) for column in columns]
    dtype = None if frame.dtypes.nunique() == 1 else object
    values = np.concatenate(
        [column.iloc[rows].to_numpy(dtype) for column, rows in zip(columns, filled, strict=True)] or [[]]
    )
    rows = np.concatenate(filled or [np.zeros(0, dtype=int)])
    voters = np.repeat(np.arange(len(names)), list(map(len, filled)))
    order = np.argsort(rows, kind="stable")
    values = pd.Series(values[order], dtype=object if values.dtype == object else None)
    return Cells(rows[order], voters[order], values, names, len(frame), pandas_index(table))


def _wide_confidence(table: Any, cells: Cells, where: str) -> Array:
    """Its columns match the voters by name, or else by position. A voter may have none."""
    if isinstance(table, str):
        raise DimlyError(f"{where}={shown(table)} names a column, as in the long form. Give a table like the votes'.")
    frame = _as_frame(table.toarray() if sparse.issparse(table) else table, where)
    common_index(cells.index, pandas_index(table), f"{where} and the votes")
    if not isinstance(frame.columns, pd.RangeIndex) and set(frame.columns) <= set(cells.names):
        frame = frame.reindex(columns=cells.names)
    if frame.shape != (cells.n_rows, len(cells.names)):
        raise DimlyError(
            f"{where} has shape {frame.shape}, but the votes have {cells.n_rows:,} rows and {len(cells.names):,} "
            "voters. Give it a column for each voter, or name its columns after theirs."
        )
    return np.asarray(numbers_of(frame, where)[cells.rows, cells.voters])


def _long_cells(frame: Any, item: Any, annotator: Any, label: Any, confidence: Any, index: Any, where: str) -> Cells:
    for keyword, column in (("item", item), ("annotator", annotator), ("label", label)):
        if column is None:
            raise DimlyError(f"{where}: the long form needs item=, annotator= and label=. Name {keyword}= too.")
        if column not in frame.columns:
            raise DimlyError(f"{where}: there is no column {shown(column)}. {suggestion(column, frame.columns)}")
        if keyword != "label" and frame[column].isna().any():
            line = frame.index[first(frame[column].isna().to_numpy())]
            raise DimlyError(f"{where}: vote {shown(line)} has no {keyword}. Fill it in, or remove that vote.")
    items = id_index(pd.factorize(frame[item], sort=True)[1] if index is None else index)
    if not items.is_unique:
        raise DimlyError(f"{where}: index lists {shown(items[first(items.duplicated())])} twice. List each item once.")
    rows = items.get_indexer(frame[item])
    if (rows < 0).any():
        raise DimlyError(
            f"{where}: item {shown(frame[item].iloc[first(rows < 0)])} has votes but is not in index "
            f"({(rows < 0).sum():,} such votes). Add its row, or remove its votes."
        )
    voters, names = pd.factorize(frame[annotator], sort=True)
    if confidence is not None:
        if np.isscalar(confidence) and confidence not in frame.columns:
            raise DimlyError(
                f"{where}: there is no column {shown(confidence)}. {suggestion(confidence, frame.columns)}"
            )
        scores = frame[confidence] if np.isscalar(confidence) else as_column(confidence, f"{where}: confidence")
        if len(scores) != len(frame):
            raise DimlyError(f"{where}: confidence has {len(scores):,} values for {len(frame):,} votes. Give one each.")
        confidence = numbers_of(scores.to_frame(), f"{where}: confidence")[:, 0]
    row_index = items.rename(SORTED_ITEMS) if index is None else pandas_index(index)
    return Cells(rows, voters, frame[label], names.tolist(), len(items), row_index, confidence)


def _abstain() -> str:
    return worded("unknown='abstain'", "--unknown abstain")


def _without_strays(cells: Cells, vocabulary: Vocabulary, unknown: str) -> Cells:
    """Drop or report the answers that name no class: those outside the declared ones, or else those that look so."""
    codes, distinct = factorise(cells.values)
    counts = np.bincount(codes[codes >= 0], minlength=len(distinct))
    if vocabulary.declared is not None:
        stray = np.array([unknown == "abstain" and not vocabulary.accepts(value) for value in distinct], dtype=bool)
        dropped = stray
    else:
        refusals = np.array([bool(_REFUSAL.search(str(one))) for one in distinct], dtype=bool)
        stray = refusals | _look_stray(cells.rows[codes >= 0], codes[codes >= 0], distinct, vocabulary)
        dropped = stray if unknown == "abstain" else refusals

    def remark(chosen: Array, what: str, fix: str = "") -> None:
        if chosen.any():
            examples = listed(distinct[i] for i in np.argsort(-counts, kind="stable") if chosen[i])
            warn(f"{vocabulary.where}: {counts[chosen].sum():,} of {counts.sum():,} answers {what}: {examples}.{fix}")

    fix = f" If they are none, pass {classes_option()} and {_abstain()}."
    remark(stray & ~dropped, "look like no class, but are read as classes", fix)
    remark(dropped, "name no class, and abstain")
    if not dropped.any():
        return cells
    return cells._replace(values=cells.values.astype(object).mask(np.append(dropped, False)[codes]))


def _look_stray(rows: Array, codes: Array, distinct: list[Any], vocabulary: Vocabulary) -> Array:
    """Rare texts that read as a refusal, or that no second voter backs although voters back the other answers."""
    counts = np.bincount(codes, minlength=len(distinct))
    in_sets = {part for one in distinct if isinstance(one, str) and "|" in one for part in (one, *members_of(one))}
    is_text = np.array(
        [isinstance(one, str) and one not in in_sets and not vocabulary.says_nothing(one) for one in distinct],
        dtype=bool,
    )
    n_common = max(int(np.sum(counts > 0.01 * len(codes))), 1)
    rare: Array = is_text & (counts < min(0.1, 0.5 / n_common) * len(codes))
    if not rare.any():
        return rare
    _, pair, times = np.unique(rows * len(distinct) + codes, return_inverse=True, return_counts=True)
    seconded = np.bincount(rows)[rows] > 1
    backed, asked = np.bincount(codes, times[pair] > 1), np.bincount(codes, seconded)
    unbacked = (backed < 0.1 * asked) & (asked >= 5) & (backed.sum() > 0.4 * len(codes))
    return np.asarray(rare & (unbacked | [bool(_NO_ANSWER.search(str(one))) for one in distinct]))
