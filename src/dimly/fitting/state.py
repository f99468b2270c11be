"""`FitState`: all that a fit found. The estimators, diagnosis, saving and Dask share it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from dimly.archive import UNSAVED, stored
from dimly.arrays import Array, Label, Matrix, digest, softmax
from dimly.errors import DimlyError
from dimly.features.columns import holds_lists
from dimly.features.encoder import Encoder, as_table
from dimly.features.vectors import stacked_cells
from dimly.findings import Finding
from dimly.fitting.heldout import FoldScores
from dimly.fitting.judge import Judgement
from dimly.fitting.recipes import Recipe
from dimly.models.base import Predictor
from dimly.supervision.order import Scale
from dimly.supervision.source import Learnt


@stored("fit_state")
@dataclass(frozen=True, eq=False, kw_only=True)
class FitState:
    """`probabilities` and `posterior` are the training rows', by row and class. `objective` is the leading model's."""

    encoder: Encoder
    predictor: Predictor
    recipes: list[Recipe]
    principle: str
    alpha: float
    classes: tuple[Label, ...]
    probabilities: Array
    posterior: Array
    converged: bool
    n_iter: int
    objective: float
    sources: dict[str, Learnt] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    judgement: Judgement = field(default_factory=Judgement)
    # The exact labels' own model, where weak sources stand beside them.
    baseline: list[Recipe] = field(default_factory=list)
    # The classes from lowest to highest, where they are ordered.
    order: tuple[Label, ...] = ()
    # The columns that identify a row, for `dimly predict`.
    id_columns: tuple[str, ...] = ()
    # The decimal mark and the order of dates in the file that it was fitted on.
    conventions: dict[str, str] = field(default_factory=dict)
    # What lets a diagnosis reuse the fit's folds: their seed, their scores, and a digest of the rows.
    seed: int | None = field(default=None, metadata=UNSAVED)
    folds: FoldScores | None = field(default=None, metadata=UNSAVED)
    digest: str = field(default="", metadata=UNSAVED)
    takes_rows_as_given: bool = field(default=False, metadata=UNSAVED)
    # With `warm_start`, the encoded rows too: reading text again would be most of a refit.
    encoded: Matrix = field(default=None, metadata=UNSAVED)

    @property
    def notes(self) -> list[str]:
        return [finding.text for finding in self.findings if finding.warns]

    @property
    def dependence(self) -> float:
        return max((learnt.numbers.get("dependence", 0.0) for learnt in self.sources.values()), default=0.0)

    def scores(self, X: Any, owner: str = "the model") -> Array:
        """Classes by rows, from the features alone."""
        if X is None:
            raise DimlyError("X is None, so there are no rows to predict. The training rows are in posterior_.")
        if not self.takes_rows_as_given:
            table = self.encoder.in_training_order(as_table(X), owner)
            X = self.encoder.transform(table, np.float32 if table.shape[0] * self.encoder.width > 2e7 else float)
        return self._scores_of(X).astype(float, copy=False)

    def _scores_of(self, encoded: Matrix) -> Array:
        return self.predictor.scores(encoded)

    def probabilities_of(self, X: Any, owner: str = "the model") -> Array:
        return np.ascontiguousarray(softmax(self.scores(X, owner)).T)

    def labels_of(self, probabilities: Array) -> Array:
        """Each row's likeliest class; or, of ordered classes, its median, which errs by the fewest steps."""
        chosen = Scale(self.classes, self.order).median(probabilities) if self.order else probabilities.argmax(axis=1)
        return np.asarray(np.array(self.classes)[chosen])

    def confidence_in(self, probabilities: Array) -> Array:
        """The probability of each row's label."""
        return np.asarray(probabilities[self.labels_of(probabilities)[:, None] == np.array(self.classes)])

    def is_of(self, table: Any) -> bool:
        """Whether these are the very rows that it was fitted on."""
        return bool(self.digest) and self.digest == digest_of(self.encoder.in_training_order(table))

    def check_shares_have_meaning(self) -> None:
        if self.dependence > 0:
            raise DimlyError(
                f"With dependence={self.dependence:g} the rows' outputs only rank them, so they give no prevalence. "
                "Use predict_presence, or fit with dependence=0."
            )


def digest_of(table: Any) -> str:
    if not isinstance(table, pd.DataFrame):
        return digest([table])
    return digest(
        stacked_cells(column)
        if holds_lists(column)
        else pd.util.hash_pandas_object(column, index=False, categorize=False).to_numpy()
        for _, column in table.items()
    )
