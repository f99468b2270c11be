"""Mechanical Turk's batch results: a line for each assignment, with the prefixes Input. and Answer."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from dimly.arrays import Array
from dimly.errors import DimlyError, listed
from dimly.files.cells import as_text
from dimly.files.exports.export import Export
from dimly.files.exports.marketplace import task_lines
from dimly.files.exports.opened import Opened
from dimly.files.records import flattened
from dimly.files.table import Table

FORMAT = "mturk"
WORKER = "WorkerId"
_PACKED = "Answer.taskAnswers"
SPELLINGS = ("HITId", WORKER, "AssignmentStatus", _PACKED, "Input.", "Answer.")


def bookkeeping(names: Sequence[str]) -> list[str]:
    is_turk = "HITId" in names and WORKER in names
    own = re.compile(r"HIT|Worker|WorkTime|Assignment|Answer\.|Approv|Reject|Requester|.*(Time|ApprovalRate)$")
    return [name for name in names if is_turk and own.match(name)]


def read(file: Opened) -> Export:
    answers = {name: file.table.keys([name]) for name in file.table.names if name.startswith("Answer.")}
    if _PACKED in answers:
        answers = _unpacked(file.table, answers.pop(_PACKED)) | answers
    buttons = {name[len("Answer.") : -len(".on")]: answers[name] for name in answers if name.lower().endswith(".on")}
    picked = [name.strip() for name in (file.label or "").split(",")]
    if len(picked) > 1 and set(picked) <= set(buttons):
        label, given = str(file.label), _ticked({name: buttons[name] for name in picked})
    elif file.label is None and len(buttons) > 1:
        _refuse_several_questions(file.path, buttons)
        label, given = "Answer.*.on", _ticked(buttons)
    else:
        answers = _with_named_buttons(answers, file.label)
        given = answers[label := file.question(answers, "Answer.")]
    return task_lines(file, "Input.", "HITId", WORKER, "AssignmentStatus", given).as_export(FORMAT, file.missing, label)


def _unpacked(table: Table, cells: Array) -> dict[str, Array]:
    """A form's answers, which are JSON in one cell, as the columns that they would otherwise be."""
    forms = []
    for row, cell in enumerate(cells):
        try:
            (form,) = json.loads(cell or "[{}]")
            forms.append(flattened(form, "Answer."))
        except (ValueError, TypeError, AttributeError, RecursionError):
            raise table.refusal(row, _PACKED, "is not a form's answers as JSON. Download the results again.") from None
    names = dict.fromkeys(name for form in forms for name in form)
    return {name: np.array([as_text(form.get(name)) or None for form in forms], dtype=object) for name in names}


def _with_named_buttons(answers: dict[str, Array], wanted: str | None) -> dict[str, Array]:
    """The true-or-false columns `Answer.QUESTION.OPTION` become one for each question."""
    groups: dict[str, dict[str, Array]] = defaultdict(dict)
    for name, cells in answers.items():
        question, _, option = name.rpartition(".")
        if (
            "." in question
            and wanted not in (name, name.removeprefix("Answer."))
            and {str(one).lower() for one in set(cells)} <= {"true", "false", "none"}
        ):
            groups[question][option] = cells
    groups = {question: options for question, options in groups.items() if len(options) > 1}
    single = {name: cells for name, cells in answers.items() if name.rpartition(".")[0] not in groups}
    return single | {question: _ticked(options) for question, options in groups.items()}


def _ticks(buttons: dict[str, Array]) -> Array:
    return np.column_stack(
        [pd.Series(cells, dtype="str").str.lower().isin(["true", "1"]) for cells in buttons.values()]
    )


def _ticked(buttons: dict[str, Array]) -> Array:
    names = np.array(list(buttons))
    return np.array(["|".join(names[line]) or None for line in _ticks(buttons)], dtype=object)


def _refuse_several_questions(path: Path, buttons: dict[str, Array]) -> None:
    """Ticks that come together are one question's check boxes, unless some of the buttons always have one tick."""
    ticks, names = _ticks(buttons), np.array(list(buttons))
    ticks = ticks[ticks.any(axis=1)]
    apart = ticks.T.astype(int) @ ticks == 0
    for start in np.flatnonzero(ticks.any(axis=0)) if np.any(ticks.sum(axis=1) > 1) else ():
        group = [start]
        for other in np.flatnonzero(ticks.any(axis=0)):
            group += [other] if apart[other, group].all() else []
        if len(group) > 1 and ticks[:, group].any(axis=1).all():
            raise DimlyError(
                f"{path}: the buttons {listed(names, 12)} belong to several questions. Which are those of yours? "
                f"List them, as in --answer {','.join(names[sorted(group)])}."
            )
