"""Commands in sequence on one folder lose nothing, and count nothing twice."""

import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from folders import FIT, LABEL, QUICK, SimulatedModel, answers, distinct_tickets, files_in, fill_sheet, ids, summary
from stand_in import serving, topic_of

import dimly
from benchmarks.reviewer import Reviewer
from dimly.jobs.job_file import read_job

from helpers import TOPICS, read_text_table, refused, run, tagged

pytestmark = pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")


def job():
    return read_job(Path("out/job.toml"))


def truth_of(rows):
    return dict(zip(rows["id"], rows["text"].map(topic_of), strict=True))


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def during_the_next_fit(monkeypatch, action):
    fit, actions = dimly.WeakClassifier.fit, [action]
    monkeypatch.setattr(dimly.WeakClassifier, "fit", lambda *given: (actions and actions.pop()(), fit(*given))[1])


def test_label_after_an_update_keeps_the_added_rows_and_pays_for_nothing_twice():
    with serving() as server:
        run(label := f"{LABEL} --no-diagnose --endpoint {server.address}")
        run("update out new.csv")
        run(label)
    texts = [request["text"] for request in server.requests]
    assert len(ids()) == 160 and len(texts) == len(set(texts)) and summary()["labelling"]["is_met"]


@pytest.mark.long
def test_the_labels_of_a_run_stand_until_an_input_changes():
    project = dimly.Project("out")
    project.label("rows.csv", describe="topics.csv", llm=SimulatedModel(), agreement=0.8, model="linear", alpha=1e4)
    delivered = project.labels
    assert "agree with the language model" in str(project.update()) and project.labels.equals(delivered)
    run("fit --job out/job.toml --out other")
    assert dimly.Project("other").labels.equals(delivered)
    fill_sheet(3)
    assert "agree with the language model" not in str(project.update())


@pytest.mark.parametrize("change", [{"old": "billing", "new": "payments"}, {"old": "billing", "new": "login"}])
def test_label_after_a_class_was_renamed_or_merged_pays_for_nothing_twice(change):
    model, project = SimulatedModel(), dimly.Project("out")
    options = {"describe": "topics.csv", "llm": model, "agreement": 1, "model": "linear", "diagnose": False}
    project.label("rows.csv", **options)
    Reviewer().call("classes", change)
    project.label("rows.csv", **options)
    expected = read_text_table("rows.csv")["text"].map(topic_of).replace({change["old"]: change["new"]})
    assert len(model.asked) == 120 and project.labels["label"].tolist() == expected.tolist()


@pytest.mark.long
def test_two_updates_at_once_both_count(rows):
    run(QUICK)
    rows[160:].to_csv("more.csv", index=False)
    commands = ([sys.executable, "-m", "dimly", "update", "out", name] for name in ("new.csv", "more.csv"))
    processes = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for command in commands]
    assert [process.wait(120) for process in processes] == [0, 0] and sorted(ids()) == rows["id"].tolist()


def test_a_command_waits_for_the_one_that_runs(rows, monkeypatch):
    run(QUICK)
    second = threading.Thread(target=dimly.Project("out").update, args=[rows[140:]])
    during_the_next_fit(monkeypatch, lambda: (second.start(), second.join(0.5)))
    run("update out new.csv")
    second.join()
    assert ids() == rows["id"].tolist()


def test_the_page_and_other_commands_keep_each_others_changes(rows):
    run(FIT)
    page = Reviewer()
    run("update out new.csv")
    Path("more.csv").write_text("class,phrase\ndelivery,parcel\n")
    run("fit --job out/job.toml --keywords more.csv --out out")
    page.call("classes", {"old": "login", "new": "access"})
    edit("out/job.toml", "alpha = 0.1", "alpha = 0.2")
    page.call("keys", {"keys": {"goal": {"certify": 0.9}}})
    assert (len(job().batches), len(job().source), job().model.alpha) == (1, 2, 0.2)
    assert job().rename == {"login": "access"} and job().goal.certify == 0.9
    page.give(159, "billing")
    assert len(page.look()["figures"]["verdict"]["lead"]) and answers() == {"0159": "billing"}


def test_an_answer_from_before_the_rows_were_reordered_is_refused(rows):
    run(QUICK)
    page, answer = Reviewer(), {"row": 0, "answer": "login"}
    run("update out new.csv")
    assert "error" not in page.call("answer", answer, numbering="0")
    rows[:120][::-1].to_csv("rows.csv", index=False)
    assert "table has changed" in page.call("answer", answer | {"row": 1}, numbering="0")["error"]
    assert answers() == {"0000": "login"}


def test_a_change_of_the_job_during_a_fit_stays(monkeypatch, capsys):
    run(FIT)
    page = Reviewer()

    def change():
        page.call("keys", {"keys": {"goal": {"certify": 0.9}}})
        edit("out/job.toml", "alpha = 0.1", "alpha = 0.2")

    during_the_next_fit(monkeypatch, change)
    run("update out new.csv")
    assert (len(job().batches), job().goal.certify, job().model.alpha) == (1, 0.9, 0.2)
    assert "changed while this fit ran" in capsys.readouterr().out and dimly.Project("out").status().is_out_of_date


@pytest.mark.long
@pytest.mark.parametrize(
    "flags", ["--job my.toml", "rows.csv --keywords keywords.csv --classes billing,delivery,login"]
)
def test_the_same_command_again_keeps_what_the_page_set_until_the_user_changes_it(flags):
    Path("my.toml").write_text('data = "rows.csv"\n[[source]]\nkind = "keywords"\nfile = "keywords.csv"\n')
    run(command := f"fit {flags} --model linear --alpha 0.1 --out out")
    page = Reviewer()
    for path, body in (("keys", {"keys": {"goal": {"certify": 0.9}}}), ("classes", {"new": "jobs"}), ("classes", {})):
        assert "error" not in page.call(path, body)
    run("update out new.csv")
    run(command + " --no-diagnose")
    run(command)
    assert job().goal.certify == 0.9 and job().other == "none" and "jobs" in summary()["classes"] and len(ids()) == 160
    edit("out/job.toml", "certify = 0.9", "")
    run(command + " --no-diagnose --other rest")
    run(command + " --other rest")
    assert not job().goal.chosen_goals and job().other == "rest"


def test_batches_outlast_a_clustering_and_a_fit_of_another_table(rows, capsys):
    run(QUICK)
    run("update out new.csv")
    run("cluster rows.csv -k 2 --model linear --effort quick --out out")
    assert "no finished fit of a table" in refused("review out", capsys)
    rows[:50].to_csv("other.csv", index=False)
    run(QUICK.replace("rows.csv", "other.csv"))
    assert len(ids()) == 50 and "not used with another table" in capsys.readouterr().out
    run(QUICK)
    assert len(ids()) == 160
    edit("out/job.toml", '"batches/2-new.parquet",', "")
    run(QUICK)
    assert len(ids()) == 120


@pytest.mark.long
def test_finish_takes_in_the_sheet_and_marks_the_estimates(rows):
    rows[:120].assign(shop=["a", "b"] * 60).to_csv("rows.csv", index=False)
    run(FIT)
    given, project = fill_sheet(60), dimly.Project("out")
    table = project.estimate(by="shop")
    assert answers() == given and set(table["group"]) == {"a", "b"}
    project.update()
    assert "out_of_date" not in read_text_table("out/estimates.csv") and "'shop'" in Path("out/methods.md").read_text()
    page = Reviewer()
    given |= fill_sheet(10)
    page.call("finish", {})
    page.session._delivered.set()
    result = page.session.wait_and_finish(lambda _: None)
    assert answers() == given and "estimates.csv is now out of date" in str(result.summary["warnings"])
    assert read_text_table("out/estimates.csv")["out_of_date"].eq("True").all()
    assert "out of date" in Path("out/estimates.html").read_text() and "before the last fit" in str(project.status())


def without_ids(kind, n_rows, seed):
    rng = np.random.default_rng(seed)
    truth = rng.choice(["a", "b"], n_rows)
    votes = {f"v{i}": np.where(rng.random(n_rows) < 0.8, truth, "a") for i in range(3)}
    features = {
        "votes": {},
        "categories": {"shop": rng.choice(["x", "y"], n_rows), "size": np.where(truth == "a", "small", "large")},
        "numbers": {"x": rng.normal(size=n_rows).round(5)},
    }
    return pd.DataFrame(features[kind] | votes)


@pytest.mark.parametrize("kind", ["votes", "categories", "numbers"])
def test_without_ids_no_row_counts_twice(kind, capsys):
    old, new, newer = (without_ids(kind, n_rows, n_rows) for n_rows in (90, 40, 41))
    old.to_csv("rows.csv", index=False)
    new.to_csv("new.csv", index=False)
    run("fit rows.csv --vote v* --model linear --alpha 0.1 --no-diagnose --out out")
    run("update out new.csv")
    for again in (new, new.sample(frac=1, random_state=0), old[20:70], pd.concat([new, old])):
        again.to_csv("again.csv", index=False)
        assert "no row that the job lacks" in refused("update out again.csv", capsys)
    pd.concat([old, new, newer]).sample(frac=1, random_state=0).to_csv("shuffled.csv", index=False)
    if kind != "numbers":
        assert "cannot be told" in refused("update out shuffled.csv", capsys)
    newer.to_csv("newer.csv", index=False)
    run(f"update out {'shuffled' if kind == 'numbers' else 'newer'}.csv")
    assert summary()["rows"] == 171
    pd.concat([old, new, newer]).to_csv("rows.csv", index=False)
    run("update out")
    assert summary()["rows"] == 171 and not job().batches


@pytest.mark.parametrize("sent", [slice(0, 160), slice(120, 160)], ids=["an export", "only the new rows"])
@pytest.mark.parametrize("command", ["update out", QUICK])
def test_a_row_that_the_table_has_dropped_does_not_come_back_from_a_batch(rows, sent, command):
    run(QUICK)
    rows[sent].to_csv("all.csv", index=False)
    Path("crowd.csv").write_text("id,worker,label\n0130,w,login\n0131,w,login\n")
    run("update out all.csv --votes crowd.csv")
    for table in (rows[:160].drop(index=130), rows[:125]):
        table.to_csv("rows.csv", index=False)
        run(command)
        assert ids() == table["id"].tolist()


def test_a_few_rows_that_move_into_the_table_leave_the_rest_of_their_batch(rows):
    run(QUICK)
    run("update out new.csv")
    for n_rows, expected in ((123, rows[:160]), (122, rows[:160].drop(index=122))):
        rows[:n_rows].to_csv("rows.csv", index=False)
        run("update out")
        assert ids() == expected["id"].tolist()


@pytest.mark.parametrize("has_features", [True, False])
def test_nothing_of_an_ignored_column_is_stored(has_features, capsys):
    rows = distinct_tickets(160)
    rows["llm"] = rows["text"].map(topic_of)
    rows[:120].to_csv("rows.csv", index=False)
    rows[120:].to_csv("new.csv", index=False)
    rows[120:].assign(worker="w", label=rows["llm"])[["id", "email", "worker", "label"]].to_csv(
        "crowd.csv", index=False
    )
    run(
        "fit rows.csv --vote llm --ignore email --model linear --alpha 0.1 --out out"
        + " --ignore text" * (not has_features)
    )
    run("update out new.csv --votes crowd.csv")
    assert "email" not in pd.read_parquet("out/batches/2-new.parquet") and "w" in str(summary()["annotators"])
    assert not [path for path, content in files_in("out").items() if b"example.test" in content]
    assert "have no column 'email'" in refused("estimate out --by email", capsys)


@pytest.mark.long
def test_the_copies_restore_a_deleted_record(rows, capsys):
    rows[:160].to_csv("rows.csv", index=False)
    rows[160:].to_csv("new.csv", index=False)
    run(FIT)
    fill_sheet(50)
    run("update out")
    Reviewer().keep("delivery", "parcel")
    run("update out new.csv")
    fill_sheet(40)
    run("update out")
    before, measured, still_out = Path("out/answers.csv").read_text(), summary()["accuracy"]["labels"], fill_sheet(10)
    Path("out/record.sqlite").unlink()
    assert "record.sqlite is missing" in str(dimly.Project("out").status())
    capsys.readouterr()
    run(FIT)
    restored = summary()["accuracy"]["labels"]
    assert "out/record.sqlite is missing" in capsys.readouterr().out and len(ids()) == 200
    assert Path("out/answers.csv").read_text().startswith(before) and still_out.items() <= answers().items()
    assert restored["n"] == measured["n"] + 6 and restored["lower"] == pytest.approx(measured["lower"], abs=0.04)
    assert "parcel" in Path("out/rules.csv").read_text()


def test_restored_draws_do_not_stand_for_rows_that_came_later(rows):
    run(FIT)
    fill_sheet(60)
    run("update out")
    Path("out/record.sqlite").unlink()
    rows.to_csv("rows.csv", index=False)
    run("update out")
    assert summary()["accuracy"]["labels"]["n"] == 36 and summary()["accuracy"]["labels"]["lower"] < 120 / 200


def test_nothing_that_was_typed_into_a_copy_is_lost(rows):
    run(QUICK)
    given = fill_sheet(5)
    run("update out")
    (page := Reviewer()).keep("delivery", "parcel")
    remarks = ["ask the team", "", "=1+1", "7.0", 'größer, "so"']
    read_text_table("out/answers.csv").assign(remarks=remarks, why="my reason").to_csv("out/answers.csv", index=False)
    read_text_table("out/kept_keywords.csv").assign(note="from a call").to_csv("out/kept_keywords.csv", index=False)
    run("update out")
    page.answer(truth_of(rows), 2)
    page.keep("delivery", "box")
    run(QUICK)
    assert read_text_table("out/answers.csv")["remarks"].tolist() == [*remarks[:2], "'=1+1", *remarks[3:], "", ""]
    assert read_text_table("out/kept_keywords.csv")["note"].tolist() == ["from a call", ""]
    assert "my reason" in Path("out/earlier/answers-1.csv").read_text() and given.items() <= answers().items()
    read_text_table("out/answers.csv").drop(columns="remarks").to_csv("out/answers.csv", index=False)
    run("update out")
    assert "remarks" not in read_text_table("out/answers.csv")


@pytest.mark.parametrize("more", ["", " --keywords keywords.csv", " --vote second"])
def test_a_class_that_a_voter_has_renamed_is_not_taken_for_a_new_one(rows, more, capsys):
    rows = rows[:120].assign(llm=rows["text"].map(topic_of))
    rows = rows.assign(second=rows["llm"].mask(rows.index % 4 == 0, "login")) if "second" in more else rows
    rows.to_csv("rows.csv", index=False)
    run(f"fit rows.csv --vote llm{more} --model linear --alpha 0.1 --no-diagnose --out out")
    fill_sheet(30)
    run("update out")
    rows.replace({"llm": {"billing": "payments"}}).to_csv("rows.csv", index=False)
    before, message = files_in("out"), refused("update out", capsys)
    assert "'payments'" in message and "'billing'" in message and files_in("out") == before
    _, _, renaming, _, keeping = (line.removeprefix("  dimly ") for line in message.splitlines())
    assert renaming.endswith("--rename billing=payments")
    run(keeping.replace("--out out", "--out both"))
    run(renaming)
    assert summary()["classes"] == ["delivery", "login", "payments"] and len(summary("both")["classes"]) == 4


def test_a_class_that_is_really_new_is_taken():
    run(QUICK)
    fill_sheet(30)
    run("update out")
    edit("keywords.csv", "login,today", "login,today\ninvoices,invoice")
    run("update out")
    assert len(summary()["classes"]) == 4


def test_columns_that_copy_each_of_several_labels_are_left_out(capsys):
    rows, truth, sets = tagged(120)
    copies = pd.DataFrame(truth * 1, columns=[f"is_{topic}" for topic in TOPICS])
    rows.assign(tags=sets, **copies).to_csv("rows.csv", index=False)
    run("fit rows.csv --multi-label --label tags --model linear --alpha 0.1 --no-diagnose --keep is_login --out out")
    assert list(summary()["features"]) == ["text", "is_login"] and "'is_billing' repeats" in capsys.readouterr().out
    with pytest.warns(dimly.DimlyWarning, match="'is_billing' gives the label away"):
        dimly.WeakMultiLabelClassifier(model="linear", alpha=0.1).fit(copies, sets)


@pytest.mark.parametrize("command", ["update out", "update out new.csv", QUICK])
def test_an_interrupted_command_changes_nothing(command, monkeypatch):
    run(QUICK)
    fill_sheet(5)
    before = files_in("out")

    def interrupt():
        raise KeyboardInterrupt

    during_the_next_fit(monkeypatch, interrupt)
    with pytest.raises(SystemExit):
        run(command)
    assert files_in("out") == before


def test_a_part_with_corrections_is_not_offered_as_the_whole_table(rows, capsys):
    run(QUICK)
    run("update out new.csv")
    rows[120:165].replace({rows["text"][121]: "a corrected text"}).to_csv("new.csv", index=False)
    run("update out new.csv")
    said = capsys.readouterr().out
    assert "put the corrected rows into rows.csv" in said and "dimly fit new.csv" not in said


def test_votes_under_another_spelling_of_their_path_are_the_same_votes(rows):
    for name in ("first", "second"):
        rows[:120].assign(worker=name, label=rows["text"].map(topic_of))[["id", "worker", "label"]].to_csv(
            f"{name}.csv", index=False
        )
    run("fit --votes first.csv --no-diagnose --out out")
    for spelling in ("second.csv", "./second.csv", Path("second.csv").resolve()):
        run(f"update out --votes {spelling}")
    assert Path("out/job.toml").read_text().count("second.csv") == 1


def test_a_fit_into_another_folder_copies_the_batches(rows):
    run(QUICK)
    rows[120:160].assign(worker="w", label="login")[["id", "worker", "label"]].to_csv("crowd.csv", index=False)
    run("update out new.csv --votes crowd.csv")
    for _ in range(2):
        run("fit --job out/job.toml --out copy")
    dimly.Project("out").update(forget=["0125"])
    shutil.rmtree("out")
    run("update copy")
    assert ids("copy") == rows["id"][:160].tolist() and len(list(Path("copy/batches").rglob("*.*"))) == 2


def test_batches_follow_a_renamed_table_and_a_moved_folder():
    run(QUICK)
    run("update out new.csv")
    Path("rows.csv").rename("renamed.csv")
    assert "once the missing file is back" in dimly.Project("out").status().next_command
    run(again := QUICK.replace("rows.csv", "renamed.csv"))
    Path("deep").mkdir()
    Path("out").rename("deep/out")
    run(again.replace("--out out", "--out deep/out"))
    assert len(ids("deep/out")) == 160


def test_ids_that_come_after_a_batch_must_cover_its_rows(rows):
    rows[:120][["text"]].to_csv("rows.csv", index=False)
    rows[120:160][["text"]].to_csv("new.csv", index=False)
    run(QUICK)
    run("update out new.csv")
    rows[:120].to_csv("rows.csv", index=False)
    with pytest.raises(dimly.DimlyError, match=r"Append them to rows\.csv"):
        dimly.Project("out").fit(id="id")
    rows[:160].to_csv("rows.csv", index=False)
    dimly.Project("out").fit(id="id")
    assert ids() == rows["id"][:160].tolist()


def test_emptying_the_last_answer_withdraws_it(rows):
    run(QUICK)
    fill_sheet(5)
    run("update out")
    copy = read_text_table("out/answers.csv")
    copy.loc[copy.index[-1], "answer"] = ""
    copy.to_csv("out/answers.csv", index=False)
    run("update out")
    assert {id for id, label in answers().items() if label} == set(copy["id"][:-1])
