"""Files that could be misread without a word. All their content is invented."""

import csv
import json
import math
import warnings
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

from dimly import DimlyError
from dimly.files import read_table, read_votes, readers
from dimly.files.stacking import concat_tables

from helpers import read_text_table, run


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def votes_in(content, name="export.jsonl", **keywords):
    Path(name).write_text(content if isinstance(content, str) else "\n".join(map(json.dumps, content)))
    return read_votes(name, **keywords)


PIECES = ["a", "word", "two words", " ", ",", ";", "\t", "|", '"', "'", "\n", "é", "語", "1,5", "=", "total", "sep=;"]
CELLS = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.integers(1, 3).flatmap(lambda width: st.lists(st.lists(CELLS, min_size=width, max_size=width), min_size=1)),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.booleans(),
)
def test_any_table_of_texts_reads_back_or_says_what_is_ambiguous(rows, separator, quoting, encoding, by_pandas):
    names = ["text", "note", "more"][: len(rows[0])]
    if by_pandas:
        pd.DataFrame(rows, columns=names).to_csv(
            "t.csv", sep=separator, quoting=quoting, encoding=encoding, index=False
        )
    else:
        with open("t.csv", "w", encoding=encoding, newline="") as file:
            csv.writer(file, delimiter=separator, quoting=quoting).writerows([names, *rows])
    try:
        table = read_table("t.csv", keep_empty_rows=True)
    except DimlyError as error:
        # Only where texts all have the same separator, or a last row may be a total.
        assert len(names) == 1 or "--totals-row" in str(error)
        return
    read = [[cell or "" for cell in line] for line in zip(*map(table.text, table.names), strict=True)]
    is_same = table.names == names and read == [[cell.strip() for cell in line] for line in rows]
    assert is_same or table.notes[1:]


def test_texts_that_were_typed_one_on_each_line_keep_their_commas():
    Path("t.csv").write_text("text\nlate, again\nwell; no, really, no\nfine\ntotal\n")
    assert read_table("t.csv").text("text").tolist() == ["late, again", "well; no, really, no", "fine", "total"]


def test_a_lone_column_without_a_header_is_pointed_out():
    Path("t.csv").write_text("my parcel is late again\nplease refund the order\n")
    with pytest.warns(UserWarning, match="--header 0"):
        read_table("t.csv")


def task(number, data, **value):
    result = [{"from_name": "tone", "value": value}]
    return {"id": number, "data": data, "annotations": [{"completed_by": 1, "result": result}]}


@pytest.mark.parametrize("field", ["item", "task", "id", "user", "worker", "annotator", "tone", "label", "row"])
def test_a_tasks_field_may_have_any_name(field):
    tasks = [task(i, {"text": f"text {i}", field: "same"}, choices=["ab"[i % 2]]) for i in range(6)]
    export = votes_in(json.dumps(tasks), "export.json")
    assert export.votes["label"].tolist() == list("ababab") and set(export.votes["annotator"]) == {"1"}
    others = {
        "argilla": lambda i: {"id": i, "fields": {field: "same"}, "responses": {"q": [{"value": "a", "user_id": "u"}]}},
        "wrench": lambda i: {"id": i, "data": {field: "same"}, "weak_labels": [0]},
        "doccano": lambda i: {field: "same"} | {"id": i, "text": "t", "label": ["a"], "Comments": []},
    }
    assert all(len(votes_in([record(i) for i in range(6)]).votes) == 6 for record in others.values())


def test_a_parent_that_is_ticked_with_its_child_is_the_child():
    answers = [[["dog"], ["dog", "pug"]], [["dog"], ["dog", "collie"]], [["dog"]], [["cat"], ["dog", "pug"]]]
    export = votes_in([task(i, {}, taxonomy=paths) for i, paths in enumerate(answers)])
    assert export.votes["label"].tolist() == ["pug", "collie", "collie|pug", "cat|pug"]


def test_an_answers_column_that_is_a_guess_is_asked_for():
    lines = [
        f"{2 * i + who},{who},{'hard one' * (i == who)},{i},text number {i},{'ab'[i % 2]}"
        for i in range(6)
        for who in (0, 1)
    ]
    content = "\n".join(["annotation_id,annotator,comment,id,text,tone", *lines])
    with pytest.raises(DimlyError, match="which of 'tone', 'comment'"):
        votes_in(content, "export.csv")
    assert votes_in(content, "export.csv", label="tone").items.names == ["id", "text"]
    with pytest.raises(DimlyError, match="which of 'category', 'tone'"):
        votes_in("item,worker,category,tone\n1,p,toys,a\n1,q,toys,b\n2,p,food,a\n2,q,food,a\n", "long.csv")


def test_a_header_is_never_votes():
    matrix = pd.DataFrame([[0, -1, 0], [1, 1, -1], [-1, 0, 1]])
    for content in (
        matrix.to_csv(index=False),
        matrix.to_csv(),
        matrix.set_axis([17, 5, 40], axis=1).to_csv(index=False),
    ):
        export = votes_in(content, "L.csv", missing=-1)
        assert len(export.ids) == 3 and export.votes["label"].tolist() == list("001101")
    for content in (matrix[[0, 1]].to_csv(index=False), "cat,dog\ndog,dog\ncat,cat\n"):
        with pytest.raises(DimlyError, match="--header 0"):
            votes_in(content, "L.csv", missing=-1)


def test_doccanos_intents_and_argilla_without_statuses():
    records = [
        {"id": i, "text": f"text {i}", "cats": ["ab"[i]], "entities": [[0, 4, "X"]], "Comments": []} for i in (0, 1)
    ]
    export = votes_in(records)
    assert export.votes["label"].tolist() == ["a", "b"] and export.items.names == ["id", "text"]
    export = votes_in([{"id": 1, "fields": {"text": "t"}, "responses": {"q": [{"value": "a", "user_id": "u"}]}}])
    assert len(export.votes) == 1 and "cannot show drafts" in str(export.notes)


def chat(ending="stop", **message):
    return {"response": {"body": {"choices": [{"message": message, "finish_reason": ending}]}}, "error": None}


def response(*output, **body):
    return {"response": {"status_code": 200, "body": {"output": output, "status": "completed"} | body}, "error": None}


def message(*content, **more):
    return {"type": "message", "content": content} | more


def text(words, kind="output_text"):
    return {"type": kind, "text": words}


def claude(*content, ending="end_turn"):
    return {"result": {"type": "succeeded", "message": {"content": content, "stop_reason": ending}}}


LABEL, SEARCH = '{"label": "a"}', {"type": "server_tool_use", "input": {"query": "b"}}
VOTES = [
    chat("function_call", function_call={"arguments": LABEL}),
    chat("tool_calls", content="Not b.", tool_calls=[{"type": "custom", "custom": {"input": "a"}}]),
    chat(content=[{"type": "thinking", "thinking": [text("b")]}, text("a", "text")]),
    chat("eos", content="<thinking>b?</thinking>a", reasoning_content="b"),
    chat(audio={"transcript": "a"}),
    {"object": "text_completion", "choices": [{"text": " a", "finish_reason": "stop"}]},
    response({"type": "reasoning", "content": [text("b", "reasoning_text")]}, message(text("a"))),
    response(message(text("b"), phase="commentary"), {"type": "mcp_call", "arguments": "b"}, message(text("a"))),
    response({"type": "custom_tool_call", "input": "a"}),
    {"object": "response", "output": [{"type": "function_call", "arguments": LABEL}]},
    claude({"type": "thinking", "thinking": "b"}, text("b", "text"), SEARCH, text("a", "text")),
    claude(text("Not b.", "text"), {"type": "tool_use", "input": {"label": "a"}}, ending="tool_use"),
    {"type": "message", "content": [text("a", "text")], "stop_reason": "stop_sequence"},
]
NO_VOTES = [
    (chat("content_filter", content="a"), "a refusal"),
    (chat("MAX_TOKENS", content="a"), "cut off"),
    (chat("abort", content="a"), "ended as 'abort'"),
    (chat(content=None), "no answer"),
    (chat("tool_calls", tool_calls=[{"function": {"arguments": one}} for one in (LABEL, "b")]), "several answers"),
    ({"response": {"status_code": 429, "body": [{"error": {}}]}, "error": None}, "failed"),
    (response(message({"type": "refusal", "refusal": "No."})), "a refusal"),
    (response(message(text("a")), status="incomplete", incomplete_details={"reason": "content_filter"}), "a refusal"),
    (response(message(text("a"), status="incomplete")), "cut off"),
    (response(message(text("a")), status="cancelled"), "ended as 'cancelled'"),
    (claude(text("a", "text"), ending="pause_turn"), "cut off"),
    (claude(text("a", "text"), ending="schema_enforcement_failed"), "schema_enforcement_failed"),
    ({"result": {"type": "expired"}}, "'expired'"),
]


def test_every_shape_of_reply_gives_its_vote_or_is_counted_by_its_cause():
    for record, cause in [(one, None) for one in VOTES] + NO_VOTES:
        export = votes_in([{"custom_id": "r"} | record])
        assert export.votes["label"].tolist() == ["a"] * (cause is None), record
        assert cause is None or any(cause in note and "1 answer" in note for note in export.notes), record


def test_only_the_answers_own_tokens_are_its_confidence():
    older = {"text": "a.", "logprobs": {"tokens": ["a", "."], "token_logprobs": [-0.5, -3]}}
    assert votes_in([{"custom_id": "r", "choices": [older]}]).votes["confidence"][0] == pytest.approx(math.exp(-0.5))
    call = {"message": {"content": "a", "function_call": {"arguments": LABEL}}}
    call["logprobs"] = {"content": [{"token": "a", "logprob": -1}]}
    assert "confidence" not in votes_in([{"custom_id": "r", "choices": [call]}]).votes


def test_a_column_of_whole_replies_is_read_as_a_batch_is(capsys):
    replies = [
        "a",
        "B.",
        "<think>a?</think> b",
        '```json\n{"topic": "a"}\n```',
        "Not a.\nFinal answer: b",
        "<think>a",
        '{"topic": "',
    ]
    pd.DataFrame({"id": range(7), "llm": replies}).to_csv("rows.csv", index=False)
    with warnings.catch_warnings(action="ignore"):
        run("fit rows.csv --vote llm --classes a,b --no-diagnose --out out")
    assert read_text_table("out/predictions.csv")["label"][:5].tolist() == list("abbab")
    assert "a reply with no answer: 2 vote(s)" in capsys.readouterr().out


def table_in(name, content):
    Path(name).write_text(content)
    return read_table(name)


def test_stored_floats_keep_their_value_beside_decimal_commas_when_rows_are_appended():
    table = table_in("rows.jsonl", '{"weight": 1.234, "price": "2,5"}\n{"weight": 2.125, "price": "3,75"}')
    both = concat_tables(table, table_in("more.csv", "weight;price\n4,375;1,5\n;2,5\n"))
    assert both.numbers("weight").tolist() == pytest.approx([1.234, 2.125, 4.375, math.nan], nan_ok=True)
    assert concat_tables(table, table_in("ids.csv", "weight\n007\n")).text("weight")[-1] == "007"


@pytest.mark.parametrize("arrow_bytes", [0, 1 << 30])
def test_a_blank_line_in_one_column_of_votes_is_an_abstention(arrow_bytes, monkeypatch):
    monkeypatch.setattr(readers, "_ARROW_BYTES", arrow_bytes)
    export = votes_in("voter\na\n\nb\n\n", "votes.csv")
    assert export.votes[["item", "label"]].to_numpy().tolist() == [["0", "a"], ["2", "b"]] and len(export.ids) == 3


@pytest.mark.parametrize(("key", "keywords"), [("Task Id", {}), ("ticket", {"item": "ticket"})])
def test_wide_votes_with_an_id_column_may_have_empty_rows(key, keywords):
    export = votes_in(f"{key},p,q\n7,a,a\n,,\n9,b,b\n", "votes.csv", **keywords)
    assert list(export.ids) == ["7", "9"]


def test_a_column_of_zeros_does_not_make_the_last_row_a_totals_row():
    with pytest.raises(DimlyError, match="may be a totals row"):
        table_in("rows.csv", "word,length,flag\nproduct,7,0\nquotient,8,0\nsum,3,0\n")


def test_ambiguous_dates_follow_the_other_columns_in_any_order():
    table = table_in("rows.csv", "opened,closed\n01/02/2024,13/02/2024\n")
    assert table.to_frame()["opened"][0].month == 2


def test_long_integer_ids_stay_apart_beside_a_missing_one():
    table = table_in("rows.jsonl", "\n".join(f'{{"id": {id}, "x": 1}}' for id in (2**60, 2**60 + 1, "NaN")))
    assert table.keys(["id"]).tolist() == [str(2**60), str(2**60 + 1), None]
