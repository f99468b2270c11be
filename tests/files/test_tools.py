"""Each tool's export, through `read_votes` and through the commands."""

import copy
import json
import math
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

from dimly import DimlyError
from dimly.files import read_votes

from helpers import read_text_table, refused, run
from samples import ITEMS, RECORDS, TEXTS, TONES, anthropic, choice, manifest, openai, write_lines

QUICK = " --out out --no-diagnose --model linear --alpha 0.1"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"custom_id": [f"q{i}" for i in range(6)], "text": TEXTS}).to_csv("rows.csv", index=False)


def read(records, **keywords):
    return read_votes(write_lines(Path("export.jsonl"), records), **keywords)


def fitted(arguments):
    """The labels, and the features' kinds."""
    run(f"fit {arguments}{QUICK}")
    return read_text_table("out/predictions.csv")["label"].tolist(), json.loads(Path("out/summary.json").read_text())[
        "features"
    ]


@pytest.mark.parametrize("tool", RECORDS)
def test_each_tool_gives_its_votes_and_no_feature_but_the_text(tool):
    write_lines(Path("export.jsonl"), RECORDS[tool])
    Path("label.json").write_text('{"0": "good", "1": "bad"}')
    data = "rows.csv" if tool in ("openai", "anthropic") else ""
    features = {} if tool in ("long", "wide") else {"source" if tool == "sagemaker" else "text": "text"}
    assert fitted(f"{data} --votes export.jsonl") == (TONES, features)


@pytest.mark.parametrize("tool", ["label-studio", "argilla", "prodigy", "doccano", "sagemaker", "toloka", "mturk"])
def test_an_export_joins_rows_without_ids_by_their_text(tool):
    write_lines(Path("export.jsonl"), RECORDS[tool][::-1])
    pd.DataFrame({"text": TEXTS}).to_csv("rows.csv", index=False)
    assert fitted("rows.csv --votes export.jsonl") == (TONES, {"text": "text"})


def test_wrench_and_argilla_in_their_own_containers():
    Path("train.json").write_text(
        json.dumps({str(one["id"]): {k: v for k, v in one.items() if k != "id"} for one in RECORDS["wrench"]}, indent=1)
    )
    export = read_votes("train.json")
    assert export.votes["label"].tolist() == ["0", "1"] * 3 and export.supervision().sources[0].kind == "rules"
    assert not export.gold and len(read_votes("train.json", label="label").gold) == 6
    pd.DataFrame(RECORDS["argilla-flat"]).to_parquet("records.parquet")
    export = read_votes("records.parquet")
    assert export.votes["label"].tolist() == TONES and "left out as discarded: 6 answer(s)" in export.notes


def test_replies_match_loosely_and_several_files_are_several_voters(capsys):
    replies = ['"Good."', "BAD", "**good**", "Bad!", "good\n", "bad"]
    failed = {"id": "b", "custom_id": "q5", "response": None, "error": {"code": "batch_expired"}}
    write_lines(Path("a.jsonl"), [failed, *(openai(f"q{i}", one) for i, one in enumerate(replies[:5]))])
    write_lines(Path("b.jsonl"), RECORDS["anthropic"])
    assert fitted("rows.csv --votes a.jsonl --votes b.jsonl --verbose")[0] == TONES
    output = capsys.readouterr().out
    assert "left out as a failed request: 1" in output and "votes: 6 rows, from 'a', 'b'" in output
    assert fitted("rows.csv --votes a.jsonl --classes GOOD,BAD")[0][:2] == ["GOOD", "BAD"]


def test_a_json_reply_gives_a_named_field_and_its_confidence():
    tokens = [('{"why": "x", "tone": "', -3.0), ("go", -0.1), ("od", -0.2), ('"}', -1.0)]
    records = [
        openai("q0", "".join(token for token, _ in tokens), tokens),
        openai("q1", '```json\n{"tone": "bad", "confidence": 0.6}\n```'),
        openai("q2", '{"tone": "go'),
    ]
    with pytest.raises(DimlyError, match="which of 'why', 'tone'"):
        read(records)
    votes = read(records, label="tone").votes
    assert votes["label"].tolist() == ["good", "bad"] and votes["confidence"].tolist() == pytest.approx(
        [math.exp(-0.3), 0.6]
    )
    call = anthropic("q0", {"type": "thinking", "thinking": "hm"}, {"type": "tool_use", "input": {"tone": "bad"}})
    assert read([call]).votes["label"].tolist() == ["bad"]
    output = [{"type": "reasoning"}, {"type": "message", "content": [{"type": "output_text", "text": "good"}]}]
    assert read([{"custom_id": "q", "response": {"body": {"output": output}}, "error": None}]).votes[
        "label"
    ].tolist() == ["good"]


def test_sentences_are_no_classes(capsys):
    write_lines(Path("a.jsonl"), [openai(f"q{i}", f"I think {text}") for i, text in enumerate(TEXTS)])
    assert "sentences" in refused("fit rows.csv --votes a.jsonl" + QUICK, capsys)


def test_prodigys_rejections(capsys):
    records = [
        one | {"answer": answer}
        for one, answer in zip(RECORDS["prodigy"], ["accept", "accept", "reject", "ignore"], strict=False)
    ]
    assert read(records).votes["label"].tolist() == ["good", "bad"]
    assert "Give it as --votes" in refused("fit export.jsonl --label accept" + QUICK, capsys)
    binary = [{key: value for key, value in one.items() if key != "accept"} | {"label": "FAULT"} for one in records]
    assert read(binary).votes["label"].tolist() == ["FAULT", "FAULT", "not FAULT"]


def test_a_manifest_as_data_has_no_metadata_for_a_feature_and_two_jobs_ask():
    write_lines(Path("output.manifest"), RECORDS["sagemaker"])
    assert fitted("output.manifest --label tone")[1] == {"source": "text"}
    two = [one | {"size": 0, "size-metadata": manifest("big")} for one in RECORDS["sagemaker"]]
    with pytest.raises(DimlyError, match="which of 'tone', 'size'"):
        read(two)
    assert read(two, label="tone").items.names == ["source"]


def test_doccanos_csv_joins_labels_with_a_hash():
    Path("anna.csv").write_text("id,text,label\n1,a b c,bad#good\n2,d e f,C#\n")
    assert read_votes("anna.csv").votes.to_numpy().tolist() == [["1", "anna", "bad|good"], ["2", "anna", "C#"]]


def test_an_unknown_nested_layout_is_refused():
    with pytest.raises(DimlyError, match="'verdict' is nested"):
        read([{"id": i, "verdict": {"class": tone}} for i, (_, tone) in ITEMS])


def turk(header, rows):
    Path("batch.csv").write_text(
        "\n".join(["HITId,WorkerId," + header, *(f"H{i},W,{row}" for i, row in enumerate(rows))])
    )
    return "batch.csv"


def test_mechanical_turks_short_rows_packed_answers_and_buttons():
    assert read_votes(turk("Answer.tone.label,Approve,Reject", TONES)).votes["label"].tolist() == TONES
    packed = turk("Answer.taskAnswers", ['"[{""note"":""x"",""tone"":{""good"":true,""bad"":false}}]"'])
    with pytest.raises(DimlyError, match="which of 'note', 'tone'"):
        read_votes(packed)
    assert read_votes(packed, label="tone").votes["label"].tolist() == ["good"]
    header = "Answer.bad.on,Answer.good.on,Answer.no.on,Answer.yes.on"
    two = turk(header, ["false,true,true,false", "true,false,true,false", "true,false,false,true"])
    with pytest.raises(DimlyError, match="--answer bad,good"):
        read_votes(two)
    assert read_votes(two, label="no,yes").votes["label"].tolist() == ["no", "no", "yes"]


def studio_csv(**columns):
    own = {"annotation_id": range(6), "annotator": 1, "id": range(6), "text": TEXTS, "tone": TONES}
    pd.DataFrame(own | columns).to_csv("export.csv", index=False)
    return "export.csv"


@pytest.mark.parametrize("other", [["lid", '{"choices": ["lid", "cord"]}'] * 3, ["", "fault"] * 3])
def test_label_studios_csv_asks_which_question_and_no_answer_is_a_feature(other):
    with pytest.raises(DimlyError, match=r"which of .*'tone'"):
        read_votes(studio_csv(other=other))
    assert read_votes(studio_csv(other=other), label="tone").items.names == ["id", "text"]


def test_the_newest_answer_counts_wherever_it_stands():
    times = ["2024-01-02T10:00:00Z", "2024-01-01T10:00:00Z"] * 3
    export = read_votes(studio_csv(id=[1, 1, 2, 2, 3, 3], text=sorted(TEXTS[:3] * 2), created_at=times))
    assert export.votes["label"].tolist() == ["good"] * 3


def test_choices_on_regions_are_left_out():
    tasks = copy.deepcopy(RECORDS["label-studio"])
    tasks[0]["annotations"][0]["result"] = [choice("good", start=0, end=3), choice("bad", start=4, end=8)]
    export = read(tasks)
    assert export.votes["label"].tolist() == TONES[1:] and "2 choice(s) on a region" in " ".join(export.notes)


def test_task_numbers_that_meet_other_ids_are_refused(capsys):
    write_lines(Path("export.jsonl"), RECORDS["label-studio"][:5])
    pd.DataFrame({"id": range(6), "text": TEXTS}).to_csv("rows.csv", index=False)
    assert "disagree on 'text' for 5 item(s)" in refused("fit rows.csv --votes export.jsonl" + QUICK, capsys)


def test_a_long_file_with_two_questions_asks(capsys):
    lines = [(i, "w", kind, tone if kind == "tone" else "big") for i, (_, tone) in ITEMS for kind in ("tone", "size")]
    pd.DataFrame(lines, columns=["task", "worker", "question", "label"]).to_csv("votes.csv", index=False)
    assert "--where question=tone" in refused("fit --votes votes.csv" + QUICK, capsys)
    assert fitted("--votes votes.csv --where question=tone")[0] == TONES
    assert "no file has the column 'kind'" in refused(
        "fit --votes votes.csv --where question=tone --where kind=a" + QUICK, capsys
    )


def test_inspect_shows_the_reading_and_writes_nothing(capsys):
    write_lines(Path("a.jsonl"), RECORDS["openai"][:5])
    run("inspect rows.csv --votes a.jsonl --out out")
    output = capsys.readouterr().out
    assert all(text in output for text in ("openai layout", "joined 5 items", "features (text): 'text'", "2 classes"))
    assert not Path("out").exists()


def places(value, path=()):
    inner = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [path] * bool(path) + [place for key, one in inner for place in places(one, (*path, key))]


ODD = [
    None,
    True,
    -1,
    2.5,
    float("nan"),
    10**30,
    "",
    "x",
    "\ud800",
    '{"a": [',
    [],
    [None],
    [[1]],
    {},
    {"a": {}},
    "DELETE",
]


@pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")
@pytest.mark.parametrize("tool", RECORDS)
@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_a_damaged_export_gives_a_result_or_a_refusal(tool, data):
    records = copy.deepcopy(data.draw(st.permutations(RECORDS[tool]))[: data.draw(st.integers(1, 3))])
    for _ in range(data.draw(st.integers(0, 3))):
        *parents, last = data.draw(st.sampled_from(places(records) or [(0,)]))
        holder, value = records, copy.deepcopy(data.draw(st.sampled_from(ODD)))
        for key in parents:
            holder = holder[key]
        if value == "DELETE" and parents:
            del holder[last]
        else:
            holder[last] = value
    text = "\n".join(map(json.dumps, records))
    Path("export.jsonl").write_text(text[: data.draw(st.sampled_from([None] * 4 + [0, 1, len(text) // 2, -1]))])
    try:
        export = read_votes("export.jsonl")
        assert len(export.supervision()) == len(export.items) == len(export.ids)
    except DimlyError as error:
        assert str(error)


@pytest.mark.parametrize("case", [str.upper, str.lower])
@pytest.mark.parametrize("tool", ["toloka", "mturk", "doccano", "label-studio"])
def test_a_tables_headers_may_change_case(tool, case):
    table = pd.DataFrame(RECORDS["doccano" if tool == "label-studio" else tool])
    table = table.assign(label=TONES).drop(columns="Comments") if "label" in table else table
    table = table.assign(annotator=1, annotation_id=range(6), lead_time=range(6)) if tool == "label-studio" else table
    table.rename(columns=case).to_csv("export.csv", index=False)
    assert read_votes("export.csv").format == tool
    labels, features = fitted("--votes export.csv")
    assert labels == TONES and [name.lower() for name in features] == ["text"]


def test_replies_join_an_id_column_in_another_case():
    pd.read_csv("rows.csv").rename(columns=str.upper).to_csv("rows.csv", index=False)
    assert fitted(f"rows.csv --votes {write_lines(Path('model.jsonl'), RECORDS['openai'])}") == (
        TONES,
        {"TEXT": "text"},
    )
