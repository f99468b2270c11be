"""Hold and describe the result of labelling with a language model."""

from collections import Counter
from dataclasses import dataclass, replace
from math import floor
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array
from dimly.errors import cli_message
from dimly.labelling.asker import NO_ANSWER, NOT_ASKED
from dimly.labelling.budget import Budget, Stopped
from dimly.labelling.loop import LabellingLoop


@dataclass(frozen=True, eq=False, repr=False)
class Labelling:
    """The labels, the agreement and the cost of a call to `label`, which has an example.

    Attributes
    ----------
    labels : Each row's class: its exact label, or else the language model's answer, or else the local model's.
    answers : The language model's answer for each row, or None.
    asked : A mask of the rows that were asked about, or are identical to one that was.
    agreement : At 95% confidence, the labels equal the language model's answers on at least this share of all rows.
    is_met : Whether `agreement` reaches the `target`.
    n_overruled : The number of labels that exact labels replaced after the agreement was measured.
    failures : The number of rows that got no answer, by reason.
    cut_rows : The positions of the rows whose prompts the server truncated.
    n_requests, tokens, cost : What this run spent. `tokens` has the input and the output tokens.
    stopped : Why the run ended early, or None.
    model : The local `WeakClassifier`, for new rows.
    """

    labels: Array
    answers: Array
    asked: Array
    agreement: float
    target: float
    failures: dict[str, int]
    budget: Budget
    stopped: Stopped | None
    cut_rows: Array
    model: Any = None
    n_overruled: int = 0

    @classmethod
    def of(cls, loop: LabellingLoop, target: float) -> "Labelling":
        """Collect the results of a finished loop. Raise DimlyError if no row got an answer."""
        asker, names, failures = loop.asker, np.array([*loop.classes, None], dtype=object), Counter[str]()
        asker.check_has_answers()
        for number, reason in asker.failures.items():
            failures[reason] += int(asker.rows_per_question[number])
        answers = asker.answers[asker.questions.of_row]
        by_row = names[loop.labels], names[np.maximum(answers, NO_ANSWER)], answers != NOT_ASKED
        return cls(
            *by_row, loop.agreement, target, dict(failures), asker.budget, asker.stopped, asker.find_truncated_rows()
        )

    def overruled_by(self, exact: Array) -> "Labelling":
        """Return a copy in which exact labels replace the others. `exact` has each row's exact label, or None."""
        differs = pd.notna(exact) & (exact != self.labels)
        return replace(self, labels=np.where(differs, exact, self.labels), n_overruled=int(differs.sum()))

    @property
    def is_met(self) -> bool:
        """Whether the agreement reaches the target."""
        return self.agreement >= self.target - 1e-9

    @property
    def n_requests(self) -> int:
        """The number of requests that this run made."""
        return self.budget.n_requests

    @property
    def tokens(self) -> tuple[int, ...]:
        """The numbers of input and output tokens that this run used."""
        return tuple(self.budget.tokens)

    @property
    def cost(self) -> float | None:
        """The cost of this run, or None if no price was given."""
        return None if self.budget.price is None else self.budget.cost

    @property
    def agreement_sentence(self) -> str:
        """A sentence that states the agreement, and any shortfall from the target."""
        shortfall = "" if self.is_met else f", short of the {100 * self.target:g}% that was asked for"
        return (
            f"The labels agree with the language model on at least {floor(1000 * self.agreement + 1e-6) / 10:g}% of "
            f"all rows, at 95% confidence{shortfall}. That does not say how often it is right."
        )

    def sentences(self) -> list[str]:
        """Return sentences on the rows asked about, the agreement, and any overruled labels or failures."""
        n_rows, n_asked = len(self.asked), int(self.asked.sum())
        has_saved = self.is_met and n_asked < n_rows
        saved = f", which saved asking about {n_rows - n_asked:,} ({1 - n_asked / n_rows:.0%})" if has_saved else ""
        failures = "; ".join(f"{count:,} for {reason}" for reason, count in self.failures.items())
        return [
            f"The language model was asked about {n_asked:,} of {n_rows:,} rows{saved}. That run made {self.budget}.",
            self.agreement_sentence,
            *(
                [f"After the agreement was measured, your exact labels overruled {self.n_overruled:,} of the labels."]
                if self.n_overruled
                else []
            ),
            *([f"Rows with no answer count against the agreement: {failures}."] if failures else []),
        ]

    def summary(self) -> dict[str, Any]:
        """Return the run's figures as a dictionary for `summary.json`."""
        names = "agreement", "target", "is_met", "n_overruled", "failures", "n_requests", "tokens", "cost"
        counts = {"asked": int(self.asked.sum()), "never_asked": int(np.sum(~self.asked)), "cut": len(self.cut_rows)}
        stopped = self.stopped and cli_message(self.stopped)
        return {name: getattr(self, name) for name in names} | counts | {"stopped": stopped}

    def __repr__(self) -> str:
        return "\n".join([*self.sentences(), *([str(self.stopped)] if self.stopped is not None else [])])
