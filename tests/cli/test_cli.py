"""The commands, end to end."""

import errno
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dimly
from dimly.cli.commands import commands
from dimly.cli.main import main
from dimly.jobs.sources import SOURCES

from helpers import blobs, flip, refused, run, tally, tickets

X, TRUTH = blobs(90)
NAMES = np.array(["NA", "None", "=cat"])
QUICK = " --model linear --alpha 0.05"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, rows = np.random.default_rng(0), np.arange(90)
    data = pd.DataFrame({"id": [f"{i:03}" for i in rows], "x": X[:, 0], "y": X[:, 1]})
    data.to_csv("new.csv", index=False)
    data = data.assign(
        gold=np.where(rows < 30, NAMES[TRUTH], ""),
        noisy=NAMES[flip(TRUTH, 0.1, rng)],
        maybe=[f"{NAMES[k]}|{rng.choice(NAMES)}" for k in TRUTH],
        never=NAMES[flip(TRUTH, 1, rng)],
        bag=[f"{i // 3:02}" for i in rows],
        found=np.where(tally(rows // 3, TRUTH)[2].to_numpy()[rows // 3] > 0, "Positive", "Negative"),
    )
    data.to_csv("data.csv", index=False)
    counts = tally(data["bag"].to_numpy(), NAMES[TRUTH]).rename_axis("bag")
    counts.assign(n=3).to_csv("counts.csv")
    (100 * counts / 3).round(1).to_csv("shares.csv")
    votes = [(data["id"][i], who, label) for who in "pqr" for i, label in enumerate(NAMES[flip(TRUTH, 0.2, rng)])]
    pd.DataFrame(votes, columns=["task", "worker", "label"]).to_csv("votes.csv", index=False)


def only(*columns):
    others = {"gold", "noisy", "maybe", "never", "bag", "found"} - set(columns)
    return "fit data.csv --out out" + "".join(f" --ignore {name}" for name in sorted(others)) + QUICK


def table(path="out/predictions.csv"):
    return pd.read_csv(path, dtype={"id": str}, keep_default_na=False)


FLAGS = {
    "gold": "--label gold",
    "noisy": "--noisy-label noisy",
    "maybe": "--candidates maybe",
    "never": "--excluded never",
    "": "--votes votes.csv --balance NA=0.33,None=33%",
    "bag": "--counts counts.csv --proportions shares.csv",
}


@pytest.mark.grid(every=2)
@pytest.mark.parametrize("column", FLAGS)
def test_each_flag_learns_and_its_job_repeats_the_run(column):
    run(f"{only(column)} {FLAGS[column]}")
    result = table()
    assert list(result)[:2] == ["id", "label"] and result["id"][7] == "007"
    assert np.mean(result["label"].str.lstrip("'") == NAMES[TRUTH]) >= 0.9
    assert json.loads(Path("out/summary.json").read_text())["features"] == {"x": "number", "y": "number"}
    run("fit --job out/job.toml --out elsewhere/again")
    assert Path("elsewhere/again/predictions.csv").read_bytes() == Path("out/predictions.csv").read_bytes()
    run("fit --job out/job.toml --out out")


def test_predict_takes_reordered_columns_and_formulas_stay_text():
    run(only("gold") + " --label gold")
    table("new.csv")[["y", "id", "x"]].to_parquet("new.parquet")
    run("predict out/model.dimly new.parquet --out new_out.csv")
    predicted = table("new_out.csv")
    assert list(predicted) == [
        "id",
        "label",
        "p_=cat",
        "p_NA",
        "p_None",
        "confidence",
        "accepted",
        "unfamiliar",
    ] and "'=cat" in set(predicted["label"])
    np.testing.assert_allclose(predicted.filter(like="p_"), table().filter(regex="^p_"), atol=1e-7)


def test_evaluate_takes_the_fits_spellings():
    run(only("gold") + " --label gold --missing NA --rename None=dog")
    run("evaluate out/model.dimly data.csv --label gold --missing NA --rename None=dog --out score.json")
    score = json.loads(Path("score.json").read_text())
    assert score["classes"] == ["=cat", "dog"] and score["accuracy"] == 1 and score["n_rows"] == (TRUTH[:30] > 0).sum()


def test_presence_names_its_classes_as_the_file_does():
    run(only("bag", "found") + " --presence found --group bag")
    assert np.mean((table()["label"] == "Positive") == (TRUTH == 2)) > 0.95


def test_cluster_and_predict():
    run("cluster new.csv -k 3 --out out --balance 0.2:0.5")
    run("predict out/model.dimly new.csv --out again.csv")
    assert table()["label"].equals(table("again.csv")["label"])
    assert (tally(table()["label"], TRUTH) > 0).to_numpy().sum() == 3


def test_votes_alone_need_no_data():
    run("fit --votes votes.csv --out out")
    assert np.mean(table()["label"].str.lstrip("'") == NAMES[TRUTH]) > 0.8


def prevalence():
    return table().filter(regex="^p_(1|pos)").iloc[0, 0]


def test_pools_by_person_by_pool_and_with_a_specimen_in_two():
    pd.DataFrame({"gnum": np.arange(50) // 5, "groupres": (np.arange(50) < 10) * 1}).to_csv("people.csv", index=False)
    run("fit people.csv --presence groupres --group gnum --out out")
    assert prevalence() == pytest.approx(0.0436, abs=1e-4)
    pd.DataFrame({"NumInPool": 5, "Result": (np.arange(10) < 2) * 1}).to_csv("pools.csv", index=False)
    run("fit pools.csv --presence Result --size NumInPool --out out")
    assert prevalence() == pytest.approx(0.0436, abs=1e-4)
    Path("two.csv").write_text(
        "who,pool,result,retest\na,1,pos,\nb,1,pos,\nb,2,neg,\nc,2,neg,\nd,3,pos,neg\ne,3,pos,\n"
    )
    run("fit two.csv --id who --presence result --group pool --presence retest --out out")
    assert table()["label"].tolist() == ["pos", "neg", "neg", "neg", "pos"]


def test_returns_as_shares_beside_a_total_with_people_who_did_not_vote():
    young = np.linspace(100, 900, 12)
    pd.DataFrame({"p": range(12), "young": young, "old": 1000 - young}).to_csv("people.csv", index=False)
    a, b = 0.4 * young + 0.2 * (1000 - young), 0.1 * young + 0.6 * (1000 - young)
    pd.DataFrame({"p": range(12), "A": a / (a + b), "B": b / (a + b), "Total.Votes": a + b}).to_csv(
        "r.csv", index=False
    )
    run("fit --margins people.csv --proportions r.csv --out out")
    rates = table().groupby("kind")[["posterior_A", "posterior_B", "posterior_not counted"]].mean()
    np.testing.assert_allclose(rates, [[0.2, 0.6, 0.2], [0.4, 0.1, 0.5]], atol=0.02)


def test_a_noisy_overlapping_report_with_suppressed_and_absent_cells(capsys):
    rng = np.random.default_rng(0)
    users = pd.DataFrame(
        {
            "device": rng.choice(["phone", "session", "tv"], 900, p=[0.6, 0.38, 0.02]),
            "age": rng.choice(list("abc"), 900),
        }
    )
    clicked = pd.Series(rng.random(900) < np.where(users["device"] == "phone", 0.5, 0.1))
    users.to_csv("users.csv", index=False)
    lines = [
        f"{feature},{value},{len(part) + rng.normal(0, 2):.0f},"
        + ("<5" if value == "tv" else f"{part.sum() + rng.normal(0, 2):.0f}")
        for feature in users
        for value, part in clicked.groupby(users[feature])
        if value != "c"
    ]
    Path("report.csv").write_text("feature,value,count,clicks\n" + "\n".join(lines))
    run("fit users.csv --counts report.csv --noise-sd 2 --out out")
    assert "suppressed" in capsys.readouterr().out
    rates = table()["p_clicks"].groupby(users["device"]).mean()
    assert abs(rates["phone"] - 0.5) < 0.06 and abs(rates["session"] - 0.1) < 0.06 and rates["tv"] < 0.35
    assert table()["p_clicks"][users["age"] == "c"].mean() > 0.2


EVERY_KIND = """
data = "wide.csv"
ignore = ["noisy", "found"]
model = {model = "linear", alpha = 0.05, principle = "min_entropy", loss = {tsallis = 1.5}, max_iter = 4}
source = [
  {kind = "labels", column = "gold", noise = 0.1, missing = "?", weight = "w", loss = {column = "rule"}, name = "g"},
  {kind = "candidates", column = "maybe", loss = {costs = {NA = 1, None = 2, "=cat" = 1}}},
  {kind = "excluded", columns = {NA = "not_na"}},
  {kind = "coarse", column = "never", parents = {any = ["None", "=cat"]}, weight = 0},
  {kind = "votes", file = "votes.csv", format = "long", item = "task", annotator = "worker", label = "label"},
  {kind = "positives", column = "flag", positive = "=cat", negative = "NA", prior = 0.34},
  {kind = "soft", columns = {NA = "chance"}},
  {kind = "intervals", lower = {NA = "chance"}},
  {kind = "intervals", file = "bounds.csv", upper = {NA = "most"}},
  {kind = "proportions", file = "shares.csv", sample_size = 10},
  {kind = "counts", file = "counts.csv", noise_sd = 0.5, totals = "n"},
  {kind = "presence", columns = {"=cat" = "has_cat"}, group = "bag", sensitivity = 0.9, dependence = 0.1},
  {kind = "balance", shares = {NA = [0.2, 0.5]}},
  {kind = "unlabelled", weight = 0.1},
  {kind = "allowed", group = "bag", classes = ["NA", "None", "=cat"], sets.00 = {points = [[0.3, 0.3, 0.4]]}},
]
"""


@pytest.mark.long
def test_a_job_reaches_every_constructor():
    data = table("data.csv").astype({"bag": str}).assign(bag=lambda frame: frame["bag"].str.zfill(2))
    more = {"w": 2, "rule": "brier", "not_na": TRUTH > 0, "flag": (TRUTH == 2) & (np.arange(90) % 2 == 0)}
    data.assign(**more, chance=0.8 * (TRUTH == 0), has_cat=data["found"]).replace({"never": {"NA": ""}}).to_csv(
        "wide.csv", index=False
    )
    Path("bounds.csv").write_text("bag,most\n01,1\n")
    Path("job.toml").write_text(EVERY_KIND)
    run("fit --job job.toml --out out --no-diagnose")
    assert np.mean(table()["label"].str.lstrip("'") == NAMES[TRUTH]) > 0.95


@pytest.mark.parametrize("kind", SOURCES)
def test_the_job_file_has_every_keyword(kind):
    keywords = {
        name for name, p in inspect.signature(getattr(dimly, kind)).parameters.items() if p.kind == p.KEYWORD_ONLY
    }
    # The layout of the files settles these.
    assert keywords - {"index", "per_row", "groups", "n_rows", "row_names"} <= set(SOURCES[kind].model_fields)


@pytest.mark.parametrize(
    ("setup", "flags", "message"),
    [
        ({}, "--label gould", "data.csv has no column 'gould'. Did you mean 'gold'?"),
        ({}, "", "Nothing says what the labels are"),
        ({}, "--label gold --classes NA,None", "data.csv: labels 'gold', line"),
        ({}, "--label maybe", "--candidates"),
        ({}, "--label gold --label never", "line 2 contradict"),
        ({}, "--label gold --model liner", "Did you mean 'linear'?"),
        ({}, "--label gold --id bag", "line 3, column 'bag': '00' is a repeated id"),
        ({}, "--counts count.csv", "Did you mean 'counts.csv'?"),
        (
            {"c.csv": "bag,NA,None\n1,2,1\n02,1,2\n"},
            "--counts c.csv",
            "1 of its 2 groups match no row of data.csv: '1'. Is '1' meant for '01'?",
        ),
        (
            {"c.csv": "bag,NA,None\n01,8,6\n"},
            "--counts c.csv",
            "c.csv: counts 'c', group '01': the counts of 'NA', 'None' sum to 14",
        ),
        ({"c.csv": "sack,NA\n01,1\n"}, "--counts c.csv", "shares no column"),
        (
            {"j.toml": "[[source]]\nkind='labels'\ncolumn='gold'\nnoize=0.1"},
            "--job j.toml",
            "source 1: the key 'noize' is unknown. Did you mean 'noise'?",
        ),
        ({"j.toml": "seed = 'x'"}, "--job j.toml", "Give a whole number"),
        ({"j.toml": "model.effort = 'fast'"}, "--job j.toml", "j.toml: effort='fast' is unknown"),
        ({"j.toml": "source = [{kind = 'votes', file = 'v', format = 'csv'}]"}, "--job j.toml", "source 1: format"),
        ({"j.toml": "seed ="}, "--job j.toml", "not valid TOML"),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(setup, flags, message, capsys):
    for name, content in setup.items():
        Path(name).write_text(content)
    before = sorted(Path().iterdir())
    error = refused(f"{only()} {flags}", capsys)
    assert message in error and error.count("\n") == 1 and sorted(Path().iterdir()) == before


def test_unmatched_votes_are_counted_and_spellings_are_reported(capsys):
    Path("v.csv").write_text("task,worker,label\n001,p,Cat\n002,p,cat\n003,p,dog\n999,p,dog\n")
    run(only() + " --votes v.csv --skip-unmatched")
    output = capsys.readouterr().out
    assert "1 of its 4 items match no row of data.csv: '999'" in output and "differ only in case" in output
    run(only() + " --votes v.csv --skip-unmatched --rename Cat=cat")
    assert set(table()["label"]) <= {"cat", "dog"}


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_an_interruption_or_a_full_disk_leaves_the_last_results(failure, monkeypatch):
    run(only("gold") + " --label gold")
    before = {path: path.read_bytes() for path in Path("out").iterdir()}

    def fail(*_):
        raise failure

    monkeypatch.setattr("dimly.project.running.write_summary", fail)
    with pytest.raises(SystemExit):
        run(only("maybe") + " --candidates maybe")
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before


def test_a_job_file_in_the_place_of_data_is_pointed_out(capsys):
    assert "Write --job job.toml" in refused("fit job.toml --out out", capsys)


def test_an_input_is_never_overwritten(capsys):
    run(only("gold") + " --label gold")
    assert "is an input" in refused("predict out/model.dimly new.csv --out ./new.csv", capsys)
    assert "is an input" in refused("fit out/predictions.csv --label label --out out", capsys)
    assert "not a dimly model" in refused("predict new.csv new.csv --out p.csv", capsys)


def test_help_is_short_and_leaves_out_no_command_or_flag(capsys):
    def printed(*words):
        main(list(words))
        return capsys.readouterr().out

    overview = printed("--help")
    for name, command in commands.commands.items():
        assert f"\n  {name} " in overview
        flags = [flag for option in command.params for flag in option.opts if flag.startswith("-")]
        if "--help-all" in flags:
            everything = printed(name, "--help-all")
            assert printed(name, "--help").count("\n  -") <= 13 and all(flag in everything for flag in flags)


def test_help_imports_no_numerical_library():
    code = "import sys, dimly.cli.main as m; m.main(['fit', '--help-all']); sys.exit('numpy' in sys.modules)"
    assert (
        "--candidates"
        in subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    )


@pytest.mark.long
def test_the_demo_runs_a_whole_project_and_states_its_accuracy_truthfully(capsys):
    Path("demo/tickets").mkdir(parents=True)
    run("demo --out demo")
    output = capsys.readouterr().out
    assert re.findall(r"^\$ dimly (\w+)", output, re.MULTILINE) == ["cluster", "label", "update", "plan", "predict"]
    lower, upper = map(int, re.search(r"Labels are .*?(\d+)% to (\d+)%", output).groups())
    truths = re.search(r"labels are (\d+)% right, and the language model's would be (\d+)%", output)
    accuracy, llm_accuracy = map(int, truths.groups())
    assert lower <= accuracy <= upper and accuracy > llm_accuracy + 5 and "Warning" not in output
    assert "from the 60 random ones of 100 checks" in output and "errors in all 100 checks" in output
    assert output.endswith("dimly review demo/tickets-2\n") and Path("demo/tickets-2/report.html").exists()
    assert not any(Path("demo/tickets").iterdir())


def test_messages_name_flags_and_leave_users_cells_alone(capsys):
    Path("odd.csv").write_text("x,y\n0,totals=3\n1,noise_sd=\n2,-1\n")
    run("fit --verbose odd.csv --label y --out out --no-diagnose")
    output = capsys.readouterr().out
    assert "'noise_sd=', 'totals=3'" in output and "pass --missing -1" in output
    with pytest.warns(dimly.DimlyWarning, match="pass missing=-1"):
        dimly.labels([0, -1])


def test_predict_joins_new_votes_with_or_without_features(capsys):
    lines = "".join(f"{i:03},{worker},{'ab'[i % 2]}\n" for i in range(1, 20) for worker in "pq")
    Path("v.csv").write_text("id,worker,label\n" + lines)
    Path("later.csv").write_text("id,worker,label\n001,p,a\n001,z,a\n002,q,b\n")
    for fit, data in ((only(), "data.csv"), ("fit --out out", "")):
        run(f"{fit} --votes v.csv --no-diagnose --model linear")
        run(f"predict out/model.dimly {data} --votes later.csv --out p.csv")
        found = pd.read_csv("p.csv", dtype={"id": str}).set_index("id")
        assert list(found) == [
            "label",
            "p_a",
            "p_b",
            "posterior_a",
            "posterior_b",
            "confidence",
            "accepted",
            "unfamiliar",
        ]
        assert found.loc[["001", "002"], "label"].tolist() == ["a", "b"]
    assert "no rows" in refused("predict out/model.dimly --out p.csv", capsys)


def test_rules_keywords_and_voters_need_no_job_file(capsys):
    kinds = np.array(["cat", "dog"])[np.arange(90) % 2]
    rows = pd.DataFrame({"id": range(90), "note": [f"the {kind} sat on mat {i}" for i, kind in enumerate(kinds)]})
    rows["r_cat"], rows["r_dog"] = (
        np.where((kinds == kind) & (rows["id"] % 3 == 0), kind, "") for kind in ("cat", "dog")
    )
    rows = rows.assign(
        m_a=np.where(rows["id"] % 7, kinds, "cat"),
        m_b=np.where(rows["id"] % 9, kinds, "Unable to tell."),
        p_b=rows["id"] / 90,
        p_a=0.5,
    )
    rows.to_csv("t.csv", index=False)
    Path("k.csv").write_text("Class,Phrase\ncat,Cat\ndog,dog sat\n")
    answers = "--rule r_* --vote m_* --confidence p_* --unknown abstain"
    run(f"fit --verbose t.csv --keywords k.csv {answers} --classes cat,dog --out out")
    output = capsys.readouterr().out
    assert "10 of 180 answers name no class" in output and "features (text): 'note'" in output
    assert set(table("out/rules.csv")["rule"]) == {"r_cat", "r_dog", "cat: Cat", "dog: dog sat"}
    assert max(dimly.load("out/model.dimly").state_.sources["votes"].numbers["curves"]["m_b"][0]) > 0.7
    run("fit --verbose --job out/job.toml --out again --no-diagnose")
    assert table("again/predictions.csv").equals(table())
    rows[["id", "r_cat", "r_dog"]].to_csv("r.csv", index=False)
    for flags in ("", answers, "--rules r.csv"):
        run(f"predict out/model.dimly t.csv {flags} --out p.csv")
        assert (table("p.csv")["label"] == kinds).mean() > 0.98 and "posterior_cat" in table("p.csv")
    assert "no column 'z_*'" in refused("fit t.csv --rule z_* --out out", capsys)


def test_unsure_predictions_are_left_blank_and_picked_labels_measure_nothing(capsys):
    run(only("gold") + " --picked-label gold")
    assert "Accuracy is unknown" in capsys.readouterr().out
    run("predict out/model.dimly new.csv --out p.csv --min-confidence 0.995")
    found = table("p.csv")
    assert ((found["label"] == "") == (found.filter(like="p_").max(axis=1) < 0.995)).all() and 0 < (
        found["label"] == ""
    ).sum() < 90


def test_a_serial_number_is_named_and_an_empty_text_keeps_its_row(capsys):
    rows, truth = tickets(60)
    rows.assign(id=range(1000, 1060), topic=truth).rename(columns={"id": "number"}).to_csv("t.csv", index=False)
    run("fit t.csv --label topic --out out --no-diagnose" + QUICK)
    assert "'number' looks like an id" in capsys.readouterr().out
    run("fit t.csv --id number --label topic --out out --no-diagnose" + QUICK)
    pd.DataFrame({"text": ["my refund", "", "my parcel"]}).to_csv("texts.csv", index=False)
    run("predict out/model.dimly texts.csv --out p.csv")
    assert table("p.csv")["label"][[0, 2]].tolist() == ["billing", "delivery"]
    assert "which the model was fitted on" in refused("predict out/model.dimly new.csv --out p.csv", capsys)
