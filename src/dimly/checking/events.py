"""The kinds of event that a record holds. Their names and fields are its format.

A new kind is a frozen dataclass here, which `History.of` then finds. Changing an old kind takes a migration in
`record.py`. An event with a field `key` or `frame` is about rows, and `erasure.py` drops it when they are forgotten.
"""

import hashlib
import json
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

RANDOM, TARGETED, COMPARED, PICKED, PAGE = "random", "targeted", "compared", "picked", "the page"
# What the column `why` says of a row that was drawn among all rows. Only such a draw can be restored from its chance.
WHY_DRAWN = (RANDOM, TARGETED)


@dataclass(frozen=True)
class Event:
    # For a kind that a fit depends on: what to call such events, when they have made the results out of date.
    outdates_as: ClassVar[str] = ""
    # Whether it is about this folder's own files, so that a copy of the record in another folder leaves it out.
    is_local: ClassVar[bool] = False

    @cached_property
    def id(self) -> str:
        """A digest of the content, so that taking the same thing in twice changes nothing."""
        return hashlib.blake2b(self.as_json().encode("utf-8", "replace"), digest_size=10).hexdigest()

    def with_id(self, id: str, **changes: Any) -> Self:
        """Return a copy under a given id. Other events name an event by its id, which must outlast an erasure."""
        event = replace(self, **changes) if changes else self
        vars(event)["id"] = id
        return event

    def as_json(self) -> str:
        return json.dumps({name: value for name, value in vars(self).items() if name != "id"}, ensure_ascii=False)


@dataclass(frozen=True)
class Frame(Event):
    """The rows that the table had: for each, a hash of its `id_columns` and one for each of `columns`, in base64."""

    id_columns: list[str]
    columns: list[str]
    hashes: str


@dataclass(frozen=True)
class Row(Event):
    """A row that was asked about or answered, as it stood at `position` in a frame. Other events name it by `key`."""

    key: str
    ids: list[str]
    content: dict[str, str | None]
    frame: str
    position: int


@dataclass(frozen=True)
class Round(Event):
    """Rows that were drawn from a frame, in the order of their asking, each with its chance of being among them."""

    frame: str
    keys: list[str]
    chances: list[float]
    # The column `why` of its rows, and whether the "page" or a "sheet" asks them.
    why: str
    asker: str
    # For `Sample`: each row's `draw_weights`, and the round's `least_weights`. Rounds that lack them were not drawn one
    # row at a time, and any first few of their rows are a sample with chances that are smaller in proportion.
    weights: list[float] | None = None
    least_weights: list[float] | None = None
    # Where only some of the frame's rows could be drawn, a bit for each row, in base64.
    among: str | None = None

    def chance_of(self, key: str) -> float:
        return self.chances[self.keys.index(key)]


@dataclass(frozen=True)
class Answer(Event):
    """`label` is as it was given: empty for a skip, and None where an answer is taken back."""

    key: str
    label: str | None
    time: float
    reviewer: str
    # "the page" or a file's name; and the round and the sheet that asked, where one did.
    origin: str
    round: str | None = None
    sheet: str | None = None

    outdates_as = "answers"


@dataclass(frozen=True)
class Keyword(Event):
    label: str
    phrase: str
    is_kept: bool
    time: float

    outdates_as = "keywords"


@dataclass(frozen=True)
class Removal(Event):
    """One of the job's own rules is left out, or put back: a keyword by its class and phrase, another by its name."""

    label: str | None
    rule: str
    is_removed: bool
    time: float

    outdates_as = "rules"


@dataclass(frozen=True)
class Opinion(Event):
    """A second reviewer's `label` for a row whose answer has the id `against`. None takes it back.

    It changes no answer. Where the two differ, someone settles it.
    """

    key: str
    label: str | None
    reviewer: str
    against: str
    is_settled: bool
    time: float

    outdates_as = "second opinions"


@dataclass(frozen=True)
class Frozen(Event):
    """The labels that a goal is about, for every row of a frame: 16-bit numbers of `classes`, in base64.

    With `accepted`, a bit for each row, those rows were shown to reach `accuracy`. Without, later draws are to certify
    that all the labels do, and `errors` is the share of the unchecked ones that was expected to be wrong.
    """

    frame: str
    classes: list[str]
    labels: str
    accuracy: float
    accepted: str | None
    errors: float
    time: float

    outdates_as = "labels for the goal"


@dataclass(frozen=True)
class Settings(Event):
    """A `JobEdit` as version 1 of the record has it, with only the new values."""

    keys: dict[str, Any]
    time: float


@dataclass(frozen=True)
class JobEdit(Event):
    """Job keys that the page has changed, each with its value before and after. Two equal values end its change."""

    changes: dict[str, list[Any]]
    time: float


@dataclass(frozen=True)
class Batches(Event):
    """The files of rows and of votes that have been added to a `table`, and the job keys that go with them.

    Paths are relative to the folder. The newest event for a table counts.
    """

    table: str
    files: list[str]
    votes: list[str]
    id_columns: list[str]
    measured_from: int
    time: float

    is_local = True


@dataclass(frozen=True)
class Superseded(Event):
    """Rows of a batch that the table has come to hold itself. If they leave it, they do not come back."""

    table: str
    batch: str
    ids: list[str]


@dataclass(frozen=True)
class Labelled(Event):
    """A finished run of `dimly label`. Its `labels`, packed as in `Frozen`, stand while `inputs` is the digest."""

    frame: str
    inputs: str
    classes: list[str]
    labels: str
    # What was shown of them: for summary.json, and in words with the agreement first.
    summary: dict[str, Any]
    sentences: list[str]
    time: float


@dataclass(frozen=True)
class Estimated(Event):
    """The estimates were made from `inputs` with this digest. `sentence` describes them for the methods."""

    inputs: str
    sentence: str
    time: float

    is_local = True


@dataclass(frozen=True)
class Remark(Event):
    """What a person typed into a column of their own in one of the record's copies, on the line for `key`."""

    file: str
    key: str
    column: str
    text: str
    time: float


@dataclass(frozen=True)
class Forgotten(Event):
    """Rows that were erased, and stay out. Each of `ids` has a line for each id column. `keys` are the record's own."""

    id_columns: list[str]
    ids: list[str]
    keys: list[str]

    outdates_as = "forgotten rows"


@dataclass(frozen=True)
class Classes(Event):
    """The classes from `time` on. Those `added` could not be chosen before, when one of `others` was the answer."""

    names: list[str]
    added: list[str]
    others: list[str]
    time: float


@dataclass(frozen=True)
class Voter(Event):
    """A language model under one prompt. Replies name it by its `id`, so any change makes a new voter."""

    name: str
    instructions: str
    classes: list[str]
    columns: list[str]


@dataclass(frozen=True)
class Asked(Event):
    """A reply to the text whose digest is `question`. Without a `label`, `failure` says why."""

    voter: str
    question: str
    content: str
    label: str | None
    confidence: float | None
    failure: str | None
    # The tokens that were read and written, and the most that could be written.
    usage: list[int]
    most_tokens: int
    time: float

    outdates_as = "replies"


@dataclass(frozen=True)
class VoterName(Event):
    """What the results call a voter from now on. With an empty `name`, that is its model's."""

    voter: str
    name: str
    time: float

    outdates_as = "voters' names"


@dataclass(frozen=True)
class Price(Event):
    """What a voter was said to cost, for a million tokens read and for a million written."""

    voter: str
    read: float
    written: float
    time: float


@dataclass(frozen=True)
class Compared(Event):
    """The two voters that the checks are to compare, by their names. Without names, the last comparison is closed."""

    voters: list[str]
    time: float


@dataclass(frozen=True)
class Planned(Event):
    """A plan's budget, and each option's price for one row. Every later report forecasts with the last of these."""

    budget: float
    costs: dict[str, float]
    time: float


@dataclass(frozen=True)
class Named(Event):
    """A language model's reply on what to call a cluster. `request` is a digest of the model and all that was sent."""

    request: str
    content: str
    usage: list[int]
    time: float


@dataclass(frozen=True)
class Proof(Event):
    """The local model's labels for the questions that a voter was not asked, and what `n_draws` showed of them.

    `unasked` has each one's label and its number of rows. At most `most_differing` of those rows would get another
    answer. The labels are in the voter's own words, of which `n_classes` were then told apart.
    """

    voter: str
    unasked: dict[str, tuple[str, int]]
    most_differing: int
    n_draws: int
    n_classes: int


@dataclass(frozen=True)
class Sheet(Event):
    """A sheet as it was written: a digest of its bytes, and by key each drawn row's round and each suggestion."""

    digest: str
    rounds: dict[str, str]
    suggestions: dict[str, str]


@dataclass(frozen=True)
class Copy(Event):
    """A file of this folder was written from the events before this one."""

    name: str
    digest: str
    time: float

    is_local = True


KINDS = {kind.__name__.lower(): kind for kind in Event.__subclasses__()}


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
