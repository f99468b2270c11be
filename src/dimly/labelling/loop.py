"""Which rows to ask about: first those that teach a local model, and then enough to prove what it says of the rest.

The recorded replies come first. A finished proof is recorded too, so that a later run asks only about the new rows.
"""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import clone

from dimly.arrays import Array, Label, safe_log, softmax
from dimly.estimation.agreement import most_differing, share_to_draw
from dimly.estimators.classifier import WeakClassifier
from dimly.kinds.labels import overruled, reviewed
from dimly.labelling.asker import NO_ANSWER, NOT_ASKED, Asker
from dimly.labelling.proofs import EarlierProof, new_proof
from dimly.labelling.questions import random_order
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import resolve
from dimly.supervision.roles import Exact

# A round asks at least so many questions, and at most this share of those before it. Some are random.
_LEAST_ROUND, _GROWTH, _RANDOM_SHARE = 30, 0.3, 0.15
# The proof asks so many at a time. Under a limit, it gets this share of the requests, up to a number.
_STEP, _PROOF_SHARE, _PROOF_MOST = 16, 0.3, 500
# The model's doubt is corrected by the random asks, as if it had been right about so many errors. Older rounds fade.
_TRUSTED_ERRORS, _FADING = 3.0, 0.6


class Loop:
    """It works on distinct questions. `predicted` has the local model's class for each, or -1 before there is one."""

    def __init__(
        self, asker: Asker, model: WeakClassifier, X: Any, y: Supervision, classes: list[Label], agreement: float
    ) -> None:
        self.asker, self.X, self.classes, self.copies = asker, X, classes, asker.copies
        self.model = clone(model).set_params(warm_start=True, effort="quick")
        # Totals are about the truth, and could contradict the answers.
        self.sources = [one for one in y.sources if one.rows is not None]
        self.first_row = np.unique(asker.questions.of_row, return_index=True)[1]
        self.tolerated = int((1 - agreement) * self.copies.sum() + 1e-9)
        self._for_learning = random_order(asker.questions.ids, model.random_state)
        # Each further proof needs an order of its own: rows that an earlier one passed over are no random sample.
        self._for_proof = random_order(asker.questions.ids, (model.random_state, len(asker.known)), self.copies)
        self.predicted, self._doubt = np.full(len(self.copies), -1), np.ones(len(self.copies))
        self._met, self._searched_with = np.zeros(2), 0
        # Since the predictions were fixed: the questions in their order, and whether each was drawn.
        self._since, self._was_drawn = list[int](), list[bool]()
        self._earlier = EarlierProof.of(asker, self.tolerated)
        if self._earlier is not None:
            self.predicted = self._earlier.predicted

    @property
    def needs_new_proof(self) -> bool:
        """Whether more must be asked than the few rows that a recorded proof lacks."""
        return self._earlier is None and int(self.copies[self._is_open].sum()) > self._allowed

    def run(self) -> None:
        """Ask until the agreement is shown, or the asker stops."""
        if not self.tolerated:
            self.asker.ask(self._for_learning)
        elif self._earlier is not None:
            self.asker.ask(self._earlier.unproven)
        else:
            self._learn()
            self._prove()
            if self.asker.stopped is None and (self.predicted >= 0).all():
                self.asker.record(new_proof(self.asker, self.predicted, self._most_differing(), sum(self._was_drawn)))

    @property
    def labels(self) -> Array:
        """By row."""
        return np.asarray(
            np.where(self.asker.answers >= 0, self.asker.answers, self.predicted)[self.asker.questions.of_row]
        )

    @property
    def agreement(self) -> float:
        """What has been shown, at 95% confidence."""
        return float(1 - (self._most_differing() + self._unanswered) / self.copies.sum())

    @property
    def _is_open(self) -> Array:
        return np.asarray(self.asker.answers == NOT_ASKED)

    @property
    def _unanswered(self) -> int:
        return int(self.copies[self.asker.answers == NO_ANSWER].sum())

    @property
    def _allowed(self) -> int:
        """Once failures have put the target out of reach, the other rows are still held to it."""
        return self.tolerated - self._unanswered * (self._unanswered <= self.tolerated)

    def _most_differing(self) -> int:
        if self._earlier is not None:
            return self._earlier.most_differing(self.asker)
        since, left = np.array(self._since, dtype=int), int(self.copies[self._is_open].sum())
        differs, sizes = self.asker.answers[since] != self.predicted[since], self.copies[since]
        return most_differing(differs, sizes, np.array(self._was_drawn, dtype=bool), left + sizes.sum())

    @property
    def _is_over(self) -> bool:
        return self.asker.stopped is not None or self._most_differing() <= self._allowed

    def _learn(self) -> None:
        n_lacking = max(_LEAST_ROUND, 2 * len(self.classes)) - int(np.sum(self.asker.answers >= 0))
        self.asker.ask(self._next(self._for_learning, max(n_lacking, 0)))
        while np.any(self.asker.answers >= 0) and self._is_open.any():
            self._fit()
            budget, n_asked = self.asker.budget, int(np.sum(~self._is_open))
            room = int(budget.room - min(_PROOF_SHARE * budget.room, _PROOF_MOST)) - budget.n_requests
            count = min(max(min((wanted := self._doubtful_wanted()) // 2, int(_GROWTH * n_asked)), _LEAST_ROUND), room)
            is_affordable = budget.n_requests + self.asker.planned - n_asked <= budget.room
            count = max(count, _LEAST_ROUND) if is_affordable or not budget.n_requests else count
            if self._is_over or wanted < _STEP or count <= 0:
                return
            random = self._next(self._for_learning, round(_RANDOM_SHARE * count))
            doubtful = self._by_doubt()
            self.asker.ask([*random, *doubtful[~np.isin(doubtful, random)][: count - len(random)]])
            self._met *= _FADING
            self._meet(random)

    def _prove(self) -> None:
        while not self._is_over:
            wanted = self._doubtful_wanted()
            # What cannot be afforded is better measured than mended.
            n_more, budget = self.asker.planned - np.sum(~self._is_open), self.asker.budget
            is_drawn = wanted < _STEP or 0 < budget.n_requests > budget.room - n_more
            numbers = self._next(self._for_proof if is_drawn else self._by_doubt(), _STEP)
            self.asker.ask(numbers)
            # Past a question that was left out, the rest are no longer the next draws.
            is_left = self._is_open[numbers]
            self._note(numbers[~is_left], int(np.argmax(np.append(is_left, True))) * is_drawn)
            self._meet(numbers[: len(numbers) * is_drawn])

    def _note(self, numbers: Array, n_drawn: int) -> None:
        self._since += numbers.tolist()
        self._was_drawn += [i < n_drawn for i in range(len(numbers))]

    def _next(self, order: Array, count: int) -> Array:
        return np.asarray(order[self._is_open[order]][:count])

    def _by_doubt(self) -> Array:
        return self._next(np.argsort(-self._doubt * self.copies, kind="stable"), len(self.copies))

    def _meet(self, numbers: Array) -> None:
        """The errors that random questions showed, beside those that were expected."""
        numbers = numbers[self.asker.answers[numbers] >= 0]
        self._met += np.sum(self.asker.answers[numbers] != self.predicted[numbers]), self._doubt[numbers].sum()

    def _doubtful_wanted(self) -> int:
        """How many of the least sure to ask, so that they and the proof take the fewest requests together."""
        order, (met, expected) = self._by_doubt(), self._met + _TRUSTED_ERRORS
        errors = np.minimum(self._doubt[order] * met / expected, 1) * self.copies[order]
        counts = np.unique(np.linspace(0, len(order), 200).astype(int))
        left, rows = (np.append(np.cumsum(one[::-1])[::-1], 0)[counts] for one in (errors, self.copies[order]))
        n_drawn = sum(self._was_drawn)
        draws = share_to_draw(left * (1 + n_drawn / np.maximum(rows, 1)), self._allowed) * (rows + n_drawn) - n_drawn
        requests = counts + np.clip(draws, 0, len(order) - counts) * (rows > self._allowed)
        self.asker.planned = int(np.sum(~self._is_open) + requests.min())
        return int(counts[np.argmin(requests)])

    def _fit(self) -> None:
        """The answers are taken for true labels, since it is they that must be matched."""
        answers, classes = self.asker.answers, tuple(sorted(self.classes))
        if (n_answers := int(np.sum(answers >= 0))) >= 2 * self._searched_with:
            self.model, self._searched_with = clone(self.model), n_answers
        given = np.full(len(self.asker.questions.of_row), None, dtype=object)
        given[self.first_row[answers >= 0]] = np.array(self.classes, dtype=object)[answers[answers >= 0]]
        with warnings.catch_warnings(action="ignore"):
            y = reviewed(given, "replies of this run", False, classes)
            numbers = resolve(y, len(given)).exact_labels()
            y = replace(y, sources=(*(overruled(one, numbers, classes) for one in self.sources), *y.sources))
            state = self.model.fit(self.X, y).state_
        chances, is_checked = state.posterior, np.zeros(len(given), dtype=bool)
        for source in (one for one in self.sources if isinstance(one, Exact)):
            is_checked[source.rows] = True
        if is_checked.any():
            # A checked row is treated as if it had no label, so that it can still measure the result.
            scores = safe_log(state.probabilities.T)
            unseen = softmax(scores if state.folds is None else state.folds.over(scores, is_checked)).T
            chances = np.where(is_checked[:, None], unseen, chances)
        chances = chances[self.first_row][:, [state.classes.index(one) for one in self.classes]]
        self.predicted, self._doubt = chances.argmax(axis=1), np.maximum(1 - chances.max(axis=1), 1e-6)
