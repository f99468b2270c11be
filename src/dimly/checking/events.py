"""The kinds of event that a record holds. Their class names and fields are the record's file format.

To add a kind, add a frozen dataclass here, which `History.of` then finds. Changing an existing kind needs a migration
in `record.py`. An event with a field `key` or `frame` is about rows. When they are forgotten, `erasure.py` drops it,
unless it is a `Row` or a `Round`.
"""

import hashlib
import json
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

# The four values of the column `why`, and the origin of an answer that was given on the review page.
RANDOM, TARGETED, COMPARED, PICKED, PAGE = "random", "targeted", "compared", "picked", "the page"
# The values of `why` for a draw among all rows. Only such a draw can be restored from its inclusion probability.
WHY_DRAWN = (RANDOM, TARGETED)


@dataclass(frozen=True)
class Event:
    """The base class of the entries in a record."""

    # For a kind that a fit depends on: what messages call such events when they make the results out of date.
    outdates_as: ClassVar[str] = ""
    # Whether the event is about this folder's files, and so is left out when another folder imports the record.
    is_local: ClassVar[bool] = False

    @cached_property
    def id(self) -> str:
        """A digest of the event's fields, so that adding the same event twice changes nothing."""
        return hashlib.blake2b(self.as_json().encode("utf-8", "replace"), digest_size=10).hexdigest()

    def with_id(self, id: str, **changes: Any) -> Self:
        """Return the event under the given id, as a copy if there are `changes` to its fields.

        Other events refer to an event by its id, which must stay the same after an erasure.
        """
        event = replace(self, **changes) if changes else self
        vars(event)["id"] = id
        return event

    def as_json(self) -> str:
        """Return the event's fields as JSON, without its id."""
        return json.dumps({name: value for name, value in vars(self).items() if name != "id"}, ensure_ascii=False)


@dataclass(frozen=True)
class Frame(Event):
    """A snapshot of the table's rows as hashes, in base64: one of each row's ids, and one of each cell in `columns`."""

    id_columns: list[str]
    columns: list[str]
    hashes: str


@dataclass(frozen=True)
class Row(Event):
    """A row that was asked about or answered, as it was at `position` in a frame. Other events refer to it by `key`."""

    key: str
    ids: list[str]
    content: dict[str, str | None]
    frame: str
    position: int


@dataclass(frozen=True)
class Round(Event):
    """Rows that were drawn at random from a frame, in the order asked, with their inclusion probabilities."""

    frame: str
    keys: list[str]
    chances: list[float]
    # The value of its rows' column `why`, and what asks them: the review page, a sheet or a file.
    why: str
    asker: str
    # For `Sample`: each row's `draw_weights`, and the round's `least_weights`. They are None if the round was not
    # drawn one row at a time. Its first few rows are then a sample with proportionally smaller probabilities.
    weights: list[float] | None = None
    least_weights: list[float] | None = None
    # If only some of the frame's rows could be drawn: a mask of them, as bits in base64.
    among: str | None = None

    def chance_of(self, key: str) -> float:
        """Return the inclusion probability of the row with this key."""
        return self.chances[self.keys.index(key)]


@dataclass(frozen=True)
class Answer(Event):
    """A person's answer for a row. `label` is as given: empty for a skip, and None when an answer is withdrawn."""

    key: str
    label: str | None
    time: float
    reviewer: str
    # "the page" or a file's name. Then the ids of the round and the sheet that asked, if any did.
    origin: str
    round: str | None = None
    sheet: str | None = None

    outdates_as = "answers"


@dataclass(frozen=True)
class Keyword(Event):
    """A keyword rule that a person added (`is_kept`) or gave up: `phrase` indicates the class `label`."""

    label: str
    phrase: str
    is_kept: bool
    time: float

    outdates_as = "keywords"


@dataclass(frozen=True)
class Removal(Event):
    """The removal or restoration of one of the job's rules.

    A keyword rule is identified by its class and phrase, and any other rule by its name, with `label` None.
    """

    label: str | None
    rule: str
    is_removed: bool
    time: float

    outdates_as = "rules"


@dataclass(frozen=True)
class Opinion(Event):
    """A second reviewer's `label` for a row whose first answer has the id `against`. None withdraws the opinion.

    An opinion changes no answer. If the two differ, someone has to settle it.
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
    """A snapshot of the labels that a goal is about, for every row of a frame: 16-bit indices of `classes`, in base64.

    `accepted` has a bit for each row, and marks the rows that were shown to reach `accuracy`. If it is None, later
    draws are to certify that all the labels reach it, and `errors` is the expected error rate of the unchecked ones.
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
    """A `JobEdit` in the format of version 1 of the record, which has only the new values."""

    keys: dict[str, Any]
    time: float


@dataclass(frozen=True)
class JobEdit(Event):
    """Job keys that the review page changed, each with its old and new value. Equal values cancel the key's edit."""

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
    """Rows of a batch that the main table now holds itself.

    If they later leave the table, they do not come back from the batch.
    """

    table: str
    batch: str
    ids: list[str]


@dataclass(frozen=True)
class Labelled(Event):
    """A finished run of `dimly label`.

    Its `labels` are packed as in `Frozen`, and stay valid while the digest of the inputs equals `inputs`.
    """

    frame: str
    inputs: str
    classes: list[str]
    labels: str
    # The run's results: for summary.json, and as sentences, of which the first states the agreement.
    summary: dict[str, Any]
    sentences: list[str]
    time: float


@dataclass(frozen=True)
class Estimated(Event):
    """A finished estimate, made from inputs with the digest `inputs`. `sentence` describes it for a methods section."""

    inputs: str
    sentence: str
    time: float

    is_local = True


@dataclass(frozen=True)
class Remark(Event):
    """Text that a person typed into a column that they added to one of the record's copies, on the line for `key`."""

    file: str
    key: str
    column: str
    text: str
    time: float


@dataclass(frozen=True)
class Forgotten(Event):
    """Rows that were erased and must stay out.

    Each of `ids` is one row's ids, joined by newlines. `keys` are the rows' keys in the record.
    """

    id_columns: list[str]
    ids: list[str]
    keys: list[str]

    outdates_as = "forgotten rows"


@dataclass(frozen=True)
class Classes(Event):
    """The class names from `time` on.

    The classes in `added` could not be chosen before, so their rows were answered with one of `others`, the names of
    the class for "none of these".
    """

    names: list[str]
    added: list[str]
    others: list[str]
    time: float


@dataclass(frozen=True)
class Voter(Event):
    """A language model with one prompt. Replies refer to it by its `id`, so any change makes a new voter."""

    name: str
    instructions: str
    classes: list[str]
    columns: list[str]


@dataclass(frozen=True)
class Asked(Event):
    """A language model's reply to the text whose digest is `question`. If `label` is None, `failure` says why."""

    voter: str
    question: str
    content: str
    label: str | None
    confidence: float | None
    failure: str | None
    # The numbers of input and output tokens, and the limit on output tokens.
    usage: list[int]
    most_tokens: int
    time: float

    outdates_as = "replies"


@dataclass(frozen=True)
class VoterName(Event):
    """The name that the results give a voter from now on. An empty `name` means the name of its language model."""

    voter: str
    name: str
    time: float

    outdates_as = "voters' names"


@dataclass(frozen=True)
class Price(Event):
    """A voter's stated price per million input tokens (`read`) and per million output tokens (`written`)."""

    voter: str
    read: float
    written: float
    time: float


@dataclass(frozen=True)
class Compared(Event):
    """The names of the two voters that the checks are to compare. An empty list closes the last comparison."""

    voters: list[str]
    time: float


@dataclass(frozen=True)
class Planned(Event):
    """A plan's budget, and each option's price for one row. Later reports forecast with the newest such event."""

    budget: float
    costs: dict[str, float]
    time: float


@dataclass(frozen=True)
class Named(Event):
    """A language model's suggested name for a cluster. `request` is a digest of the model and of all that was sent."""

    request: str
    content: str
    usage: list[int]
    time: float


@dataclass(frozen=True)
class Proof(Event):
    """The local model's labels for the questions that a voter was not asked, with a bound on their disagreement.

    `unasked` has each question's label and number of rows. `n_draws` random questions showed that the voter would
    answer at most `most_differing` of those rows differently. The labels use the voter's class names, of which
    `n_classes` were distinct at the time.
    """

    voter: str
    unasked: dict[str, tuple[str, int]]
    most_differing: int
    n_draws: int
    n_classes: int


@dataclass(frozen=True)
class Sheet(Event):
    """A sheet as it was written: a digest of its bytes and, by row key, each drawn row's round and each suggestion."""

    digest: str
    rounds: dict[str, str]
    suggestions: dict[str, str]


@dataclass(frozen=True)
class Copy(Event):
    """A note that the file `name` in this folder, with this digest, reflects the events before this one."""

    name: str
    digest: str
    time: float

    is_local = True


# Each event class, by the name under which the record stores it.
KINDS = {kind.__name__.lower(): kind for kind in Event.__subclasses__()}


def digest_of(data: bytes) -> str:
    """Return the SHA-256 digest of the bytes, in hexadecimal."""
    return hashlib.sha256(data).hexdigest()
