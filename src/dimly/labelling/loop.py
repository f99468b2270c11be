"""Choose the rows to ask a language model about: first by active learning, then to bound the agreement.

Recorded replies are used first. A finished proof of agreement is recorded too, so that a later run asks only about new
rows.
"""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import clone

from dimly.arrays import Array, Label, safe_log, softmax
from dimly.estimation.agreement import most_differing, share_to_draw
from dimly.estimators.classifier import WeakClassifier
from dimly.kinds.labels import reviewed_labels, without_contradicted
from dimly.labelling.asker import NO_ANSWER, NOT_ASKED, Asker
from dimly.labelling.proofs import EarlierProof, new_proof
from dimly.labelling.questions import random_order
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import resolve_evidence
from dimly.supervision.roles import Exact

# A learning round's minimum size, its maximum as a share of the questions asked so far, and its share of random ones.
_MIN_ROUND, _MAX_GROWTH, _RANDOM_SHARE = 30, 0.3, 0.15
# The proof's questions per step, and the share and the maximum number of requests that learning leaves for it.
_PROOF_STEP, _PROOF_SHARE, _MAX_PROOF_RESERVE = 16, 0.3, 500
# Error probabilities are rescaled by the ratio of observed to expected errors on random questions.
# Both counts are smoothed by adding _PRIOR_ERRORS, and are multiplied by _DECAY in each learning round.
_PRIOR_ERRORS, _DECAY = 3.0, 0.6


class LabellingLoop:
    """The labelling loop, which trains a local model on a language model's answers and bounds their agreement.

    It has two phases. Learning alternates between fitting the local model and asking about its least confident rows.
    The proof then fixes the predictions, and asks until a confidence sequence shows that few enough of the unasked rows
    would get a different answer.

    The loop works on questions, which are the distinct texts. `predicted` has the local model's class index for each
    question, or -1 before there is a model. `n_tolerated` is the number of rows that may differ at the target
    `agreement`.
    """

    def __init__(
        self, asker: Asker, model: WeakClassifier, X: Any, y: Supervision, classes: list[Label], agreement: float
    ) -> None:
        self.asker, self.X, self.classes, self.rows_per_question = asker, X, classes, asker.rows_per_question
        self.model = clone(model).set_params(warm_start=True, effort="quick")
        # Leave out evidence about groups: it describes the true classes, and could contradict the answers.
        self.sources = [source for source in y.sources if source.rows is not None]
        self.first_row = np.unique(asker.questions.of_row, return_index=True)[1]
        self.n_tolerated = int((1 - agreement) * self.rows_per_question.sum() + 1e-9)
        self._learning_order = random_order(asker.questions.ids, model.random_state)
        # Each new proof needs a new order, because the rows that an earlier one left unasked are not a random sample.
        self._proof_order = random_order(
            asker.questions.ids, (model.random_state, len(asker.known)), self.rows_per_question
        )
        self.predicted, self._error_probability = (
            np.full(len(self.rows_per_question), -1),
            np.ones(len(self.rows_per_question)),
        )
        # The observed and expected errors on random questions, and the number of answers at the last model search.
        self._error_counts, self._n_at_last_search = np.zeros(2), 0
        # The questions asked since the predictions were fixed, in order, and whether each was drawn at random.
        self._proof_questions, self._was_drawn = list[int](), list[bool]()
        self._earlier_proof = EarlierProof.of(asker, self.n_tolerated)
        if self._earlier_proof is not None:
            self.predicted = self._earlier_proof.predicted

    @property
    def needs_new_proof(self) -> bool:
        """Whether the run must learn and prove afresh: no recorded proof applies, and too many rows are unasked."""
        return self._earlier_proof is None and int(self.rows_per_question[self._is_unasked].sum()) > self._n_allowed

    def run(self) -> None:
        """Ask questions until the target agreement is shown or the asker stops, and record a finished proof."""
        if not self.n_tolerated:
            self.asker.ask(self._learning_order)
        elif self._earlier_proof is not None:
            self.asker.ask(self._earlier_proof.unproven)
        else:
            self._learn()
            self._prove()
            if self.asker.stopped is None and (self.predicted >= 0).all():
                self.asker.record(
                    new_proof(self.asker, self.predicted, self._bound_on_differing(), sum(self._was_drawn))
                )

    @property
    def labels(self) -> Array:
        """Each row's class index: the language model's answer, or else the local prediction, or else -1."""
        return np.asarray(
            np.where(self.asker.answers >= 0, self.asker.answers, self.predicted)[self.asker.questions.of_row]
        )

    @property
    def agreement(self) -> float:
        """The 95% lower confidence bound on the share of rows whose label equals the language model's answer.

        Rows that were asked and got no answer count as disagreeing.
        """
        return float(1 - (self._bound_on_differing() + self._n_unanswered) / self.rows_per_question.sum())

    @property
    def _is_unasked(self) -> Array:
        """A mask of the distinct texts that have not been sent."""
        return np.asarray(self.asker.answers == NOT_ASKED)

    @property
    def _n_unanswered(self) -> int:
        """The number of rows whose text was sent but got no usable answer."""
        return int(self.rows_per_question[self.asker.answers == NO_ANSWER].sum())

    @property
    def _n_allowed(self) -> int:
        """The number of unasked rows that may differ: `n_tolerated`, less the rows that got no answer.

        If failures alone put the target out of reach they are not subtracted, so the other rows are still held to the
        target.
        """
        return self.n_tolerated - self._n_unanswered * (self._n_unanswered <= self.n_tolerated)

    def _bound_on_differing(self) -> int:
        """Return the 95% upper confidence bound on the unasked rows whose answer would differ from the prediction."""
        if self._earlier_proof is not None:
            return self._earlier_proof.most_differing(self.asker)
        asked, n_unasked = (
            np.array(self._proof_questions, dtype=int),
            int(self.rows_per_question[self._is_unasked].sum()),
        )
        differs, sizes = self.asker.answers[asked] != self.predicted[asked], self.rows_per_question[asked]
        return most_differing(differs, sizes, np.array(self._was_drawn, dtype=bool), n_unasked + sizes.sum())

    @property
    def _is_over(self) -> bool:
        """Whether asking has been stopped, or the agreement is proved."""
        return self.asker.stopped is not None or self._bound_on_differing() <= self._n_allowed

    def _learn(self) -> None:
        """Train the local model by active learning, starting from a random set of questions.

        Each round refits the model and asks about the least confident questions, plus a few random ones that calibrate
        its error probabilities. Learning ends when more of it would save few requests, or when the remaining budget is
        needed for the proof.
        """
        n_lacking = max(_MIN_ROUND, 2 * len(self.classes)) - int(np.sum(self.asker.answers >= 0))
        self.asker.ask(self._next_unasked(self._learning_order, max(n_lacking, 0)))
        while np.any(self.asker.answers >= 0) and self._is_unasked.any():
            self._fit()
            budget, n_asked = self.asker.budget, int(np.sum(~self._is_unasked))
            n_spare = (
                int(budget.affordable_requests - min(_PROOF_SHARE * budget.affordable_requests, _MAX_PROOF_RESERVE))
                - budget.n_requests
            )
            count = min(
                max(min((n_wanted := self._plan_uncertain_questions()) // 2, int(_MAX_GROWTH * n_asked)), _MIN_ROUND),
                n_spare,
            )
            is_affordable = budget.n_requests + self.asker.n_planned - n_asked <= budget.affordable_requests
            count = max(count, _MIN_ROUND) if is_affordable or not budget.n_requests else count
            if self._is_over or n_wanted < _PROOF_STEP or count <= 0:
                return
            random_questions = self._next_unasked(self._learning_order, round(_RANDOM_SHARE * count))
            least_confident = self._rank_by_uncertainty()
            self.asker.ask(
                [
                    *random_questions,
                    *least_confident[~np.isin(least_confident, random_questions)][: count - len(random_questions)],
                ]
            )
            self._error_counts *= _DECAY
            self._count_errors(random_questions)

    def _prove(self) -> None:
        """Keep the predictions fixed, and ask until the agreement is shown or the asker stops.

        Each step asks random questions, which tighten the bound, or the least confident ones if that needs fewer
        requests in all.
        """
        while not self._is_over:
            n_wanted = self._plan_uncertain_questions()
            # If the budget cannot reach the target, spend it on measuring the agreement and not on correcting rows.
            n_more, budget = self.asker.n_planned - np.sum(~self._is_unasked), self.asker.budget
            is_drawn = n_wanted < _PROOF_STEP or 0 < budget.n_requests > budget.affordable_requests - n_more
            numbers = self._next_unasked(self._proof_order if is_drawn else self._rank_by_uncertainty(), _PROOF_STEP)
            self.asker.ask(numbers)
            # If a question went unasked, those after it no longer count as the next random draws.
            is_unasked = self._is_unasked[numbers]
            self._log_proof_questions(numbers[~is_unasked], int(np.argmax(np.append(is_unasked, True))) * is_drawn)
            self._count_errors(numbers[: len(numbers) * is_drawn])

    def _log_proof_questions(self, numbers: Array, n_drawn: int) -> None:
        """Log questions that were asked during the proof, of which the first `n_drawn` were random draws."""
        self._proof_questions += numbers.tolist()
        self._was_drawn += [i < n_drawn for i in range(len(numbers))]

    def _next_unasked(self, order: Array, count: int) -> Array:
        """Return the first `count` questions in `order` that have not been asked."""
        return np.asarray(order[self._is_unasked[order]][:count])

    def _rank_by_uncertainty(self) -> Array:
        """Return the unasked questions, in descending order of their expected number of wrongly predicted rows."""
        return self._next_unasked(
            np.argsort(-self._error_probability * self.rows_per_question, kind="stable"), len(self.rows_per_question)
        )

    def _count_errors(self, numbers: Array) -> None:
        """Add the observed and the expected errors on some random questions to the running counts."""
        numbers = numbers[self.asker.answers[numbers] >= 0]
        self._error_counts += (
            np.sum(self.asker.answers[numbers] != self.predicted[numbers]),
            self._error_probability[numbers].sum(),
        )

    def _plan_uncertain_questions(self) -> int:
        """Return how many of the least confident questions to ask, to minimise the total number of requests.

        The total includes the random draws that the proof would then need for the remaining rows. It is also stored in
        `asker.n_planned`.
        """
        order, (observed, expected) = self._rank_by_uncertainty(), self._error_counts + _PRIOR_ERRORS
        errors = np.minimum(self._error_probability[order] * observed / expected, 1) * self.rows_per_question[order]
        # For each candidate count, forecast the errors and rows that would be left, and the draws to bound them.
        counts = np.unique(np.linspace(0, len(order), 200).astype(int))
        errors_left, rows_left = (
            np.append(np.cumsum(values[::-1])[::-1], 0)[counts] for values in (errors, self.rows_per_question[order])
        )
        n_drawn = sum(self._was_drawn)
        draws = (
            share_to_draw(errors_left * (1 + n_drawn / np.maximum(rows_left, 1)), self._n_allowed)
            * (rows_left + n_drawn)
            - n_drawn
        )
        requests = counts + np.clip(draws, 0, len(order) - counts) * (rows_left > self._n_allowed)
        self.asker.n_planned = int(np.sum(~self._is_unasked) + requests.min())
        return int(counts[np.argmin(requests)])

    def _fit(self) -> None:
        """Fit the local model, and update each question's predicted class and error probability.

        The answers are treated as true labels, because the aim is to agree with them.
        """
        answers, classes = self.asker.answers, tuple(sorted(self.classes))
        # Repeat the hyperparameter search whenever the answers have doubled. Other fits are warm starts.
        if (n_answers := int(np.sum(answers >= 0))) >= 2 * self._n_at_last_search:
            self.model, self._n_at_last_search = clone(self.model), n_answers
        row_answers = np.full(len(self.asker.questions.of_row), None, dtype=object)
        row_answers[self.first_row[answers >= 0]] = np.array(self.classes, dtype=object)[answers[answers >= 0]]
        with warnings.catch_warnings(action="ignore"):
            y = reviewed_labels(row_answers, "replies of this run", False, classes)
            answer_codes = resolve_evidence(y, len(row_answers)).exact_labels()
            y = replace(
                y,
                sources=(*(without_contradicted(source, answer_codes, classes) for source in self.sources), *y.sources),
            )
            state = self.model.fit(self.X, y).state_
        probabilities, is_checked = state.posterior, np.zeros(len(row_answers), dtype=bool)
        for source in (source for source in self.sources if isinstance(source, Exact)):
            is_checked[source.rows] = True
        if is_checked.any():
            # A checked row is treated as if it had no label, so that it can still measure the result.
            scores = safe_log(state.probabilities.T)
            held_out = softmax(scores if state.folds is None else state.folds.substitute_into(scores, is_checked)).T
            probabilities = np.where(is_checked[:, None], held_out, probabilities)
        probabilities = probabilities[self.first_row][:, [state.classes.index(label) for label in self.classes]]
        self.predicted, self._error_probability = (
            probabilities.argmax(axis=1),
            np.maximum(1 - probabilities.max(axis=1), 1e-6),
        )
