"""Rules on the page: what each covers, and keeping, removing and restoring them."""

import time
from typing import Any

import numpy as np
from pydantic import BaseModel

from dimly.arrays import Array
from dimly.checking.events import Keyword, Removal
from dimly.checking.history import History
from dimly.diagnosis.verdict.sentences import span
from dimly.errors import DimlyError, counted, shown
from dimly.estimation import mean
from dimly.kinds.keywords import tokens_of
from dimly.kinds.rules import SILENCE, Rules
from dimly.review.lookup import rows_of
from dimly.review.phrases import suggested
from dimly.review.session import ReviewSession

_EXAMPLES, _MOST_RULES, _SUGGESTING = 3, 60, 2000


class Switch(BaseModel, strict=True):
    """A keyword by its class and phrase; or another rule by its name alone."""

    label: str | None
    rule: str
    is_on: bool = True


class RuleEditor:
    def __init__(self, session: ReviewSession) -> None:
        self.session = session

    def _in_use(self) -> list[tuple[tuple[str | None, str], Rules, int]]:
        sources = self.session.evidence.of(Rules)[::-1]
        return [(key, one, i) for one in sources for i, key in enumerate(one.rule_keys) if key[1] != SILENCE]

    def _is_a_rule(self, label: str | None, phrase: str) -> bool:
        return any(own == label and tokens_of(words) == tokens_of(phrase) for (own, words), _, _ in self._in_use())

    def listed(self, words: str) -> dict[str, Any]:
        """The kept keywords come first. Their figures are the last refit's, as the report words them."""
        session, known, wanted = self.session, self.session.known(), words.casefold()
        with session.lock:
            history, figures = session.checks().history, session.latest.rules
            given_up = [(session.inputs.renamed([label])[0], phrase) for label, phrase in history.former_keywords]
            removed = session.inputs.removed(history) + [one for one in given_up if one[0] in session.choices]
        matching = [one for one in self._in_use() if wanted in str(one[1].voters[one[2]]).casefold()]
        rules = [
            {"label": label, "rule": rule, "figures": (figures or {}).get((source.name, source.voters[number]), {})}
            | {"examples": self._examples(rows_of(source, number), label, known)}
            for (label, rule), source, number in matching[:_MOST_RULES]
        ]
        return {"rules": rules, "count": len(matching), "removed": removed}

    def _is_right(self, label: str | None, answers: Array) -> Array:
        return np.array([label in self.session.job.target.parts(answer) for answer in answers], dtype=bool)

    def _examples(self, rows: Array, label: str | None, known: Array) -> list[list[str]]:
        """Rows where it is known to be wrong come first."""
        is_wrong = known[rows] != ""
        is_wrong[is_wrong] = ~self._is_right(label, known[rows[is_wrong]])
        first = rows[np.argsort(~is_wrong, kind="stable")[:_EXAMPLES]]
        return [[self.session.summaries[row], known[row]] for row in first]

    def preview(self, label: str, phrase: str) -> dict[str, Any]:
        """What a keyword would cover. Only drawn rows measure it, as they do the rules in use."""
        rows, known, standing = (
            self.session.phrase_finder.rows_with(phrase),
            self.session.known(),
            self.session.latest.standing,
        )
        n_new = np.sum(~self.session.evidence.covered()[rows])
        said = f"It covers {counted(len(rows), 'row')} ({len(rows) / len(known):.1%}), {n_new:,} with no evidence yet."
        among = np.isin(np.arange(len(known)), rows)
        found = standing and mean(self._is_right(label, known[standing.sample.checked]), standing.sample, among=among)
        if found and found.n:
            said += f" It is {span(found.lower, found.upper)} right, from {counted(found.n, 'drawn row')}."
        else:
            said += " No drawn row measures it yet."
        examples = self._examples(rows, label, known)
        return {"rows": len(rows), "is_a_rule": self._is_a_rule(label, phrase), "said": said, "examples": examples}

    def suggestions(self) -> list[tuple[str, str, int, int]]:
        session, known = self.session, self.session.known()
        rows = np.flatnonzero(np.isin(known, session.choices))[-_SUGGESTING:]
        texts, labels = session.summaries[rows], known[rows].astype(str)
        return suggested(texts, labels, self._is_a_rule) if session.texts and len(rows) else []

    def holds(self, phrase: str) -> bool:
        return bool(len(self.session.phrase_finder.rows_with(phrase)))

    def switch(self, switches: list[Switch]) -> None:
        """All of them, or none."""
        leaving = {(one.label, one.rule) for one in switches if not one.is_on}
        with self.session.appending() as checks:
            for one in switches:
                is_replaced = any(
                    (label, tokens_of(rule)) == (one.label, tokens_of(one.rule)) for label, rule in leaving
                )
                if one.is_on and self._is_a_rule(one.label, one.rule) and not is_replaced:
                    raise DimlyError(f"{shown(one.rule)} is already a rule.")
                checks.history.add(*self._events(checks.history, one))

    def _events(self, history: History, switch: Switch) -> list[Keyword | Removal]:
        """The record names a class as it was named at the time."""
        inputs, key, now = self.session.inputs, (switch.label, switch.rule.strip()), time.time()
        if not switch.is_on:
            kept = [one for one in history.keywords if (inputs.renamed(one[:1])[0], one[1]) == key]
            return [Keyword(*one, False, now) for one in kept] or [Removal(*key, True, now)]
        if removed := [old for old, new in zip(history.removed, inputs.removed(history), strict=True) if new == key]:
            return [Removal(*one, False, now) for one in removed]
        if switch.label is None or switch.label not in self.session.choices or not self.holds(switch.rule):
            raise DimlyError(f"Choose a class, and a phrase that some text holds. None holds {shown(switch.rule)}.")
        return [Keyword(switch.label, key[1], True, now)]
