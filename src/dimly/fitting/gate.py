"""The gate, which gives a row the class `other`. That class has no centre, so it goes by how far the others lie.

It is a logistic model of a few measures. Its prior comes from held-out examples of the real classes and from the
unlabelled rows, and evidence that could have named `other` moves it. Scores are classes by rows.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import optimize
from scipy.special import expit, logsumexp

from dimly.archive import stored
from dimly.arrays import Array, Matrix
from dimly.features.encoder import Encoder
from dimly.fitting.examples import Examples, Points
from dimly.fitting.heldout import HeldOut
from dimly.kinds.descriptions import Descriptions
from dimly.label_model.model import LabelModel
from dimly.supervision.roles import Exact, PseudoLabels
from dimly.supervision.source import Source
from dimly.supervision.voted import Voted

# The log-odds that a standard deviation of strangeness is worth, before any evidence has named `other`.
_SLOPE = 1.5
# A measure counts within these deviations, and the model's own log-odds up to a limit, so that none decides alone.
_DEVIATIONS, _MOST_LOGIT = (-3.0, 10.0), 15.0
# The cut lies at no lower a quantile of the examples than the first, or new wording alone would make rows `other`.
# It lies at the second where no unlabelled rows show it.
_LOWEST_CUT, _USUAL_CUT = 0.85, 0.9
# Below this quantile of the examples hardly any row is `other`, so the unlabelled rows there can be counted as real.
_ORDINARY = 0.7
# The precisions of the priors on a weight and on a bias, which keep a few checks from swinging the gate.
_WEIGHT_PRECISION, _BIAS_PRECISION = 4.0, 0.5
# The prior weights of the measures that known `other` rows give, since picked examples cannot set them.
_KNOWN_OTHERS = 0.3, 0.1, 0.3


@stored("gate")
@dataclass(frozen=True)
class Gate:
    """`other` is the class's number. Each measure is standardised, by `centre` and `spread`, before it is weighed."""

    other: int
    examples: Examples
    centre: Array
    spread: Array
    weights: Array
    bias: float

    def __call__(self, scores: Array, points: Points) -> Array:
        standard = _standardised(_measures(self.examples, points, scores, self.other), self.centre, self.spread)
        return with_odds(scores, self.other, standard @ self.weights + self.bias)


def with_odds(scores: Array, other: int, logits: Array) -> Array:
    """The scores, with these log-odds for `other`. The real classes keep their odds among themselves."""
    scores = scores.astype(float)
    scores[other] = logsumexp(np.delete(scores, other, axis=0), axis=0) + logits
    return scores


def _measures(examples: Examples, points: Points, scores: Array, other: int) -> Array:
    """By row. Each grows with the row's strangeness; the last three need rows that are known to be `other`."""
    real = np.delete(scores, other, axis=0)
    best, total = real.argmax(axis=0), logsumexp(real, axis=0)
    best += best >= other
    distance, knows_other, others = (
        examples.distances(points, best),
        other in examples.classes,
        np.full(len(best), other),
    )
    return np.column_stack(
        [
            # How little the model has to say for any class (the energy of Liu and others, 2020).
            real.mean(axis=0) - total,
            distance,
            -examples.overlaps(points, best),
            total - real.max(axis=0),
            knows_other * (distance - examples.distances(points, others)),
            knows_other * examples.overlaps(points, others),
            knows_other * np.clip(scores[other] - total, -_MOST_LOGIT, _MOST_LOGIT),
        ]
    )


def _standardised(measures: Array, centre: Array, spread: Array) -> Array:
    return np.asarray(np.clip((measures - centre) / spread, *_DEVIATIONS))


class GateFit:
    """`scores` are out of fold wherever a row has evidence."""

    def __init__(self, encoder: Encoder, encoded: Matrix, held_out: HeldOut, scores: Array) -> None:
        self.evidence = evidence = held_out.evidence
        assert evidence.other is not None
        self.other, self.points, self.reads_items = evidence.other, Points.of(encoder, encoded[:]), encoder.reads_items
        posterior = LabelModel().posterior(evidence, held_out.channels, scores)
        self.targets, self.classes = posterior[self.other], posterior.argmax(axis=0)
        self.fold = np.full(evidence.n_rows, -1)
        for own in (held_out.rows, held_out.own_rows):
            for fold in range(held_out.n_folds):
                self.fold[own(fold)] = fold
        # The surest rows are the examples.
        taught = np.random.default_rng(0).permutation(np.flatnonzero(self.fold >= 0))
        self.taught = taught[np.argsort(-posterior.max(axis=0)[taught], kind="stable")]
        self.measures = np.zeros((evidence.n_rows, 4 + len(_KNOWN_OTHERS)))
        for fold in np.unique(self.fold):
            rows = np.flatnonzero(self.fold == fold)
            self.measures[rows] = _measures(self._examples(fold), self.points.take(rows), scores[:, rows], self.other)
        self.is_ordinary = (self.fold >= 0) & (self.classes != self.other)
        usual = self.measures[self.is_ordinary if self.is_ordinary.any() else slice(None)]
        self.centre, self.spread = usual.mean(axis=0), usual.std(axis=0)
        # A measure on which the examples agree exactly still says something of a row that differs.
        self.spread = np.maximum(self.spread, 0.1 * self.measures.std(axis=0)) + 1e-6
        self.standard = _standardised(self.measures, self.centre, self.spread)

    def _examples(self, without_fold: int = -1) -> Examples:
        rows = self.taught[self.fold[self.taught] != without_fold]
        return Examples.of(self.points, rows, self.classes[rows], len(self.evidence.classes))

    @cached_property
    def _prior(self) -> Array:
        """The weights, the bias, and the picked rows' own bias."""
        has_dense, n_real = self.points.dense.shape[1] > 0, len(self.evidence.classes) - 1
        # Far from all numbers a linear model only grows surer; and with few classes, it is unsure between them.
        energy = min((n_real - 1) / 4, 1) * self.reads_items
        weights = np.array([energy, has_dense, 0.5 if has_dense else 1, 0, 0, 0, 0])
        strangeness = self.standard @ weights
        ordinary, silent = strangeness[self.is_ordinary], strangeness[self.fold < 0]
        if len(ordinary) < 2 or np.ptp(strangeness) < 1e-6:
            return np.append(0 * weights, [-_SLOPE * 2, 0])
        lowest, cut, highest, usual = np.quantile(ordinary, [_LOWEST_CUT, _USUAL_CUT, 1, _ORDINARY])
        if self.evidence.has_only_rules and np.mean(self.evidence.exact_labels()[self.is_ordinary] >= 0) < 0.5:
            # The rows that rules cover are the plain ones, beside which all the others would look strange.
            cut = np.quantile(strangeness, _USUAL_CUT)
        elif len(silent) >= len(ordinary) / len(self.evidence.classes):
            # The unlabelled rows are short of ordinary ones by the share of `other` (Storey, 2002).
            cut = np.clip(np.quantile(silent, min(np.mean(silent <= usual) / _ORDINARY, 1)), lowest, highest)
        spread = max(ordinary.std(), 0.1 * strangeness.std())
        weights = _SLOPE / spread * weights + np.append(np.zeros(4), _KNOWN_OTHERS)
        return np.append(weights, [-_SLOPE / spread * (cut + 1e-3), 0])

    @cached_property
    def _witnesses(self) -> tuple[Array, Array]:
        """The rows whose evidence could have said `other`: those that show how common it is, and the picked ones."""
        evidence = self.evidence
        naming = [one for one in evidence.observed if _names(one, self.other)]
        drawn = [one for one in evidence.of(Exact) if one.is_random_sample or one.chance is not None]
        # Labels that never name it are examples of the real classes, unless they are checks beside such examples.
        checks = drawn if not naming and len(drawn) < len(evidence.observed) else []
        checks += [one for one in evidence.of(Exact) if one.is_final]
        showing = [one for one in naming if one in drawn or not isinstance(one, Exact | PseudoLabels)]
        is_showing = evidence.covered(checks + showing)
        return is_showing, evidence.covered(naming) & ~is_showing

    def _fitted(self, among: Array) -> tuple[Array, float]:
        is_showing, is_picked = (one & among for one in self._witnesses)
        rows, prior = np.flatnonzero(is_showing | is_picked), self._prior
        design, targets = (
            np.column_stack([self.standard[rows], np.ones(len(rows)), is_picked[rows]]),
            self.targets[rows],
        )
        precision = np.array([_WEIGHT_PRECISION] * (len(prior) - 2) + [_BIAS_PRECISION] * 2)

        def penalised(x: Array) -> tuple[float, Array]:
            logits, pull = design @ x, precision * (x - prior)
            value = np.sum(np.logaddexp(0, logits) - targets * logits) + pull @ (x - prior) / 2
            return value, design.T @ (expit(logits) - targets) + pull

        bounds = [(0, None)] * (len(prior) - 2) + [(None, None)] * 2
        *weights, bias, picked = optimize.minimize(penalised, prior, jac=True, bounds=bounds, method="L-BFGS-B").x
        # Picked rows alone show that it is at least as common as among them.
        return np.array(weights), float(bias + max(picked, 0) * (not is_showing.any()))

    @cached_property
    def gate(self) -> Gate:
        return Gate(self.other, self._examples(), self.centre, self.spread, *self._fitted(self.fold >= 0))

    @cached_property
    def unseen_logits(self) -> Array:
        """For each row the log-odds of `other`, from a gate that has not seen the row's own evidence."""
        logits = np.zeros(len(self.fold))
        for fold in np.unique(self.fold):
            weights, bias = self._fitted(self.fold != fold)
            logits[self.fold == fold] = self.standard[self.fold == fold] @ weights + bias
        return logits


def _names(source: Source, other: int) -> bool:
    if isinstance(source, Descriptions):
        return source.classes[other] in source.sentences
    if isinstance(source, Voted):
        return bool(source.tally()[:, other].any())
    masks = source.class_masks()
    return masks is None or bool(np.any(masks[:, other] & (2 * masks.sum(axis=1) <= max(masks.shape[1], 2))))
