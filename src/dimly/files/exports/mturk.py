"""Read votes from Mechanical Turk's batch results: a line for each assignment, with `Input.` and `Answer.` columns."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from dimly.arrays import Array
from dimly.errors import DimlyError, format_list
from dimly.files.cells import as_text
from dimly.files.exports.export import Export
from dimly.files.exports.export_file import ExportFile
from dimly.files.exports.marketplace import task_lines
from dimly.files.records import flattened
from dimly.files.table import Table

FORMAT = "mturk"
# The column of annotators.
WORKER = "WorkerId"
# The column that holds all of a form's answers as JSON.
_FORM_COLUMN = "Answer.taskAnswers"
# The column names and prefixes in Mechanical Turk's upper and lower case.
SPELLINGS = ("HITId", WORKER, "AssignmentStatus", _FORM_COLUMN, "Input.", "Answer.")


def bookkeeping(names: Sequence[str]) -> list[str]:
    """Return the columns among `names` that are not the items' data, or [] if the file is not Mechanical Turk's."""
    is_turk = "HITId" in names and WORKER in names
    pattern = re.compile(r"HIT|Worker|WorkTime|Assignment|Answer\.|Approv|Reject|Requester|.*(Time|ApprovalRate)$")
    return [name for name in names if is_turk and pattern.match(name)]


def read(file: ExportFile) -> Export:
    """Read the answers to one question as votes, leaving out rejected assignments.

    The answer is one column, or the ticked ones among several buttons, each of which is a true-or-false column.
    """
    answers = {name: file.table.keys([name]) for name in file.table.names if name.startswith("Answer.")}
    if _FORM_COLUMN in answers:
        answers = _expand_form_answers(file.table, answers.pop(_FORM_COLUMN)) | answers
    buttons = {name[len("Answer.") : -len(".on")]: answers[name] for name in answers if name.lower().endswith(".on")}
    requested = [name.strip() for name in (file.label or "").split(",")]
    if len(requested) > 1 and set(requested) <= set(buttons):
        label, chosen_answers = str(file.label), _ticked_names({name: buttons[name] for name in requested})
    elif file.label is None and len(buttons) > 1:
        _check_single_question(file.path, buttons)
        label, chosen_answers = "Answer.*.on", _ticked_names(buttons)
    else:
        answers = _merge_option_columns(answers, file.label)
        chosen_answers = answers[label := file.choose_question(answers, "Answer.")]
    return task_lines(file, "Input.", "HITId", WORKER, "AssignmentStatus", chosen_answers).as_export(
        FORMAT, file.missing, label
    )


def _expand_form_answers(table: Table, cells: Array) -> dict[str, Array]:
    """Expand a column of form answers, which are JSON, into an `Answer.` column for each field."""
    forms = []
    for row, cell in enumerate(cells):
        try:
            (form,) = json.loads(cell or "[{}]")
            forms.append(flattened(form, "Answer."))
        except (ValueError, TypeError, AttributeError, RecursionError):
            raise table.cell_error(
                row, _FORM_COLUMN, "is not a form's answers as JSON. Download the results again."
            ) from None
    names = dict.fromkeys(name for form in forms for name in form)
    return {name: np.array([as_text(form.get(name)) or None for form in forms], dtype=object) for name in names}


def _merge_option_columns(answers: dict[str, Array], wanted: str | None) -> dict[str, Array]:
    """Merge the true-or-false columns `Answer.QUESTION.OPTION` into one column for each question.

    The column that the user named as `wanted` stays separate.
    """
    groups: dict[str, dict[str, Array]] = defaultdict(dict)
    for name, cells in answers.items():
        question, _, option = name.rpartition(".")
        if (
            "." in question
            and wanted not in (name, name.removeprefix("Answer."))
            and {str(cell).lower() for cell in set(cells)} <= {"true", "false", "none"}
        ):
            groups[question][option] = cells
    groups = {question: options for question, options in groups.items() if len(options) > 1}
    single = {name: cells for name, cells in answers.items() if name.rpartition(".")[0] not in groups}
    return single | {question: _ticked_names(options) for question, options in groups.items()}


def _tick_mask(buttons: dict[str, Array]) -> Array:
    """Return a mask of the ticked buttons, of shape (n_lines, n_buttons)."""
    return np.column_stack(
        [pd.Series(cells, dtype="str").str.lower().isin(["true", "1"]) for cells in buttons.values()]
    )


def _ticked_names(buttons: dict[str, Array]) -> Array:
    """Return the names of each line's ticked buttons, joined by "|", or None if there are none."""
    names = np.array(list(buttons))
    return np.array(["|".join(names[line]) or None for line in _tick_mask(buttons)], dtype=object)


def _check_single_question(path: Path, buttons: dict[str, Array]) -> None:
    """Raise DimlyError if the buttons seem to belong to several questions.

    Several ticks on a line may be one question's check boxes. But a group of buttons that always has exactly one tick
    is a question by itself.
    """
    ticks, names = _tick_mask(buttons), np.array(list(buttons))
    ticks = ticks[ticks.any(axis=1)]
    never_together = ticks.T.astype(int) @ ticks == 0
    for start in np.flatnonzero(ticks.any(axis=0)) if np.any(ticks.sum(axis=1) > 1) else ():
        group = [start]
        for other in np.flatnonzero(ticks.any(axis=0)):
            group += [other] if never_together[other, group].all() else []
        if len(group) > 1 and ticks[:, group].any(axis=1).all():
            raise DimlyError(
                f"{path}: the buttons {format_list(names, 12)} belong to several questions. "
                f"List the buttons of one question, as in --answer {','.join(names[sorted(group)])}."
            )
