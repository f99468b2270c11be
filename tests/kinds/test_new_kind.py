"""A kind of evidence that dimly does not have, defined here and nowhere else."""

from dataclasses import dataclass

import numpy as np
import pytest

import dimly
from dimly.supervision.roles import LearntChannel

from helpers import blobs


@dataclass(frozen=True, eq=False, kw_only=True)
class Thermometer(LearntChannel):
    """A reading near the number of the row's class, with a variance that is learnt."""

    kind: str = "thermometer"
    readings: np.ndarray

    per_statement = ("readings",)
    can_contradict = False

    @property
    def squares(self):
        return (self.readings[:, None] - np.arange(len(self.classes))) ** 2

    def class_masks(self):
        return self.squares <= self.squares.min(axis=1, keepdims=True) + 1

    def log_likelihoods(self, variance):
        return -(self.squares / variance + np.log(2 * np.pi * variance)) / 2

    def sufficient_statistics(self, variance, posterior):
        return np.array([(posterior * self.squares).sum(), len(self)])

    def estimate_channel(self, variance, statistics):
        return statistics[:1] / statistics[1]

    def findings(self, observed, has_balance):
        return [self.assumption_finding("the thermometer is not biased.")]


X, TRUTH = blobs(600, spread=1)
READINGS = TRUTH + np.random.default_rng(0).normal(0, 0.7, 600)
Y = dimly.Supervision((Thermometer(classes=(0, 1, 2), rows=np.arange(600), readings=READINGS),), 600)


def test_it_is_fitted_saved_and_diagnosed(tmp_path):
    dimly.WeakClassifier("linear").fit(X, Y).save(tmp_path / "model")
    model = dimly.load(tmp_path / "model")
    assert model.score(X, TRUTH) > 0.93 > 0.75 > np.mean(READINGS.round().clip(0, 2) == TRUTH)
    assert model.state_.sources["thermometer"].tables[0] == pytest.approx(0.7**2, abs=0.08)
    diagnosis = dimly.diagnose(model, X, Y)
    assert "has learnt" in diagnosis.verdict and "the thermometer is not biased" in diagnosis.verdict
    assert np.abs(READINGS - TRUTH)[diagnosis.suspects["row"][:10]].min() > 0.8
    assert diagnosis.shares()["adjusted"].tolist() == pytest.approx([1 / 3] * 3, abs=0.05)
    dimly.write_report(diagnosis, tmp_path / "report.html")


def test_it_mixes_with_others_under_the_papers_principle():
    y = Y + dimly.labels(np.where(np.arange(600) < 9, TRUTH, None))
    assert dimly.WeakClassifier("linear", "min_entropy", alpha=1).fit(X, y).score(X, TRUTH) > 0.85
