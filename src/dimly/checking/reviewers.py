"""How far reviewers agree, on the rows that two of them have answered."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from dimly.checking.events import Answer, Opinion
from dimly.checking.history import History
from dimly.diagnosis.verdict.sentences import span
from dimly.errors import counted
from dimly.estimation import binomial


class Pair(NamedTuple):
    """The labels have their present names. `now` is the row's answer today."""

    first: Answer
    second: Opinion
    labels: tuple[str, str]
    now: str

    @property
    def is_open(self) -> bool:
        """The first answer counts meanwhile."""
        return self.labels[1] not in (self.labels[0], self.now) and not self.second.is_settled


def pairs_of(history: History, renamed: Callable[[Iterable[str]], list[str]]) -> list[Pair]:
    pairs = []
    for key, second in history.opinions.items():
        if second.label and (now := history.label_of(key)):
            first = next(one for one in history.given[key] if one.id == second.against)
            one, other, now = renamed([str(first.label), second.label, now])
            pairs.append(Pair(first, second, (one, other), now))
    return pairs


def agreement_in_words(pairs: list[Pair]) -> list[str]:
    if not pairs:
        return []
    n_agreed = sum(one.labels[0] == one.labels[1] for one in pairs)
    found = binomial(n_agreed / len(pairs), len(pairs))
    return [
        f"Two reviewers agreed on {n_agreed:,} of the {counted(len(pairs), 'row')} that both answered "
        f"({span(found.lower, found.upper)})."
    ]


def workloads(history: History) -> Counter[str]:
    """By reviewer, the rows that they have answered or skipped."""
    given: list[Answer | Opinion] = [*history.latest.values(), *history.opinions.values()]
    return Counter(one.reviewer for one in given if one.label is not None and one.reviewer)
