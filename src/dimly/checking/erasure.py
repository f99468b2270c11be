"""A record's events without the rows that are forgotten."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from dimly.arrays import Array
from dimly.checking.events import Asked, Event, Forgotten, Frame, Named, Proof, Round, Row, Sheet
from dimly.checking.history import History
from dimly.checking.rows import hashes_in, hashes_of, packed


@dataclass(frozen=True)
class Erasure:
    """What is known of the rows to erase.

    Attributes
    ----------
    forgotten : Their ids and keys.
    cells : By column, the texts that they are known to have had.
    questions : The language model's questions that only they asked.
    kept_questions : Those of the other rows. None leaves every other reply as it is.
    """

    forgotten: Forgotten
    cells: Mapping[str, set[str]] = field(default_factory=dict)
    questions: frozenset[str] = frozenset()
    kept_questions: frozenset[str] | None = None

    def applied_to(self, history: History) -> Iterator[Event]:
        """Yield the events with all trace of the rows removed, apart from their ids and their places in rounds."""
        keys = set(self.forgotten.keys)
        erased = {id: self._rows_in(frame, history) for id, frame in history.frames.items()}
        for event in history.events:
            match event:
                case Frame() if erased[event.id].any():
                    hashes = hashes_in(event).copy()
                    hashes[1:, erased[event.id]] = 0
                    yield event.with_id(event.id, hashes=packed(hashes))
                case Row() if event.key in keys:
                    yield event.with_id(event.id, content={})
                case Sheet():
                    suggestions = {key: label for key, label in event.suggestions.items() if key not in keys}
                    yield event.with_id(event.id, suggestions=suggestions)
                case Asked() if event.question not in self.questions:
                    # A reply to a text that nobody knows any more may quote a forgotten row. Its class is kept.
                    is_known = self.kept_questions is None or event.question in self.kept_questions
                    yield event if is_known else event.with_id(event.id, content="")
                case Asked() | Named():
                    pass
                case Proof():
                    unasked = {id: label for id, label in event.unasked.items() if id not in self.questions}
                    yield event.with_id(event.id, unasked=unasked)
                case Row() | Round():
                    yield event
                case _:
                    is_of_their_frame = hasattr(event, "frame") and erased[event.frame].any()
                    if not (is_of_their_frame or getattr(event, "key", None) in keys):
                        yield event

    def _rows_in(self, frame: Frame, history: History) -> Array:
        """Return which rows of a frame are forgotten: by their ids, or by their content if it had other ids."""
        ids, *columns = hashes_in(frame)
        if frame.id_columns == self.forgotten.id_columns or not columns:
            found = np.isin(ids, hashes_of(np.array(self.forgotten.ids, dtype=object)))
        else:
            found = np.isin(columns[0], hashes_of(np.array(list(self.cells.get(frame.columns[0], ())), dtype=object)))
        recorded = (history.rows[key] for key in self.forgotten.keys if key in history.rows)
        found[[row.position for row in recorded if row.frame == frame.id and row.position >= 0]] = True
        return found
