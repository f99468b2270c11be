"""Proofs of agreement that outlast their run, so that a table that has grown a little costs only its new rows."""

from dataclasses import dataclass

import numpy as np

from dimly.arrays import Array
from dimly.checking.events import Proof
from dimly.labelling.asker import NO_ANSWER, NOT_ASKED, Asker

# Beside its draws, a new proof asks about so many questions to learn from.
_LEARNING = 30


def new_proof(asker: Asker, predicted: Array, most_differing: int, n_draws: int) -> Proof:
    """Return the event for the predictions of the open questions, and for the bound that was shown for them."""
    names = {asker.number_of(label): label for label in asker.voter.classes}
    unasked = {
        asker.questions.ids[number]: (names[predicted[number]], int(asker.copies[number]))
        for number in np.flatnonzero(asker.answers == NOT_ASKED)
    }
    return Proof(asker.voter.id, unasked, int(most_differing), int(n_draws), len(asker.classes))


@dataclass(frozen=True)
class EarlierProof:
    """A proof laid over today's questions: each one's class or -1, and how many of its rows the `bound` is about."""

    predicted: Array
    n_covered: Array
    bound: int
    unproven: Array

    @classmethod
    def of(cls, asker: Asker, tolerated: int) -> "EarlierProof | None":
        """Return the voter's last proof, if asking about what it lacks meets the target and is cheaper than another."""
        if not asker.proofs or len(asker.classes) > (proof := asker.proofs[-1]).n_classes:
            return None
        lines = [proof.unasked.get(id) for id in asker.questions.ids]
        predicted = np.array([-1 if line is None else asker.number_of(line[0]) for line in lines])
        n_covered = np.array([0 if line is None else line[1] for line in lines])
        unproven = np.flatnonzero((asker.answers == NOT_ASKED) & (asker.copies > n_covered))
        n_unanswered = asker.copies[asker.answers == NO_ANSWER].sum()
        is_enough = proof.most_differing + n_unanswered * (n_unanswered <= tolerated) <= tolerated
        is_cheaper = len(unproven) <= proof.n_draws + _LEARNING
        return cls(predicted, n_covered, proof.most_differing, unproven) if is_enough and is_cheaper else None

    def most_differing(self, asker: Asker) -> int:
        """Return the bound for the rows that are still open. Those that the proof is not about may all differ."""
        is_open = asker.answers == NOT_ASKED
        covered = np.minimum(asker.copies, self.n_covered)[is_open].sum()
        return int(min(self.bound, covered) + asker.copies[is_open].sum() - covered)
