"""Matches a record's history to the current table, draws rows to check, and builds the sample of the answers."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from dimly.arrays import Array
from dimly.checking.drawing import SamplingDesign, chances_among_the_first, draw_rows
from dimly.checking.events import RANDOM, Round, Row
from dimly.checking.history import History
from dimly.checking.rows import FrameMatch, TableRows, from_base64, key_of
from dimly.estimation import Sample
from dimly.estimation.sample import combine_groupings

# If restored draws would miss the table's last rows with less than this probability, those rows were added later.
_MIN_PROBABILITY = 1e-3


class _Draw(NamedTuple):
    """One drawn row, with its round and that round's index, its inclusion probability and its sampling weight."""

    number: int
    round: Round
    row: int
    chance: float
    weight: float


class Checks:
    """A record's history, matched to the rows of the current table.

    `row_of` maps each key in the record to the row's current position, or to -1 if the row has left the table.
    """

    def __init__(self, history: History, rows: TableRows) -> None:
        self.rows, self.row_of = rows, dict[str, int]()
        self._key_of: dict[int, str] = {}
        self.update_history(history)

    def update_history(self, history: History) -> "Checks":
        """Switch to a later state of the same record, locate its new rows in the table, and return self."""
        self.history, unplaced = history, defaultdict(list)
        if not self.row_of.keys() <= history.rows.keys():
            self.row_of, self._key_of = {}, {}
        for key in [key for key in history.rows if key not in self.row_of]:
            unplaced[history.rows[key].frame].append(history.rows[key])
        for frame, recorded_rows in unplaced.items():
            for recorded, row in zip(
                recorded_rows, self.rows.locate(recorded_rows, self._compare_frame(frame)), strict=True
            ):
                self.row_of[recorded.key] = row
                self._key_of.setdefault(row, recorded.key)
        return self

    def _compare_frame(self, frame: str) -> FrameMatch:
        """Compare the recorded frame with the id `frame` to the current table."""
        recorded_rows = (row for row in self.history.rows.values() if row.frame == frame)
        return self.rows.match_frame(self.history.frames[frame], recorded_rows)

    def keys(self, rows: Array) -> list[str]:
        """Return each row's key in the record. A row that is new to the record is added to it, with its content."""
        new = np.array([row for row in dict.fromkeys(rows.tolist()) if row not in self._key_of], dtype=int)
        contents = self.rows.contents_to_record(new)
        for row, key, content in zip(new.tolist(), self.rows.plain_keys(new), contents, strict=True):
            while key in self.history.rows:
                # An earlier row had these ids.
                key = key_of([key])
            self.history.add(self.rows.frame, Row(key, list(self.rows.id_cells(row)), content, self.rows.frame.id, row))
            self.row_of[key], self._key_of[row] = row, key
        return [self._key_of[row] for row in rows.tolist()]

    def recorded_key(self, row: int) -> str | None:
        """Return a row's key, or None if the record does not have the row."""
        return self._key_of.get(row)

    def key_of_unmatched(self, ids: tuple[str, ...]) -> str:
        """Return a key for ids that are not in the table, and record it, so that an answer can wait for its row."""
        if (key := key_of(ids)) not in self.history.rows:
            self.history.add(self.rows.frame, Row(key, list(ids), {}, self.rows.frame.id, -1))
            self.row_of[key] = -1
        return key

    def ids_of(self, key: str) -> tuple[str, ...]:
        """Return a row's current ids, or its recorded ids if it has left the table.

        Recorded ids are marked "(earlier)" where they could be mistaken for another row's.
        """
        if self.row_of[key] >= 0:
            return self.rows.id_cells(self.row_of[key])
        ids, width = self.history.rows[key].ids, len(self.rows.columns)
        is_unambiguous = len(ids) == width and self.rows.find_by_ids(ids) < 0
        return tuple(ids) if is_unambiguous else (f"{' / '.join(ids)} (earlier)", *[""] * (width - 1))

    @property
    def labels(self) -> dict[int, str]:
        """The answers by current row position, oldest first, without the outdated ones. A skip is an empty string."""
        answers = sorted(self.history.labels.items(), key=lambda pair: self.history.latest[pair[0]].time)
        outdated = self.history.outdated
        return {self.row_of[key]: label for key, label in answers if self.row_of[key] >= 0 and key not in outdated}

    @property
    def outdated(self) -> list[int]:
        """The rows answered "none of these" before a class was added. They count as unanswered."""
        return sorted(row for key in self.history.outdated if (row := self.row_of[key]) >= 0)

    @property
    def departed(self) -> list[str]:
        """The keys of the answered rows that the table no longer has."""
        outdated = self.history.outdated
        return [
            key for key, label in self.history.labels.items() if label and self.row_of[key] < 0 and key not in outdated
        ]

    @property
    def moved(self) -> list[str]:
        """The keys of the answered rows whose ids have changed since they were recorded."""
        recorded_rows = self.history.rows
        return [
            key
            for key in self.history.labels
            if self.row_of[key] >= 0 and [*self.ids_of(key)] != recorded_rows[key].ids
        ]

    def _draws(self) -> Iterator[_Draw]:
        """Yield each drawn row that the asking has reached and that is still in the table, once, in the order asked."""
        seen = {-1}
        for number, round in enumerate(self.history.rounds.values()):
            n_reached = self.history.n_reached(round)
            if round.weights is None:
                chances = np.array(round.chances) * n_reached / len(round.keys)
            else:
                chances = chances_among_the_first(round.chances, n_reached)
            for key, chance, weight in zip(
                round.keys[:n_reached], chances, round.weights or round.chances, strict=False
            ):
                if (row := self.row_of[key]) not in seen and self._compare_frame(round.frame).was_there[row]:
                    seen.add(row)
                    yield _Draw(number, round, row, chance, weight)

    @property
    def sample(self) -> Sample:
        """The `Sample` of the asked rows: first the picked rows, then the drawn rows in the order asked."""
        history, labels, draws = self.history, self.labels, {draw.row: draw for draw in self._draws()}
        round_starts = [history.index_of[name] for name in history.rounds]
        # Each row's round number, inclusion probability and sampling weight. Picked rows have the probability 0.
        entries = {
            row: (int(np.searchsorted(round_starts, history.index_of[history.standing_answers(key)[0].id])), 0.0, 1.0)
            for key in history.labels
            if (row := self.row_of[key]) in labels and row not in draws
        }
        entries |= {row: (draw.number, draw.chance, draw.weight) for row, draw in draws.items()}
        least_weights = {
            number: np.array(round.least_weights or [min(round.chances)])
            for number, round in enumerate(history.rounds.values())
        }
        frames = list(
            dict.fromkeys(
                round_event.frame for round_event in history.rounds.values() if history.n_reached(round_event)
            )
        )
        # A row's cohort is the first version of the table that was drawn from and had the row.
        cohort = np.full(len(self.rows), len(frames))
        for number, frame in reversed(list(enumerate(frames))):
            cohort[self._compare_frame(frame).was_there] = number
        rounds, chances, weights = np.reshape(list(entries.values()), (-1, 3)).T
        answered = np.array([bool(labels.get(row)) for row in entries], dtype=bool)
        rows = np.array(list(entries), dtype=int)
        sample = Sample(
            rows, rounds.astype(int), chances, answered, cohort, least_weights=least_weights, draw_weights=weights
        )
        if not (restricted := {row: draw.round for row, draw in draws.items() if draw.round.among}):
            return sample
        masks = {(round.frame, round.among): round for round in restricted.values()}.values()
        reach = reduce(combine_groupings, (self._could_draw(round).astype(int) for round in masks))
        return replace(sample, is_restricted=np.isin(rows, list(restricted)), reach=reach)

    def _could_draw(self, round: Round) -> Array:
        """Return a mask of the current rows that a restricted round could have drawn."""
        comparison = self._compare_frame(round.frame)
        among = np.unpackbits(from_base64(round.among or "", "u1"), count=len(comparison.current_position)).astype(bool)
        if comparison.ids_hold:
            return np.isin(np.arange(len(self.rows)), comparison.current_position[among])
        return np.isin(comparison.contents_now, comparison.contents[among])

    @property
    def unanswered_draws(self) -> dict[int, Round]:
        """The drawn rows that were left blank while later ones were answered, each with its round.

        They are asked again, since they count as unknown until they are answered.
        """
        labels = self.labels
        return {draw.row: draw.round for draw in self._draws() if draw.row not in labels}

    def draw(self, design: SamplingDesign, count: int, asker: str, seed: int) -> dict[int, Round]:
        """Draw up to `count` rows by a sampling design, record them as a new round, and return that round by row.

        With no answer in between, the same design and seed draw the same rows.
        """
        rng = np.random.default_rng([seed, self.history.n_training_events, *asker.encode()])
        rows, chances = draw_rows(design.weights, count, rng)
        if not len(rows):
            return {}
        self.history.add(self.rows.frame)
        weights = design.interest[rows].tolist(), design.least_interest.tolist()
        new_round = Round(
            self.rows.frame.id, self.keys(rows), chances.tolist(), design.why, asker, *weights, design.packed_among
        )
        self.history.add(new_round)
        return dict.fromkeys(rows.tolist(), new_round)

    def record_external_draw(self, key: str, n_open: int) -> Round:
        """Record and return a round for one row that was drawn elsewhere, uniformly from `n_open` unanswered rows."""
        self.history.add(
            self.rows.frame, new_round := Round(self.rows.frame.id, [key], [1 / max(n_open, 1)], RANDOM, "file")
        )
        return new_round

    def restore_rounds(self, draws: list[tuple[str, float, str]]) -> dict[str, Round]:
        """Rebuild rounds for draws that the record has lost, and return them by row key.

        Each draw is a key, its inclusion probability and its `why`, and they are in the order asked. A draw stands only
        for the rows known to have existed then: those up to the end of the newest batch drawn from so far. The rounds'
        frames are added to the history, but the rounds are not.
        """
        draws = [draw for draw in draws if self.row_of[draw[0]] >= 0]
        rows, batch = np.array([self.row_of[key] for key, _, _ in draws], dtype=int), self.rows.batch
        ends = np.searchsorted(batch, np.maximum.accumulate(batch[rows]), side="right")
        if len(rows) and ((rows.max() + 1) / ends[-1]) ** len(rows) < _MIN_PROBABILITY:
            ends = np.minimum(ends, rows.max() + 1)
        chances_by_round: dict[tuple[int, str], dict[str, float]] = defaultdict(dict)
        for end, (key, chance, why) in zip(ends.tolist(), draws, strict=True):
            chances_by_round[end, why][key] = chance
        rounds: dict[str, Round] = {}
        for (end, why), chances in chances_by_round.items():
            self.history.add(frame := self.rows.frame_of_first(end))
            rounds |= dict.fromkeys(chances, Round(frame.id, list(chances), list(chances.values()), why, "file"))
        return rounds
