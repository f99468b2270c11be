"""Rules that are removed or edited on the page are so in every later fit."""

from pathlib import Path

import pytest

from benchmarks.reviewer import Reviewer

from helpers import read_text_table, run, write_tickets

pytestmark = pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")
FIT = "fit rows.csv --model linear --alpha 0.1"


@pytest.fixture(autouse=True)
def truth(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_tickets(tmp_path)


def test_a_removed_keyword_is_as_if_it_had_never_been_written(capsys):
    run(f"{FIT} --keywords keywords.csv --out out")
    page, written = Reviewer(), Path("keywords.csv").read_text()
    assert "already a rule" in page.keep("login", " TODAY")["error"]
    page.keep("login", "today", is_on=False)
    run(f"{FIT} --keywords keywords.csv --out out")
    assert "removed in review are not used: 'today'" in capsys.readouterr().out
    assert Path("keywords.csv").read_text() == written
    Path("fewer.csv").write_text(written.replace("login,today\n", ""))
    run(f"{FIT} --keywords fewer.csv --out fewer")
    assert read_text_table("out/predictions.csv").equals(read_text_table("fewer/predictions.csv"))
    for folder in ("out", "fewer"):
        run(f"predict {folder}/model.dimly rows.csv --out {folder}.csv")
    assert Path("out.csv").read_text() == Path("fewer.csv").read_text()

    page.call("classes", {"old": "login", "new": "access"})
    assert page.call("rules")["removed"] == [["access", "today"]]
    page.keep("access", "today")
    assert page.call("rules", words="today")["count"] == 1 and not Path("out/kept_keywords.csv").exists()


@pytest.mark.long
def test_columns_of_rules_are_removed_by_name_down_to_the_last(truth):
    rows = read_text_table("rows.csv")
    words = {"refund": "billing", "courier": "delivery", "password": "login"}
    columns = {f"r_{word}": rows["text"].str.contains(word).map({True: label}) for word, label in words.items()}
    rows.assign(**columns).to_csv("rows.csv", index=False)
    run(f"{FIT} --rule 'r_*' --out out")
    (page := Reviewer()).answer(truth, 40)
    page.look()
    first = page.call("rules")["rules"][0]
    assert first["rule"] == "r_refund" and first["figures"]["Precision"].endswith("to 100%") and first["examples"]
    assert first["figures"]["Precision"] in page.call("preview", {"label": "billing", "rule": "refund"})["said"]
    for name in columns:
        page.keep(None, name, is_on=False)
        assert not page.look()["error"]
    run("fit --job out/job.toml --out out")
    assert not Path("out/rules.csv").exists()


def test_class_changes_never_mix_classes_or_undo_another_tabs(truth):
    run(f"{FIT} --keywords keywords.csv --no-diagnose --out out")
    (page := Reviewer()).give(0, "billing")
    first = page.call("classes", {"old": "billing", "new": "payments"})
    assert "would mix" in page.call("classes", {"old": "delivery", "new": "billing"})["error"]
    page.give(0, None, "billing")
    page.call("classes", {"old": "delivery", "new": "parcels"})
    assert "Another tab" in page.call("keys", first)["error"]
    added = page.call("classes", {"new": "returns"})
    page.give(1, "returns")
    assert "so it stays" in page.call("keys", added)["error"]
    run(f"{FIT} --keywords keywords.csv --no-diagnose --out out")
    assert read_text_table("out/predictions.csv").filter(like="p_").shape[1] == 4
    assert set(read_text_table("out/predictions.csv")["label"]) == {"payments", "parcels", "login", "returns"}
