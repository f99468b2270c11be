"""`Diagnosis`, which holds the verdict on a fitted classifier and gives access to every diagnostic table."""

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
from dimly.diagnosis.accuracy.acceptance import Acceptance, acceptance_table, thresholds_for_new_rows
from dimly.diagnosis.accuracy.by_batch import BatchAccuracy
from dimly.diagnosis.accuracy.held_out import held_out_score
from dimly.diagnosis.accuracy.measured import HeldOutPredictions, accuracy_table, for_labels_and_predictions
from dimly.diagnosis.accuracy.snapshot import AccuracySnapshot
from dimly.diagnosis.audit import Audit
from dimly.diagnosis.comparison import Comparison, VoterPair, voter_index
from dimly.diagnosis.explanation.confusions import confusion_table, describe_top_confusion
from dimly.diagnosis.explanation.drivers import driver_table
from dimly.diagnosis.explanation.overlaps import conflicting_duplicates, inseparable_pairs
from dimly.diagnosis.explanation.themes import missing_class_table, theme_table
from dimly.diagnosis.planning.more_votes import MoreVotes, rows_to_vote_on
from dimly.diagnosis.planning.plan import Plan
from dimly.diagnosis.population.leaderboard import score_table, win_rate_table
from dimly.diagnosis.population.regression import regression_table, require_random_checks
from dimly.diagnosis.population.shares import Shares, group_rows_by
from dimly.diagnosis.sources import annotators, rules, suspects, worth
from dimly.diagnosis.sources.advice import RemovalAdvice
from dimly.diagnosis.verdict import methods
from dimly.diagnosis.verdict.sentences import describe_class_sizes, describe_lapse, describe_shares
from dimly.diagnosis.verdict.verdict import Verdict, make_verdict
from dimly.errors import DimlyError, did_you_mean, short_repr
from dimly.estimation import MIN_CHECKS, SamplingPriorities
from dimly.estimators.base import whole_number
from dimly.fitting.state import DEFAULT_TARGET_ACCURACY, FitState, State
from dimly.parallel import single_threaded_blas
from dimly.supervision.roles import Fallible

Result = TypeVar("Result")


class Diagnosis:
    """The verdict on a fitted classifier and its diagnostic tables, as returned by `diagnose`.

    Each table is computed when it is first read. "Labels" use a row's features and its own evidence, and
    "predictions" use its features alone, as for a new row.

    Attributes
    ----------
    verdict : Whether to trust the result, in plain words. `judgement` has its parts, and `score` the held-out
        log-likelihood.
    accuracy : The accuracy of the "labels", the "predictions" and the baselines, with 95% confidence intervals, from
        exact labels on random rows. The "majority vote" is measured on the `rows` that have a vote.
    by_class : Each class's precision and recall, with 95% confidence intervals.
    acceptance : How many rows can be accepted unchecked at 90%, 95% and 99% accuracy, with 95% confidence.
    accepted : For each row, whether its label is exact, or can be accepted at the target accuracy.
    class_sizes : The number of rows that are labelled as each class.
    confusions : The most confused pairs of a `true` and a `given` class, with `examples` and their `texts`. `errors`
        counts them among the checks. If the checks show no error, these are the pairs that the model is least sure of.
    inseparable : The pairs of classes `a` and `b` that cannot be told apart `by` the sources, or by the checked labels.
    conflicting_duplicates : Each `text` whose identical `rows` were given different `labels`.
    drivers : The words and columns that are most correlated with each class.
    unfamiliar, themes : Which rows are out of distribution; and the topics of those rows and of the `other` class.
    sources : The value of each source. `points` is the accuracy that the labels lose in a refit without a weak source,
        with a 95% interval, and `advice` says whether it is needed or removable. Both need 30 checks, and `points` is
        empty where the checks cannot tell. `worth` is the held-out log-likelihood that the other sources lose without
        it. `flag` marks a duplicate source, or one that checks or totals show to be harmful. The table also has
        Krippendorff's alpha.
    annotators : Each voter's count, coverage and family; its accuracy on the rows that it answered, with a 95% interval
        and what it is `measured_by`; and the `advice` on it. Those marked `can_drop` can all be removed together.
    rules : Each rule's coverage, overlap and conflicts, and its precision where checks measure it.
    uncovered : The rows where no rule fires.
    suspects : Every statement, the most likely to be wrong first, with a `suggestion`, its `doubt` and the `reason`.
        All of a row's votes are one statement.
    next : The rows to label, or pools to retest, that would help most within `budget` (active learning).
    methods, checks : A methods paragraph for a paper; and each checked row's answer, inclusion probability (`chance`),
        weight and held-out probabilities.
    calibration, group_shares : Out-of-fold predictions against the observed evidence: for single answers, and for
        groups' class shares.

    Examples
    --------
    >>> import dimly
    >>> X, y = [[0], [0.1], [5], [5.1]], ["cat", "cat", "dog", "dog"]
    >>> model = dimly.WeakClassifier().fit(X, y)
    >>> dimly.diagnose(model, X, y).accuracy.index.tolist()
    ['labels', 'predictions']
    """

    def __init__(self, audit: Audit, budget: int, target: float = DEFAULT_TARGET_ACCURACY, focus: Any = None) -> None:
        self._audit, self.budget, self.target = audit, budget, target
        names = list(map(str, audit.classes))
        if focus is not None and str(focus) not in names:
            raise DimlyError(f"The focus {short_repr(focus)} is not a class. {did_you_mean(focus, names)}")
        self._focus = None if focus is None else names.index(str(focus))
        self.score = self._compute(held_out_score)
        self.accuracy = self._compute(accuracy_table)
        self._label_acceptance = Acceptance(self._compute(HeldOutPredictions.of, "labels"), target)
        self.judgement = self._judge()

    def _judge(self) -> Verdict:
        """Return the verdict, with the class sizes, the commonest confusion, and news of a lapsed guarantee."""
        audit, acceptance = self._audit, self._label_acceptance
        verdict = self._compute(make_verdict, self.score, self.accuracy, acceptance, self._focus)
        if not (audit.has_only_group_evidence or audit.has_people):
            sizes = [describe_class_sizes(self.class_sizes, audit.sample.n_rows)]
            confusion = describe_top_confusion(self.confusions, acceptance.measured)
            verdict = replace(verdict, sizes=sizes, confusion=confusion)
        if self._has_lapsed():
            verdict = replace(verdict, news=[describe_lapse(self.target), *verdict.news])
        return verdict

    @property
    def verdict(self) -> str:
        """The verdict as text."""
        return str(self.judgement)

    def verdict_with_shares(self, asked: Iterable[Any]) -> Verdict:
        """Return the verdict with class shares as its main result, where they are what the user is after.

        That is so if a table of shares was `asked` for, or if all the evidence is about groups. Only the first table is
        used, and none if the fit has not converged.
        """
        overall = [self.shares()] if self.has_shares and self.has_only_group_evidence else []
        tables = [*asked, *overall][:1] if self._audit.state.converged else []
        return (
            replace(self.judgement, result=describe_shares(tables[0], self._audit.target)) if tables else self.judgement
        )

    @property
    def has_only_group_evidence(self) -> bool:
        """Whether all the evidence is about groups of rows, as totals and pooled tests are."""
        return self._audit.has_only_group_evidence

    def _compute(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Return `function(audit, *arguments)`, computed with BLAS on one thread."""
        with single_threaded_blas():
            return function(self._audit, *arguments)

    @property
    def encoded(self) -> Matrix:
        """The feature matrix that the model was given."""
        return self._audit.encoded

    @cached_property
    def by_class(self) -> Any:
        """Each class's precision and recall, with 95% intervals, for the labels and for the predictions."""
        return for_labels_and_predictions(self._audit, HeldOutPredictions.by_class)

    @cached_property
    def acceptance(self) -> Any:
        """The confidence threshold and the number of accepted rows, for each target accuracy."""
        return for_labels_and_predictions(self._audit, partial(acceptance_table, target=self.target))

    @property
    def accepted(self) -> Array:
        """For each row, whether its label is exact, or can be accepted unchecked at the target accuracy."""
        is_exact = self._audit.evidence.exact_labels()[: self._audit.sample.n_rows] >= 0
        return np.asarray(is_exact | self._label_acceptance.accepted)

    def with_thresholds(self, state: FitState, rows: Array) -> FitState:
        """Return `state` with confidence thresholds for accepting new rows, and a reference for detecting drift.

        `rows` is a mask of the reference rows. The thresholds hold while new rows are distributed like those.
        """
        audit, thresholds = self._audit, {}
        for name in ("labels", "predictions") if audit.n_random_checks else ():
            measured = self._compute(HeldOutPredictions.of, name, False)
            thresholds[name] = thresholds_for_new_rows(
                replace(measured, is_familiar=measured.is_familiar & rows), self.target
            )
        held_out = softmax(audit.new_row_scores).T if audit.can_hold_out else None
        state = state.with_drift_profile(audit.table, np.flatnonzero(rows), softmax(audit.scores).T, held_out)
        return replace(
            state,
            thresholds=thresholds,
            accuracy=self.target,
            regular_voters=annotators.regular_voters(audit),
            has_lapsed=self._has_lapsed(rows),
        )

    def _has_lapsed(self, rows: Array | bool = True) -> bool:
        """Return whether checks of the newest `rows` have ended the accuracy guarantee for predictions."""
        if not (self._audit.n_random_checks and self._audit.sample.cohort.any()):
            return False
        measured = self._compute(HeldOutPredictions.of, "predictions")
        return Acceptance(replace(measured, is_familiar=measured.is_familiar & rows), self.target).has_lapsed

    def batches(self, batch: Array, names: list[str], earlier: Mapping[int, str] | None) -> BatchAccuracy:
        """Return the accuracy of each batch, and a comparison with the earlier model. See `BatchAccuracy.of`."""
        return self._compute(BatchAccuracy.of, batch, names, earlier)

    @property
    def snapshot(self) -> AccuracySnapshot:
        """The current labels, accuracy and accepted rows, from which a goal measures its progress."""
        return AccuracySnapshot.of(self._audit, self._label_acceptance, self.accepted, self._focus)

    @property
    def sampling_priorities(self) -> SamplingPriorities:
        """The information that decides each row's sampling probability in the next round of checks."""
        measured, k = self._label_acceptance.measured, self._focus
        focus = None if k is None else (measured.probabilities[:, k], measured.label_indices == k)
        return SamplingPriorities(measured.confidence, self._label_acceptance.informative_rows, focus)

    @cached_property
    def drivers(self) -> Any:
        """The words and columns that are most correlated with each class's predicted probability."""
        audit = self._audit
        return driver_table(audit.state.encoder, audit.encoded, audit.classes, softmax(audit.scores).T)

    @property
    def unfamiliar(self) -> Array:
        """For each row, whether it is out of distribution."""
        return self._audit.unfamiliar

    @property
    def _final_labels(self) -> Array:
        """The class index of each row's final label, which is its exact label if it has one."""
        labels = self._label_acceptance.measured.label_indices
        exact_labels = self._audit.evidence.exact_labels()[: len(labels)]
        return np.where(exact_labels >= 0, exact_labels, labels)

    @property
    def class_sizes(self) -> Any:
        """The number of rows that are labelled as each class."""
        return pd.Series(np.bincount(self._final_labels, minlength=len(self._audit.classes)), self._audit.classes)

    @cached_property
    def confusions(self) -> Any:
        """The pairs of classes that are confused most, with example rows."""
        return self._compute(confusion_table, self._label_acceptance.measured)

    @cached_property
    def themes(self) -> Any:
        """The topics of the rows that fit no class: those labelled `other`, and unchecked unfamiliar ones."""
        is_unchecked = self._audit.evidence.exact_labels()[: len(self.unfamiliar)] < 0
        fits_no_class = (self._final_labels == self._audit.evidence.other) | (self.unfamiliar & is_unchecked)
        return self._compute(theme_table, fits_no_class, self._final_labels)

    def missing_classes(self, is_new: Array) -> Any:
        """Return the topics of the new rows that no earlier row or class covers, in a table like `themes`."""
        return self._compute(missing_class_table, is_new, self._final_labels)

    @cached_property
    def inseparable(self) -> Any:
        """The pairs of classes that the sources or the labels confuse nearly at random."""
        return self._compute(inseparable_pairs, self._label_acceptance.measured)

    @cached_property
    def conflicting_duplicates(self) -> Any:
        """The texts whose identical rows were given different labels."""
        return self._compute(conflicting_duplicates)

    def with_text(self, table: Any) -> Any:
        """Return a table that has a `row` column with each row's `text` added, if X has text."""
        texts = self._audit.texts(table["row"].tolist())
        return table.assign(text=texts) if any(texts) else table

    @cached_property
    def sources(self) -> Any:
        """What each source adds to the accuracy, and whether it is needed, removable or harmful."""
        return self._compute(worth.source_table, self._advice)

    @cached_property
    def _advice(self) -> RemovalAdvice:
        """The advice on which voters and sources are needed or removable."""
        return RemovalAdvice(self._audit)

    @cached_property
    def voters(self) -> Any:
        """A quicker `annotators` table, which leaves out the advice that needs refits."""
        return self._compute(annotators.voter_table, self._advice)

    @cached_property
    def annotators(self) -> Any:
        """Each voter's coverage and accuracy, and whether it is needed or removable."""
        with single_threaded_blas():
            return annotators.with_advice_from_refits(self.voters, self._advice)

    @cached_property
    def rules(self) -> Any:
        """Each rule's coverage, overlap, conflicts and precision."""
        return self._compute(rules.rule_table)

    @cached_property
    def uncovered(self) -> Any:
        """The rows where no rule fires, with the model's prediction, least confident first."""
        return self._compute(rules.uncovered_table)

    @cached_property
    def suspects(self) -> Any:
        """Every statement, ranked by the probability that it is wrong."""
        return self._compute(partial(suspects.suspect_table, self._audit.evidence, self._audit.sample.n_rows))

    @cached_property
    def next(self) -> Any:
        """The rows to label, or pools to retest, that would help most within `budget`."""
        return self._compute(active_learning.next_table, self.budget)

    @cached_property
    def calibration(self) -> Any:
        """Each source's reliability curve: the predicted probability of an answer against its frequency."""
        return self._compute(calibration.evidence_calibration)

    @cached_property
    def group_shares(self) -> Any:
        """Each group's reported class shares beside the out-of-fold predicted ones."""
        return self._compute(calibration.group_shares)

    @cached_property
    def _confusion_matrices(self) -> dict[tuple[str, Any], Any]:
        """Each annotator's confusion matrix, by source and annotator."""
        return self._compute(annotators.confusion_tables, self.voters)

    def confusion(self, annotator: Any, source: str | None = None) -> Any:
        """Return an annotator's confusion matrix, as expected numbers of votes by true and given class.

        `source` is needed only if several sources have an annotator of that name.
        """
        matches = [
            table
            for (source_name, voter), table in self._confusion_matrices.items()
            if voter == annotator and source in (None, source_name)
        ]
        if not matches:
            names = (voter for _, voter in self._confusion_matrices)
            raise DimlyError(f"No annotator is named {short_repr(annotator)}. {did_you_mean(annotator, names)}")
        if len(matches) > 1:
            raise DimlyError(
                f"{len(matches)} annotators are named {short_repr(annotator)}. Pass source= to choose one."
            )
        return matches[0]

    @property
    def has_shares(self) -> bool:
        """Whether overall class shares are meaningful, and the classes are few enough to compute intervals."""
        return not self._audit.state.dependence and len(self._audit.classes) <= 100

    @cached_property
    def _overall_shares(self) -> Shares:
        """The class shares of all rows together."""
        return self._compute(Shares, None)

    def shares(self, by: Any = None) -> Any:
        """Estimate the class shares with 95% intervals, overall or `by` a column of X or a value for each row.

        `share` is the mean of the model's probabilities. `adjusted` is the estimate, corrected by random exact labels
        or by the group's own evidence, and the interval is built around it. With exact counts, `bound_lower` and
        `bound_upper` hold without any assumption.
        """
        return (self._overall_shares if by is None else self._compute(Shares, by)).table()

    def districts(self, by: Any) -> Any:
        """Return each district's class shares for each value of `by`, with their bounds.

        The table is empty unless the evidence has exact totals by district.
        """
        shares = self._compute(Shares, by)
        return shares.districts[0].table(self._audit.posterior, shares.names) if shares.districts else pd.DataFrame()

    @property
    def overview(self) -> dict[str, Any]:
        """The rows, classes, sources and chosen models of the fit, for the report."""
        audit = self._audit
        sources = [
            (source.name, source.kind, int(audit.given.covered([source]).sum())) for source in audit.given.observed
        ]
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
        """Return each class's adjusted share in the group `one` minus that in `other`, with a 95% interval."""
        return self._compute(Shares, by).difference(one, other)

    def regression(
        self, formula: str, data: Any, *, family: str = "linear", cluster: Any = None, width: float | None = None
    ) -> Any:
        """Fit a regression on the true class, with 95% intervals that hold however wrong the weak labels are.

        In the formula, `label` is the true class, as in `I(label == 'polite') ~ hedge`. The formula is run as code.
        `data` has the other columns, for each row of X. `family` is "linear" or "logistic". `cluster` is a column or a
        value for each row, for clustered standard errors.

        The table has a line for each term, with `estimate`, `lower`, `upper` and the standard `error`. For comparison
        it has `checks_alone` with its interval, and `weak_alone`. `worth` is the number of checks that alone would be
        as precise. With a target `width` for the intervals, `more_checks` is how many more are needed. A term that the
        checks cannot estimate, such as a level without any, has no figures and a `note` that says why.
        """
        return self._compute(regression_table, formula, data, family, cluster, width)

    def compare(self, a: Any, b: Any) -> Comparison:
        """Return a `Comparison` of the accuracy of the voters `a` and `b`, on the rows that both were asked about.

        An answer that names no class counts as wrong. If they were asked about only some rows, the interval treats
        those as a random sample. Only checks of rows where their answers differ narrow it.
        """
        audit = self._audit
        sample = audit.sample if audit.n_random_checks else audit.evidence.sample
        pair = VoterPair.of(audit.given, audit.unanswered, a, b, sample.n_rows)
        return pair.compare(sample, audit.evidence.exact_labels()[sample.checked])

    def scores(self, by: Any, cluster: Any = None) -> Any:
        """Return a leaderboard of each system's mean score, corrected by the checks.

        The classes must be numbers, or ordered. `by` gives each row's system: a column of X, or a value for each row.
        `cluster` gives, in the same way, what rows share, such as a prompt, so that systems are compared in pairs. The
        table is indexed by system. It has `estimate`, `lower` and `upper`, and the `best_rank` and `worst_rank` that
        the data allow, all at 95% confidence.
        """
        return self._compute(score_table, by, cluster)

    def win_rates(self, a: Any, b: Any, cluster: Any = None) -> Any:
        """Return a leaderboard of each system's win rate in pairwise contests, in a table like that of `scores`.

        `a` and `b` give each row's two systems. The ordered classes run from "a wins" to "b wins", so a tie counts as
        half a win.
        """
        return self._compute(win_rate_table, a, b, cluster)

    def plan(self, budget: float, costs: Mapping[Any, float]) -> Any:
        """Forecast how much accuracy a budget would add to the labels, in a table by option, best first.

        `costs` has each option's price for one row, in the budget's unit. An option is "check", for exact labels on
        more random rows, or a voter's name. A voter needs a pilot: answers on the checked rows and some random ones.

        Each line has the `rows` that the whole budget buys, their `cost`, and the `gain`, with a range from `lower` to
        `upper` that is not a guarantee. For checks, `width` is the width of the accuracy's interval afterwards, and
        `accepted` the share of the rows that would be checked or accepted. An option that `needs` something first has
        no forecast. `.attrs["recommendation"]` says in a sentence what to buy.
        """
        with single_threaded_blas():
            plan = self.make_plan(budget, costs)
            plan.table.attrs["recommendation"] = plan.recommendation
        return plan.table

    def make_plan(self, budget: float, costs: Mapping[Any, float], picked_share: float = 0) -> Plan:
        """Return the `Plan` behind `plan`, which also has the forecast curves and the best purchase.

        `picked_share` is the share of new checks that would go to the least confident rows instead of random ones.
        """
        return Plan(self._audit, self._label_acceptance, budget, costs, picked_share)

    def next_votes(self, n: int, voter: Any = None) -> Array:
        """Return the positions of the `n` rows where another vote would help most, best first.

        Checked rows are chosen as often as others, which keeps the measured accuracy unbiased. With a `voter`'s name,
        the rows that it has already answered are left out.
        """
        votes = self._advice.votes
        has_voted = None if voter is None else MoreVotes(self._audit, votes, voter_index(votes, voter)).has_voted
        return self._compute(rows_to_vote_on, whole_number("n", n, 0), has_voted)

    @property
    def methods(self) -> str:
        """A paragraph for the methods section of a paper, with references."""
        return self.methods_with("")

    def methods_with(self, sentence: str) -> str:
        """Return the `methods` paragraph with `sentence` added at its end, before the references."""
        return self._compute(methods.paragraph, self.accuracy, self.voters, sentence)

    @cached_property
    def checks(self) -> Any:
        """Each checked row's answer, inclusion probability, weight and held-out class probabilities."""
        return self._compute(methods.checks_table)

    def count_checks_by(self, by: Any) -> Any:
        """Return the number of randomly drawn checks in each group of `by`.

        With too few checks overall, the result is empty. If class shares cannot be estimated without more checks,
        DimlyError is raised.
        """
        audit = self._audit
        # Totals and pooled tests measure class shares without checks, but votes and rules do not.
        if all(isinstance(source, Fallible) for source in audit.evidence.weak):
            require_random_checks(audit, MIN_CHECKS if audit.evidence.weak else 1)
        group_of_row, names = group_rows_by(audit, by)
        counts = np.bincount(group_of_row[audit.sample.rows[audit.sample.is_random_check]], minlength=len(names))
        return pd.Series(counts, names) if audit.n_random_checks >= MIN_CHECKS else pd.Series()

    def summary(self) -> dict[str, Any]:
        """Return the verdict, the accuracy table and the held-out score, as plain values for JSON."""
        return {
            **self.judgement.summary(),
            "accuracy": json.loads(self.accuracy.to_json(orient="index")),
            "held_out": None if self.score is None else asdict(self.score),
        }

    def __repr__(self) -> str:
        return self.verdict

    def _repr_html_(self) -> str:
        """Return the verdict and the first lines of the main tables as HTML, for notebooks."""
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


def sampling_priorities_of(state: State, posterior: Array, diagnosis: Any = None) -> SamplingPriorities:
    """Return the `SamplingPriorities` that decide each row's sampling probability in the next round of checks.

    Without a single-label `diagnosis`, only the confidence of `posterior` is used.
    """
    return (
        diagnosis.sampling_priorities
        if isinstance(diagnosis, Diagnosis)
        else SamplingPriorities(state.target.confidence(posterior))
    )
