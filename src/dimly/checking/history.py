"""`History`: a record's events in order, and the state that they add up to."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, TypeVar

from dimly.checking.events import (
    PICKED,
    Answer,
    Asked,
    Classes,
    Copy,
    Event,
    Forgotten,
    Frame,
    Frozen,
    JobEdit,
    Keyword,
    Opinion,
    Remark,
    Removal,
    Round,
    Row,
    Settings,
    Sheet,
    Voter,
    VoterName,
)

Kind = TypeVar("Kind", bound=Event)


class History:
    """`latest` has the answer that counts for each row: the newest by its own time, whenever it came in."""

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self.events: list[Event] = []
        self.place_of: dict[str, int] = {}
        self.frames: dict[str, Frame] = {}
        self.rows: dict[str, Row] = {}
        self.rounds: dict[str, Round] = {}
        self._by_kind: dict[type[Event], list[Any]] = defaultdict(list)
        self.sheets, self.classes, self.frozen = self.of(Sheet), self.of(Classes), self.of(Frozen)
        self.voters: dict[str, Voter] = {}
        # By voter and question.
        self.replies: dict[str, dict[str, Asked]] = defaultdict(dict)
        self.copies: dict[str, list[Copy]] = defaultdict(list)
        self.given: dict[str, list[Answer]] = defaultdict(list)
        self.latest: dict[str, Answer] = {}
        self._keywords: dict[tuple[str, str], Keyword] = {}
        self._removals: dict[tuple[str | None, str], Removal] = {}
        self.opinions: dict[str, Opinion] = {}
        # By job key: its value before the page first changed it, and now.
        self.job_edits: dict[str, tuple[Any, Any]] = {}
        # By file, and then by key and column.
        self.remarks: dict[str, dict[tuple[str, str], str]] = defaultdict(dict)
        # It grows with every event that a fit could learn from.
        self.n_lessons = 0
        self.add(*events)

    def add(self, *events: Event) -> None:
        for event in events:
            if event.id not in self.place_of:
                self.place_of[event.id] = len(self.events)
                self.events.append(event)
                self._by_kind[type(event)].append(event)
                self._apply(event)

    def of(self, kind: type[Kind]) -> list[Kind]:
        """Return the events of one kind, oldest first."""
        return self._by_kind[kind]

    def counts(self) -> dict[str, int]:
        """Count the events of each kind that a fit depends on."""
        return {kind.outdates_as: len(events) for kind, events in self._by_kind.items() if kind.outdates_as and events}

    def _apply(self, event: Event) -> None:
        self.n_lessons += isinstance(event, Answer | Keyword | Removal)
        match event:
            case Frame():
                self.frames[event.id] = event
            case Row():
                self.rows.setdefault(event.key, event)
            case Round():
                self.rounds[event.id] = event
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
                self.job_edits |= {key: (None, value) for key, value in event.keys.items()}
            case JobEdit():
                for key, (before, after) in event.changes.items():
                    first, last = self.job_edits.pop(key, (before, before))
                    first = first if last == before else before
                    self.job_edits |= {} if after in (before, first) else {key: (first, after)}
            case Remark():
                self.remarks[event.file][event.key, event.column] = event.text

    @property
    def added_classes(self) -> list[str]:
        """The classes that the page has put at the end of the job's `classes`, as it did before `added_classes`."""
        changes = (event.changes["classes"] for event in self.of(JobEdit) if event.changes.keys() == {"classes"})
        return [str(after[-1]) for before, after in changes if len(after or ()) > len(before or ())]

    @property
    def voter_names(self) -> dict[str, str]:
        """The name that each voter was last given, by its id. Those from before there were names have no entry."""
        return {event.voter: event.name for event in self.of(VoterName)}

    @property
    def forgotten_keys(self) -> set[str]:
        return {key for event in self.of(Forgotten) for key in event.keys}

    @property
    def forgotten_ids(self) -> set[str]:
        return {ids for event in self.of(Forgotten) for ids in event.ids}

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
