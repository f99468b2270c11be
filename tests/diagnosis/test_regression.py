"""Estimates for a paper, against statsmodels and against simulated truths."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.special import expit
from sklearn.metrics import cohen_kappa_score

import dimly
from dimly.estimation import Sample
from dimly.estimation.regression import Model, Regression, checks_for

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
            Model(terms, outcome, case != "as a predictor"), truth[sample.checked], sample, np.column_stack([1 - p, p])
        )
        found = regression.corrected()
        held.append(found.lower[1] <= 1 <= found.upper[1])
        ratios.append(found.error[1] / regression.from_checks_alone().error[1])
    assert np.mean(held) >= 0.92 and max(ratios) < 1.05 and (case != "good" or np.mean(ratios) < 0.8)


def test_the_checks_for_a_width_are_about_right():
    rng, n = np.random.default_rng(0), 20_000
    truth, model = rng.integers(2, size=n), Model(np.ones((2, n, 1)), np.outer([0, 1], np.ones(n)), False)

    def found(count):
        return Regression(
            model, truth[:count], Sample.of(np.arange(count), count / n, n), np.full((n, 2), 0.5)
        ).corrected()

    after = found(200 + int(checks_for(0.05, found(200), 200, n)[0]))
    assert after.upper - after.lower == pytest.approx(0.05, rel=0.05) and np.isinf(checks_for(0.01, after, 1500, n))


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
        f"'llm' on {accuracy:.1%} (Cohen's kappa {kappa:.2f}",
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
        ("--formula \"I(label == 'yes') ~ island\"", "Only 0 checked row(s) have"),
        ("--formula \"I(label == 'yes') ~ age + sure\" --family logistic", "separates the outcome"),
        ("--formula \"I(label == 'yes') ~ C(town)\"", "this estimate needs 300"),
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
