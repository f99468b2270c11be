"""Provide `dimly.label`, which labels texts while asking a language model about as few of them as possible."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_integer_dtype

from dimly.checking.events import Voter
from dimly.checking.history import History
from dimly.checking.record import Record
from dimly.errors import DimlyError, did_you_mean, option, short_repr, warn
from dimly.estimators.base import encoder_for
from dimly.estimators.classifier import WeakClassifier
from dimly.features.columns import infer_column_kind
from dimly.features.encoder import as_table
from dimly.features.text import cells_as_text
from dimly.kinds.labels import as_supervision, labels
from dimly.labelling.asker import AnswerFunction, Asker
from dimly.labelling.budget import MAX_REQUESTS, Budget
from dimly.labelling.chat import ChatModel
from dimly.labelling.columns import choose_voter
from dimly.labelling.loop import LabellingLoop
from dimly.labelling.outcome import Labelling
from dimly.labelling.questions import Questions, build_voter
from dimly.labelling.truncation import describe_truncation
from dimly.supervision.classes import as_label, is_missing, sorted_classes
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import resolve_evidence
from dimly.supervision.inputs import common_index, pandas_index


def label(
    X: Any,
    classes: Any,
    llm: ChatModel | AnswerFunction,
    *,
    agreement: float = 0.95,
    y: Any = None,
    other: Any = None,
    prompt: str = "",
    embed: Any = None,
    max_requests: int = MAX_REQUESTS,
    max_cost: float | None = None,
    price: tuple[float, float] | None = None,
    record: str | os.PathLike[str] | None = None,
    random_state: int = 0,
) -> Labelling:
    """Label texts by asking a language model about some of them and training a local model for the rest.

    Active learning chooses the rows to ask about. Random rows then give a lower confidence bound on the agreement
    between the labels and the language model's answers.

    Parameters
    ----------
    X : Texts, or a data frame. Only its main text column is sent, or exactly the columns in `X.attrs["text"]`.
    classes : The class names, or a mapping from each name to a description.
    llm : A `ChatModel`, or any function from a list of texts to their answers.
    agreement : The share of all rows on which the labels must equal the language model's answers, at 95% confidence.
        With 1, every row is asked about.
    y : Keywords, labels or other evidence on the rows. It helps the local model, and is never sent.
    other, embed, random_state : As for `WeakClassifier`. With `embed=True` far fewer rows are asked about.
    prompt : Your own instructions, which are added to dimly's.
    max_requests, max_cost : Limits for this call. For a function, each text counts as a request. Only a model that
        reasons far past its `max_tokens` can exceed `max_cost`.
    price : The prices of a million input tokens and of a million output tokens.
    record : A SQLite file that keeps every reply, so that no later call pays for it again. A function is
        identified there by its name.

    Examples
    --------
    >>> import dimly
    >>> texts = [f"my {pet} is {age}" for age in range(200) for pet in ("cat", "dog")]
    >>> result = dimly.label(texts, ["cat", "dog"], lambda some: [text.split()[1] for text in some])
    >>> result.labels[:2].tolist(), result.is_met, bool(result.asked.mean() < 0.5)
    (['cat', 'dog'], True, True)
    """
    check_agreement(agreement)
    name = llm_name(llm, is_recorded=record is not None)
    (table, named_columns), described = _as_text_table(X), _parse_classes(classes, other)
    class_by_text = {str(class_name): class_name for class_name in described}
    y = Supervision((), len(table)) if y is None else as_supervision(y)
    exact = np.array([*sorted(described), None], dtype=object)[
        resolve_evidence(y, len(table), sorted(described)).exact_labels()
    ]
    common_index(pandas_index(X), y.index, "X and y")
    model = WeakClassifier(embed=embed, other=other, random_state=random_state)
    # Build the encoder now, so that bad features fail before anything is paid for.
    encoder_for(model, table)
    budget, reply_record = Budget(max_requests, max_cost, price), None if record is None else Record(Path(record))
    texts = {str(column): cells_as_text(table[column]) for column in table.attrs["text"]}
    descriptions = {str(label): text for label, text in described.items()}

    def voter_with(columns: list[str]) -> Voter:
        """Return the voter for this model and prompt, reading these columns."""
        return build_voter(name, descriptions, None if other is None else str(other), columns, prompt)

    voter = choose_voter([voter_with], texts, named_columns, reply_record.read() if reply_record else History(), "X")
    columns = {column: texts[column] for column in voter.columns}
    loop = LabellingLoop(
        Asker(llm, voter, Questions.of(columns), budget, reply_record),
        model,
        table,
        y,
        [class_by_text[class_name] for class_name in voter.classes],
        agreement,
    )
    loop.run()
    result = Labelling.of(loop, agreement)
    if result.stopped is not None or not result.is_met:
        warn(" ".join([*result.sentences()[1:], str(result.stopped or "")]))
    if len(result.cut_rows):
        warn(describe_truncation(result.cut_rows.tolist()))
    # The loop may have needed no local model, but the result always has one.
    if not loop.model.__sklearn_is_fitted__():
        with warnings.catch_warnings(action="ignore"):
            loop.model.fit(table, labels(result.answers, classes=sorted(described)))
    local_labels = loop.model.classes_[loop.model.probabilities_.argmax(axis=1)]
    result = replace(result, labels=np.where(pd.isna(result.labels), local_labels, result.labels)).overruled_by(exact)
    return replace(result, labels=np.array(result.labels.tolist()), model=loop.model.set_params(warm_start=False))


def llm_name(llm: Any, is_recorded: bool) -> str:
    """Return the name that identifies a language model or a function in the record.

    Raise DimlyError if `llm` is neither, or if its replies are to be recorded and it has no name of its own. The name
    of an object's class will not do, since two objects of one class may ask different models.
    """
    if isinstance(llm, ChatModel):
        return llm.name
    if not callable(llm):
        raise DimlyError(
            f"llm={short_repr(llm)}. Give dimly.ChatModel(name, endpoint), or a function from texts to answers."
        )
    if is_recorded and getattr(llm, "__name__", "<lambda>") == "<lambda>":
        raise DimlyError(
            "A record identifies a function by its name, and this one has none. Define it with def, or set its "
            "__name__ to the name of the model that it asks."
        )
    return getattr(llm, "__name__", type(llm).__name__)


def check_agreement(agreement: Any) -> None:
    """Raise DimlyError unless `agreement` is a number above 0 and at most 1."""
    if isinstance(agreement, bool) or not (isinstance(agreement, Real) and 0 < float(agreement) <= 1):
        raise DimlyError(
            f"{option('agreement', short_repr(agreement))} must be a number above 0 and at most 1. Give one such as "
            "0.95."
        )


def _as_text_table(X: Any) -> tuple[Any, list[str]]:
    """Return X as a data frame with its text columns in `attrs["text"]`, and the columns chosen for sending.

    The chosen columns are those that the user listed in `X.attrs["text"]`, or the only column if there is just one.
    """
    if isinstance(X, list | tuple | np.ndarray) and all(np.ndim(cell) == 0 for cell in X):
        X = pd.DataFrame({"text": pd.Series(X, dtype=object)})
    table = pd.DataFrame(original := as_table(X))
    listed = list(table) if table.shape[1] == 1 else _named_texts(original)
    if unknown := [name for name in listed if name not in table]:
        fix = did_you_mean(unknown[0], map(str, table))
        raise DimlyError(f"X.attrs['text'] lists {short_repr(unknown[0])}, which is no column of X. {fix}")
    named = [name for name in table if name in listed]
    table.attrs = {"text": [name for name in table if name in named or infer_column_kind(table[name]) == "text"]}
    return table, list(map(str, named))


def _named_texts(X: Any) -> Any:
    """Return the column names in `X.attrs["text"]`."""
    named = getattr(X, "attrs", {}).get("text", ())
    return [named] if isinstance(named, str) else named


def _parse_classes(classes: Any, other: Any) -> dict[Any, str]:
    """Return a mapping from each class, including `other`, to its description or to ""."""
    if isinstance(classes, str | pd.DataFrame) or not hasattr(classes, "__iter__"):
        raise DimlyError(
            f"classes is a {type(classes).__name__}. Give a list of names, or a mapping from each to a description."
        )
    # A Series that is indexed by numbers is a column of names, as a table gives it.
    is_described = isinstance(classes, Mapping) or (
        isinstance(classes, pd.Series) and not is_integer_dtype(classes.index)
    )
    pairs = classes.items() if is_described else ((name, "") for name in classes)
    described = {as_label(name, "classes"): "" if is_missing(text) else str(text) for name, text in pairs}
    described = described if other is None else {as_label(other, "other"): ""} | described
    if len(sorted_classes(described, "classes")) < 2:
        raise DimlyError("classes needs at least two names. Add one, or name the class of all other rows with other=.")
    return described
