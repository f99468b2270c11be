"""Constructors: what they accept, and how they refuse the rest."""

import numpy as np
import pandas as pd
import pytest

import dimly
from dimly import DimlyError, DimlyWarning
from dimly.supervision.evidence import classes_of, resolve_evidence

from helpers import TWO_BLOBS, objective_of

GH = list("ggghhh")


def fit(y, X=TWO_BLOBS):
    return dimly.WeakClassifier().fit(X, y)


def series(values, index):
    return pd.Series(values, index=index)


REFUSALS = {
    "lengths": (lambda: dimly.labels(["a", "b"]) + dimly.labels(["a"]), "2 rows.*has 1"),
    "length of X": (lambda: fit(["a", "b"]), "X has 6 rows.*has 2"),
    "indexes": (lambda: dimly.labels(series([0, 1], [5, 6])) + dimly.labels(series([0, 1], [6, 5])), "pandas indexes"),
    "index of X": (lambda: fit(series([0, 1] * 3, range(1, 7)), pd.DataFrame(TWO_BLOBS)), "X and y.*pandas indexes"),
    "marker": (lambda: dimly.labels(["cat", None, np.nan, "dog", "", -1]), "missing=-1"),
    "mixed types": (lambda: fit(dimly.labels([0, 1] * 3) + dimly.candidates(["0|1"] * 6)), r"mix.*classes=\["),
    "Booleans and numbers": (lambda: fit(dimly.labels([0, 1] * 3) + dimly.presence(GH, {"g": True})), "positive="),
    "flags or classes": (lambda: dimly.positives([0, 1, 0, 1], positive=0), "flags or classes"),
    "continuous": (lambda: dimly.labels([0.5, 1]), "continuous"),
    "unknown class": (lambda: dimly.labels(["cat", "dgo"], classes=["cat", "dog"]), "row 1.*Did you mean 'dog'"),
    "one class": (lambda: fit(["a"] * 6), "only one class"),
    "no labels": (lambda: fit([None] * 6), "no class"),
    "too many classes": (lambda: dimly.labels(np.arange(3000)), "limit of 2,000"),
    "noise": (lambda: fit(dimly.labels([0, 1] * 3, noise=0.6)), "no better than chance"),
    "noise table": (lambda: dimly.labels([0, 1], noise=[[0.9, 0.3], [0.1, 0.7]]), "each row must sum to 1"),
    "weight": (lambda: dimly.labels([0, 1], weight=[1, -1]), "row 1: weight is -1"),
    "weights": (lambda: dimly.labels([0, 1], weight=[1, 1, 1]), "3 values"),
    "loss": (lambda: dimly.labels([0, 1], loss="briar"), "Did you mean 'brier'"),
    "names": (lambda: dimly.labels([0], name="a") + dimly.labels([1], name="a"), "named 'a'"),
    "all excluded": (lambda: fit(dimly.excluded([None, "a|b", "a|b|c", None, None, None])), "row 2.*every class"),
    "contradiction": (lambda: fit(dimly.labels(list("aaabbb")) + dimly.candidates(list("aabbbb"))), "row 2 contradict"),
    "impossible counts": (
        lambda: fit(dimly.labels(["a", "a", None, None, None, None]) + dimly.counts(GH, {"g": {"a": 1, "b": 2}})),
        "group 'g'.*impossible",
    ),
    "impossible candidates": (
        lambda: fit(dimly.candidates(["a|b"] * 6) + dimly.counts(GH, {"h": {"a": 1, "b": 1, "c": 1}})),
        "group 'h'.*impossible",
    ),
    "impossible large group": (
        lambda: fit(
            dimly.labels(["a"] * 300 + [None] * 300) + dimly.counts([7] * 600, {7: {"a": 290, "b": 310}}), None
        ),
        "group 7.*impossible",
    ),
    "positive bag of negatives": (
        lambda: fit(dimly.labels([False] * 6) + dimly.presence(GH, {"h": True})),
        "group 'h'",
    ),
    "negative bag with a positive": (
        lambda: fit(dimly.labels([True] * 6) + dimly.presence(GH, {"h": False})),
        "group 'h'",
    ),
    "empty bag": (lambda: dimly.presence(GH, {"g": False, "empty": True}), "'empty' has no rows"),
    "results differ": (lambda: dimly.presence(GH, [1, 1, 0, 0, 0, 0], per_row=True), "group 'g'.*different"),
    "row numbers": (lambda: dimly.counts([0, 0, 1], pd.DataFrame({"a": [1, 1], "b": [1, 0]})), "set_index"),
    "shares": (lambda: fit(dimly.proportions(GH, {"h": {"a": 0.8, "b": 0.6}})), "group 'h'.*1.4"),
    "shares fall short": (lambda: fit(dimly.proportions(GH, {"h": {"a": 0.5, "b": 0.4}})), "group 'h'.*0.9"),
    "totals": (lambda: fit(dimly.counts(["g"] * 10, {"g": {"a": 8, "b": 6}}), None), "group 'g'.*14.*10.*totals="),
    "0 from 0": (lambda: dimly.counts(GH, {"z": {"a": 0, "b": 0}}), "'z' has no rows.*Remove"),
    "negative count": (lambda: dimly.counts(GH, {"g": {"a": -1}}), "group 'g'.*noise_sd="),
    "text in a table": (lambda: dimly.counts(GH, {"g": {"a": "many"}}), "'many' at 'g' in column 'a'"),
    "counts as a balance": (lambda: dimly.balance({"a": 300, "b": 700}), "not counts"),
    "crossed bounds": (lambda: dimly.intervals([[0.6, 0]], [[0.4, 1]]), "row 0.*above"),
    "unknown parent": (lambda: dimly.coarse(["pets"], {"pet": ["cat", "dog"]}), "row 0.*'pet'"),
    "cycle": (lambda: dimly.coarse(["a"], {"a": ["b"], "b": ["a"]}), "own ancestor"),
    "prior": (lambda: dimly.positives([True, False], prior=0.2), "flagged already"),
    "unknown item": (
        lambda: dimly.votes({"i": [1, 9], "a": [0, 0], "l": [0, 1]}, item="i", annotator="a", label="l", index=[1]),
        "item 9",
    ),
    "set of another width": (
        lambda: dimly.allowed(GH, {"g": dimly.Box([0, 0], [1, 1])}, classes=["a", "b", "c"]),
        "'g'",
    ),
    "membership": (lambda: dimly.Groups([[1, -1]], ["g"]), "group 'g'"),
    "infinite feature": (lambda: fit([0, 1], pd.DataFrame({"age": [1, np.inf]})), "'age', row 1.*infinite"),
    "long votes in another order": (
        lambda: fit(
            dimly.votes({"i": [1, 0], "a": 0, "l": [0, 1]}, item="i", annotator="a", label="l"),
            pd.DataFrame([1, 2], [1, 0]),
        ),
        "index=X.index",
    ),
    "long votes as wide": (lambda: dimly.votes({"task": ["t"], "worker": ["w"], "label": ["a"]}), "item="),
    "cut group": (lambda: dimly.presence(GH, {"g": True})[:2], "group 'g'.*EvidenceKFold"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_bad_input_names_the_place_and_the_fix(case):
    attempt, message = REFUSALS[case]
    with pytest.raises(DimlyError, match=message):
        attempt()


def same_objective(one, other):
    scores = np.random.default_rng(0).normal(size=(len(classes_of(one)), len(one)))
    return classes_of(one) == classes_of(other) and np.allclose(
        objective_of(one)(scores)[1], objective_of(other)(scores)[1]
    )


def test_spellings_of_the_same_sets_agree():
    sets = dimly.candidates(["a|b", "c", None])
    table = [[True, True, False], [False, False, True], [False, False, False]]
    assert same_objective(sets, dimly.candidates([{"a", "b"}, ["c"], []]))
    assert same_objective(sets, dimly.candidates(table, classes=list("abc")))
    assert same_objective(sets, dimly.candidates(pd.DataFrame(table, columns=list("abc"))[list("cba")]))
    assert same_objective(sets, dimly.excluded(["c", "a | b", ""]))
    assert same_objective(sets, dimly.coarse(["ab", "c", None], {"all": {"ab": ["a", "b"], "c": []}}))
    assert same_objective(sets, dimly.coarse(["ab", "c", None], {"all": ["ab", "c"], "ab": ["a", "b"]}))


def test_long_and_wide_votes_agree():
    long = pd.DataFrame({"task": list("yxxz"), "who": list("ppqq"), "said": ["b", "a", "a|b", "-1"]})
    wide = {"p": ["b", None, "a"], "q": [None, None, "a|b"]}
    keywords = {"item": "task", "annotator": "who", "label": "said", "index": list("yzx"), "missing": -1}
    assert same_objective(dimly.votes(long, **keywords), dimly.votes(wide))


def test_a_bag_of_one_is_a_label_and_shares_are_counts():
    assert same_objective(dimly.presence([1, 2], {1: True, 2: False}), dimly.labels([True, False]))
    shares = dimly.proportions(GH, {"g": {"a": 0.33, "b": 0.67}, "h": {"a": 1}})
    assert same_objective(shares, dimly.counts(GH, {"h": {"a": 3, "b": 0}, "g": {"a": 1, "b": 2}}))


def test_rounded_percentages_are_noted():
    with pytest.warns(DimlyWarning) as caught:
        evidence = resolve_evidence(dimly.proportions(GH, {"g": dict.fromkeys("abc", 33.3)}), 6)
    assert "percentages" in str(caught[0].message)
    np.testing.assert_allclose(evidence.sources[0].counts, 1)


def test_classes_are_the_sorted_union_with_whole_floats_as_integers():
    y = dimly.labels([2.0, np.nan]) + dimly.candidates(["10|2", None], classes=[2, 10]) + dimly.balance({1: 0.2})
    assert classes_of(y) == (1, 2, 10) and {type(label) for label in classes_of(y)} == {int}


def test_minus_one_is_a_class_with_a_warning_where_it_looks_like_a_marker(recwarn):
    assert classes_of(dimly.labels([-1, 1])) == (-1, 1) and not recwarn
    with pytest.warns(DimlyWarning, match="missing=-1"):
        assert classes_of(dimly.labels([-1, 0, 1])) == (-1, 0, 1)


@pytest.mark.parametrize(
    ("odd", "message"), [("A", "case or spacing"), ("nan", "missing='nan'"), ("a,b", r"a\|b"), ("['a', 'b']", r"a\|b")]
)
def test_accidental_classes_are_pointed_out(odd, message):
    with pytest.warns(DimlyWarning, match=message):
        fit(dimly.candidates([*"aabbb", odd]))


def test_other_natural_spellings():
    assert same_objective(dimly.candidates([[1, 0, 0], [0, 1, 1]]), dimly.candidates([{0}, {1, 2}]))
    assert same_objective(dimly.labels(np.ma.array([0, 9, 1], mask=[0, 1, 0])), dimly.labels([0, None, 1]))
    assert same_objective(
        dimly.positives([None, True, None], prior=0.5), dimly.positives([False, True, False], prior=0.5)
    )
    assert same_objective(dimly.intervals([[0.8, 0]], None), dimly.intervals([[0.8, 0]], [[1, 1]]))


def test_supervision_keeps_no_link_to_its_inputs():
    table, weight = np.array([[0.7, 0.3]]), np.array([2.0])
    y = dimly.soft(table, weight=weight)
    table[:], weight[:] = 0.5, 9
    assert y.sources[0].lower.tolist() == [[0.7, 0.3]] and y.sources[0].weight.tolist() == [2]


def test_slices_keep_classes_whole_groups_and_the_balance():
    y = dimly.labels(list("abcabc")) + dimly.counts(GH, {"g": {"a": 1}, "h": {"b": 1}}) + dimly.balance({"a": 0.3})
    part = y[np.array([5, 3, 4]), ...]
    assert part.shape == (3,) and [len(source) for source in part.sources] == [3, 1, 1]
    assert list(part.sources[1].groups.ids) == ["h"]
    assert classes_of(dimly.labels(list("abc"))[:1]) == tuple("abc")
    assert np.asarray(y).dtype == object


def test_margins_become_a_row_for_each_cell():
    X, groups = dimly.from_margins(pd.DataFrame({"a": [30, 0], "b": [10, 5]}, index=["n", "s"]))
    assert X["kind"].tolist() == list("abab") and X["share_a"].tolist() == [0.75, 0.75, 0, 0]
    assert groups.membership.toarray().tolist() == [[30, 10, 0, 0], [0, 0, 0, 5]]


def test_a_rule_may_be_named_like_a_column_of_the_long_form():
    table = pd.DataFrame({"item": ["a", None, "a"], "task": [None, "b", None]})
    assert len(dimly.rules(table)) == 3
    with pytest.raises(dimly.DimlyError, match="long form"):
        dimly.votes(table)


def test_one_sided_intervals_may_have_blanks():
    lower = pd.DataFrame({"a": [0.8, None, None], "b": [None, 0.8, None]}, dtype=object)
    model = dimly.WeakClassifier().fit(None, dimly.intervals(lower, None))
    assert model.posterior_[:2].argmax(axis=1).tolist() == [0, 1]


def test_votes_may_come_from_an_iterator():
    assert len(dimly.votes(zip("aab", "abb", strict=True))) == 3
