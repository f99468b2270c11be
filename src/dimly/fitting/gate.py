"""Fit the gate: the out-of-distribution detector that gives each row its odds of the class `other`.

That class has no centre, so a row is judged by how far it lies from the real classes. The gate is a logistic regression
on a few novelty measures. Its prior comes from held-out examples of the real classes and from the unlabelled rows, and
evidence that could have named `other` updates it. Scores have shape (n_classes, n_rows).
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

# The prior's log-odds of `other` per standard deviation of novelty.
_SLOPE = 1.5
# The limits on a measure's z-score and on the model's own log-odds, so that no measure decides alone.
_Z_SCORE_LIMITS, _MAX_LOGIT = (-3.0, 10.0), 15.0
# The novelty threshold as a quantile of the examples: its minimum, below which new wording alone would make rows
# `other`, and its default, for when there are too few unlabelled rows to estimate it.
_MIN_THRESHOLD, _DEFAULT_THRESHOLD = 0.85, 0.9
# Below this quantile of the examples hardly any row is `other`, so the unlabelled rows there can be counted as real.
_ORDINARY_QUANTILE = 0.7
# The precisions of the priors on a weight and on a bias, which keep a few checks from swinging the gate.
_WEIGHT_PRECISION, _BIAS_PRECISION = 4.0, 0.5
# The prior weights of the three measures that need known `other` rows. Picked examples cannot estimate them.
_KNOWN_OTHER_WEIGHTS = 0.3, 0.1, 0.3


@stored("gate")
@dataclass(frozen=True)
class Gate:
    """A fitted logistic regression from a row's novelty measures to its log-odds of the class `other`.

    `other` is that class's index. Each measure is standardised by `centre` and `spread` before it is weighted.
    """

    other: int
    examples: Examples
    centre: Array
    spread: Array
    weights: Array
    bias: float

    def __call__(self, scores: Array, points: Points) -> Array:
        """Return the scores with the score of `other` set by the gate."""
        standard = _standardised(_novelty_measures(self.examples, points, scores, self.other), self.centre, self.spread)
        return with_other_logits(scores, self.other, standard @ self.weights + self.bias)


def with_other_logits(scores: Array, other: int, logits: Array) -> Array:
    """Return a copy of the scores in which the class `other` has the log-odds `logits`.

    The real classes keep their odds among themselves.
    """
    scores = scores.astype(float)
    scores[other] = logsumexp(np.delete(scores, other, axis=0), axis=0) + logits
    return scores


def _novelty_measures(examples: Examples, points: Points, scores: Array, other: int) -> Array:
    """Return seven novelty measures for each row, with shape (n_rows, 7). Higher means more likely to be `other`.

    The first four are the energy, the distance to the likeliest real class, the lack of word overlap with that class,
    and the uncertainty among the real classes. The last three are zero unless some examples are known to be `other`:
    how much nearer those lie, the word overlap with them, and the model's own log-odds of `other`.
    """
    real_scores = np.delete(scores, other, axis=0)
    best_class, log_total = real_scores.argmax(axis=0), logsumexp(real_scores, axis=0)
    best_class += best_class >= other
    distance, knows_other, other_classes = (
        examples.distances(points, best_class),
        other in examples.classes,
        np.full(len(best_class), other),
    )
    return np.column_stack(
        [
            # The energy score (Liu and others, 2020): high when no real class stands out.
            real_scores.mean(axis=0) - log_total,
            distance,
            -examples.word_similarities(points, best_class),
            log_total - real_scores.max(axis=0),
            knows_other * (distance - examples.distances(points, other_classes)),
            knows_other * examples.word_similarities(points, other_classes),
            knows_other * np.clip(scores[other] - log_total, -_MAX_LOGIT, _MAX_LOGIT),
        ]
    )


def _standardised(measures: Array, centre: Array, spread: Array) -> Array:
    """Return the measures as clipped z-scores."""
    return np.asarray(np.clip((measures - centre) / spread, *_Z_SCORE_LIMITS))


class GateFit:
    """The fit of a `Gate` to the training rows, with each row's novelty measured against the other folds' examples.

    `scores` must be out of fold for every row that has evidence. The attribute `fold` is -1 for the other rows.
    """

    def __init__(self, encoder: Encoder, encoded: Matrix, held_out: HeldOut, scores: Array) -> None:
        self.evidence = evidence = held_out.evidence
        assert evidence.other is not None
        self.other, self.points, self.reads_items = (
            evidence.other,
            Points.of(encoder, encoded[:]),
            encoder.has_unique_content,
        )
        posterior = LabelModel().posterior(evidence, held_out.channels, scores)
        self.targets, self.classes = posterior[self.other], posterior.argmax(axis=0)
        self.fold = np.full(evidence.n_rows, -1)
        for rows_of_fold in (held_out.rows, held_out.single_rows_of):
            for fold in range(held_out.n_folds):
                self.fold[rows_of_fold(fold)] = fold
        # The most confident rows become the examples. Shuffling breaks ties at random.
        with_evidence = np.random.default_rng(0).permutation(np.flatnonzero(self.fold >= 0))
        self.example_rows = with_evidence[np.argsort(-posterior.max(axis=0)[with_evidence], kind="stable")]
        self.measures = np.zeros((evidence.n_rows, 4 + len(_KNOWN_OTHER_WEIGHTS)))
        for fold in np.unique(self.fold):
            rows = np.flatnonzero(self.fold == fold)
            self.measures[rows] = _novelty_measures(
                self._examples(fold), self.points.take(rows), scores[:, rows], self.other
            )
        self.is_ordinary = (self.fold >= 0) & (self.classes != self.other)
        ordinary_measures = self.measures[self.is_ordinary if self.is_ordinary.any() else slice(None)]
        self.centre, self.spread = ordinary_measures.mean(axis=0), ordinary_measures.std(axis=0)
        # A floor on the spread keeps a measure usable where all the examples have the same value.
        self.spread = np.maximum(self.spread, 0.1 * self.measures.std(axis=0)) + 1e-6
        self.standard = _standardised(self.measures, self.centre, self.spread)

    def _examples(self, without_fold: int = -1) -> Examples:
        """Return the classes' examples, leaving out the rows of `without_fold`. The default leaves out none."""
        rows = self.example_rows[self.fold[self.example_rows] != without_fold]
        return Examples.of(self.points, rows, self.classes[rows], len(self.evidence.classes))

    @cached_property
    def _prior(self) -> Array:
        """The prior mean of the gate's parameters: the measures' weights, the bias, and an extra bias for picked rows.

        Fixed weights combine the measures into one novelty score, and the bias puts even odds at a threshold on it.
        """
        has_dense, n_real = self.points.dense.shape[1] > 0, len(self.evidence.classes) - 1
        # Energy is trusted only for texts and images, since a linear model grows more confident on outlying numbers.
        # It counts less with few classes, where it mostly reflects doubt between them.
        energy_weight = min((n_real - 1) / 4, 1) * self.reads_items
        weights = np.array([energy_weight, has_dense, 0.5 if has_dense else 1, 0, 0, 0, 0])
        novelty = self.standard @ weights
        ordinary, unlabelled = novelty[self.is_ordinary], novelty[self.fold < 0]
        if len(ordinary) < 2 or np.ptp(novelty) < 1e-6:
            return np.append(0 * weights, [-_SLOPE * 2, 0])
        lowest, threshold, highest, ordinary_limit = np.quantile(
            ordinary, [_MIN_THRESHOLD, _DEFAULT_THRESHOLD, 1, _ORDINARY_QUANTILE]
        )
        if self.evidence.has_only_pseudo_labels and np.mean(self.evidence.exact_labels()[self.is_ordinary] >= 0) < 0.5:
            # Rules cover the most typical rows, beside which all the rest would look novel. So use all rows.
            threshold = np.quantile(novelty, _DEFAULT_THRESHOLD)
        elif len(unlabelled) >= len(ordinary) / len(self.evidence.classes):
            # The shortage of ordinary-looking unlabelled rows estimates the share of `other` (Storey, 2002).
            threshold = np.clip(
                np.quantile(unlabelled, min(np.mean(unlabelled <= ordinary_limit) / _ORDINARY_QUANTILE, 1)),
                lowest,
                highest,
            )
        spread = max(ordinary.std(), 0.1 * novelty.std())
        weights = _SLOPE / spread * weights + np.append(np.zeros(4), _KNOWN_OTHER_WEIGHTS)
        return np.append(weights, [-_SLOPE / spread * (threshold + 1e-3), 0])

    @cached_property
    def _informative_rows(self) -> tuple[Array, Array]:
        """Two masks of the rows whose evidence could have named `other`.

        The first has the representative rows, which show how common `other` is. The second has the picked rows, which
        do not.
        """
        evidence = self.evidence
        naming_other = [source for source in evidence.observed if _names_other(source, self.other)]
        drawn = [source for source in evidence.of(Exact) if source.is_random_sample or source.chance is not None]
        # Labels that never name `other` are only examples of the real classes, unless they are random checks
        # that come in addition to such examples.
        checks = drawn if not naming_other and len(drawn) < len(evidence.observed) else []
        checks += [source for source in evidence.of(Exact) if source.is_final]
        representative = [
            source for source in naming_other if source in drawn or not isinstance(source, Exact | PseudoLabels)
        ]
        is_representative = evidence.covered(checks + representative)
        return is_representative, evidence.covered(naming_other) & ~is_representative

    def _fit_weights(self, is_usable: Array) -> tuple[Array, float]:
        """Fit the logistic regression to the usable rows that could have named `other`, and return weights and bias."""
        is_representative, is_picked = (mask & is_usable for mask in self._informative_rows)
        rows, prior = np.flatnonzero(is_representative | is_picked), self._prior
        design, targets = (
            np.column_stack([self.standard[rows], np.ones(len(rows)), is_picked[rows]]),
            self.targets[rows],
        )
        precision = np.array([_WEIGHT_PRECISION] * (len(prior) - 2) + [_BIAS_PRECISION] * 2)

        def loss_and_gradient(x: Array) -> tuple[float, Array]:
            """Return the log loss plus the Gaussian prior's penalty, and the gradient."""
            logits, prior_gradient = design @ x, precision * (x - prior)
            value = np.sum(np.logaddexp(0, logits) - targets * logits) + prior_gradient @ (x - prior) / 2
            return value, design.T @ (expit(logits) - targets) + prior_gradient

        bounds = [(0, None)] * (len(prior) - 2) + [(None, None)] * 2
        *weights, bias, picked_bias = optimize.minimize(
            loss_and_gradient, prior, jac=True, bounds=bounds, method="L-BFGS-B"
        ).x
        # With only picked rows, `other` is taken to be at least as common overall as among them.
        return np.array(weights), float(bias + max(picked_bias, 0) * (not is_representative.any()))

    @cached_property
    def gate(self) -> Gate:
        """The gate fitted to all rows with evidence."""
        return Gate(self.other, self._examples(), self.centre, self.spread, *self._fit_weights(self.fold >= 0))

    @cached_property
    def out_of_fold_logits(self) -> Array:
        """Each row's out-of-fold log-odds of `other`, from a gate that has not seen that row's evidence."""
        logits = np.zeros(len(self.fold))
        for fold in np.unique(self.fold):
            weights, bias = self._fit_weights(self.fold != fold)
            logits[self.fold == fold] = self.standard[self.fold == fold] @ weights + bias
        return logits


def _names_other(source: Source, other: int) -> bool:
    """Return whether the source names the class with index `other`.

    A set of allowed classes counts only if it holds at most half of the classes. A source without class masks is
    presumed to name it.
    """
    if isinstance(source, Descriptions):
        return source.classes[other] in source.sentences
    if isinstance(source, Voted):
        return bool(source.tally()[:, other].any())
    masks = source.class_masks()
    return masks is None or bool(np.any(masks[:, other] & (2 * masks.sum(axis=1) <= max(masks.shape[1], 2))))
