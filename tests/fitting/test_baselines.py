"""Labels are never worse than those given, and never much surer than they are right. All votes are simulated."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score

import dimly
from benchmarks.sweep import PANELS, compared, votes_on
from dimly import WeakClassifier

pytestmark = pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")
FILLER = ["please", "help", "with", "my", "the", "today", "again", "still", "order", "account", "can", "you"]


def texts_of(truth, seed=0, n_words=6):
    """Each has one of its class's words, which another class shares, and one of any class."""
    rng, n_classes = np.random.default_rng(seed), truth.max() + 1

    def word(label):
        return f"w{(label * n_words // 2 + rng.integers(n_words)) % (n_classes * n_words // 2 + n_words)}x"

    lines = [[word(one), word(one), word(rng.integers(n_classes)), *rng.choice(FILLER, 4)] for one in truth]
    return pd.DataFrame({"text": list(map(" ".join, lines))})


def labels_of(model):
    return model.classes_[model.posterior_.argmax(axis=1)]


@pytest.mark.long
@pytest.mark.grid(every=4)
@pytest.mark.parametrize(
    ("n_classes", "each", "voters"),
    [(60, 6, "one good voter"), (60, 6, "one fair voter"), (2, 5, "one fair voter"), (2, 150, "one fair voter")]
    + [(8, 20, voters) for voters in list(PANELS)[2:]],
)
def test_a_slice_of_the_sweep(n_classes, each, voters):
    truth = np.repeat(np.arange(n_classes), np.geomspace(2 * each, each / 2, n_classes).astype(int))
    votes = votes_on(truth, PANELS[voters], np.random.default_rng(0))
    ours, majority, _, error, confidence = compared(texts_of(truth), truth, votes)
    assert ours >= majority - max(0.02, error)
    assert confidence < ours + 0.15 or len(truth) < 50


@pytest.mark.parametrize(
    ("n_rows", "n_classes", "share", "apart", "n_voters"),
    [
        (3000, 2, 0.03, None, 1),
        (300, 2, 0.04, None, 8),
        (3000, 2, 0.01, 0, 1),
        (3000, 2, 0.01, 1, 1),
        (3000, 4, 0.02, 1, 1),
    ],
)
def test_a_rare_class_is_not_taken_for_noise(n_rows, n_classes, share, apart, n_voters):
    """Each row has one vote, and the features are absent, useless or weak."""
    rng, rare = np.random.default_rng(0), n_classes - 1
    truth, luck = np.where(rng.random(n_rows) < share, rare, rng.integers(0, rare, n_rows)), rng.random(n_rows)
    given = np.where(truth == rare, np.where(luck < 0.15, 0, rare), np.where(luck < 0.3 * share, rare, truth))
    X = None if apart is None else rng.normal(size=(n_rows, 5)) + apart * np.eye(5)[truth]
    votes = np.where(rng.integers(0, n_voters, (n_rows, 1)) == np.arange(n_voters), given[:, None], None)
    labels = labels_of(WeakClassifier().fit(X, dimly.votes(votes)))
    assert f1_score(truth == rare, labels == rare) > f1_score(truth == rare, given == rare) - 0.03


@pytest.mark.long
@pytest.mark.parametrize("seed", [2, 5])
def test_a_class_is_not_taken_for_its_neighbours_noise(seed):
    truth = np.repeat(np.arange(8), np.geomspace(40, 10, 8).astype(int))
    votes = votes_on(truth, PANELS["one voter who names the neighbour"], np.random.default_rng(seed))
    labels = labels_of(dimly.WeakClassifier().fit(texts_of(truth), dimly.votes(votes)))
    assert set(labels) == set(truth) and np.mean(labels == truth) > np.mean(votes[:, 0] == truth) - 0.02


def test_judges_who_share_most_errors_are_not_taken_to_confuse_classes():
    rng = np.random.default_rng(0)
    truth = rng.choice(4, 1500, p=[0.45, 0.28, 0.18, 0.09])
    panel = np.where(rng.random((1500, 1)) < 0.6, truth[:, None], rng.integers(4, size=(1500, 1))).repeat(12, axis=1)
    camp = np.where(rng.random((1500, 2)) < 0.3, np.minimum(panel[:, :2] + 1, 3), panel[:, :2]).repeat(6, axis=1)
    votes = np.where(rng.random(camp.shape) < 0.05, rng.integers(4, size=camp.shape), camp)
    for table in dimly.WeakClassifier().fit(None, dimly.votes(votes)).state_.sources["votes"].tables:
        assert np.ptp(table[~np.eye(4, dtype=bool)]) < 0.01 and np.diag(table).min() > 0.5


@pytest.mark.long
def test_the_features_mend_a_lone_voter_where_they_know_more():
    truth = np.repeat(np.arange(30), 30)
    ours, given, *_ = compared(texts_of(truth), truth, votes_on(truth, [0.7], np.random.default_rng(0)))
    assert ours > given + 0.05


def test_a_lone_voter_whom_the_features_cannot_check_is_not_taken_at_its_word():
    rng = np.random.default_rng(0)
    truth = rng.integers(2, size=600)
    noise = texts_of(rng.integers(9, size=600))
    ours, given, _, _, confidence = compared(noise, truth, votes_on(truth, [0.4], rng))
    assert ours >= given - 0.02 and confidence < 0.85


@pytest.mark.parametrize("n_constant", [12, 16])
def test_workers_who_always_give_the_first_answer_are_named_and_do_no_harm(n_constant):
    rng = np.random.default_rng(0)
    truth = rng.integers(4, size=800)
    votes = votes_on(truth, [0.75] * (40 - n_constant) + ["constant"] * n_constant, rng)
    ours, majority, plain, *_ = compared(None, truth, votes)
    assert ours > max(majority + 0.05, plain - 0.03)
    y = dimly.votes(pd.DataFrame(votes).add_prefix("w"), missing=-1)
    (line,) = [
        one for one in dimly.diagnose(WeakClassifier().fit(None, y), None, y).verdict.splitlines() if "always" in one
    ]
    assert [f"'w{i}'" in line for i in range(40)] == [i >= 40 - n_constant for i in range(40)]


def test_sparse_rules_passed_as_votes_give_what_rules_give():
    rng = np.random.default_rng(0)
    truth = rng.integers(4, size=500)
    fired = np.column_stack(
        [np.where(rng.random(500) < np.where(truth == k % 4, 0.2, 0.02), k % 4, -1) for k in range(12)]
    )
    as_rules, as_votes = (WeakClassifier().fit(None, kind(fired, missing=-1)) for kind in (dimly.rules, dimly.votes))
    assert np.allclose(as_rules.posterior_, as_votes.posterior_)


@pytest.mark.long
def test_copies_of_a_text_share_their_evidence_and_equal_categories_do_not():
    truth = np.tile(np.arange(120) % 4, 5)
    texts = pd.concat([texts_of(np.random.default_rng(1).integers(4, size=120))] * 5, ignore_index=True)
    votes = votes_on(truth, [0.67], np.random.default_rng(0))
    ours, given, *_ = compared(texts, truth, votes)
    assert given < 0.8 and ours > 0.9
    truth = np.random.default_rng(2).integers(4, size=600)
    votes = votes_on(truth, [0.9], np.random.default_rng(0))
    for equal_rows in (pd.DataFrame({"shop": np.tile(list("abcdef"), 100)}), texts):
        ours, given, *_ = compared(equal_rows, truth, votes)
        assert ours >= given - 0.02


def test_a_class_that_came_after_the_answers_is_found():
    rng = np.random.default_rng(0)
    truth = np.append(rng.integers(4, size=400), [4] * 50)
    table = texts_of(3 * truth)
    keywords = dimly.keywords(table["text"], {k: [f"w{9 * k + i}x" for i in range(3)] for k in range(5)})
    answers = dimly.labels(np.where(np.arange(450) < 150, truth, -1), missing=-1)
    without, beside = (labels_of(WeakClassifier().fit(table, y)) for y in (keywords, keywords + answers))
    assert np.sum(beside[400:] == 4) >= 0.85 * np.sum(without[400:] == 4) > 30
    assert np.mean(beside == truth) > np.mean(without == truth)


def test_fallible_sources_alone_do_not_blame_each_other():
    truth = np.arange(400) % 4
    table, rng = texts_of(3 * truth), np.random.default_rng(0)
    y = dimly.votes(votes_on(truth, [0.9], rng), name="good") + dimly.votes((truth[:, None] + 1) % 4, name="bad")
    flags = dimly.diagnose(WeakClassifier().fit(table, y), table, y).sources["flag"]
    assert not flags.str.contains("harms").any()


def test_labels_that_were_measured_to_be_good_get_no_red_verdict():
    rng = np.random.default_rng(0)
    truth, X = rng.integers(2, size=400), rng.normal(size=(400, 3))
    y = dimly.votes(votes_on(truth, [0.9] * 3, rng)) + dimly.labels(
        np.where(np.arange(400) < 60, truth, -1), missing=-1
    )
    verdict = dimly.diagnose(WeakClassifier().fit(X, y), X, y).verdict
    assert verdict.startswith("Take care: the labels hold up, but for new rows the model is no better")


@pytest.mark.parametrize("signs", [["refund", "parcel", "password"], ["😀", "😡", "😢"], [":)", ":(", ":/"]])
def test_very_short_texts_and_emoji_are_read(signs):
    rng = np.random.default_rng(0)
    truth = rng.integers(3, size=400)
    words = [f"{one}{end}" for one in FILLER for end in "aeiou"]
    table = pd.DataFrame({"text": [" ".join([*rng.choice(words, rng.integers(3)), signs[k]]) for k in truth]})
    assert WeakClassifier().fit(table[:200], truth[:200]).score(table[200:], truth[200:]) > 0.98


def test_a_keyword_model_grows_in_step_with_its_classes(tmp_path):
    for n_classes in (100, 400):
        truth = np.arange(800) % n_classes
        table = pd.DataFrame({"text": [f"please help with w{k}x{i // 400} thanks" for i, k in enumerate(truth)]})
        y = dimly.keywords(table["text"], {k: [f"w{k}x0", f"w{k}x1"] for k in range(n_classes)})
        WeakClassifier(effort="quick").fit(table, y).save(tmp_path / f"{n_classes}.dimly")
    few, many = ((tmp_path / f"{n}.dimly").stat().st_size for n in (100, 400))
    assert many < min(16 * few, 2e7)


@pytest.mark.long
def test_heavy_noise_is_found_where_one_class_has_many_sure_rows():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30_000, 1))
    chance = 1 / (1 + np.exp(2 - 2 * X[:, 0]))
    given = (rng.random(len(X)) < chance) ^ (rng.random(len(X)) < 0.4)
    model = dimly.WeakClassifier("linear").fit(X, dimly.labels(given, noise="estimate"))
    assert np.abs(model.predict_proba(X)[:, 1] - chance).mean() < 0.1
