"""Build the sheet `to_label.csv`, which lists the rows to check next with all that a person needs to answer them."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dimly.arrays import Array
from dimly.checking.answer_files import AnswerFile
from dimly.checking.checks import Checks
from dimly.checking.drawing import SamplingDesign, adaptive_design, drawn_share, interleave
from dimly.checking.events import Round, Sheet, digest_of
from dimly.checking.history import History
from dimly.checking.rows import normalise_cell
from dimly.diagnosis.active_learning import pick_rows, reasons_for_picking
from dimly.diagnosis.diagnosis import sampling_priorities_of
from dimly.errors import DimlyError, shell_join
from dimly.estimators.base import training_table
from dimly.files.writing import csv_bytes
from dimly.fitting.state import State
from dimly.jobs.comparing import recorded_comparison
from dimly.jobs.dataset import UNIQUE_PER_ITEM
from dimly.jobs.inputs import Inputs
from dimly.kinds.descriptions import with_descriptions
from dimly.supervision.evidence import Evidence, resolve_evidence

# The rows on a sheet; the most content columns that it shows, and the most characters in a cell.
SHEET_ROWS = 100
_MAX_COLUMNS, _MAX_CHARACTERS = 30, 10_000


def content_cells(inputs: Inputs, rows: Array) -> dict[str, list[str]]:
    """Return the content to show for `rows`, as cells by column, with texts and images first.

    Vectors are left out because a person cannot read them, and labels because they would bias the answer.
    """
    roles, part = inputs.dataset.roles, inputs.dataset.table.take(rows)
    names = [
        name
        for name in inputs.rows.content
        if inputs.kinds.get(name, "vector") != "vector" or roles.get(name) == UNIQUE_PER_ITEM
    ]
    return {name: [(cell or "")[:_MAX_CHARACTERS] for cell in part.text(name)] for name in names[:_MAX_COLUMNS]}


def describe_statements(evidence: Evidence, rows: Array) -> dict[str, list[str]]:
    """Return each weak source's statement about each of `rows` as text, by source name, or "" if it has none."""
    statements = {}
    for source in (source for source in evidence.weak if source.rows is not None and len(source)):
        part = source.take(rows, evidence.n_rows)
        text_by_row = dict(zip(np.asarray(part.rows).tolist(), part.describe_statements(), strict=True))
        statements[str(source.name)] = [text_by_row.get(i, "") for i in range(len(rows))]
    return statements


class NextSheet:
    """The next sheet of rows to check, built in two steps.

    The constructor does the slow step, which picks informative rows by active learning. `draw_and_render` then draws
    the random rows, and must run while nobody else writes to the record.
    """

    def __init__(self, inputs: Inputs, state: State, diagnosis: Any) -> None:
        self.inputs, self.state, evidence = (
            inputs,
            state,
            resolve_evidence(inputs.y, len(state.posterior), other=inputs.job.other),
        )
        table = training_table(inputs.X, evidence.n_rows)
        encoded = state.encoder.transform_for_training(table) if diagnosis is None else diagnosis.encoded
        self.sampling_priorities = sampling_priorities_of(state, state.posterior, diagnosis)
        self.evidence = with_descriptions(evidence, state.encoder, encoded)
        n_skipped = sum(not label for label in inputs.checks.labels.values())
        self.picked = pick_rows(state, state.posterior, self.evidence, encoded, SHEET_ROWS + n_skipped).tolist()

    def draw_and_render(self, checks: Checks) -> bytes:
        """Draw the random rows, mix them with the picked ones, and return the sheet as CSV bytes.

        The round, its rows and the sheet are added to the record. While a comparison of two voters is open, the sheet
        has only rows for that comparison.
        """
        inputs, evidence = self.inputs, self.inputs.source_evidence(checks.history)
        if (compared := recorded_comparison(inputs, checks, evidence)) and compared.design is not None:
            return comparison_sheet(inputs, checks, compared.design)
        sample = inputs.sample(checks, evidence)
        share, draws, is_open = (
            drawn_share(sample),
            checks.unanswered_draws,
            ~np.isin(np.arange(sample.n_rows), sample.rows),
        )
        picked = [row for row in self.picked if is_open[row]]
        if (count := max(round(share * SHEET_ROWS), SHEET_ROWS - len(picked)) - len(draws)) > 0:
            design = adaptive_design(sample, count, self.sampling_priorities, inputs.dataset.batch)
            draws |= checks.draw(design, count, "sheet", inputs.job.seed)
        asked = interleave((row for row in picked if row not in draws), draws, share)
        rows, state = np.array(list(islice(asked, SHEET_ROWS)), dtype=int), self.state
        hints = _Hints(
            describe_statements(self.evidence, rows),
            state.target.labels(state.posterior[rows]),
            reasons_for_picking(state, state.posterior, self.evidence, rows),
        )
        return _build_and_record_sheet(inputs, checks, rows, draws, hints)


class _Hints(NamedTuple):
    """The hints for a sheet's picked rows: each source's statement, the likeliest class, and why it was picked."""

    statements: dict[str, list[str]]
    suggestions: Iterable[Any]
    reasons: Iterable[str]


def comparison_sheet(inputs: Inputs, checks: Checks, design: SamplingDesign) -> bytes:
    """Draw rows on which two voters differ, add them to the record, and return their sheet as CSV bytes."""
    draws = checks.unanswered_draws
    draws |= checks.draw(design, max(SHEET_ROWS - len(draws), 0), "sheet", inputs.job.seed)
    blanks = [""] * len(draws)
    return _build_and_record_sheet(inputs, checks, np.array(list(draws), dtype=int), draws, _Hints({}, blanks, blanks))


def _build_and_record_sheet(
    inputs: Inputs, checks: Checks, rows: Array, draws: dict[int, Round], hints: _Hints
) -> bytes:
    """Return the sheet for `rows` as CSV bytes, and add a `Sheet` event to the record.

    `draws` maps each randomly drawn row to its round. Those rows show no hints, which could bias the measured accuracy.
    """
    rounds, keys, ids = [draws.get(row) for row in rows.tolist()], checks.keys(rows), inputs.rows

    def if_picked(cells: Iterable[Any]) -> list[str]:
        """Return the cells as text for picked rows, and empty for drawn rows, which must show no hint."""
        return ["" if drawn_in else str(cell) for cell, drawn_in in zip(cells, rounds, strict=True)]

    last_columns = {
        "suggestion": if_picked(hints.suggestions),
        "why": [drawn_in.why if drawn_in else reason for drawn_in, reason in zip(rounds, hints.reasons, strict=True)],
        "answer": [""] * len(rows),
        "key": keys,
        "chance": [f"{round.chance_of(key):.4g}" if round else "" for round, key in zip(rounds, keys, strict=True)],
    }
    columns = {name: [ids.id_cells(row)[j] for row in rows] for j, name in enumerate(ids.columns)}
    statements = {name: if_picked(cells) for name, cells in hints.statements.items()}
    for name, cells in (*content_cells(inputs, rows).items(), *statements.items()):
        while name.casefold() in map(str.casefold, (*columns, *last_columns, "row", "reviewer")):
            name += " (given)"
        columns[name] = cells
    columns |= last_columns
    data = csv_bytes([columns, *zip(*columns.values(), strict=True)])
    drawn = {key: round.id for key, round in zip(keys, rounds, strict=True) if round}
    checks.history.add(Sheet(digest_of(data), drawn, dict(zip(keys, last_columns["suggestion"], strict=True))))
    return data


def has_rows_to_ask(inputs: Inputs) -> bool:
    """Return whether a sheet makes sense: the rows are individuals, and some source is about single rows."""
    return inputs.dataset.people is None and any(source.rows is not None for source in inputs.y.sources)


def describe_unsaved_work(path: Path, inputs: Inputs, history: History) -> str:
    """Describe the work in an edited sheet that the record lacks, or return "" if there is none.

    Such work is new answers, or answers that were typed into the column 'suggestion' by mistake.
    """
    checks, update = Checks(History(history.events), inputs.rows), f"dimly update {shell_join(inputs.folder)}"
    not_taken_in = f"answers that came in while this fit ran, so it is left as it is. Take them in with: {update}"
    try:
        file = AnswerFile(path, checks.rows.columns, inputs.job.read.encoding)
        spelling = inputs.answer_parser(checks.history)
        lines = [file.with_parsed_label(line, spelling) for line in file.lines(checks, file.filled, keeps_strays=True)]
    except DimlyError:
        return not_taken_in
    if any(
        all(answer.label != label for answer in checks.history.answers_by_key.get(key, ())) for _, key, label in lines
    ):
        return not_taken_in
    written = sheet.suggestions if (sheet := file.matching_sheet(checks, lines)) else {}
    typed = zip(file.keys, file.column("suggestion"), file.labels, strict=True)
    if count := sum(
        bool(now) and not label and normalise_cell(now) != normalise_cell(written.get(key, now))
        for key, now, label in typed
    ):
        return (
            f"{count:,} change(s) in the column 'suggestion', which is not read, so it is left as it is. Move them to "
            f"the column 'answer', and run: {update}"
        )
    return ""
