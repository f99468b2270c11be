"""`Diagnosis`: the verdict on a classifier, and its tables."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from dimly.arrays import Array, Matrix, softmax
from dimly.diagnosis import active_learning
from dimly.diagnosis.accuracy import calibration
from dimly.diagnosis.accuracy.acceptance import Acceptance, acceptance_table, thresholds_of
from dimly.diagnosis.accuracy.by_batch import Batches
from dimly.diagnosis.accuracy.held_out import held_out_score
from dimly.diagnosis.accuracy.measured import Measured, accuracy_table, of_both
from dimly.diagnosis.accuracy.standing import Standing
from dimly.diagnosis.audit import Audit
from dimly.diagnosis.comparison import Comparison, VoterPair, voter_number
from dimly.diagnosis.explanation.confusions import confusion_in_words, confusion_table
from dimly.diagnosis.explanation.drivers import driver_table
from dimly.diagnosis.explanation.overlaps import conflicting_duplicates, inseparable_pairs
from dimly.diagnosis.explanation.themes import missing_class_table, theme_table
from dimly.diagnosis.planning.more_votes import MoreVotes, rows_to_vote_on
from dimly.diagnosis.planning.plan import Plan
from dimly.diagnosis.population.leaderboard import score_table, win_rate_table
from dimly.diagnosis.population.regression import check_enough, regression_table
from dimly.diagnosis.population.shares import Shares, parts_of
from dimly.diagnosis.sources import annotators, rules, suspects, worth
from dimly.diagnosis.sources.advice import Advice
from dimly.diagnosis.verdict import methods
from dimly.diagnosis.verdict.sentences import shares_in_words, sizes_in_words
from dimly.diagnosis.verdict.verdict import Verdict, verdict_on
from dimly.errors import DimlyError, shown, suggestion
from dimly.estimation import LEAST_CHECKS, Stakes
from dimly.estimators.base import whole_number
from dimly.fitting.state import USUAL_TARGET, FitState, State
from dimly.parallel import single_threaded_blas
from dimly.supervision.roles import Fallible

Result = TypeVar("Result")


class Diagnosis:
    """What `diagnose` returns: the verdict on a fitted classifier. Each table is worked out when it is first read.

    Attributes
    ----------
    verdict : In plain words. `judgement` has its parts, and `score` the held-out figures.
    accuracy : Of the "labels", the "predictions" and the baselines, with 95% intervals, from random exact labels. The
        "majority vote" is measured on the `rows` that have a vote.
    by_class : Precision and recall, with 95% intervals.
    acceptance : How many rows can be accepted unchecked at 90%, 95% and 99% accuracy, with 95% confidence.
    accepted : For each row, whether its label is exact, or can be accepted at the accuracy that was asked for.
    class_sizes : How many rows are labelled as each class.
    confusions : The pairs of a `true` and a `given` class that are confused most, with `examples` and their `texts`.
        `errors` counts them among the checks. Where it is 0 throughout, they are those that the model is least sure of.
    inseparable : The pairs of classes `a` and `b` that cannot be told apart `by` the sources, or by the checked labels.
    conflicting_duplicates : Each `text` whose identical `rows` were given different `labels`.
    drivers : The words and columns that go with each class.
    unfamiliar, themes : Which rows are unlike all that was learnt; and what those and the `other` rows are about.
    sources : `points` is the accuracy that the labels lose in a refit without a weak source, with a 95% interval, and
        `advice` says whether it is needed or removable. Both need 30 checks, and `points` is empty where they cannot
        tell. `worth` is what the others' held-out score loses. `flag` marks a copy, and a source that checks or totals
        show to harm. It also has Krippendorff's alpha.
    annotators : Each voter's count, coverage and family; its accuracy on the rows that it answered, with a 95% interval
        and what it is `measured_by`; and the `advice` on it. Those marked `can_drop` can all be removed together.
    rules : Each rule's coverage, overlap and conflicts, and its precision where checks measure it.
    uncovered : The rows where no rule fires.
    suspects : Every statement, worst first, with a `suggestion`, its `doubt` and the `reason`. All of a row's votes are
        one statement.
    next : The rows to label, or pools to retest, that would help most, within `budget`.
    methods, checks : A paragraph for a paper; and each checked row's answer, chance, weight and held-out probabilities.
    calibration, group_shares : Predicted against observed evidence, out of fold.

    Examples
    --------
    >>> import dimly
    >>> X, y = [[0], [0.1], [5], [5.1]], ["cat", "cat", "dog", "dog"]
    >>> model = dimly.WeakClassifier().fit(X, y)
    >>> dimly.diagnose(model, X, y).accuracy.index.tolist()
    ['labels', 'predictions']
    """

    def __init__(self, audit: Audit, budget: int, target: float = USUAL_TARGET, focus: Any = None) -> None:
        self._audit, self.budget, self.target = audit, budget, target
        names = list(map(str, audit.classes))
        if focus is not None and str(focus) not in names:
            raise DimlyError(f"The focus {shown(focus)} is not a class. {suggestion(focus, names)}")
        self._focus = None if focus is None else names.index(str(focus))
        self.score = self._worked_out(held_out_score)
        self.accuracy = self._worked_out(accuracy_table)
        self._accepting = Acceptance(self._worked_out(Measured.of, "labels"), target)
        self.judgement = self._worked_out(verdict_on, self.score, self.accuracy, self._accepting, self._focus)
        if not (audit.is_of_groups or audit.has_people):
            sizes = [sizes_in_words(self.class_sizes, audit.sample.n_rows)]
            confusion = confusion_in_words(self.confusions, self._accepting.measured)
            self.judgement = replace(self.judgement, sizes=sizes, confusion=confusion)
        if self._has_lapsed():
            lapse = (
                f"The guarantee of {100 * target:g}% for new rows has lapsed: the newest rows' checks contradict it."
            )
            self.judgement = replace(self.judgement, news=[lapse, *self.judgement.news])

    @property
    def verdict(self) -> str:
        return str(self.judgement)

    def leading_with_shares(self, asked: Iterable[Any]) -> Verdict:
        """Shares are the result where tables of them were asked for, or where all the evidence is about groups."""
        own = [self.shares()] if self.has_shares and self.is_of_groups else []
        tables = [*asked, *own][:1] if self._audit.state.converged else []
        return (
            replace(self.judgement, result=shares_in_words(tables[0], self._audit.target)) if tables else self.judgement
        )

    @property
    def is_of_groups(self) -> bool:
        return self._audit.is_of_groups

    def _worked_out(self, function: Callable[..., Result], *arguments: Any) -> Result:
        with single_threaded_blas():
            return function(self._audit, *arguments)

    @property
    def encoded(self) -> Matrix:
        """The rows as the model reads them."""
        return self._audit.encoded

    @cached_property
    def by_class(self) -> Any:
        return of_both(self._audit, Measured.by_class)

    @cached_property
    def acceptance(self) -> Any:
        return of_both(self._audit, partial(acceptance_table, target=self.target))

    @property
    def accepted(self) -> Array:
        """For each row, whether its label is exact, or vouched for at the target accuracy."""
        is_exact = self._audit.evidence.exact_labels()[: self._audit.sample.n_rows] >= 0
        return np.asarray(is_exact | self._accepting.accepted)

    def with_thresholds(self, state: FitState, rows: Array) -> FitState:
        """Return the state with thresholds for accepting new rows, which hold while those are like these `rows`."""
        audit, thresholds = self._audit, {}
        for name in ("labels", "predictions") if audit.n_measuring else ():
            measured = self._worked_out(Measured.of, name, False)
            thresholds[name] = thresholds_of(replace(measured, is_familiar=measured.is_familiar & rows), self.target)
        held_out = softmax(audit.as_if_new).T if audit.can_hold_out else None
        state = state.measured_on(audit.table, np.flatnonzero(rows), softmax(audit.scores).T, held_out)
        return replace(
            state,
            thresholds=thresholds,
            accuracy=self.target,
            regular_voters=annotators.regular_voters(audit),
            has_lapsed=self._has_lapsed(rows),
        )

    def _has_lapsed(self, rows: Array | bool = True) -> bool:
        """Return whether the newest of these rows have ended the guarantee for predictions."""
        if not (self._audit.n_measuring and self._audit.sample.cohort.any()):
            return False
        measured = self._worked_out(Measured.of, "predictions")
        return Acceptance(replace(measured, is_familiar=measured.is_familiar & rows), self.target).has_lapsed

    def batches(self, batch: Array, names: list[str], earlier: Mapping[int, str] | None) -> Batches:
        return self._worked_out(Batches.of, batch, names, earlier)

    @property
    def standing(self) -> Standing:
        return Standing.of(self._audit, self._accepting, self.accepted, self._focus)

    @property
    def stakes(self) -> Stakes:
        measured, k = self._accepting.measured, self._focus
        focus = None if k is None else (measured.probabilities[:, k], measured.given == k)
        return Stakes(measured.confidence, self._accepting.deciding, focus)

    @cached_property
    def drivers(self) -> Any:
        audit = self._audit
        return driver_table(audit.state.encoder, audit.encoded, audit.classes, softmax(audit.scores).T)

    @property
    def unfamiliar(self) -> Array:
        return self._audit.unfamiliar

    @property
    def _delivered(self) -> Array:
        """The number of each row's class, with the exact labels put in."""
        given = self._accepting.measured.given
        known = self._audit.evidence.exact_labels()[: len(given)]
        return np.where(known >= 0, known, given)

    @property
    def class_sizes(self) -> Any:
        return pd.Series(np.bincount(self._delivered, minlength=len(self._audit.classes)), self._audit.classes)

    @cached_property
    def confusions(self) -> Any:
        return self._worked_out(confusion_table, self._accepting.measured)

    @cached_property
    def themes(self) -> Any:
        is_unchecked = self._audit.evidence.exact_labels()[: len(self.unfamiliar)] < 0
        is_stray = (self._delivered == self._audit.evidence.other) | (self.unfamiliar & is_unchecked)
        return self._worked_out(theme_table, is_stray, self._delivered)

    def missing_classes(self, is_new: Array) -> Any:
        """The themes of some new rows that the earlier rows and the classes lack, in a table like `themes`."""
        return self._worked_out(missing_class_table, is_new, self._delivered)

    @cached_property
    def inseparable(self) -> Any:
        return self._worked_out(inseparable_pairs, self._accepting.measured)

    @cached_property
    def conflicting_duplicates(self) -> Any:
        return self._worked_out(conflicting_duplicates)

    def with_text(self, table: Any) -> Any:
        """A table that names rows, with each row's own text where X has any."""
        texts = self._audit.texts(table["row"].tolist())
        return table.assign(text=texts) if any(texts) else table

    @cached_property
    def sources(self) -> Any:
        return self._worked_out(worth.source_table, self._advice)

    @cached_property
    def _advice(self) -> Advice:
        return Advice(self._audit)

    @cached_property
    def voters(self) -> Any:
        """`annotators` without the advice that takes refits."""
        return self._worked_out(annotators.voter_table, self._advice)

    @cached_property
    def annotators(self) -> Any:
        with single_threaded_blas():
            return annotators.with_advice_from_refits(self.voters, self._advice)

    @cached_property
    def rules(self) -> Any:
        return self._worked_out(rules.rule_table)

    @cached_property
    def uncovered(self) -> Any:
        return self._worked_out(rules.uncovered_table)

    @cached_property
    def suspects(self) -> Any:
        return self._worked_out(partial(suspects.suspect_table, self._audit.evidence, self._audit.sample.n_rows))

    @cached_property
    def next(self) -> Any:
        return self._worked_out(active_learning.next_table, self.budget)

    @cached_property
    def calibration(self) -> Any:
        return self._worked_out(calibration.evidence_calibration)

    @cached_property
    def group_shares(self) -> Any:
        return self._worked_out(calibration.group_shares)

    @cached_property
    def _confusions(self) -> dict[tuple[str, Any], Any]:
        return self._worked_out(annotators.confusion_tables, self.voters)

    def confusion(self, annotator: Any, source: str | None = None) -> Any:
        """An annotator's expected number of votes for each true and given class."""
        found = [
            table for (name, one), table in self._confusions.items() if one == annotator and source in (None, name)
        ]
        if len(found) != 1:
            fix = "Name its source=." if found else suggestion(annotator, (one for _, one in self._confusions))
            raise DimlyError(f"{len(found)} annotators are named {shown(annotator)}. {fix}")
        return found[0]

    @property
    def has_shares(self) -> bool:
        """Whether overall shares have a meaning, and the classes are few enough to give them intervals."""
        return not self._audit.state.dependence and len(self._audit.classes) <= 100

    @cached_property
    def _overall(self) -> Shares:
        return self._worked_out(Shares, None)

    def shares(self, by: Any = None) -> Any:
        """Class shares with 95% intervals: overall, or `by` a column of X or a value for each row.

        `share` is the mean of the model's probabilities. `adjusted` is the estimate, corrected by random
        exact labels or by the group's own evidence; the interval is built round it.
        With exact counts, `bound_lower` and `bound_upper` hold with no assumption at all.
        """
        return (self._overall if by is None else self._worked_out(Shares, by)).table()

    def districts(self, by: Any) -> Any:
        """With exact totals: each district's own shares for each value of `by`, and their bounds. Else it is empty."""
        shares = self._worked_out(Shares, by)
        return shares.districts[0].table(self._audit.posterior, shares.names) if shares.districts else pd.DataFrame()

    @property
    def overview(self) -> dict[str, Any]:
        """What was fitted, on what."""
        audit = self._audit
        sources = [(one.name, one.kind, int(audit.given.covered([one]).sum())) for one in audit.given.observed]
        has_people, recipes = audit.has_people, audit.state.recipes
        return {
            "rows": audit.sample.n_rows,
            "classes": audit.classes,
            "sources": sources,
            "columns": audit.state.encoder.n_columns,
            "recipes": recipes,
            "has_people": has_people,
            "other": audit.state.other,
        }

    def difference(self, by: Any, one: Any, other: Any) -> Any:
        """Each class's adjusted share in the group `one`, less that in `other`, with a 95% interval."""
        return self._worked_out(Shares, by).difference(one, other)

    def regression(
        self, formula: str, data: Any, *, family: str = "linear", cluster: Any = None, width: float | None = None
    ) -> Any:
        """Coefficients with 95% intervals that hold however wrong the weak labels are, in a table by term.

        In the formula, `label` is the true class, as in `I(label == 'polite') ~ hedge`. It is run as code. `data` has
        the other columns, for each row of X. `family` is "linear" or "logistic", and `cluster` a column or a value for
        each row. Beside `estimate`, `lower`, `upper` and `error` stand `checks_alone` with its interval, `weak_alone`,
        and the number of checks that the estimate is `worth`. With a wanted `width`, `more_checks` is what it takes.
        A term that the checks cannot estimate, such as a level without any, has no figures and a `note` that says why.
        """
        return self._worked_out(regression_table, formula, data, family, cluster, width)

    def compare(self, a: Any, b: Any) -> Comparison:
        """The accuracy of the voter `a` less that of `b`, as a `Comparison`, on the rows that both were asked about.

        An answer that names no class counts as wrong. If they were asked about only some rows, the interval allows for
        those being a random sample. Only checks of rows where their answers differ narrow it.
        """
        audit = self._audit
        sample = audit.sample if audit.n_measuring else audit.evidence.sample
        pair = VoterPair.of(audit.given, audit.unanswered, a, b, sample.n_rows)
        return pair.compared(sample, audit.evidence.exact_labels()[sample.checked])

    def scores(self, by: Any, cluster: Any = None) -> Any:
        """Each system's mean score, from classes that are numbers or ordered, corrected by the checks.

        The table is indexed by system, and has `estimate`, `lower` and `upper`, and the `best_rank` and `worst_rank`
        that the data allow, all at 95% confidence. `by` gives each row's system: a column of X, or a value for each
        row. So may `cluster` give what rows share, such as a prompt, which pairs the differences between systems.
        """
        return self._worked_out(score_table, by, cluster)

    def win_rates(self, a: Any, b: Any, cluster: Any = None) -> Any:
        """Each system's share of wins in its contests, in a table like that of `scores`.

        `a` and `b` give each row's two systems. The ordered classes run from "a wins" to "b wins", so a tie is half.
        """
        return self._worked_out(win_rate_table, a, b, cluster)

    def plan(self, budget: float, costs: Mapping[Any, float]) -> Any:
        """Forecast what a budget would gain in the labels' accuracy, in a table by option, best first.

        `costs` has each option's price for one row, in the budget's unit. An option is "check", for exact labels on
        more random rows, or a voter's name. A voter needs a pilot: answers on the checked rows and some random ones.
        Each line has the `rows` that the whole budget buys, their `cost`, and the `gain`, with a range from `lower` to
        `upper` that is no guarantee. For checks, `width` is that of the accuracy's interval afterwards, and `accepted`
        the share of the rows that would be checked or accepted. An option that `needs` something first has no forecast.
        `.attrs["recommendation"]` says in a sentence what to buy.
        """
        with single_threaded_blas():
            plan = self.planned(budget, costs)
            plan.table.attrs["recommendation"] = plan.recommendation
        return plan.table

    def planned(self, budget: float, costs: Mapping[Any, float], picked_share: float = 0) -> Plan:
        return Plan(self._audit, self._accepting, budget, costs, picked_share)

    def next_votes(self, n: int, voter: Any = None) -> Array:
        """The positions of the `n` rows where another vote helps most, best first.

        Checked rows are among them as often as others, which keeps the figures true. With a `voter`'s name, the rows
        that it has answered are left out.
        """
        votes = self._advice.votes
        has_voted = None if voter is None else MoreVotes(self._audit, votes, voter_number(votes, voter)).has_voted
        return self._worked_out(rows_to_vote_on, whole_number("n", n, 0), has_voted)

    @property
    def methods(self) -> str:
        return self.methods_with("")

    def methods_with(self, sentence: str) -> str:
        return self._worked_out(methods.paragraph, self.accuracy, self.voters, sentence)

    @cached_property
    def checks(self) -> Any:
        return self._worked_out(methods.checks_table)

    def checks_by(self, by: Any) -> Any:
        audit = self._audit
        # Totals and pools measure shares by themselves, but votes and rules do not.
        if all(isinstance(one, Fallible) for one in audit.evidence.weak):
            check_enough(audit, LEAST_CHECKS if audit.evidence.weak else 1)
        part, names = parts_of(audit, by)
        counts = np.bincount(part[audit.sample.rows[audit.sample.measures]], minlength=len(names))
        return pd.Series(counts, names) if audit.n_measuring >= LEAST_CHECKS else pd.Series()

    def summary(self) -> dict[str, Any]:
        """The verdict and the held-out score, as plain values."""
        return {
            **self.judgement.summary(),
            "accuracy": json.loads(self.accuracy.to_json(orient="index")),
            "held_out": None if self.score is None else asdict(self.score),
        }

    def __repr__(self) -> str:
        return self.verdict

    def _repr_html_(self) -> str:
        tables = {
            "Accuracy": self.accuracy.dropna().reset_index(names="of"),
            "Sources": self.sources,
            "Rules": self.rules,
            "Annotators": self.annotators,
            "Suspects": self.suspects,
            "Label next": self.next,
        }
        parts = [
            f"<h4>{title}</h4>{table.head(8).to_html(index=False, na_rep='', float_format='{:.3f}'.format)}"
            for title, table in tables.items()
            if len(table)
        ]
        return self.judgement.as_html() + "".join(parts)


def stakes_of(state: State, posterior: Array, diagnosis: Any = None) -> Stakes:
    """Return what further checks are for, which decides each row's chance of being drawn."""
    return diagnosis.stakes if isinstance(diagnosis, Diagnosis) else Stakes(state.target.confidence(posterior))
