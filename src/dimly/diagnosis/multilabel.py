"""Diagnose a multi-label classifier, by combining one binary diagnosis for each label."""

import json
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Label, Matrix
from dimly.diagnosis.accuracy.measured import CLASS_FIGURES, HeldOutPredictions, estimate_accuracy, estimates_table
from dimly.diagnosis.audit import Audit
from dimly.diagnosis.diagnosis import Diagnosis
from dimly.diagnosis.sources.advice import NEEDED, REMOVABLE, UNDECIDED
from dimly.diagnosis.verdict.sentences import accuracy_phrase, describe_class_sizes
from dimly.diagnosis.verdict.verdict import Verdict
from dimly.errors import format_list, short_repr
from dimly.estimation import Estimate
from dimly.kinds.rules import FALLBACK_RULE
from dimly.supervision.roles import Exact

# The statuses of a verdict, from best to worst.
_STATUSES = ("good", "caution", "bad")


class MultiLabelDiagnosis:
    """The verdict on a multi-label classifier and its diagnostic tables, as returned by `diagnose`.

    Attributes
    ----------
    labels : Each label's own binary `Diagnosis`.
    verdict : Whether to trust the result, in plain words. `judgement` has its parts.
    accuracy : How often all of a row's "labels", or all of its "predictions", are right, from random exact labels.
    by_label : Each label's share, accuracy with its 95% interval, precision, recall and status.
    annotators, rules, suspects, drivers : The tables of all the labels, combined.
    """

    def __init__(self, audits: dict[Label, Audit], budget: int) -> None:
        self._audits = audits
        self.labels = {label: Diagnosis(audit, budget) for label, audit in audits.items()}
        self.by_label = pd.DataFrame([self._label_line(label) for label in audits], pd.Index(audits, name="label"))
        self.accuracy = estimates_table({name: self._subset_accuracy(name) for name in ("labels", "predictions")})
        self.judgement = self._combine_verdicts()

    @property
    def verdict(self) -> str:
        """The verdict as text."""
        return str(self.judgement)

    @property
    def class_sizes(self) -> Any:
        """The number of rows that are given each label."""
        return pd.Series({label: diagnosis.class_sizes.iloc[1] for label, diagnosis in self.labels.items()})

    def _label_line(self, label: Label) -> dict[str, Any]:
        """Return one label's line of the `by_label` table."""
        diagnosis = self.labels[label]
        present = HeldOutPredictions.of(self._audits[label], "labels").by_class().reindex([1]).iloc[0]
        measured = diagnosis.accuracy.loc["labels"]
        return {
            "share": self._audits[label].posterior[1].mean(),
            **measured[["accuracy", "lower", "upper"]],
            "n": int(measured["n"]),
            **present[CLASS_FIGURES],
            "status": diagnosis.judgement.status,
        }

    def _subset_accuracy(self, name: str) -> Estimate:
        """Estimate the share of rows whose labels are all right (the subset accuracy).

        `name` is "labels" or "predictions". A label that is unknown on a checked row counts as right.
        """
        measured_labels = [HeldOutPredictions.of(audit, name) for audit in self._audits.values()]
        checked = [
            measured.sample
            for measured, audit in zip(measured_labels, self._audits.values(), strict=True)
            if audit.evidence.of(Exact)
        ]
        if not (checked and all(candidate.is_random_check.any() for candidate in checked)):
            return Estimate()
        sample = max(checked, key=lambda candidate: len(candidate.rows))
        right = np.ones(sample.n_rows)
        for measured in measured_labels:
            right[measured.sample.checked] *= measured.right
        confidence = np.prod([measured.confidence for measured in measured_labels], axis=0)
        return estimate_accuracy(right[sample.checked], sample, confidence, measured_labels[0].new_rows)

    def _combine_verdicts(self) -> Verdict:
        """Combine the labels' verdicts into one, which has the worst status and the findings of all."""
        verdicts = {label: diagnosis.judgement for label, diagnosis in self.labels.items()}
        worst = max(verdicts.values(), key=lambda verdict: _STATUSES.index(verdict.status))
        concerned = [label for label, verdict in verdicts.items() if verdict.headline == worst.headline]
        headline = worst.headline + (
            f" This concerns {format_list(concerned)}." if len(concerned) < len(verdicts) else ""
        )
        subset_accuracy = self.accuracy.loc["labels"]
        weakest = self.by_label["accuracy"].fillna(1).idxmin()
        sentences, confusion = worst.accuracy, []
        if subset_accuracy["n"]:
            sentences = [f"Rows are {accuracy_phrase(subset_accuracy)}, where one wrong label makes a row wrong."]
            confusion = [
                f"The least accurate label is {short_repr(weakest)}, which is "
                f"{accuracy_phrase(self.by_label.loc[weakest])}."
            ]
        labels_by_finding: dict[str, list[Label]] = defaultdict(list)
        for label, verdict in verdicts.items():
            # A label's absence needs no rule.
            remarks = self._audits[label].evidence.findings()
            omitted = [finding.text for finding in remarks if finding.code == "class_without_rule"]
            for line in (line for line in verdict.plain_findings if line not in omitted):
                labels_by_finding[line].append(label)
        findings = [
            (f"For {format_list(labels)}: " if len(labels) < len(verdicts) else "") + line
            for line, labels in labels_by_finding.items()
        ]
        assumptions = list(dict.fromkeys(line for verdict in verdicts.values() for line in verdict.assumptions))
        is_confirmed = (
            subset_accuracy["n"]
            and any(verdict.colour == "green" for verdict in verdicts.values())
            and worst.status == "good"
        )
        if subset_accuracy["n"]:
            advice = "Next: check more rows, to narrow the intervals."
        else:
            advice = "Next: check rows, to measure the accuracy."
        has_unchecked = any(np.any(audit.evidence.exact_labels() < 0) for audit in self._audits.values())
        return Verdict(
            worst.status,
            headline,
            findings,
            assumptions,
            sentences,
            [advice] if has_unchecked else worst.advice,
            "green" if is_confirmed else worst.colour,
            sizes=[describe_class_sizes(self.class_sizes, len(next(iter(self.labels.values())).unfamiliar))],
            confusion=confusion,
        )

    @property
    def encoded(self) -> Matrix:
        """The feature matrix that all the labels' models share."""
        return next(iter(self.labels.values())).encoded

    def _concat_over_labels(self, table_of: Callable[[Diagnosis], Any]) -> Any:
        """Concatenate one table from each label's diagnosis, with a `label` column."""
        tables = {label: table_of(diagnosis) for label, diagnosis in self.labels.items()}
        return pd.concat(tables, names=["label"]).reset_index("label").reset_index(drop=True)

    @cached_property
    def voters(self) -> Any:
        """A quicker `annotators` table, which leaves out the advice that needs refits."""
        return _averaged_over_labels(self._concat_over_labels(lambda diagnosis: diagnosis.voters))

    @cached_property
    def annotators(self) -> Any:
        """A line for each voter, whose `accuracy` is that of its yes or no on one label, averaged over labels."""
        return _averaged_over_labels(self._concat_over_labels(lambda diagnosis: diagnosis.annotators))

    @cached_property
    def rules(self) -> Any:
        """Each rule's coverage, overlap, conflicts and precision, for each label."""
        table = self._concat_over_labels(lambda diagnosis: diagnosis.rules)
        table = table[table["rule"] != FALLBACK_RULE]
        return table.assign(
            answer=[
                label if yes is True else f"not {label}"
                for label, yes in zip(table["label"], table["answer"], strict=True)
            ]
        )

    @cached_property
    def suspects(self) -> Any:
        """The statements with a `doubt` of at least 0.3, the most likely to be wrong first.

        `given` and `suggestion` say whether the row has the `label`.
        """
        table = self._concat_over_labels(
            lambda diagnosis: diagnosis.with_text(diagnosis.suspects.query("doubt >= 0.3"))
        )
        return table.sort_values("doubt", ascending=False, kind="stable", ignore_index=True)

    @cached_property
    def drivers(self) -> Any:
        """The words and columns that are most correlated with having each label."""
        table = self._concat_over_labels(lambda diagnosis: diagnosis.drivers[diagnosis.drivers["class"].astype(bool)])
        return table.assign(**{"class": table["label"]})

    def summary(self) -> dict[str, Any]:
        """Return the verdict, the accuracy table and `by_label`, as plain values for JSON."""
        return {
            **self.judgement.summary(),
            "accuracy": json.loads(self.accuracy.to_json(orient="index")),
            "by_label": json.loads(self.by_label.to_json(orient="index")),
        }

    def __repr__(self) -> str:
        return self.verdict

    def _repr_html_(self) -> str:
        """Return the verdict and each label's figures as HTML, for notebooks."""
        return self.judgement.as_html() + str(self.by_label.to_html(na_rep=""))


def _averaged_over_labels(voters: Any) -> Any:
    """Merge each voter's lines for the separate labels into one line.

    A voter is needed if any label needs it, and removable only if it is removable for every label.
    """
    voters = voters.drop(columns="label")
    aggregations = dict.fromkeys(voters.columns[2:], "mean") | dict.fromkeys(("copy_of", "family"), "first")
    aggregations |= {"count": "max", "checks": "max", "measured_by": "min", "about": "min", "can_drop": "all"}
    advice = {
        "advice": lambda by_label: next(value for value in (NEEDED, UNDECIDED, REMOVABLE) if value in set(by_label))
    }
    table = voters.groupby(["source", "annotator"], sort=False).agg(aggregations | advice).reset_index()
    table.loc[table["measured_by"] == "", ["accuracy", "lower", "upper", "majority_accuracy"]] = np.nan
    return table.sort_values("accuracy", ignore_index=True)
