"""`Checks`: a record's history, laid over today's table. It draws rows, and says what sample the answers make."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from dimly.arrays import Array
from dimly.checking.drawing import Design, chances_among_the_first, drawn
from dimly.checking.events import RANDOM, Round, Row
from dimly.checking.history import History
from dimly.checking.rows import Comparison, Rows, key_of, unpacked
from dimly.estimation import Sample
from dimly.estimation.sample import crossed

# Below this chance, rows at the table's end that no restored draw reached are taken to have come later.
_BY_CHANCE = 1e-3


class _Draw(NamedTuple):
    number: int
    round: Round
    row: int
    chance: float
    weight: float


class Checks:
    """`row_of` has today's row for each key, or -1 for a row that has left the table."""

    def __init__(self, history: History, rows: Rows) -> None:
        self.rows, self.row_of = rows, dict[str, int]()
        self._key_of: dict[int, str] = {}
        self.follow(history)

    def follow(self, history: History) -> "Checks":
        """Go on with a later state of the same record."""
        self.history, unplaced = history, defaultdict(list)
        if not self.row_of.keys() <= history.rows.keys():
            self.row_of, self._key_of = {}, {}
        for key in [key for key in history.rows if key not in self.row_of]:
            unplaced[history.rows[key].frame].append(history.rows[key])
        for frame, known in unplaced.items():
            for one, row in zip(known, self.rows.placed(known, self._compared(frame)), strict=True):
                self.row_of[one.key] = row
                self._key_of.setdefault(row, one.key)
        return self

    def _compared(self, frame: str) -> Comparison:
        known = (one for one in self.history.rows.values() if one.frame == frame)
        return self.rows.compared(self.history.frames[frame], known)

    def keys(self, rows: Array) -> list[str]:
        """Each row's key. One that is new to the record is put in it, with its content."""
        new = np.array([row for row in dict.fromkeys(rows.tolist()) if row not in self._key_of], dtype=int)
        contents = self.rows.contents_to_record(new)
        for row, key, content in zip(new.tolist(), self.rows.plain_keys(new), contents, strict=True):
            while key in self.history.rows:
                # An earlier row had these ids.
                key = key_of([key])
            self.history.add(self.rows.frame, Row(key, list(self.rows.cells(row)), content, self.rows.frame.id, row))
            self.row_of[key], self._key_of[row] = row, key
        return [self._key_of[row] for row in rows.tolist()]

    def recorded_key(self, row: int) -> str | None:
        """Return a row's key, or None if the record does not have the row."""
        return self._key_of.get(row)

    def key_of_stray(self, ids: tuple[str, ...]) -> str:
        """For ids that the table lacks. Their answer waits for them."""
        if (key := key_of(ids)) not in self.history.rows:
            self.history.add(self.rows.frame, Row(key, list(ids), {}, self.rows.frame.id, -1))
            self.row_of[key] = -1
        return key

    def ids_of(self, key: str) -> tuple[str, ...]:
        """Today's; or those that a row had when it left, marked where they could be taken for another row's."""
        if self.row_of[key] >= 0:
            return self.rows.cells(self.row_of[key])
        ids, width = self.history.rows[key].ids, len(self.rows.columns)
        is_clear = len(ids) == width and self.rows.with_ids(ids) < 0
        return tuple(ids) if is_clear else (f"{' / '.join(ids)} (earlier)", *[""] * (width - 1))

    @property
    def labels(self) -> dict[int, str]:
        """By today's row, oldest first. A skip is empty."""
        given = sorted(self.history.labels.items(), key=lambda pair: self.history.latest[pair[0]].time)
        outdated = self.history.outdated
        return {self.row_of[key]: label for key, label in given if self.row_of[key] >= 0 and key not in outdated}

    @property
    def outdated(self) -> list[int]:
        """The rows whose answers count as not yet given."""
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
        """The keys of the answered rows that have other ids than they had."""
        known = self.history.rows
        return [key for key in self.history.labels if self.row_of[key] >= 0 and [*self.ids_of(key)] != known[key].ids]

    def _draws(self) -> Iterator[_Draw]:
        """Yield each row that was drawn and reached, once, in the order of their asking."""
        seen = {-1}
        for number, round in enumerate(self.history.rounds.values()):
            reached = self.history.n_reached(round)
            if round.weights is None:
                chances = np.array(round.chances) * reached / len(round.keys)
            else:
                chances = chances_among_the_first(round.chances, reached)
            for key, chance, weight in zip(round.keys[:reached], chances, round.weights or round.chances, strict=False):
                if (row := self.row_of[key]) not in seen and self._compared(round.frame).was_there[row]:
                    seen.add(row)
                    yield _Draw(number, round, row, chance, weight)

    @property
    def sample(self) -> Sample:
        """The picked rows, and then the drawn ones in their order."""
        history, labels, draws = self.history, self.labels, {draw.row: draw for draw in self._draws()}
        starts = [history.place_of[name] for name in history.rounds]
        lines = {
            row: (int(np.searchsorted(starts, history.place_of[history.standing(key)[0].id])), 0.0, 1.0)
            for key in history.labels
            if (row := self.row_of[key]) in labels and row not in draws
        }
        lines |= {row: (draw.number, draw.chance, draw.weight) for row, draw in draws.items()}
        least = {
            number: np.array(round.least_weights or [min(round.chances)])
            for number, round in enumerate(history.rounds.values())
        }
        frames = list(dict.fromkeys(one.frame for one in history.rounds.values() if history.n_reached(one)))
        cohort = np.full(len(self.rows), len(frames))
        for number, frame in reversed(list(enumerate(frames))):
            cohort[self._compared(frame).was_there] = number
        rounds, chances, weights = np.reshape(list(lines.values()), (-1, 3)).T
        answered = np.array([bool(labels.get(row)) for row in lines], dtype=bool)
        rows = np.array(list(lines), dtype=int)
        sample = Sample(rows, rounds.astype(int), chances, answered, cohort, least_weights=least, draw_weights=weights)
        if not (restricted := {row: draw.round for row, draw in draws.items() if draw.round.among}):
            return sample
        masks = {(round.frame, round.among): round for round in restricted.values()}.values()
        reach = reduce(crossed, (self._could_draw(round).astype(int) for round in masks))
        return replace(sample, is_restricted=np.isin(rows, list(restricted)), reach=reach)

    def _could_draw(self, round: Round) -> Array:
        """Return which of today's rows a restricted round could draw."""
        then = self._compared(round.frame)
        among = np.unpackbits(unpacked(round.among or "", "u1"), count=len(then.now_at)).astype(bool)
        if then.ids_hold:
            return np.isin(np.arange(len(self.rows)), then.now_at[among])
        return np.isin(then.contents_now, then.contents[among])

    @property
    def passed_over(self) -> dict[int, Round]:
        """Drawn rows that were left blank. They are asked again, since until then they count as unknown."""
        labels = self.labels
        return {draw.row: draw.round for draw in self._draws() if draw.row not in labels}

    def draw(self, design: Design, count: int, asker: str, seed: int) -> dict[int, Round]:
        """A new round. With no answer in between, the same design and seed draw the same rows."""
        rng = np.random.default_rng([seed, self.history.n_lessons, *asker.encode()])
        rows, chances = drawn(design.weights, count, rng)
        if not len(rows):
            return {}
        self.history.add(self.rows.frame)
        weights = design.interest[rows].tolist(), design.least_interest.tolist()
        new = Round(
            self.rows.frame.id, self.keys(rows), chances.tolist(), design.why, asker, *weights, design.packed_among
        )
        self.history.add(new)
        return dict.fromkeys(rows.tolist(), new)

    def adopt(self, key: str, n_open: int) -> Round:
        """A round for a row that was drawn uniformly elsewhere, from the rows that had no answer then."""
        self.history.add(self.rows.frame, new := Round(self.rows.frame.id, [key], [1 / max(n_open, 1)], RANDOM, "file"))
        return new

    def restore_rounds(self, draws: list[tuple[str, float, str]]) -> dict[str, Round]:
        """Return rounds for draws that the record has lost, by key. Each draw is a key, its chance and its `why`.

        The draws are in the order of their asking. Each stands only for the rows that are known to have been there:
        up to the end of the newest batch that had been drawn from.
        """
        draws = [draw for draw in draws if self.row_of[draw[0]] >= 0]
        rows, batch = np.array([self.row_of[key] for key, _, _ in draws], dtype=int), self.rows.batch
        ends = np.searchsorted(batch, np.maximum.accumulate(batch[rows]), side="right")
        if len(rows) and ((rows.max() + 1) / ends[-1]) ** len(rows) < _BY_CHANCE:
            ends = np.minimum(ends, rows.max() + 1)
        together: dict[tuple[int, str], dict[str, float]] = defaultdict(dict)
        for end, (key, chance, why) in zip(ends.tolist(), draws, strict=True):
            together[end, why][key] = chance
        rounds: dict[str, Round] = {}
        for (end, why), chances in together.items():
            self.history.add(frame := self.rows.frame_of_first(end))
            rounds |= dict.fromkeys(chances, Round(frame.id, list(chances), list(chances.values()), why, "file"))
        return rounds
