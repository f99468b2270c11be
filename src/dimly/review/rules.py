"""Lists, previews, adds, removes and restores rules for the review page."""

import time
from typing import Any

import numpy as np
from pydantic import BaseModel

from dimly.arrays import Array
from dimly.checking.events import Keyword, Removal
from dimly.checking.history import History
from dimly.diagnosis.verdict.sentences import format_interval
from dimly.errors import DimlyError, format_count, short_repr
from dimly.estimation import mean
from dimly.jobs.inputs import KEPT_KEYWORDS_SOURCE
from dimly.kinds.keywords import tokens_of
from dimly.kinds.rules import FALLBACK_RULE, Rules
from dimly.review.lookup import rows_of
from dimly.review.phrases import suggest_keywords
from dimly.review.session import ReviewSession

# The examples shown for a rule, the most rules listed, and the most labelled rows that suggestions are based on.
_N_EXAMPLES, _MAX_RULES, _MAX_ROWS_FOR_SUGGESTIONS = 3, 60, 2000


class RuleSwitch(BaseModel, strict=True):
    """The request to turn a rule on or off.

    A keyword rule is identified by its class and phrase, and any other rule by its name, with `label` None.
    """

    label: str | None
    rule: str
    is_on: bool = True


class RuleEditor:
    """The operations of the page's Rules and voters view."""

    def __init__(self, session: ReviewSession) -> None:
        self.session = session

    def _active_rules(self) -> list[tuple[tuple[str | None, str], Rules, int]]:
        """Return each active rule as ((class, phrase or name), its source, its index in the source)."""
        sources = sorted(self.session.evidence.of(Rules), key=lambda source: source.name != KEPT_KEYWORDS_SOURCE)
        return [
            (key, source, i) for source in sources for i, key in enumerate(source.rule_keys) if key[1] != FALLBACK_RULE
        ]

    def _is_a_rule(self, label: str | None, phrase: str) -> bool:
        """Return whether an active rule has this class and the same words as `phrase`."""
        return any(
            rule_label == label and tokens_of(words) == tokens_of(phrase)
            for (rule_label, words), _, _ in self._active_rules()
        )

    def list_rules(self, words: str) -> dict[str, Any]:
        """Return the active rules whose name contains `words`, with figures and examples, and the removed rules.

        Keywords that people added come first. The figures are from the last refit, worded as in the report.
        """
        session, known, wanted = self.session, self.session.known_labels(), words.casefold()
        with session.lock:
            history, figures = session.checks().history, session.latest.rules
            former_keywords = [
                (session.inputs.renamed([label])[0], phrase) for label, phrase in history.former_keywords
            ]
            removed = session.inputs.removed_rules(history) + [
                keyword for keyword in former_keywords if keyword[0] in session.choices
            ]
        matching = [
            (key, source, i) for key, source, i in self._active_rules() if wanted in str(source.voters[i]).casefold()
        ]
        rules = [
            {"label": label, "rule": rule, "figures": (figures or {}).get((source.name, source.voters[number]), {})}
            | {"examples": self._examples(rows_of(source, number), label, known)}
            for (label, rule), source, number in matching[:_MAX_RULES]
        ]
        return {"rules": rules, "count": len(matching), "removed": removed}

    def _is_right(self, label: str | None, answers: Array) -> Array:
        """Return a mask of the answers that include the class `label`."""
        return np.array([label in self.session.job.target.split_answer(answer) for answer in answers], dtype=bool)

    def _examples(self, rows: Array, label: str | None, known: Array) -> list[list[str]]:
        """Return a few of `rows` as [text, known label], starting with those where `label` is known to be wrong."""
        is_wrong = known[rows] != ""
        is_wrong[is_wrong] = ~self._is_right(label, known[rows[is_wrong]])
        first = rows[np.argsort(~is_wrong, kind="stable")[:_N_EXAMPLES]]
        return [[self.session.summaries[row], known[row]] for row in first]

    def preview(self, label: str, phrase: str) -> dict[str, Any]:
        """Return the coverage, estimated precision and examples of a keyword rule, before it is added.

        As for the active rules, the precision is measured only on randomly drawn rows.
        """
        rows, known, snapshot = (
            self.session.phrase_finder.rows_with(phrase),
            self.session.known_labels(),
            self.session.latest.snapshot,
        )
        n_new = np.sum(~self.session.evidence.covered()[rows])
        description = (
            f"It covers {format_count(len(rows), 'row')} ({len(rows) / len(known):.1%}), {n_new:,} with no evidence "
            "yet."
        )
        among = np.isin(np.arange(len(known)), rows)
        precision = snapshot and mean(
            self._is_right(label, known[snapshot.sample.checked]), snapshot.sample, among=among
        )
        if precision and precision.n:
            description += (
                f" It is {format_interval(precision.lower, precision.upper)} right, from "
                f"{format_count(precision.n, 'drawn row')}."
            )
        else:
            description += " No drawn row measures it yet."
        examples = self._examples(rows, label, known)
        return {
            "rows": len(rows),
            "is_a_rule": self._is_a_rule(label, phrase),
            "said": description,
            "examples": examples,
        }

    def suggestions(self) -> list[tuple[str, str, int, int]]:
        """Return the keywords that the rows with a known label suggest, in the form that `suggest_keywords` returns."""
        session, known = self.session, self.session.known_labels()
        rows = np.flatnonzero(np.isin(known, session.choices))[-_MAX_ROWS_FOR_SUGGESTIONS:]
        texts, labels = session.summaries[rows], known[rows].astype(str)
        return suggest_keywords(texts, labels, self._is_a_rule) if session.text_columns and len(rows) else []

    def has_matches(self, phrase: str) -> bool:
        """Return whether any row's text contains the phrase."""
        return bool(len(self.session.phrase_finder.rows_with(phrase)))

    def switch(self, switches: list[RuleSwitch]) -> None:
        """Turn rules on or off in one transaction. If any switch is refused, none is applied."""
        turned_off = {(switch.label, switch.rule) for switch in switches if not switch.is_on}
        with self.session.appending() as checks:
            for switch in switches:
                is_replaced = any(
                    (label, tokens_of(rule)) == (switch.label, tokens_of(switch.rule)) for label, rule in turned_off
                )
                if switch.is_on and self._is_a_rule(switch.label, switch.rule) and not is_replaced:
                    raise DimlyError(f"{short_repr(switch.rule)} is already a rule.")
                checks.history.add(*self._events(checks.history, switch))

    def _events(self, history: History, switch: RuleSwitch) -> list[Keyword | Removal]:
        """Return the events that record one switch. Raise DimlyError for a new keyword without a class or a match.

        An event about an existing rule uses the name that its class had when the rule was recorded.
        """
        inputs, key, now = self.session.inputs, (switch.label, switch.rule.strip()), time.time()
        if not switch.is_on:
            kept = [keyword for keyword in history.keywords if (inputs.renamed(keyword[:1])[0], keyword[1]) == key]
            return [Keyword(*keyword, False, now) for keyword in kept] or [Removal(*key, True, now)]
        if removed := [
            old for old, new in zip(history.removed_rules, inputs.removed_rules(history), strict=True) if new == key
        ]:
            return [Removal(*rule_key, False, now) for rule_key in removed]
        if switch.label is None or switch.label not in self.session.choices:
            raise DimlyError(f"Choose one of the classes for {short_repr(switch.rule)}.")
        if not self.has_matches(switch.rule):
            raise DimlyError(f"No text has {short_repr(switch.rule)}. Choose a phrase that occurs in a text.")
        return [Keyword(switch.label, key[1], True, now)]
