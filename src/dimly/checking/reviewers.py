"""Measures the agreement between reviewers, on the rows that two of them have answered."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from dimly.checking.events import Answer, Opinion
from dimly.checking.history import History
from dimly.diagnosis.verdict.sentences import format_interval
from dimly.errors import format_count
from dimly.estimation import wilson_interval


class ReviewerPair(NamedTuple):
    """Two reviewers' answers for one row.

    `labels` has the two answers under the classes' current names, and `now` is the row's current answer.
    """

    first: Answer
    second: Opinion
    labels: tuple[str, str]
    now: str

    @property
    def is_unsettled(self) -> bool:
        """Whether the reviewers disagree and nobody has settled it. The first answer counts until then."""
        return self.labels[1] not in (self.labels[0], self.now) and not self.second.is_settled


def reviewer_pairs(history: History, renamed: Callable[[Iterable[str]], list[str]]) -> list[ReviewerPair]:
    """Return a `ReviewerPair` for each answered row with a second opinion.

    `renamed` maps labels to their current names.
    """
    pairs = []
    for key, second in history.opinions.items():
        if second.label and (now := history.label_of(key)):
            first = next(answer for answer in history.answers_by_key[key] if answer.id == second.against)
            first_label, second_label, now = renamed([str(first.label), second.label, now])
            pairs.append(ReviewerPair(first, second, (first_label, second_label), now))
    return pairs


def describe_agreement(pairs: list[ReviewerPair]) -> list[str]:
    """Return a list with one sentence on how often the reviewers agreed, or an empty list if there are no pairs."""
    if not pairs:
        return []
    n_agreed = sum(pair.labels[0] == pair.labels[1] for pair in pairs)
    estimate = wilson_interval(n_agreed / len(pairs), len(pairs))
    return [
        f"Two reviewers agreed on {n_agreed:,} of the {format_count(len(pairs), 'row')} that both answered "
        f"({format_interval(estimate.lower, estimate.upper)})."
    ]


def workloads(history: History) -> Counter[str]:
    """Count the rows that each named reviewer has answered or skipped, including second opinions."""
    events: list[Answer | Opinion] = [*history.latest.values(), *history.opinions.values()]
    return Counter(event.reviewer for event in events if event.label is not None and event.reviewer)
