"""Removes the data of forgotten rows from a record's events."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from dimly.arrays import Array
from dimly.checking.events import Asked, Event, Forgotten, Frame, Named, Proof, Round, Row, Sheet
from dimly.checking.history import History
from dimly.checking.rows import frame_hashes, hashes_of, to_base64


@dataclass(frozen=True)
class Erasure:
    """The rows to erase from a record, and what is known of their content.

    Attributes
    ----------
    forgotten : The rows' ids and keys.
    cells : For each column, the texts that the rows are known to have had.
    questions : The digests of the questions to a language model that came from these rows alone.
    kept_questions : The digests of the other rows' questions. A reply to a question in neither set loses its text,
        unless this is None.
    """

    forgotten: Forgotten
    cells: Mapping[str, set[str]] = field(default_factory=dict)
    questions: frozenset[str] = frozenset()
    kept_questions: frozenset[str] | None = None

    def applied_to(self, history: History) -> Iterator[Event]:
        """Yield the history's events without any trace of the rows, except their ids and their places in rounds.

        Every suggested cluster name is dropped too, since it may quote them.
        """
        keys = set(self.forgotten.keys)
        erased = {id: self._forgotten_rows(frame, history) for id, frame in history.frames.items()}
        for event in history.events:
            match event:
                case Frame() if erased[event.id].any():
                    hashes = frame_hashes(event).copy()
                    hashes[1:, erased[event.id]] = 0
                    yield event.with_id(event.id, hashes=to_base64(hashes))
                case Row() if event.key in keys:
                    yield event.with_id(event.id, content={})
                case Sheet():
                    suggestions = {key: label for key, label in event.suggestions.items() if key not in keys}
                    yield event.with_id(event.id, suggestions=suggestions)
                case Asked() if event.question not in self.questions:
                    # A reply to an unknown question may quote a forgotten row, so only its label is kept.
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
                    frame_has_erased_rows = hasattr(event, "frame") and erased[event.frame].any()
                    if not (frame_has_erased_rows or getattr(event, "key", None) in keys):
                        yield event

    def _forgotten_rows(self, frame: Frame, history: History) -> Array:
        """Return a mask of a frame's forgotten rows, found by id or, if the frame has other id columns, by content."""
        ids, *columns = frame_hashes(frame)
        if frame.id_columns == self.forgotten.id_columns or not columns:
            is_forgotten = np.isin(ids, hashes_of(np.array(self.forgotten.ids, dtype=object)))
        else:
            is_forgotten = np.isin(
                columns[0], hashes_of(np.array(list(self.cells.get(frame.columns[0], ())), dtype=object))
            )
        recorded = (history.rows[key] for key in self.forgotten.keys if key in history.rows)
        is_forgotten[[row.position for row in recorded if row.frame == frame.id and row.position >= 0]] = True
        return is_forgotten
