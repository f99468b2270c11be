"""Replays a record's events to give its current state: answers, rounds, keywords, replies and job edits."""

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
    """A record's events in order, and the state that they add up to.

    `index_of` maps an event's id to its index in `events`. For each row key, `answers_by_key` has all its answers and
    `latest` the one that counts: the newest by its timestamp, whenever it was added.
    """

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self.events: list[Event] = []
        self.index_of: dict[str, int] = {}
        self.frames: dict[str, Frame] = {}
        self.rows: dict[str, Row] = {}
        self.rounds: dict[str, Round] = {}
        self._by_kind: dict[type[Event], list[Any]] = defaultdict(list)
        self.sheets, self.classes, self.frozen = self.of(Sheet), self.of(Classes), self.of(Frozen)
        self.voters: dict[str, Voter] = {}
        # By voter id, and then by the question's digest.
        self.replies: dict[str, dict[str, Asked]] = defaultdict(dict)
        self.copies: dict[str, list[Copy]] = defaultdict(list)
        self.answers_by_key: dict[str, list[Answer]] = defaultdict(list)
        self.latest: dict[str, Answer] = {}
        self._keywords: dict[tuple[str, str], Keyword] = {}
        self._removals: dict[tuple[str | None, str], Removal] = {}
        self.opinions: dict[str, Opinion] = {}
        # By job key: its value before the page first changed it, and now.
        self.job_edits: dict[str, tuple[Any, Any]] = {}
        # By file, and then by key and column.
        self.remarks: dict[str, dict[tuple[str, str], str]] = defaultdict(dict)
        # The number of events that a fit could learn from: answers, keywords and removals of rules.
        self.n_training_events = 0
        self.add(*events)

    def add(self, *events: Event) -> None:
        """Append events and update the state. An event that the history already has is ignored."""
        for event in events:
            if event.id not in self.index_of:
                self.index_of[event.id] = len(self.events)
                self.events.append(event)
                self._by_kind[type(event)].append(event)
                self._apply(event)

    def of(self, kind: type[Kind]) -> list[Kind]:
        """Return the events of one kind, oldest first."""
        return self._by_kind[kind]

    def counts(self) -> dict[str, int]:
        """Count the events of each kind that a fit depends on, by the kind's `outdates_as` name."""
        return {kind.outdates_as: len(events) for kind, events in self._by_kind.items() if kind.outdates_as and events}

    def _apply(self, event: Event) -> None:
        """Update the state with one new event."""
        self.n_training_events += isinstance(event, Answer | Keyword | Removal)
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
                self.answers_by_key[event.key].append(event)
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
        """The classes that the review page appended to the job's `classes`.

        Only older records have these. The page itself uses the job key `added_classes`.
        """
        changes = (event.changes["classes"] for event in self.of(JobEdit) if event.changes.keys() == {"classes"})
        return [str(after[-1]) for before, after in changes if len(after or ()) > len(before or ())]

    @property
    def voter_names(self) -> dict[str, str]:
        """The latest name of each voter, by its id. A voter that was never named has no entry."""
        return {event.voter: event.name for event in self.of(VoterName)}

    @property
    def forgotten_keys(self) -> set[str]:
        """The keys of the rows that were erased."""
        return {key for event in self.of(Forgotten) for key in event.keys}

    @property
    def forgotten_ids(self) -> set[str]:
        """The ids of the rows that were erased, with each row's ids joined by newlines."""
        return {ids for event in self.of(Forgotten) for ids in event.ids}

    @property
    def labels(self) -> dict[str, str]:
        """The current answer for each row key, oldest first. A skip is an empty string."""
        return {key: answer.label for key, answer in self.latest.items() if answer.label is not None}

    @property
    def outdated(self) -> set[str]:
        """The keys of the rows that were answered "none of these" before one of the current classes was added."""
        changes = [change for change in self.classes if {*change.added} & {*self.classes[-1].names}]
        return {
            key
            for change in changes
            for key, answer in self.latest.items()
            if answer.label in change.others and answer.time < change.time
        }

    def label_of(self, key: str) -> str | None:
        """Return a row's current answer: an empty string for a skip, and None if it has no answer."""
        return self.latest[key].label if key in self.latest else None

    @property
    def keywords(self) -> list[tuple[str, str]]:
        """The keyword rules that people added and still keep, as (class, phrase) pairs."""
        return [pair for pair, event in self._keywords.items() if event.is_kept]

    @property
    def former_keywords(self) -> list[tuple[str, str]]:
        """The keyword rules that people added and later gave up, as (class, phrase) pairs."""
        return [pair for pair, event in self._keywords.items() if not event.is_kept]

    @property
    def removed_rules(self) -> list[tuple[str | None, str]]:
        """The job's rules that are currently removed, as (class, phrase) or (None, rule name) pairs."""
        return [pair for pair, event in self._removals.items() if event.is_removed]

    def standing_answers(self, key: str) -> list[Answer]:
        """Return a row's answers and skips since an answer was last withdrawn."""
        answers = self.answers_by_key.get(key, [])
        withdrawn_at = max((answer.time for answer in answers if answer.label is None), default=0)
        return [answer for answer in answers if answer.label is not None and answer.time >= withdrawn_at]

    def n_reached(self, round: Round) -> int:
        """Return the number of a round's rows up to the last one that was answered or skipped.

        The rows after that were never put to anyone, so they are not part of the sample.
        """
        for count in range(len(round.keys), 0, -1):
            if any(answer.round == round.id for answer in self.standing_answers(round.keys[count - 1])):
                return count
        return 0

    def chance_text(self, key: str) -> str:
        """Return a row's inclusion probability as text for the column `chance`. It is empty for a picked row."""
        return next(
            (
                f"{self.rounds[answer.round].chance_of(key):.4g}"
                for answer in self.standing_answers(key)
                if answer.round
            ),
            "",
        )

    def why(self, key: str) -> str:
        """Return a row's value for the column `why`: how its round drew it, or "picked"."""
        return next((self.rounds[answer.round].why for answer in self.standing_answers(key) if answer.round), PICKED)

    def before(self, event: Event) -> "History":
        """Return the history of the events that came before `event`."""
        return History(self.events[: self.index_of[event.id]])
