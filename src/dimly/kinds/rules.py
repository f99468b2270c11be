"""Rules: each fires where its author happened to look, so its silence and its volume say little.

An answer weighs `-log(share of the rows on which that rule gives it)`: narrow rules are the precise ones.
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
from dimly.errors import listed, shown
from dimly.findings import UNDETERMINED, Finding
from dimly.kinds.ballots import ballots_of, wide_cells
from dimly.kinds.voter_tables import symmetric_tables
from dimly.kinds.votes import Votes
from dimly.supervision.classes import Classes, Vocabulary, named_sets
from dimly.supervision.core import Supervision
from dimly.supervision.options import finish, place
from dimly.supervision.roles import Opinions, PseudoLabels, Tunable
from dimly.supervision.source import Facts, Learnt, Source
from dimly.supervision.voted import FACT, Voted

SILENCE = "(no rule fired)"
# Votes are read as rules past this share. It is over a half, which one class of two with a one-sided voter reaches.
_MOSTLY = 0.6
# In standard deviations of the model's scores, a real rule's rows stand out by about 1, and a random rule's by 0.
_REAL, _RANDOM = stats.norm(1, 0.6), stats.norm(0, 0.08)
# The prior odds that a rule is real, so that a narrow one is not refuted for its few rows.
_REAL_ODDS = 6.0
# A refuted rule keeps this weight, so that it still breaks a tie.
_REFUTED = 0.01


@dataclass(frozen=True, eq=False, kw_only=True)
class Rules(Voted, PseudoLabels, Tunable):
    # By rule and answer, what it adds to its class's score.
    answer_weights: dict[tuple[Any, str], float] = field(default_factory=dict, metadata=FACT)
    # The classes that have no rule, and so get the rows where none fired.
    silence: list[str] = field(default_factory=list, metadata=FACT)
    # Of keywords: each rule's class and phrase, and the columns that they are matched in.
    phrases: list[tuple[Label, str]] = field(default_factory=list, metadata=FACT)
    columns: list[str] = field(default_factory=list, metadata=FACT)

    @classmethod
    def of(cls, source: Voted, n_rows: int) -> "Rules":
        return cls(**{one.name: getattr(source, one.name) for one in fields(Voted)}).weighed(n_rows)

    def weighed(self, n_rows: int) -> "Rules":
        """With a weight for each answer that has none yet."""
        fired = pd.Series(self.ballots.sum(axis=0)).groupby(pd.Series(self._answers, dtype=object), sort=False).sum()
        weights = {key: float(-np.log(min(count / n_rows, 1))) for key, count in fired.items() if count}
        return replace(self, answer_weights=weights | self.answer_weights)

    @property
    def _answers(self) -> list[tuple[Any, str]]:
        names = named_sets(self.ballot_mask, self.classes) if len(self.ballot_mask) else np.zeros(0)
        return [(self.annotators[voter], str(name)) for voter, name in zip(self.ballot_annotator, names, strict=True)]

    @cached_property
    def _nats(self) -> Array:
        """What each ballot adds to its class's score."""
        typical = np.median(list(self.answer_weights.values()) or 0)
        return np.asarray(self.ballot_weights * [self.answer_weights.get(answer, typical) for answer in self._answers])

    def ballot_logs(self, channel: None) -> Array:
        return np.asarray(self.ballot_mask * self._nats[:, None])

    def opinions(self, channel: None) -> Opinions:
        votes = self.ballot_mask * self.ballot_weights[:, None]
        return Opinions(self.ballots, self.ballot_annotator, self.ballot_logs(None), votes)

    def learnt(self, channel: None) -> Learnt:
        return Learnt(self.facts, [self.annotators[i] for i in self.active_voters])

    def class_masks(self) -> Array:
        logs = self.log_likelihoods(None)
        return np.asarray(logs >= logs.max(axis=1, keepdims=True) - 1e-9)

    def pseudo_label_logits(self) -> Array:
        nats_a_class = self._nats / self.ballot_mask.sum(axis=1).clip(1)
        return np.asarray(self.ballots @ (self.ballot_mask * nats_a_class[:, None]))

    def measured(self, probabilities: Callable[[], Array]) -> Facts:
        """A rule whose rows the features cannot tell from any others is probably random.

        Features can only refute: a model that predicts a keyword rule has memorised it, right or wrong.
        """
        logp = safe_log(probabilities()).T
        standard = (logp - logp.mean(axis=0)) / (logp.std(axis=0) + 1e-9)
        by_ballot = ((self.ballots.T @ standard[self.rows]) * self.ballot_mask).sum(axis=1) / self.ballot_mask.sum(
            axis=1
        ).clip(1)
        total, fired = (
            np.bincount(self.ballot_annotator, one, len(self.voters)) for one in (by_ballot, self.ballots.sum(axis=0))
        )
        spread = (fired * np.maximum(1 - fired / len(logp), 0) + 1e-9) ** -0.5
        effect = np.maximum(total * spread**2, 0)
        real, random = (stats.norm.logpdf(effect, one.mean(), np.hypot(one.std(), spread)) for one in (_REAL, _RANDOM))
        is_real = real - random + np.log(_REAL_ODDS) > 0
        # Features that predict no rule at all say nothing of any one.
        if is_real @ fired < 0.25 * fired.sum():
            return {}
        return {"voter_weights": dict(zip(self.voters, np.where(is_real, 1.0, _REFUTED).tolist(), strict=True))}

    def findings(self, observed: Sequence[Source], has_balance: bool) -> Iterator[Finding]:
        name = shown(self.name)
        if self.kind == "votes":
            text = (
                f"Most columns of {name} only ever give one answer, so they are read as rules. Say so with "
                "--rules or --rule, or dimly.rules in Python."
            )
            yield Finding("read_as_rules", text, self.name, warns=True)
        if random := [rule for rule, weight in self.voter_weights.items() if weight == _REFUTED]:
            text = f"In {name}, the rows of {listed(random)} have nothing in common, so such a rule counts for little."
            yield Finding("random_rules", text, self.name)
        if self.silence:
            text = f"No rule votes for {listed(self.silence)}, so a row where no rule fires leans that way. Add rules."
            yield Finding("class_without_rule", text, self.name, warns=True)
        if not has_balance and all(isinstance(source, PseudoLabels) for source in observed):
            text = (
                f"The class shares are {UNDETERMINED}: rules cover what their author thought of, so the classes are "
                f"taken as equal. Give the balance, or label some rows at random."
            )
            yield Finding("shares_of_rules", text, self.name)
        yield self.assumes(f"the rules in {name} are mostly right, and a narrow one more often than a broad one.")

    @property
    def rule_keys(self) -> list[tuple[str | None, str]]:
        """By rule: a keyword's class and phrase, or None and its name."""
        keywords: list[tuple[str | None, str]] = [(str(label), phrase) for label, phrase in self.phrases]
        return keywords or [(None, str(name)) for name in self.annotators]

    def without(self, keys: Collection[tuple[str | None, str]]) -> "Rules":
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

    def with_silence(self, rows: Array) -> "Rules":
        """One more rule, which votes for the classes that have none on the rows where none fired."""
        silent = sparse.csr_array(np.ones((len(rows), 1)))
        return replace(
            self,
            rows=np.concatenate([np.asarray(self.rows), rows]),
            ballots=sparse.block_diag([self.ballots, silent], format="csr"),
            ballot_annotator=np.append(self.ballot_annotator, len(self.annotators)),
            ballot_mask=np.vstack([self.ballot_mask, [str(one) in self.silence for one in self.classes]]),
            ballot_confidence=None if self.ballot_confidence is None else np.append(self.ballot_confidence, np.nan),
            annotators=(*self.annotators, SILENCE),
            weight=None if self.weight is None else np.append(self.weight, np.full(len(rows), self.weight.mean())),
            loss=None if self.loss is None else np.append(self.loss, self.loss[:1].repeat(len(rows))),
        )


def claimed_tables(learnt: Learnt, n_classes: int) -> Array:
    """Rules as voters' tables, which no model stores: each is right as often as its weight claims."""
    weights = pd.Series(learnt.numbers["answer_weights"]).groupby(level=0).mean().reindex(learnt.voters, fill_value=0)
    nats = weights.to_numpy() * [learnt.numbers.get("voter_weights", {}).get(rule, 1) for rule in learnt.voters]
    return symmetric_tables(expit(nats - np.log(n_classes - 1)), n_classes)


def looks_like_rules(source: Votes, n_rows: int) -> bool:
    """Whether each class's votes come mostly from voters who abstain, and otherwise only ever give one answer.

    A first vote shows nothing of that. A crowd's spammer is one voter among many, and its rare class comes from
    voters who also give the common one.
    """
    cast, voter = source.ballots.sum(axis=0), source.ballot_annotator
    volume = np.bincount(voter, cast, len(source.voters))
    rule_like, repeated = (source.one_sided() & (volume < n_rows))[voter], cast * (1 - 1 / np.maximum(volume, 1))[voter]
    # A voter that was asked about chosen rows did not abstain on the others.
    if source.voters == (None,) or source.follows_checks or not (repeated @ rule_like):
        return False
    # By votes, and by voters.
    shares = [
        ((one * rule_like) @ source.ballot_mask, one @ source.ballot_mask) for one in (repeated, 1.0 * (repeated > 0))
    ]
    return all(np.mean(part[whole > 0] / whole[whole > 0]) > _MOSTLY for part, whole in shares)


def rules(
    table: Any,
    *,
    missing: Any = None,
    name: str | None = None,
    classes: Classes = None,
    weight: Any = None,
    loss: Any = None,
) -> Supervision:
    """Rules that fire on some rows, and are silent on the rest. A rule may give one answer, several, or a set.

    Parameters
    ----------
    table : A column for each rule, with its answer where it fired and a gap where it did not. It may be sparse.
    missing : A further value for a rule that did not fire, such as -1.
    name, classes, weight, loss : As for every source: see `Supervision`.

    Examples
    --------
    >>> import dimly
    >>> dimly.rules({"free": ["spam", None, None], "thanks": [None, "ham", None]})
    Supervision(3 rows; rules: 2 rows)
    """
    vocabulary = Vocabulary(place("rules", name), classes, missing)
    cells = wide_cells(table, vocabulary)
    source = Rules(kind="rules", name=name, **ballots_of(cells, vocabulary)).weighed(cells.n_rows)
    return finish(source, cells.n_rows, cells.index, weight, loss)


def as_rules(y: Supervision) -> Supervision:
    """Votes that were read in the long form, as rules."""
    return replace(
        y, sources=tuple(Rules.of(replace(one, kind="rules"), len(y)) for one in y.sources if isinstance(one, Voted))
    )
