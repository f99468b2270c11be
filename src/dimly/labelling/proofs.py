"""Record and reuse proofs of agreement, so that a table that has grown a little costs only its new rows."""

from dataclasses import dataclass

import numpy as np

from dimly.arrays import Array
from dimly.checking.events import Proof
from dimly.labelling.asker import NO_ANSWER, NOT_ASKED, Asker

# About how many questions a new proof would need for learning, on top of its random draws.
_LEARNING_QUESTIONS = 30


def new_proof(asker: Asker, predicted: Array, most_differing: int, n_draws: int) -> Proof:
    """Return a `Proof` event with the predictions for the unasked questions, and the bound on how many rows differ."""
    names = {asker.class_index(label): label for label in asker.voter.classes}
    unasked = {
        asker.questions.ids[number]: (names[predicted[number]], int(asker.rows_per_question[number]))
        for number in np.flatnonzero(asker.answers == NOT_ASKED)
    }
    return Proof(asker.voter.id, unasked, int(most_differing), int(n_draws), len(asker.classes))


@dataclass(frozen=True)
class EarlierProof:
    """A recorded proof of agreement, matched to the current questions.

    Attributes
    ----------
    predicted : The class index that the proof predicted for each question, or -1.
    n_covered : For each question, how many of its rows the proof covers.
    bound : The most covered rows whose answer would differ from the prediction, at 95% confidence.
    unproven : The indices of the unasked questions that have rows which the proof does not cover.
    """

    predicted: Array
    n_covered: Array
    bound: int
    unproven: Array

    @classmethod
    def of(cls, asker: Asker, tolerated: int) -> "EarlierProof | None":
        """Return the voter's last proof if it is worth reusing, or else None.

        It is reused if asking about the uncovered rows would leave at most `tolerated` rows differing, and would cost
        no more than a new proof.
        """
        if not asker.proofs or len(asker.classes) > (proof := asker.proofs[-1]).n_classes:
            return None
        entries = [proof.unasked.get(id) for id in asker.questions.ids]
        predicted = np.array([-1 if entry is None else asker.class_index(entry[0]) for entry in entries])
        n_covered = np.array([0 if entry is None else entry[1] for entry in entries])
        unproven = np.flatnonzero((asker.answers == NOT_ASKED) & (asker.rows_per_question > n_covered))
        n_unanswered = asker.rows_per_question[asker.answers == NO_ANSWER].sum()
        is_enough = proof.most_differing + n_unanswered * (n_unanswered <= tolerated) <= tolerated
        is_cheaper = len(unproven) <= proof.n_draws + _LEARNING_QUESTIONS
        return cls(predicted, n_covered, proof.most_differing, unproven) if is_enough and is_cheaper else None

    def most_differing(self, asker: Asker) -> int:
        """Return an upper bound on the unasked rows that would differ. Every uncovered row counts as differing."""
        is_open = asker.answers == NOT_ASKED
        covered = np.minimum(asker.rows_per_question, self.n_covered)[is_open].sum()
        return int(min(self.bound, covered) + asker.rows_per_question[is_open].sum() - covered)
