"""`label`: from texts and a list of classes to labels, with as few questions as will do."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dimly.checking.events import Voter
from dimly.checking.history import History
from dimly.checking.record import Record
from dimly.errors import DimlyError, option, shown, warn
from dimly.estimators.base import encoder_for
from dimly.estimators.classifier import WeakClassifier
from dimly.features.columns import kind_of
from dimly.features.encoder import as_table
from dimly.features.text import documents
from dimly.kinds.labels import as_supervision, labels
from dimly.labelling.asker import Asker, Function
from dimly.labelling.budget import MAX_REQUESTS, Budget
from dimly.labelling.chat import ChatModel
from dimly.labelling.columns import chosen_voter
from dimly.labelling.loop import Loop
from dimly.labelling.outcome import Labelling
from dimly.labelling.questions import Questions, voter_for
from dimly.labelling.truncation import cut_in_words
from dimly.supervision.classes import as_label, sorted_classes
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import resolve
from dimly.supervision.inputs import common_index, pandas_index


def label(
    X: Any,
    classes: Any,
    llm: ChatModel | Function,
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
    """Ask a language model about the rows that matter, learn the rest, and prove how closely the two agree.

    Parameters
    ----------
    X : Texts, or a data frame. Of that only the main text is sent, or exactly the columns in `X.attrs["text"]`.
    classes : Their names, or a mapping from each to a description.
    llm : A `ChatModel`, or any function from a list of texts to their answers.
    agreement : The share of all rows on which the labels must equal its answers, at 95% confidence. With 1, every
        row is asked about.
    y : Keywords, labels or other evidence on the rows. It helps the local model, and is never sent.
    other, embed, random_state : As for `WeakClassifier`. With `embed=True` far fewer rows are asked about.
    prompt : Your own instructions, which are added to dimly's.
    max_requests, max_cost : Limits that this call never passes. For a function, a text is a request.
    price : That of a million tokens read, and of a million written.
    record : A SQLite file that keeps every reply, so that no later call pays for it again. A function is known
        there by its name.

    Examples
    --------
    >>> import dimly
    >>> texts = [f"my {pet} is {age}" for age in range(200) for pet in ("cat", "dog")]
    >>> result = dimly.label(texts, ["cat", "dog"], lambda some: [text.split()[1] for text in some])
    >>> result.labels[:2].tolist(), result.is_met, bool(result.asked.mean() < 0.5)
    (['cat', 'dog'], True, True)
    """
    check_agreement(agreement)
    name = name_of(llm, is_recorded=record is not None)
    (table, named), described = _with_texts(X), _described(classes, other)
    names = {str(one): one for one in described}
    y = Supervision((), len(table)) if y is None else as_supervision(y)
    exact = np.array([*sorted(described), None], dtype=object)[resolve(y, len(table), sorted(described)).exact_labels()]
    common_index(pandas_index(X), y.index, "X and y")
    model = WeakClassifier(embed=embed, other=other, random_state=random_state)
    # What would fail must do so before anything is paid for.
    encoder_for(model, table)
    budget, kept = Budget(max_requests, max_cost, price), None if record is None else Record(Path(record))
    texts = {str(column): documents(table[column]) for column in table.attrs["text"]}
    descriptions = {str(label): text for label, text in described.items()}

    def voter_with(columns: list[str]) -> Voter:
        return voter_for(name, descriptions, None if other is None else str(other), columns, prompt)

    voter = chosen_voter([voter_with], texts, named, kept.read() if kept else History(), "X")
    columns = {column: texts[column] for column in voter.columns}
    loop = Loop(
        Asker(llm, voter, Questions.of(columns), budget, kept),
        model,
        table,
        y,
        [names[one] for one in voter.classes],
        agreement,
    )
    loop.run()
    found = Labelling.of(loop, agreement)
    if found.stopped is not None or not found.is_met:
        warn(" ".join([*found.sentences()[1:], str(found.stopped or "")]))
    if len(found.cut_rows):
        warn(cut_in_words(found.cut_rows.tolist()))
    if not loop.model.__sklearn_is_fitted__():
        with warnings.catch_warnings(action="ignore"):
            loop.model.fit(table, labels(found.answers, classes=sorted(described)))
    local = loop.model.classes_[loop.model.probabilities_.argmax(axis=1)]
    found = replace(found, labels=np.where(pd.isna(found.labels), local, found.labels)).overruled_by(exact)
    return replace(found, labels=np.array(found.labels.tolist()), model=loop.model.set_params(warm_start=False))


def name_of(llm: Any, is_recorded: bool) -> str:
    """Return the name by which a record knows a language model or a function."""
    if not (isinstance(llm, ChatModel) or callable(llm)):
        raise DimlyError(
            f"llm={shown(llm)}. Give dimly.ChatModel(name, endpoint), or a function from texts to answers."
        )
    name = llm.name if isinstance(llm, ChatModel) else getattr(llm, "__name__", type(llm).__name__)
    if is_recorded and name in ("<lambda>", "partial"):
        raise DimlyError("A record knows a function by its name, and this one has none. Define it with def.")
    return name


def check_agreement(agreement: Any) -> None:
    if isinstance(agreement, bool) or not (isinstance(agreement, Real) and 0 < float(agreement) <= 1):
        raise DimlyError(
            f"{option('agreement', shown(agreement))} is no share above 0 and up to 1. Give one such as 0.95."
        )


def _with_texts(X: Any) -> tuple[Any, list[str]]:
    """Return X as a data frame that lists its texts, and the columns that are named for sending. A lone one is."""
    if isinstance(X, list | tuple | np.ndarray) and all(np.ndim(cell) == 0 for cell in X):
        X = pd.DataFrame({"text": pd.Series(X, dtype=object)})
    table = pd.DataFrame(given := as_table(X))
    named = list(table) if table.shape[1] == 1 else [name for name in table if name in _named_texts(given)]
    table.attrs = {"text": [name for name in table if name in named or kind_of(table[name]) == "text"]}
    return table, list(map(str, named))


def _named_texts(X: Any) -> Any:
    named = getattr(X, "attrs", {}).get("text", ())
    return [named] if isinstance(named, str) else named


def _described(classes: Any, other: Any) -> dict[Any, str]:
    if isinstance(classes, str) or not hasattr(classes, "__iter__"):
        raise DimlyError(f"classes={shown(classes)}. Give a list of names, or a mapping from each to a description.")
    pairs = classes.items() if isinstance(classes, Mapping | pd.Series) else ((one, "") for one in classes)
    described = {as_label(one, "classes"): str(text or "") for one, text in pairs}
    described = described if other is None else {as_label(other, "other"): ""} | described
    if len(sorted_classes(described, "classes")) < 2:
        raise DimlyError("classes has fewer than two. Add one, or name the class of all other rows with other=.")
    return described
