"""The diagnosis of several labels a row."""

import json
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Label, Matrix
from dimly.diagnosis.accuracy.measured import CLASS_FIGURES, Measured, accuracy_of, estimates_table
from dimly.diagnosis.audit import Audit
from dimly.diagnosis.diagnosis import Diagnosis
from dimly.diagnosis.sources.advice import NEEDED, REMOVABLE, UNDECIDED
from dimly.diagnosis.verdict.sentences import how_right, sizes_in_words
from dimly.diagnosis.verdict.verdict import Verdict
from dimly.errors import listed, shown
from dimly.estimation import Estimate
from dimly.kinds.rules import SILENCE
from dimly.supervision.roles import Exact

_STATUSES = ("good", "caution", "bad")


class MultiLabelDiagnosis:
    """`labels` has each label's own `Diagnosis`.

    Attributes
    ----------
    verdict : in plain words, with its parts in `judgement`
    accuracy : how often all of a row's "labels", or its "predictions", are right, from random exact labels
    by_label : each label's share, accuracy with its 95% interval, precision, recall and status
    annotators, rules, suspects, drivers : the labels' tables together
    """

    def __init__(self, audits: dict[Label, Audit], budget: int) -> None:
        self._audits = audits
        self.labels = {label: Diagnosis(audit, budget) for label, audit in audits.items()}
        self.by_label = pd.DataFrame([self._line(label) for label in audits], pd.Index(audits, name="label"))
        self.accuracy = estimates_table({name: self._whole_rows(name) for name in ("labels", "predictions")})
        self.judgement = self._verdict()

    @property
    def verdict(self) -> str:
        return str(self.judgement)

    @property
    def class_sizes(self) -> Any:
        """How many rows are given each label."""
        return pd.Series({label: diagnosis.class_sizes.iloc[1] for label, diagnosis in self.labels.items()})

    def _line(self, label: Label) -> dict[str, Any]:
        one = self.labels[label]
        present = Measured.of(self._audits[label], "labels").by_class().reindex([1]).iloc[0]
        measured = one.accuracy.loc["labels"]
        return {
            "share": self._audits[label].posterior[1].mean(),
            **measured[["accuracy", "lower", "upper"]],
            "n": int(measured["n"]),
            **present[CLASS_FIGURES],
            "status": one.judgement.status,
        }

    def _whole_rows(self, name: str) -> Estimate:
        """A label that is not known on a checked row is taken for right."""
        labels = [Measured.of(audit, name) for audit in self._audits.values()]
        checked = [
            one.sample for one, audit in zip(labels, self._audits.values(), strict=True) if audit.evidence.of(Exact)
        ]
        if not (checked and all(one.measures.any() for one in checked)):
            return Estimate()
        sample = max(checked, key=lambda one: len(one.rows))
        right = np.ones(sample.n_rows)
        for one in labels:
            right[one.sample.checked] *= one.right
        confidence = np.prod([one.confidence for one in labels], axis=0)
        return accuracy_of(right[sample.checked], sample, confidence, labels[0].new_rows)

    def _verdict(self) -> Verdict:
        verdicts = {label: one.judgement for label, one in self.labels.items()}
        worst = max(verdicts.values(), key=lambda one: _STATUSES.index(one.status))
        concerned = [label for label, one in verdicts.items() if one.headline == worst.headline]
        headline = worst.headline + (f" This concerns {listed(concerned)}." if len(concerned) < len(verdicts) else "")
        whole = self.accuracy.loc["labels"]
        weakest = self.by_label["accuracy"].fillna(1).idxmin()
        sentences, confusion = worst.accuracy, []
        if whole["n"]:
            sentences = [f"Rows, with all their labels, are {how_right(whole)}."]
            confusion = [f"The weakest label is {shown(weakest)}, which is {how_right(self.by_label.loc[weakest])}."]
        said: dict[str, list[Label]] = defaultdict(list)
        for label, one in verdicts.items():
            for line in one.plain_findings:
                said[line].append(label)
        findings = [(f"For {listed(own)}: " if len(own) < len(verdicts) else "") + line for line, own in said.items()]
        assumptions = list(dict.fromkeys(line for one in verdicts.values() for line in one.assumptions))
        is_confirmed = whole["n"] and any(one.colour == "green" for one in verdicts.values()) and worst.status == "good"
        advice = (
            f"Next: check {'more rows, to narrow the intervals' if whole['n'] else 'rows, to measure the accuracy'}."
        )
        has_unchecked = any(np.any(audit.evidence.exact_labels() < 0) for audit in self._audits.values())
        return Verdict(
            worst.status,
            headline,
            findings,
            assumptions,
            sentences,
            [advice] if has_unchecked else worst.advice,
            "green" if is_confirmed else worst.colour,
            sizes=[sizes_in_words(self.class_sizes, len(next(iter(self.labels.values())).unfamiliar))],
            confusion=confusion,
        )

    @property
    def encoded(self) -> Matrix:
        return next(iter(self.labels.values())).encoded

    def _together(self, table_of: Callable[[Diagnosis], Any]) -> Any:
        tables = {label: table_of(one) for label, one in self.labels.items()}
        return pd.concat(tables, names=["label"]).reset_index("label").reset_index(drop=True)

    @cached_property
    def voters(self) -> Any:
        """`annotators` without the advice that takes refits."""
        return _averaged_over_labels(self._together(lambda diagnosis: diagnosis.voters))

    @cached_property
    def annotators(self) -> Any:
        """`accuracy` is of a voter's yes or no on one label, averaged over the labels."""
        return _averaged_over_labels(self._together(lambda diagnosis: diagnosis.annotators))

    @cached_property
    def rules(self) -> Any:
        table = self._together(lambda one: one.rules)
        table = table[table["rule"] != SILENCE]
        return table.assign(
            answer=[
                label if yes is True else f"not {label}"
                for label, yes in zip(table["label"], table["answer"], strict=True)
            ]
        )

    @cached_property
    def suspects(self) -> Any:
        """`given` and `suggestion` say whether the row has the `label`."""
        table = self._together(lambda one: one.with_text(one.suspects.query("doubt >= 0.3")))
        return table.sort_values("doubt", ascending=False, kind="stable", ignore_index=True)

    @cached_property
    def drivers(self) -> Any:
        table = self._together(lambda one: one.drivers[one.drivers["class"].astype(bool)])
        return table.assign(**{"class": table["label"]})

    def summary(self) -> dict[str, Any]:
        return {
            **self.judgement.summary(),
            "accuracy": json.loads(self.accuracy.to_json(orient="index")),
            "by_label": json.loads(self.by_label.to_json(orient="index")),
        }

    def __repr__(self) -> str:
        return self.verdict

    def _repr_html_(self) -> str:
        return self.judgement.as_html() + str(self.by_label.to_html(na_rep=""))


def _averaged_over_labels(voters: Any) -> Any:
    """Return one line for each voter. It is needed if any label needs it, and removable if all can do without it."""
    voters = voters.drop(columns="label")
    how = dict.fromkeys(voters.columns[2:], "mean") | dict.fromkeys(("copy_of", "family"), "first")
    how |= {"count": "max", "checks": "max", "measured_by": "min", "about": "min", "can_drop": "all"}
    advice = {"advice": lambda said: next(one for one in (NEEDED, UNDECIDED, REMOVABLE) if one in set(said))}
    table = voters.groupby(["source", "annotator"], sort=False).agg(how | advice).reset_index()
    table.loc[table["measured_by"] == "", ["accuracy", "lower", "upper", "majority_accuracy"]] = np.nan
    return table.sort_values("accuracy", ignore_index=True)
