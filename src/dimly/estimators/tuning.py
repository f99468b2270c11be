"""Fine-tune a transformer after a fit with `tune=True`, and test on held-out checks whether to use it."""

import os
import warnings
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array, safe_log, softmax
from dimly.errors import DimlyError, needs_extra, python_or_cli
from dimly.estimation import Estimate, Sample, mean
from dimly.features.encoder import Encoder
from dimly.features.text import Text
from dimly.features.text_models import DEFAULT_TEXT_MODEL
from dimly.findings import Finding
from dimly.fitting import procedure
from dimly.fitting.duplicate_rows import merge_groupings, near_duplicate_groups
from dimly.fitting.heldout import paired_difference
from dimly.fitting.problem import Problem
from dimly.fitting.state import FitState
from dimly.fitting.tuned import Tuned, average_probabilities, texts_of
from dimly.kinds.labels import sample_of_checks
from dimly.label_model.calibration import MIN_CALIBRATION_LABELS, best_scale
from dimly.models.fine_tuning import DEFAULT_ENCODER, fine_tune, load_pretrained
from dimly.models.transformer import Transformer
from dimly.parallel import single_threaded_blas
from dimly.progress import logger
from dimly.supervision.evidence import Evidence

# Held-out checks are lost to training. So up to a third of the rows with evidence are held out, but no more than this
# many or a tenth of them, whichever is more.
_ENOUGH_CHECKS = 300


def check_tuning_installed() -> None:
    """Raise DimlyError if the packages that fine-tuning needs are not installed."""
    if not all(map(find_spec, ("torch", "transformers", "psutil"))):
        raise DimlyError(needs_extra("Fine-tuning", "tune"))


class Tuning:
    """The fine-tuning of a transformer on a fit's posterior.

    The constructor checks the text columns and loads the pretrained encoder, so that any error comes before the fit.
    """

    def __init__(self, embed: Any, encoder: Encoder, table: Any, evidence: Evidence, seed: int) -> None:
        if not 1 <= (n_columns := encoder.kinds.count("text")) <= 2:
            fix = python_or_cli("Leave the others out of X.", "Leave the others out with --ignore.") * (n_columns > 2)
            raise DimlyError(f"Fine-tuning needs one or two text columns, and there are {n_columns}. {fix}".strip())
        is_default = isinstance(embed, bool | None) or embed == DEFAULT_TEXT_MODEL
        self._name = DEFAULT_ENCODER if is_default else os.fspath(embed)
        self._evidence, self._texts, self._seed = evidence, texts_of(encoder, table), seed
        self._network = load_pretrained(self._name, list(map(str, evidence.classes)), self._texts, seed)

    def run(self, state: FitState, problem: Problem, y: Any) -> FitState:
        """Fine-tune the transformer, and return the frozen model's `state` with the result added.

        1. Hold out some checks, and refit the frozen model without them as the teacher.
        2. Fine-tune on the teacher's posterior, averaged over rows with the same text.
        3. Evaluate and calibrate the average of both models on the held-out checks.

        With too few checks, `state` is the teacher, and the average is used without evaluation.
        """
        sample = sample_of_checks(y, problem.evidence)
        held_out, training_rows = self._split(sample, problem)
        teacher, targets = state, state.posterior
        if len(held_out):
            teacher, targets = self._fit_teacher(problem, held_out, training_rows)
        targets_by_text = (
            pd.DataFrame(targets).groupby(pd.Series([self._texts[row] for row in training_rows]), sort=False).mean()
        )
        fine_tune(self._network, targets_by_text.index.tolist(), targets_by_text.to_numpy(), self._seed)
        base = Path(self._name).resolve().name if Path(self._name).is_dir() else self._name
        tuned = Tuned(Transformer.of(self._network), base, True, 1.0, state.probabilities, held_out, state.digest, [])
        finding = Finding("tuning", "Predictions average the tuned and the frozen model. The gain is not measured.")
        if len(held_out):
            tuned, finding = self._evaluate(tuned, teacher, problem, sample.subsample(held_out))
        probabilities = tuned.averaged_with(state.probabilities, self._texts)
        return replace(state, tuned=tuned, probabilities=probabilities, findings=[*state.findings, finding])

    def _split(self, sample: Sample, problem: Problem) -> tuple[Array, Array]:
        """Return the checked rows to hold out, and the rows to fine-tune on: all but those and their near duplicates.

        Nothing is held out if there are too few random checks, or if no row with evidence would remain.
        """
        is_covered, all_rows = problem.evidence.covered(), np.arange(problem.evidence.n_rows)
        max_held_out = max(is_covered.sum() // 10, min(is_covered.sum() // 3, _ENOUGH_CHECKS))
        drawn = np.random.default_rng(self._seed).permutation(sample.rows[sample.is_random_check])[:max_held_out]
        if len(drawn) < MIN_CALIBRATION_LABELS:
            return all_rows[:0], all_rows
        held_out = np.sort(sample.checked if len(sample.checked) <= max_held_out else drawn)
        words = problem.learners.X[:, np.flatnonzero(problem.encoder.column_mask(Text))]
        same_text = pd.factorize(pd.Series(self._texts))[0]
        duplicate_group = np.asarray(
            merge_groupings(same_text, near_duplicate_groups(words, held_out) if words.shape[1] else None)
        )
        training_rows = np.flatnonzero(~np.isin(duplicate_group, duplicate_group[held_out]))
        return (held_out, training_rows) if is_covered[training_rows].any() else (all_rows[:0], all_rows)

    def _fit_teacher(self, problem: Problem, held_out: Array, training_rows: Array) -> tuple[FitState, Array]:
        """Refit the frozen model on the training rows, and return that fit with its posterior for those rows."""
        logger.info("Fitting without the checks that will measure the tuning")
        evidence, table, encoded = self._evidence, problem.table, problem.learners.X
        # A group's total needs all its rows, and a graph all its nodes, so there only the exact labels are removed.
        keeps_all_rows = problem.settings.adjacency is not None or any(
            source.groups is not None for source in evidence.observed
        )
        if keeps_all_rows:
            evidence = evidence.without_labels_of(np.setdiff1d(np.arange(evidence.n_rows), training_rows))
        else:
            evidence, table, encoded = evidence.take(training_rows), table.iloc[training_rows], encoded[training_rows]
        with single_threaded_blas(), warnings.catch_warnings(action="ignore"):
            teacher = procedure.fit(Problem(problem.encoder, table, evidence, problem.settings, encoded=encoded))
        return teacher, teacher.posterior[training_rows] if keeps_all_rows else teacher.posterior

    def _evaluate(self, tuned: Tuned, teacher: FitState, problem: Problem, sample: Sample) -> tuple[Tuned, Finding]:
        """Evaluate the fine-tuning on the held-out checks, and return the updated `Tuned` with a finding on the gain.

        The average of the two models is calibrated, and is delivered unless it is less accurate than the frozen model
        by more than one standard error.
        """
        rows, weights = sample.checked, sample.weights.rows[sample.answered]
        truth, frozen = problem.evidence.exact_labels()[rows], teacher.probabilities_of(problem.table.iloc[rows])
        tuned_only = softmax(tuned.transformer.logits([self._texts[row] for row in rows]).T).T
        right_frozen, right_average = (
            teacher.target.row_accuracy(probabilities, truth)
            for probabilities in (frozen, average_probabilities(frozen, tuned_only))
        )
        # The exported model knows no order of classes, so it is scored by its likeliest class.
        tuned_accuracy: Estimate = mean(tuned_only.argmax(axis=1) == truth, sample, new_rows=True)

        def log_loss(scale: float) -> float:
            """Return the weighted log loss on the checks of the two models' average at this scale."""
            return float(
                -weights
                @ safe_log(average_probabilities(frozen, tuned_only, scale)[np.arange(len(rows)), truth])
                / weights.mean()
            )

        accuracy_lost, error = paired_difference(weights * right_frozen, weights * right_average)
        # `mean` takes values in [0, 1], so the difference is mapped there, and its interval back to percentage points.
        gain = 200 * np.array(mean((right_average - right_frozen + 1) / 2, sample, new_rows=True)[:3]) - 100
        change = "{:+} points ({:+} to {:+})".format(*np.round(gain).astype(int))
        text = f"On {len(rows):,} checks that it has not seen, tuning changed the predictions' accuracy by {change}"
        is_worse = accuracy_lost > error
        text += (
            ", so the frozen model is delivered."
            if is_worse
            else ". Predictions average the tuned and the frozen model."
        )
        evaluated = replace(
            tuned, is_delivered=not is_worse, scale=best_scale(log_loss).scale, accuracy=list(tuned_accuracy)
        )
        return evaluated, Finding("tuning", text, warns=is_worse)
