"""The step after a fit with `tune=True`: hold out checks, tune on the other rows, and choose what to deliver."""

import os
import warnings
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array, safe_log, softmax
from dimly.errors import DimlyError, needs_extra, worded
from dimly.estimation import Estimate, Sample, mean
from dimly.features.encoder import Encoder
from dimly.features.text import Text
from dimly.features.text_models import DEFAULT_TEXT_MODEL
from dimly.findings import Finding
from dimly.fitting import procedure
from dimly.fitting.heldout import excess
from dimly.fitting.problem import Problem
from dimly.fitting.repeats import joined, near_copies
from dimly.fitting.state import FitState
from dimly.fitting.tuned import Tuned, average, texts_of
from dimly.kinds.labels import sample_of_checks
from dimly.label_model.calibration import LEAST_LABELS, best_scale
from dimly.models.fine_tuning import DEFAULT_ENCODER, fine_tune, pretrained
from dimly.models.transformer import Transformer
from dimly.parallel import single_threaded_blas
from dimly.progress import logger
from dimly.supervision.evidence import Evidence

# A held-out check teaches the tuning nothing. So at most a third of the rows with evidence are held out, and beyond
# this many, a tenth.
_ENOUGH_CHECKS = 300


def check_extra() -> None:
    """Refuse to start work that could not end in a tuning."""
    if not all(map(find_spec, ("torch", "transformers", "psutil"))):
        raise DimlyError(needs_extra("Fine-tuning", "tune"))


class Tuning:
    """Making it loads the encoder, so that whatever would stop the tuning comes before the fit."""

    def __init__(self, embed: Any, encoder: Encoder, table: Any, evidence: Evidence, seed: int) -> None:
        if not 1 <= (n_columns := encoder.kinds.count("text")) <= 2:
            fix = worded("Leave the others out of X.", "Leave the others out with --ignore.") * (n_columns > 2)
            raise DimlyError(f"Tuning reads one column of text or a pair, and there are {n_columns}. {fix}".strip())
        is_default = isinstance(embed, bool | None) or embed == DEFAULT_TEXT_MODEL
        self._name = DEFAULT_ENCODER if is_default else os.fspath(embed)
        self._evidence, self._texts, self._seed = evidence, texts_of(encoder, table), seed
        self._network = pretrained(self._name, list(map(str, evidence.classes)), self._texts, seed)

    def after(self, state: FitState, problem: Problem, y: Any) -> FitState:
        """Return the frozen model's state with the tuned model in it."""
        sample = sample_of_checks(y, problem.evidence)
        held_out, taught = self._split(sample, problem)
        teacher, targets = state, state.posterior
        if len(held_out):
            teacher, targets = self._teacher(problem, held_out, taught)
        distinct = pd.DataFrame(targets).groupby(pd.Series([self._texts[row] for row in taught]), sort=False).mean()
        fine_tune(self._network, distinct.index.tolist(), distinct.to_numpy(), self._seed)
        base = Path(self._name).resolve().name if Path(self._name).is_dir() else self._name
        tuned = Tuned(Transformer.of(self._network), base, True, 1.0, state.probabilities, held_out, state.digest, [])
        finding = Finding("tuning", "Predictions average the tuned and the frozen model. No check measures the gain.")
        if len(held_out):
            tuned, finding = self._judged(tuned, teacher, problem, sample.within(held_out))
        probabilities = tuned.joined(state.probabilities, self._texts)
        return replace(state, tuned=tuned, probabilities=probabilities, findings=[*state.findings, finding])

    def _split(self, sample: Sample, problem: Problem) -> tuple[Array, Array]:
        """Return the checked rows to hold out, and the rows to tune on: all but those and their near copies."""
        is_covered, every = problem.evidence.covered(), np.arange(problem.evidence.n_rows)
        most = max(is_covered.sum() // 10, min(is_covered.sum() // 3, _ENOUGH_CHECKS))
        drawn = np.random.default_rng(self._seed).permutation(sample.rows[sample.measures])[:most]
        if len(drawn) < LEAST_LABELS:
            return every[:0], every
        held_out = np.sort(sample.checked if len(sample.checked) <= most else drawn)
        words = problem.learners.X[:, np.flatnonzero(problem.encoder.columns_of(Text))]
        same_text = pd.factorize(pd.Series(self._texts))[0]
        family = np.asarray(joined(same_text, near_copies(words, held_out) if words.shape[1] else None))
        taught = np.flatnonzero(~np.isin(family, family[held_out]))
        return (held_out, taught) if is_covered[taught].any() else (every[:0], every)

    def _teacher(self, problem: Problem, held_out: Array, taught: Array) -> tuple[FitState, Array]:
        """Fit again without the held-out rows, and return that fit with its posterior of the `taught` ones."""
        logger.info("Fitting without the checks that will measure the tuning")
        evidence, table, encoded = self._evidence, problem.table, problem.learners.X
        # A group's total needs all of its rows, and a graph its nodes. There only the labels can be left out.
        is_whole = problem.settings.adjacency is not None or any(one.groups is not None for one in evidence.observed)
        if is_whole:
            evidence = evidence.without_labels_of(np.setdiff1d(np.arange(evidence.n_rows), taught))
        else:
            evidence, table, encoded = evidence.take(taught), table.iloc[taught], encoded[taught]
        with single_threaded_blas(), warnings.catch_warnings(action="ignore"):
            teacher = procedure.fit(Problem(problem.encoder, table, evidence, problem.settings, encoded=encoded))
        return teacher, teacher.posterior[taught] if is_whole else teacher.posterior

    def _judged(self, tuned: Tuned, teacher: FitState, problem: Problem, sample: Sample) -> tuple[Tuned, Finding]:
        """Measure the models on the held-out checks, calibrate their average, and deliver it unless it is worse."""
        rows, weights = sample.checked, sample.weights.rows[sample.answered]
        truth, frozen = problem.evidence.exact_labels()[rows], teacher.probabilities_of(problem.table.iloc[rows])
        alone = softmax(tuned.transformer.logits([self._texts[row] for row in rows]).T).T
        right_frozen, right_average = (teacher.target.credit(one, truth) for one in (frozen, average(frozen, alone)))
        # The export has no order of classes, and gives the likeliest.
        own: Estimate = mean(alone.argmax(axis=1) == truth, sample, new_rows=True)

        def log_loss(scale: float) -> float:
            return float(
                -weights @ safe_log(average(frozen, alone, scale)[np.arange(len(rows)), truth]) / weights.mean()
            )

        lost, error = excess(weights * right_frozen, weights * right_average)
        gain = 200 * np.array(mean((right_average - right_frozen + 1) / 2, sample, new_rows=True)[:3]) - 100
        change = "{:+} points ({:+} to {:+})".format(*np.round(gain).astype(int))
        text = f"On {len(rows):,} checks that it has not seen, tuning changed the predictions' accuracy by {change}"
        is_worse = lost > error
        text += ", so the frozen model is delivered." if is_worse else ". They average the tuned and the frozen model."
        judged = replace(tuned, is_delivered=not is_worse, scale=best_scale(log_loss).scale, accuracy=list(own))
        return judged, Finding("tuning", text, warns=is_worse)
