"""Estimates for a paper, against statsmodels and against simulated truths."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.special import expit
from sklearn.metrics import cohen_kappa_score

import dimly
from benchmarks.figures import coefficients_hold
from dimly.estimation import Sample
from dimly.estimation.regression import Regression, RegressionDesign, checks_needed_for_width

from helpers import read_text_table, refused, run

pytestmark = pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")


def survey(n_rows=1200, n_checked=250, seed=0):
    """The voter errs toward "yes" in the south, which hides the true gap."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"age": rng.normal(size=n_rows), "region": rng.choice(["north", "south"], n_rows)})
    is_yes = rng.random(n_rows) < expit(0.5 * table["age"] - (table["region"] == "south"))
    said = np.where(rng.random(n_rows) < 0.05, ~is_yes, is_yes) | (table["region"] == "south") & (
        rng.random(n_rows) < 0.3
    )
    table = table.assign(
        truth=np.where(is_yes, "yes", "no"), llm=np.where(said, "yes", "no"), town=rng.integers(60, size=n_rows)
    )
    return table.assign(
        pay=is_yes + rng.normal(size=n_rows), checked=table["truth"].where(rng.permutation(n_rows) < n_checked)
    )


def diagnosed(table):
    y = dimly.votes(table[["llm"]]) + dimly.labels(table["checked"])
    return dimly.diagnose(dimly.WeakClassifier("linear").fit(table[["age"]], y), table[["age"]], y)


@pytest.mark.parametrize("cluster", [None, "town"])
@pytest.mark.parametrize(
    ("formula", "family"), [("I((label == 'yes') * 1) ~ age + region", "logistic"), ("pay ~ label * age", "linear")]
)
def test_with_every_row_checked_it_is_statsmodels(formula, family, cluster):
    table = survey(400, 400)
    found = diagnosed(table).regression(formula, table, family=family, cluster=cluster)
    errors = {"cov_type": "cluster", "cov_kwds": {"groups": table[cluster]}} if cluster else {"cov_type": "HC0"}
    theirs = (smf.logit if family == "logistic" else smf.ols)(formula, table.assign(label=table["truth"])).fit(**errors)
    assert np.allclose(found["estimate"], theirs.params[found.index]) and np.allclose(
        found["error"], theirs.bse[found.index]
    )
    assert cluster or np.allclose(found[["lower", "upper"]], theirs.conf_int().loc[found.index])


@pytest.mark.grid(every=3)
@pytest.mark.parametrize("case", ["good", "misleading", "targeted", "as a predictor", "skips"])
def test_the_intervals_hold_however_wrong_the_probabilities_are(case):
    rng, held, ratios, n = np.random.default_rng(0), [], [], 1500
    for _ in range(150):
        x = rng.random(n) < 0.3
        truth = (rng.random(n) < expit(x - 0.5)) * 1
        p = (
            np.where(x, 0.95, 0.5 - 0.4 * truth)
            if case == "misleading"
            else expit(3 * truth - 1.5 + x + rng.normal(size=n))
        )
        terms, outcome = np.array([np.column_stack([np.ones(n), x])] * 2), np.outer([0, 1], np.ones(n))
        if case == "as a predictor":
            terms[0, :, 1], terms[1, :, 1], outcome = 0, 1, np.array([truth + rng.normal(size=n)] * 2)
        chance = 0.05 + 0.25 * (p > 0.7) if case == "targeted" else np.full(n, 0.12)
        rows = np.flatnonzero(rng.random(n) < chance)
        answered = ~((case == "skips") & x[rows] & (truth[rows] == 1) & (rng.random(len(rows)) < 0.3))
        sample = Sample(rows, 0 * rows, chance[rows], answered, np.zeros(n, dtype=int))
        regression = Regression(
            RegressionDesign(terms, outcome, case != "as a predictor"),
            truth[sample.checked],
            sample,
            np.column_stack([1 - p, p]),
        )
        found = regression.corrected()
        held.append(found.lower[1] <= 1 <= found.upper[1])
        ratios.append(found.error[1] / regression.from_checks_alone().error[1])
    assert np.mean(held) >= 0.92 and max(ratios) < 1.05 and (case != "good" or np.mean(ratios) < 0.8)


def test_the_checks_for_a_width_are_about_right():
    rng, n = np.random.default_rng(0), 20_000
    truth, model = rng.integers(2, size=n), RegressionDesign(np.ones((2, n, 1)), np.outer([0, 1], np.ones(n)), False)

    def found(count):
        return Regression(
            model, truth[:count], Sample.of(np.arange(count), count / n, n), np.full((n, 2), 0.5)
        ).corrected()

    after = found(200 + int(checks_needed_for_width(0.05, found(200), 200, n)[0]))
    assert after.upper - after.lower == pytest.approx(0.05, rel=0.05) and np.isinf(
        checks_needed_for_width(0.01, after, 1500, n)
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path, table = tmp_path_factory.mktemp("survey"), survey()
    is_open = table["checked"].isna()
    table["island"] = np.where(is_open & (table.index < 40), "far", "near")
    table.assign(
        gappy=table["age"].where(table.index != 7), twice=2 * table["age"], sure=table["truth"] == "yes"
    ).to_csv(path / "rows.csv", index=False)
    ignored = " ".join(
        f"--ignore {name}" for name in ("truth", "region", "town", "pay", "island", "gappy", "twice", "sure")
    )
    run(f"fit {path / 'rows.csv'} --vote llm --label checked {ignored} --model linear --seed 3 --out {path / 'out'}")
    return path / "out"


def test_the_command_corrects_what_the_weak_labels_get_wrong(folder, capsys):
    run(f"""estimate {folder} --formula "I(label == 'yes') ~ age + region" --family logistic --width 0.7""")
    found, table = pd.read_csv(folder / "estimates.csv").set_index("term").loc["region[T.south]"], survey()
    assert found["lower"] < -1 < found["upper"] < found["weak_alone"] and found["worth"] > 1.3 * 250
    assert "more checks" in capsys.readouterr().out and "<svg" in (folder / "estimates.html").read_text()
    methods, checked = (folder / "methods.md").read_text(), table.dropna()
    accuracy, kappa = np.mean(checked["llm"] == checked["truth"]), cohen_kappa_score(checked["llm"], checked["truth"])
    for fact in (
        "250 rows were drawn uniformly at random; none",
        f"'llm' {accuracy:.1%} (Cohen's kappa {kappa:.2f}",
        f"dimly {dimly.__version__} (seed 3)",
        "logistic regression",
    ):
        assert fact in methods
    checks = pd.read_csv(folder / "checks.csv")
    assert checks["answer"].tolist() == checked["truth"].tolist() and np.allclose(checks["chance"], 250 / 1200)
    assert 0.5 < np.mean((checks["p_yes"] > 0.5) == (checks["answer"] == "yes")) < 0.95


def test_shares_and_their_difference(folder, capsys):
    run(f"estimate {folder} --by region --between north,south")
    found, table = read_text_table(folder / "estimates.csv").set_index(["group", "class"]), survey()
    north, south = (table["truth"] == "yes").groupby(table["region"]).mean()
    assert (
        float(found["lower"]["north less south", "yes"])
        < north - south
        < float(found["upper"]["north less south", "yes"])
    )
    assert "trust" not in capsys.readouterr().out + Path(folder, "estimates.html").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--formula \"I(label == 'yes') ~ aeg\"", "Did you mean 'age'"),
        ("--formula \"I(label == 'Yes') ~ age\"", "`label` is one of 'no', 'yes'"),
        ("--formula \"I(label == 'yes') ~ gappy\"", "line 9"),
        ("--formula \"I(label == 'yes') ~ age + twice\"", "'twice' is constant, or follows"),
        ("--formula \"I(label == 'yes') ~ island\"", "no check bears on it"),
        ("--formula \"I(label == 'yes') ~ age + sure\" --family logistic", "separates the outcome"),
        ("--formula 'label ~ age'", "one number as its outcome"),
        ("--formula 'pay ~ label +'", "cannot be used"),
        ("--formula 'pay ~ label' --cluster region", "2 cluster(s)"),
        ("--by island --between far,near", "No checked row has 'island' = 'far'"),
        ("--by region --between north,west", "no group 'west'"),
        ("--by region --family linear", "--family goes with --formula"),
    ],
)
def test_each_refusal_names_its_cause(folder, flags, message, capsys):
    assert message in refused(f"estimate {folder} {flags}", capsys)


def test_without_checks_nothing_is_claimed():
    diagnosis = diagnosed(table := survey(300, 10))
    assert "too few checks" in diagnosis.methods and "PPI++" not in diagnosis.methods
    with pytest.raises(dimly.DimlyError, match="needs 20"):
        diagnosis.regression("pay ~ label", table)


@pytest.mark.grid(every=4)
@pytest.mark.parametrize("accuracy", [0.94, 0.98])
@pytest.mark.parametrize("n_checks", [100, 500])
def test_the_intervals_hold_where_good_weak_labels_err_in_one_direction(accuracy, n_checks):
    rng = np.random.default_rng(0)
    assert np.mean([coefficients_hold(accuracy, n_checks, "one way", "linear", rng) for _ in range(150)]) >= 0.92


def test_a_class_that_is_never_the_likeliest_still_has_its_term():
    rng = np.random.default_rng(0)
    truth = rng.choice([1, 2, 3], 1500, p=[0.45, 0.43, 0.12])
    table = pd.DataFrame({"pay": np.array([0, 0, 1, 4])[truth] + rng.normal(size=1500)})
    y = dimly.votes(np.where(truth == 3, rng.integers(1, 3, 1500), truth)[:, None])
    y += dimly.labels(np.where(np.arange(1500) < 300, truth, None))
    diagnosis = dimly.diagnose(model := dimly.WeakClassifier().fit(None, y), None, y)
    assert 3 not in model.classes_[model.posterior_[300:].argmax(axis=1)]
    found = diagnosis.regression("pay ~ C(label)", table)
    assert len(found) == 3 and np.all((found["lower"] <= [0, 1, 4]) & (found["upper"] >= [0, 1, 4]))


@pytest.mark.parametrize("family", ["linear", "logistic"])
def test_levels_without_checks_are_marked_and_the_other_terms_estimated(family):
    table, sizes = survey(2400, 400), 1 / np.arange(1, 29)
    table["town"] = np.random.default_rng(0).choice(28, 2400, p=sizes / sizes.sum())
    table.loc[table.index[table["checked"].isna()][:30], "town"] = np.repeat([28, 29], 15)
    formula, fit = "I((label == 'yes') * 1) ~ age + C(town)", smf.logit if family == "logistic" else smf.ols
    found = diagnosed(table).regression(formula, table, family=family)
    unchecked = {*table["town"]} - {*table.dropna()["town"]}
    assert set(found.index[found["note"] == "no check bears on it"]) == {f"C(town)[T.{town}]" for town in unchecked}
    assert found["estimate"].isna().equals(found["note"] != "") and found.attrs["rows_left_out"] >= 30
    given, true = found.dropna(), fit(formula, table.assign(label=table["truth"])).fit().params
    holds = (given["lower"] <= true[given.index]) & (true[given.index] <= given["upper"])
    assert len(given) >= 22 and holds["age"] and holds.mean() >= 0.9


def test_the_command_shows_why_a_term_has_no_figure(folder, capsys):
    run(f"""estimate {folder} --formula "I(label == 'yes') ~ age + C(town)" --width 0.5""")
    found, page = pd.read_csv(folder / "estimates.csv").set_index("term"), (folder / "estimates.html").read_text()
    assert found["estimate"].notna()["age"] and "too few checks bear on it" in page
    assert "nan" not in capsys.readouterr().out.split()
