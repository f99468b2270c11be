"""Define the source of labelling rules (labelling functions).

A rule fires only where its author thought to look, so its abstentions and its number of votes say little about the
classes. An answer has the weight `-log(share of the rows on which that rule gives it)`, since narrow rules tend to be
the precise ones.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse, stats
from scipy.special import expit

from dimly.arrays import Array, Label, safe_log
from dimly.errors import format_list, short_repr
from dimly.findings import UNDETERMINED, Finding
from dimly.kinds.ballots import encode_ballots, read_wide_votes
from dimly.kinds.voter_tables import symmetric_tables
from dimly.kinds.votes import Votes
from dimly.supervision.classes import Classes, Vocabulary, format_class_sets
from dimly.supervision.core import Supervision
from dimly.supervision.options import build_supervision, source_description
from dimly.supervision.roles import BallotScores, PseudoLabels, Tunable
from dimly.supervision.source import FittedSource, Source, SourceParameters
from dimly.supervision.voted import FITTED_PARAMETER, Voted

# The name of the fallback rule, which votes on the rows where no other rule fired.
FALLBACK_RULE = "(no rule fired)"
# Votes are read as rules if more than this share is rule-like. It exceeds a half, because with two classes a single
# rule-like voter can reach a half.
_MIN_RULE_LIKE_SHARE = 0.6
# The priors on the effect of a real and of a random rule: how far its rows' scores stand out, in standard deviations.
_REAL_EFFECT, _RANDOM_EFFECT = stats.norm(1, 0.6), stats.norm(0, 0.08)
# The prior odds that a rule is real, so that a narrow one is not refuted for its few rows.
_REAL_ODDS = 6.0
# The weight of a rule that seems to be random. It is above 0, so that the rule still breaks ties.
_RANDOM_RULE_WEIGHT = 0.01


@dataclass(frozen=True, eq=False, kw_only=True)
class Rules(Voted, PseudoLabels, Tunable):
    """A source of labelling rules, whose weighted answers add up to a soft pseudo-label for each row."""

    # For each (rule, answer), the log-odds that it adds to its class.
    answer_weights: dict[tuple[Any, str], float] = field(default_factory=dict, metadata=FITTED_PARAMETER)
    # The classes that have no rule. The fallback rule votes for them on the rows where no rule fired.
    silence: list[str] = field(default_factory=list, metadata=FITTED_PARAMETER)
    # For keyword rules: each rule's class and phrase, and the text columns that are searched.
    phrases: list[tuple[Label, str]] = field(default_factory=list, metadata=FITTED_PARAMETER)
    columns: list[str] = field(default_factory=list, metadata=FITTED_PARAMETER)

    @classmethod
    def of(cls, source: Voted, n_rows: int) -> "Rules":
        """Convert a source of votes to rules, with each answer weighted by its coverage of `n_rows` rows."""
        return cls(**{spec.name: getattr(source, spec.name) for spec in fields(Voted)}).with_answer_weights(n_rows)

    def with_answer_weights(self, n_rows: int) -> "Rules":
        """Return the rules with the weight `-log(coverage)` for each answer that has no weight yet."""
        fired = (
            pd.Series(self.ballots.sum(axis=0)).groupby(pd.Series(self._answer_keys, dtype=object), sort=False).sum()
        )
        weights = {key: float(-np.log(min(count / n_rows, 1))) for key, count in fired.items() if count}
        return replace(self, answer_weights=weights | self.answer_weights)

    @property
    def _answer_keys(self) -> list[tuple[Any, str]]:
        """The rule's name and the answer's text for each ballot, as the keys of `answer_weights`."""
        names = format_class_sets(self.ballot_mask, self.classes) if len(self.ballot_mask) else np.zeros(0)
        return [(self.annotators[voter], str(name)) for voter, name in zip(self.ballot_annotator, names, strict=True)]

    @cached_property
    def _ballot_nats(self) -> Array:
        """The log-odds, in nats, that each ballot adds to its class. An unseen answer gets the median weight."""
        typical = np.median(list(self.answer_weights.values()) or 0)
        return np.asarray(
            self.ballot_weights * [self.answer_weights.get(answer, typical) for answer in self._answer_keys]
        )

    def ballot_log_odds(self, channel: None) -> Array:
        """Return each ballot's weight in nats for the classes in its answer, and 0 for the other classes."""
        return np.asarray(self.ballot_mask * self._ballot_nats[:, None])

    def ballot_scores(self, channel: None) -> BallotScores:
        """Return the ballots with the rules' log-odds and their plain weighted votes."""
        votes = self.ballot_mask * self.ballot_weights[:, None]
        return BallotScores(self.ballots, self.ballot_annotator, self.ballot_log_odds(None), votes)

    def fitted_state(self, channel: None) -> FittedSource:
        """Return the rules' weights, phrases and names, for the model to store."""
        return FittedSource(self.fitted_parameters, [self.annotators[i] for i in self.active_voters])

    def class_masks(self) -> Array:
        """Return a mask of the classes with the highest total weight on each row."""
        logs = self.log_likelihoods(None)
        return np.asarray(logs >= logs.max(axis=1, keepdims=True) - 1e-9)

    def pseudo_label_logits(self) -> Array:
        """Return each row's total weight for each class, in nats. A set's weight is split among its classes."""
        nats_per_class = self._ballot_nats / self.ballot_mask.sum(axis=1).clip(1)
        return np.asarray(self.ballots @ (self.ballot_mask * nats_per_class[:, None]))

    def estimate_parameters(self, probabilities: Callable[[], Array]) -> SourceParameters:
        """Detect rules that seem to fire at random, and return voter weights that nearly silence them.

        A rule's effect is how far the out-of-fold log-probability of its answer is higher on its rows than on the
        others, in standard deviations. A Bayes factor decides whether that effect comes from a real or a random rule.

        The features can only refute a rule, and never confirm it: a model that predicts a keyword rule has memorised
        it, right or wrong.
        """
        logp = safe_log(probabilities()).T
        standardised = (logp - logp.mean(axis=0)) / (logp.std(axis=0) + 1e-9)
        set_sizes = self.ballot_mask.sum(axis=1).clip(1)
        by_ballot = ((self.ballots.T @ standardised[self.rows]) * self.ballot_mask).sum(axis=1) / set_sizes
        total, fired = (
            np.bincount(self.ballot_annotator, per_ballot, len(self.voters))
            for per_ballot in (by_ballot, self.ballots.sum(axis=0))
        )
        standard_error = (fired * np.maximum(1 - fired / len(logp), 0) + 1e-9) ** -0.5
        effect = np.maximum(total * standard_error**2, 0)
        log_if_real, log_if_random = (
            stats.norm.logpdf(effect, prior.mean(), np.hypot(prior.std(), standard_error))
            for prior in (_REAL_EFFECT, _RANDOM_EFFECT)
        )
        is_real = log_if_real - log_if_random + np.log(_REAL_ODDS) > 0
        # If the features support hardly any rule, they are too weak to refute one.
        if is_real @ fired < 0.25 * fired.sum():
            return {}
        return {
            "voter_weights": dict(zip(self.voters, np.where(is_real, 1.0, _RANDOM_RULE_WEIGHT).tolist(), strict=True))
        }

    def findings(self, observed: Sequence[Source], has_balance: bool) -> Iterator[Finding]:
        """Yield findings on votes read as rules, random rules, classes with no rule, and unknown class shares."""
        name = short_repr(self.name)
        if self.kind == "votes":
            text = (
                f"Most columns of {name} only ever give one answer, so they are read as rules. Say so with "
                "--rules or --rule, or dimly.rules in Python."
            )
            yield Finding("read_as_rules", text, self.name, warns=True)
        if random_rules := [rule for rule, weight in self.voter_weights.items() if weight == _RANDOM_RULE_WEIGHT]:
            text = (
                f"In {name}, the rows of {format_list(random_rules)} have nothing in common, so these rules seem "
                "random and get little weight."
            )
            yield Finding("random_rules", text, self.name)
        if self.silence:
            text = (
                f"No rule votes for {format_list(self.silence)}, so rows where no rule fires count as weak votes for "
                "such classes. Add rules for them."
            )
            yield Finding("class_without_rule", text, self.name, warns=True)
        if not has_balance and all(isinstance(source, PseudoLabels) for source in observed):
            text = (
                f"The class shares are {UNDETERMINED}: rules cover only the cases that their author thought of, so "
                "the classes are assumed to be equally common. Give the balance, or label some rows at random."
            )
            yield Finding("shares_of_rules", text, self.name)
        yield self.assumption_finding(
            f"the rules in {name} are mostly right, and a narrow one more often than a broad one."
        )

    @property
    def rule_keys(self) -> list[tuple[str | None, str]]:
        """An identifier for each rule: (class, phrase) for a keyword, and (None, name) for any other rule."""
        keywords: list[tuple[str | None, str]] = [(str(label), phrase) for label, phrase in self.phrases]
        return keywords or [(None, str(name)) for name in self.annotators]

    def without_rules(self, keys: Collection[tuple[str | None, str]]) -> "Rules":
        """Return the source without the rules whose `rule_keys` are in `keys`."""
        is_kept = np.array([key not in keys for key in self.rule_keys], dtype=bool)
        ballots = np.flatnonzero(is_kept[self.ballot_annotator])
        rest = replace(
            self,
            ballots=self.ballots[:, ballots],
            ballot_annotator=(np.cumsum(is_kept) - 1)[self.ballot_annotator[ballots]],
            ballot_mask=self.ballot_mask[ballots],
            ballot_confidence=None if self.ballot_confidence is None else self.ballot_confidence[ballots],
            annotators=tuple(compress(self.annotators, is_kept)),
            phrases=list(compress(self.phrases, is_kept)),
        )
        return self if is_kept.all() else rest.select(np.flatnonzero(rest.ballots.sum(axis=1)))

    def with_fallback_rule(self, rows: Array) -> "Rules":
        """Return the source with a fallback rule that votes on `rows` for the classes that have no rule.

        `rows` are the rows on which nothing fired.
        """
        silent = sparse.csr_array(np.ones((len(rows), 1)))
        return replace(
            self,
            rows=np.concatenate([np.asarray(self.rows), rows]),
            ballots=sparse.block_diag([self.ballots, silent], format="csr"),
            ballot_annotator=np.append(self.ballot_annotator, len(self.annotators)),
            ballot_mask=np.vstack([self.ballot_mask, [str(label) in self.silence for label in self.classes]]),
            ballot_confidence=None if self.ballot_confidence is None else np.append(self.ballot_confidence, np.nan),
            annotators=(*self.annotators, FALLBACK_RULE),
            weight=None if self.weight is None else np.append(self.weight, np.full(len(rows), self.weight.mean())),
            loss=None if self.loss is None else np.append(self.loss, self.loss[:1].repeat(len(rows))),
        )


def implied_confusion_matrices(learnt: FittedSource, n_classes: int) -> Array:
    """Return a symmetric confusion matrix for each rule, with the accuracy that the rule's weight implies.

    A model stores only the weights of rules, so the matrices are derived on demand.
    """
    weights = pd.Series(learnt.numbers["answer_weights"]).groupby(level=0).mean().reindex(learnt.voters, fill_value=0)
    nats = weights.to_numpy() * [learnt.numbers.get("voter_weights", {}).get(rule, 1) for rule in learnt.voters]
    return symmetric_tables(expit(nats - np.log(n_classes - 1)), n_classes)


def looks_like_rules(source: Votes, n_rows: int) -> bool:
    """Return whether a source of votes looks like labelling rules.

    It does if, on average over the classes, most votes and most voters are rule-like: they abstain on some rows, and
    give one answer on the rest. Each voter's first vote is not counted, since a single vote cannot show that. A crowd
    does not pass: its spammer is one voter among many, and its rare class comes from voters who also give the common
    one.
    """
    n_cast, voter = source.ballots.sum(axis=0), source.ballot_annotator
    n_votes = np.bincount(voter, n_cast, len(source.voters))
    rule_like, repeated = (
        (source.single_answer_voters() & (n_votes < n_rows))[voter],
        n_cast * (1 - 1 / np.maximum(n_votes, 1))[voter],
    )
    # A voter that was asked about chosen rows did not abstain on the others.
    if source.voters == (None,) or source.follows_checks or not (repeated @ rule_like):
        return False
    # Each class's rule-like part and its total, counted first in votes and then in voters.
    shares = [
        ((weights * rule_like) @ source.ballot_mask, weights @ source.ballot_mask)
        for weights in (repeated, 1.0 * (repeated > 0))
    ]
    return all(np.mean(part[whole > 0] / whole[whole > 0]) > _MIN_RULE_LIKE_SHARE for part, whole in shares)


def rules(
    table: Any,
    *,
    missing: Any = None,
    name: str | None = None,
    classes: Classes = None,
    weight: Any = None,
    loss: Any = None,
) -> Supervision:
    """Create a source from labelling rules (labelling functions), which fire on some rows and abstain on the rest.

    A rule may give one answer, different answers on different rows, or a set of classes.

    Parameters
    ----------
    table : A column for each rule, with its answer where it fired and a missing value elsewhere. It may be sparse.
    missing : A further value for a rule that did not fire, such as -1.
    name, classes, weight, loss : As for every source: see `Supervision`.

    Examples
    --------
    >>> import dimly
    >>> dimly.rules({"free": ["spam", None, None], "thanks": [None, "ham", None]})
    Supervision(3 rows; rules: 2 rows)
    """
    vocabulary = Vocabulary(source_description("rules", name), classes, missing)
    cells = read_wide_votes(table, vocabulary)
    source = Rules(kind="rules", name=name, **encode_ballots(cells, vocabulary)).with_answer_weights(cells.n_rows)
    return build_supervision(source, cells.n_rows, cells.index, weight, loss)


def as_rules(y: Supervision) -> Supervision:
    """Return the sources of votes in `y` converted to rules, as for rules that were read in the long form."""
    return replace(
        y,
        sources=tuple(
            Rules.of(replace(source, kind="rules"), len(y)) for source in y.sources if isinstance(source, Voted)
        ),
    )
