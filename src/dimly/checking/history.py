"""`History`: events in order, and where they leave things."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from dimly.checking.events import (
    PICKED,
    Answer,
    Asked,
    Classes,
    Copy,
    Event,
    Frame,
    Frozen,
    Keyword,
    Opinion,
    Removal,
    Round,
    Row,
    Settings,
    Sheet,
    Voter,
)


class History:
    """`latest` has the answer that counts for each row: the newest by its own time, whenever it came in."""

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self.events: list[Event] = []
        self.place_of: dict[str, int] = {}
        self.frames: dict[str, Frame] = {}
        self.rows: dict[str, Row] = {}
        self.rounds: dict[str, Round] = {}
        self.sheets: list[Sheet] = []
        self.classes: list[Classes] = []
        self.voters: dict[str, Voter] = {}
        # By voter and question.
        self.replies: dict[str, dict[str, Asked]] = defaultdict(dict)
        self.copies: dict[str, list[Copy]] = defaultdict(list)
        self.given: dict[str, list[Answer]] = defaultdict(list)
        self.latest: dict[str, Answer] = {}
        self._keywords: dict[tuple[str, str], Keyword] = {}
        self._removals: dict[tuple[str | None, str], Removal] = {}
        self.opinions: dict[str, Opinion] = {}
        self.frozen: list[Frozen] = []
        self.settings: dict[str, Any] = {}
        # It grows with every event that a fit could learn from.
        self.n_lessons = 0
        self.add(*events)

    def add(self, *events: Event) -> None:
        for event in events:
            if event.id not in self.place_of:
                self.place_of[event.id] = len(self.events)
                self.events.append(event)
                self._apply(event)

    def _apply(self, event: Event) -> None:
        self.n_lessons += isinstance(event, Answer | Keyword | Removal)
        match event:
            case Frame():
                self.frames[event.id] = event
            case Row():
                self.rows.setdefault(event.key, event)
            case Round():
                self.rounds[event.id] = event
            case Sheet():
                self.sheets.append(event)
            case Classes():
                self.classes.append(event)
            case Voter():
                self.voters[event.id] = event
            case Asked():
                self.replies[event.voter][event.question] = event
            case Copy():
                self.copies[event.name].append(event)
            case Answer():
                self.given[event.key].append(event)
                if event.time >= self.latest.get(event.key, event).time:
                    self.latest.pop(event.key, None)
                    self.latest[event.key] = event
            case Keyword():
                if event.time >= self._keywords.get((event.label, event.phrase), event).time:
                    self._keywords[event.label, event.phrase] = event
            case Removal():
                if event.time >= self._removals.get((event.label, event.rule), event).time:
                    self._removals[event.label, event.rule] = event
            case Opinion():
                if event.time >= self.opinions.get(event.key, event).time:
                    self.opinions[event.key] = event
            case Settings():
                self.settings |= event.keys
            case Frozen():
                self.frozen.append(event)

    @property
    def labels(self) -> dict[str, str]:
        """By key, oldest first. A skip is empty."""
        return {key: one.label for key, one in self.latest.items() if one.label is not None}

    @property
    def outdated(self) -> set[str]:
        """The keys whose answer is "none of these", from before a class was added."""
        changes = [one for one in self.classes if {*one.added} & {*self.classes[-1].names}]
        return {
            key
            for one in changes
            for key, old in self.latest.items()
            if old.label in one.others and old.time < one.time
        }

    def label_of(self, key: str) -> str | None:
        return self.latest[key].label if key in self.latest else None

    @property
    def keywords(self) -> list[tuple[str, str]]:
        return [pair for pair, one in self._keywords.items() if one.is_kept]

    @property
    def former_keywords(self) -> list[tuple[str, str]]:
        return [pair for pair, one in self._keywords.items() if not one.is_kept]

    @property
    def removed(self) -> list[tuple[str | None, str]]:
        return [pair for pair, one in self._removals.items() if one.is_removed]

    def standing(self, key: str) -> list[Answer]:
        """A row's answers since one was last taken back."""
        given = self.given.get(key, [])
        taken_back = max((one.time for one in given if one.label is None), default=0)
        return [one for one in given if one.label is not None and one.time >= taken_back]

    def n_reached(self, round: Round) -> int:
        """How far into a round the asking has come. The rows beyond were never put to anyone, and are no sample."""
        for count in range(len(round.keys), 0, -1):
            if any(one.round == round.id for one in self.standing(round.keys[count - 1])):
                return count
        return 0

    def chance(self, key: str) -> str:
        """That which the row had in its round, as the files give it."""
        return next((f"{self.rounds[one.round].chance_of(key):.4g}" for one in self.standing(key) if one.round), "")

    def why(self, key: str) -> str:
        return next((self.rounds[one.round].why for one in self.standing(key) if one.round), PICKED)

    def before(self, event: Event) -> "History":
        return History(self.events[: self.place_of[event.id]])
