"""Define the `votes` constructor, and read tables of answers in wide, long or sparse form."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from dimly.arrays import Array, first_true
from dimly.errors import (
    DimlyError,
    check_choice,
    classes_option,
    did_you_mean,
    format_list,
    python_or_cli,
    short_repr,
    warn,
)
from dimly.kinds.votes import Votes
from dimly.supervision.classes import Classes, Vocabulary, factorise, masks_of, members_of
from dimly.supervision.core import Supervision
from dimly.supervision.inputs import SORTED_ITEMS, as_column, as_float_array, common_index, id_index, pandas_index
from dimly.supervision.options import build_supervision, source_description

# The start of a language model's refusal to answer. No real class has such a name.
_REFUSAL = re.compile(
    r"^\W*(as an ai\b|(i['’]?m |i am )?sorry, |i apologi[sz]e\b|i(['’]m| am)? (cannot|can['’]t|unable to|not able to) "
    r"(answer|assist|classify|comply|determine|help|label|provide)\b)",
    re.I,
)
# Words that suggest a non-answer or a server's error, but could also be in the name of a real class.
_NO_ANSWER = re.compile(
    r"\b(errors?|unable|abstain|cannot|can't|sorry|unsure|unknown|unclear|refus\w+|timeout|n/a)\b", re.I
)


class VoteEntries(NamedTuple):
    """A table of answers in long form, with one entry for each vote.

    Attributes
    ----------
    rows, voters, values : Each vote's row, voter index and raw answer.
    names : The voters' names.
    n_rows : The number of rows of X.
    index : The rows' pandas index, if any.
    confidence : Each vote's confidence score, or None.
    """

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
    """Create a source from the answers of annotators or language models, whose reliability is learnt.

    A vote may be a set of classes, such as "a|b".

    Parameters
    ----------
    table : A row for each row of X, and a column for each voter. It may be sparse.
    item, annotator, label : Naming these columns selects the long form, with a line for each vote.
    index : In the long form, the items in the order of X's rows. By default they are sorted.
    missing : A further value that marks no vote, such as -1.
    confidence : A score for each vote, higher where the voter is surer: a table shaped like `table`, or a column of
        the long form.
    unknown : "error" or "abstain": what an answer outside `classes` means.
    name, classes, weight, loss : As for every source: see `Supervision`.

    Examples
    --------
    >>> import dimly
    >>> dimly.votes({"a": ["cat", "dog", None], "b": ["cat", "cat|dog", None]})
    Supervision(3 rows; votes: 2 rows)
    """
    vocabulary = Vocabulary(source_description("votes", name), classes, missing)
    where = vocabulary.where
    vocabulary.unknown_class_advice = f" To drop such answers, pass {_abstain_option()}."
    check_choice(f"{where}: unknown", unknown, ("error", "abstain"))
    if item is None and annotator is None and label is None:
        if index is not None:
            raise DimlyError(f"{where}: index= belongs to the long form. Name item=, annotator= and label=.")
        cells = read_wide_votes(table, vocabulary)
        _check_not_long_form(cells.names, where)
        if confidence is not None:
            cells = cells._replace(confidence=_wide_confidence(confidence, cells, f"{where}: confidence"))
    else:
        cells = _long_cells(_as_frame(table, where), item, annotator, label, confidence, index, where)
    usable = _drop_invalid_answers(cells, vocabulary, unknown)
    source = Votes(kind="votes", name=name, **encode_ballots(usable, vocabulary))
    is_dropped = (usable.values.isna() & cells.values.notna()).to_numpy()
    voters, rows = cells.voters[is_dropped], cells.rows[is_dropped]
    unanswered = {str(cells.names[voter]): rows[voters == voter] for voter in np.unique(voters)}
    return replace(build_supervision(source, cells.n_rows, cells.index, weight, loss), unanswered=unanswered)


def encode_ballots(cells: VoteEntries, vocabulary: Vocabulary) -> dict[str, Any]:
    """Encode the votes as ballots, and return the keyword arguments that build a `Voted` source.

    A ballot is a distinct combination of a voter, an answer and a confidence score.
    """
    codes, answers = vocabulary.read(cells.values, sets=True, rows=cells.rows)
    classes = vocabulary.classes(member for answer in answers for member in answer)
    vocabulary.warn_if_minus_one_is_a_class(classes)
    is_vote = codes >= 0
    voted_rows, statement = np.unique(cells.rows[is_vote], return_inverse=True)
    scores, level = np.zeros(1), 0
    if cells.confidence is not None and is_vote.any():
        scores, level = np.unique(cells.confidence[is_vote], return_inverse=True)  # type: ignore[assignment]
    shape = max(len(cells.names), 1), max(len(answers), 1), len(scores)
    ballot_keys, ballot = np.unique(
        np.ravel_multi_index((cells.voters[is_vote], codes[is_vote], level), shape), return_inverse=True
    )
    voter, answer, score = np.unravel_index(ballot_keys, shape)
    return {
        "classes": classes,
        "rows": voted_rows,
        "ballots": sparse.csr_array(
            (np.ones(len(ballot)), (statement, ballot)), shape=(len(voted_rows), len(ballot_keys))
        ),
        "ballot_annotator": voter,
        "ballot_mask": masks_of(answers, classes)[answer],
        "ballot_confidence": None if cells.confidence is None else scores[score],
        "annotators": tuple(name if isinstance(name, str | int) else str(name) for name in cells.names),
    }


def _as_frame(table: Any, where: str) -> Any:
    """Convert a table to a data frame, keeping the types of plain Python values."""
    try:
        return pd.DataFrame(table, dtype=object if isinstance(table, list | tuple | dict) else None)
    except (TypeError, ValueError) as error:
        raise DimlyError(f"{where}: give a table with a column for each voter ({error}).") from error


def _check_not_long_form(names: list[Any], where: str) -> None:
    """Raise DimlyError if the columns of a table of votes are named as in the long form, with a line for each vote."""
    if any(str(column).lower() in ("task", "item", "worker", "annotator") for column in names):
        raise DimlyError(
            f"{where}: the columns {format_list(names)} look like the long form, but each would be read as "
            "an annotator. Name item=, annotator= and label=, or make the items the table's index."
        )


def read_wide_votes(table: Any, vocabulary: Vocabulary) -> VoteEntries:
    """Convert a wide table, with a column for each voter, to one entry for each vote.

    In a sparse matrix only the stored cells are answers, unless a value other than 0 marks an abstention.
    """
    where = vocabulary.where
    if sparse.issparse(table):
        if vocabulary.markers == [None] or vocabulary.marks_no_label(0):
            stored = sparse.coo_array(table)
            return VoteEntries(
                stored.row, stored.col.astype(int), pd.Series(stored.data), list(range(table.shape[1])), table.shape[0]
            )
        table = table.toarray()
    frame = _as_frame(table, where)
    names = list(frame.columns)
    if len(set(names)) < len(names):
        raise DimlyError(f"{where}: two columns have one name. Give each voter one column.")
    # Work column by column, so that a mostly empty table needs little memory.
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
    return VoteEntries(rows[order], voters[order], values, names, len(frame), pandas_index(table))


def _wide_confidence(table: Any, cells: VoteEntries, where: str) -> Array:
    """Return each vote's confidence score from a wide table of scores.

    The columns are matched to the voters by name, or else by position. A voter without a column gets NaN.
    """
    if isinstance(table, str):
        raise DimlyError(
            f"{where}={short_repr(table)} names a column, as in the long form. Give a table like the votes'."
        )
    frame = _as_frame(table.toarray() if sparse.issparse(table) else table, where)
    common_index(cells.index, pandas_index(table), f"{where} and the votes")
    if not isinstance(frame.columns, pd.RangeIndex) and set(frame.columns) <= set(cells.names):
        frame = frame.reindex(columns=cells.names)
    if frame.shape != (cells.n_rows, len(cells.names)):
        raise DimlyError(
            f"{where} has shape {frame.shape}, but the votes have {cells.n_rows:,} rows and {len(cells.names):,} "
            "voters. Give it a column for each voter, or name its columns after theirs."
        )
    return np.asarray(as_float_array(frame, where)[cells.rows, cells.voters])


def _long_cells(
    frame: Any, item: Any, annotator: Any, label: Any, confidence: Any, index: Any, where: str
) -> VoteEntries:
    """Validate a long table, with a line for each vote, and convert it to `VoteEntries`."""
    for keyword, column in (("item", item), ("annotator", annotator), ("label", label)):
        if column is None:
            raise DimlyError(f"{where}: the long form needs item=, annotator= and label=. Name {keyword}= too.")
        if column not in frame.columns:
            raise DimlyError(f"{where}: there is no column {short_repr(column)}. {did_you_mean(column, frame.columns)}")
        if keyword != "label" and frame[column].isna().any():
            line = frame.index[first_true(frame[column].isna().to_numpy())]
            raise DimlyError(f"{where}: vote {short_repr(line)} has no {keyword}. Fill it in, or remove that vote.")
    items = id_index(pd.factorize(frame[item], sort=True)[1] if index is None else index)
    if not items.is_unique:
        raise DimlyError(
            f"{where}: index lists {short_repr(items[first_true(items.duplicated())])} twice. List each item once."
        )
    rows = items.get_indexer(frame[item])
    if (rows < 0).any():
        raise DimlyError(
            f"{where}: item {short_repr(frame[item].iloc[first_true(rows < 0)])} has votes but is not in index "
            f"({(rows < 0).sum():,} such votes). Add its row, or remove its votes."
        )
    voters, names = pd.factorize(frame[annotator], sort=True)
    if confidence is not None:
        if np.isscalar(confidence) and confidence not in frame.columns:
            raise DimlyError(
                f"{where}: there is no column {short_repr(confidence)}. {did_you_mean(confidence, frame.columns)}"
            )
        scores = frame[confidence] if np.isscalar(confidence) else as_column(confidence, f"{where}: confidence")
        if len(scores) != len(frame):
            raise DimlyError(f"{where}: confidence has {len(scores):,} values for {len(frame):,} votes. Give one each.")
        confidence = as_float_array(scores.to_frame(), f"{where}: confidence")[:, 0]
    row_index = items.rename(SORTED_ITEMS) if index is None else pandas_index(index)
    return VoteEntries(rows, voters, frame[label], names.tolist(), len(items), row_index, confidence)


def _abstain_option() -> str:
    """Return the option that drops invalid answers, as written in Python or on the command line."""
    return python_or_cli("unknown='abstain'", "--unknown abstain")


def _drop_invalid_answers(cells: VoteEntries, vocabulary: Vocabulary, unknown: str) -> VoteEntries:
    """Return the votes with invalid answers set to missing, and warn about answers that are dropped or suspect.

    With declared classes, `unknown="abstain"` drops every other answer. Without them, a language model's refusals are
    always dropped, and other answers that look invalid are dropped only with "abstain".
    """
    codes, distinct = factorise(cells.values)
    counts = np.bincount(codes[codes >= 0], minlength=len(distinct))
    if vocabulary.declared is not None:
        is_invalid = np.array(
            [unknown == "abstain" and not vocabulary.accepts(value) for value in distinct], dtype=bool
        )
        is_dropped = is_invalid
    else:
        is_refusal = np.array([bool(_REFUSAL.search(str(value))) for value in distinct], dtype=bool)
        is_invalid = is_refusal | _find_suspect_answers(cells.rows[codes >= 0], codes[codes >= 0], distinct, vocabulary)
        is_dropped = is_invalid if unknown == "abstain" else is_refusal

    def remark(chosen: Array, what: str, fix: str = "") -> None:
        """Warn about the `chosen` distinct answers, with their count and the commonest examples."""
        if chosen.any():
            examples = format_list(distinct[i] for i in np.argsort(-counts, kind="stable") if chosen[i])
            warn(f"{vocabulary.where}: {counts[chosen].sum():,} of {counts.sum():,} answers {what}: {examples}.{fix}")

    fix = f" If they are not classes, pass {classes_option()} and {_abstain_option()}."
    remark(is_invalid & ~is_dropped, "do not look like class names, but are read as classes", fix)
    remark(is_dropped, "name no class, and count as abstentions")
    if not is_dropped.any():
        return cells
    return cells._replace(values=cells.values.astype(object).mask(np.append(is_dropped, False)[codes]))


def _find_suspect_answers(rows: Array, codes: Array, distinct: list[Any], vocabulary: Vocabulary) -> Array:
    """Return a mask of the distinct answers that are probably not classes.

    Such an answer is a rare text that either reads like a non-answer ("unsure"), or is almost never confirmed by a
    second voter although the other answers often are.
    """
    counts = np.bincount(codes, minlength=len(distinct))
    in_sets = {
        part for value in distinct if isinstance(value, str) and "|" in value for part in (value, *members_of(value))
    }
    is_text = np.array(
        [
            isinstance(value, str) and value not in in_sets and not vocabulary.marks_no_label(value)
            for value in distinct
        ],
        dtype=bool,
    )
    n_common = max(int(np.sum(counts > 0.01 * len(codes))), 1)
    is_rare: Array = is_text & (counts < min(0.1, 0.5 / n_common) * len(codes))
    if not is_rare.any():
        return is_rare
    _, pair, n_agreeing = np.unique(rows * len(distinct) + codes, return_inverse=True, return_counts=True)
    has_other_vote = np.bincount(rows)[rows] > 1
    n_confirmed, n_comparable = np.bincount(codes, n_agreeing[pair] > 1), np.bincount(codes, has_other_vote)
    is_unconfirmed = (n_confirmed < 0.1 * n_comparable) & (n_comparable >= 5) & (n_confirmed.sum() > 0.4 * len(codes))
    return np.asarray(is_rare & (is_unconfirmed | [bool(_NO_ANSWER.search(str(value))) for value in distinct]))
