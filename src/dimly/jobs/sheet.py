"""`to_label.csv`: the rows to answer next, with all that a person needs to answer them."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from dimly.arrays import Array, Matrix
from dimly.diagnosis.asking import picks, questions, random_share, reasons
from dimly.errors import DimlyError, warn
from dimly.estimators.base import training_table
from dimly.files.writing import write_durably
from dimly.fitting.state import FitState
from dimly.jobs.answers import ANSWERS, RANDOM, Answered, merged, read_answers
from dimly.jobs.dataset import UNSHARED
from dimly.jobs.inputs import Inputs
from dimly.kinds.descriptions import with_descriptions
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import Evidence, resolve

SHEET, SHEET_ROWS = "to_label.csv", 100
_MOST_COLUMNS, _MOST_CHARACTERS = 30, 10_000


def own_cells(inputs: Inputs, rows: Array) -> dict[str, list[str]]:
    """The rows' own columns, texts and images first. Vectors would tell a reader nothing."""
    dataset, kinds = inputs.dataset, inputs.kinds
    names = sorted(
        (name for name in kinds if kinds[name] != "vector"), key=lambda name: kinds[name] not in ("text", "image")
    )
    # An address or a file name is no feature, but it is how a person finds the item.
    names += [name for name, role in dataset.roles.items() if role == UNSHARED]
    part = dataset.table.take(rows)
    return {name: [(cell or "")[:_MOST_CHARACTERS] for cell in part.text(name)] for name in names[:_MOST_COLUMNS]}


def what_was_said(evidence: Evidence, rows: Array) -> dict[str, list[str]]:
    said = {}
    for source in (one for one in evidence.observed if one.rows is not None and len(one) and not one.is_exact):
        part = source.take(rows, evidence.n_rows)
        words = dict(zip(np.asarray(part.rows).tolist(), part.in_words(), strict=True))
        said[str(source.name)] = [words.get(i, "") for i in range(len(rows))]
    return said


def rows_done(evidence: Evidence, answers: Answered) -> Array:
    done = evidence.exact_labels() >= 0
    done[[one.row for one in answers.values() if one.row >= 0]] = True
    return done


def sheet_of(inputs: Inputs, state: FitState, y: Supervision, encoded: Matrix | None) -> list[tuple[str, ...]]:
    """The lines, header first. A random row shows no votes and no suggestion, which could sway the measurement."""
    evidence = resolve(y, len(state.posterior))
    if inputs.dataset.people is not None or all(source.rows is None for source in evidence.observed):
        return []
    encoded = state.encoder.for_training(training_table(inputs.X, len(y))) if encoded is None else encoded
    evidence = with_descriptions(evidence, state.encoder, encoded)
    n_skipped = sum(not one.label for one in inputs.answers.values())
    done = rows_done(evidence, inputs.answers)
    share = random_share(np.sum(evidence.exact_labels(random_only=True) >= 0))
    picked = picks(state, state.posterior, evidence, encoded, SHEET_ROWS + n_skipped)
    asked = dict(islice(questions(picked, inputs.ids.order, done, share), SHEET_ROWS))
    rows, ids = np.array(list(asked), dtype=int), inputs.ids

    def unless_random(cells: Iterable[Any], instead: str = "") -> list[str]:
        return [instead if is_random else str(cell) for cell, is_random in zip(cells, asked.values(), strict=True)]

    last = {
        "suggestion": unless_random(state.labels_of(state.posterior[rows])),
        "why": unless_random(reasons(state, state.posterior, evidence, rows), RANDOM),
        "answer": [""] * len(rows),
        "key": list(map(ids.key, rows)) if ids.has_ids else ids.content_keys(rows),
    }
    columns = {name: [ids.cells(row)[j] for row in rows] for j, name in enumerate(ids.columns)}
    said = {name: unless_random(cells) for name, cells in what_was_said(evidence, rows).items()}
    for name, cells in (*own_cells(inputs, rows).items(), *said.items()):
        while name.casefold() in map(str.casefold, (*columns, *last, "row")):
            name += " (given)"
        columns[name] = cells
    return [(*columns, *last), *zip(*columns.values(), *last.values(), strict=True)]


def holds_new_answers(path: Path, inputs: Inputs) -> bool:
    """Whether overwriting a sheet could lose someone's work. One that cannot be read might."""
    try:
        gathered = inputs.book.read()
        found = read_answers(path, inputs.ids, inputs.job, inputs.choices_with(gathered)) if path.exists() else {}
    except DimlyError:
        return True
    return any(key not in gathered or gathered[key].label != one.label for key, one in found.items())


def close_round(folder: Path, inputs: Inputs, sheet: list[tuple[str, ...]]) -> list[str]:
    """Gather the answers that were brought, and then put out the next sheet. Returns the files' names."""
    path, written = folder / SHEET, []
    if inputs.job.answers or inputs.answers:
        with inputs.book.changing() as answers:
            answers |= merged(answers, inputs.brought)
        written.append(ANSWERS)
    if holds_new_answers(path, inputs):
        warn(f"{path} has answers that were not taken in, so it is left as it is. Take them in with --answers {path}.")
    elif sheet:
        write_durably(path, sheet)
        written.append(SHEET)
    else:
        path.unlink(missing_ok=True)
    return written
