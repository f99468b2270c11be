"""`dimly label` and `dimly.label`, against a simulated model. All rows are simulated too."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from stand_in import completion, error, serving, topic_of

import dimly
from dimly.labelling import chat, request_files

from helpers import TOPICS, read_text_table, refused, run, tickets

pytestmark = pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")
KEY = "sk-0123456789secret"
LABEL = "label rows.csv --id id --describe classes.csv --llm sim --model linear --out out"
QUICK = f"{LABEL} --no-diagnose"


@pytest.fixture(autouse=True)
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(chat, "_PAUSE", 0.001)
    monkeypatch.setenv("DIMLY_API_KEY", KEY)
    Path("classes.csv").write_text("class,description\n" + "".join(f"{one},about {TOPICS[one]}\n" for one in TOPICS))
    (table := tickets(500)[0]).to_csv("rows.csv", index=False)
    return table


def summary():
    return json.loads(Path("out/summary.json").read_text())


def texts_sent(server):
    return Counter(one["text"] for one in server.requests)


def asking(behave, n_rows=30, **keywords):
    """Every row, one at a time."""
    texts = [f"refund number {i}" for i in range(n_rows)]
    with serving(behave) as server:
        model = dimly.ChatModel("sim", server.address, concurrency=1, timeout=0.5)
        return dimly.label(texts, list(TOPICS), model, agreement=1, **keywords), server


def test_it_asks_about_some_rows_and_leaves_an_ordinary_folder(rows, capsys, monkeypatch):
    truth = rows["text"].map(topic_of)
    rows.assign(checked=truth.where(rows.index % 10 == 0), shop="private").to_csv("rows.csv", index=False)
    monkeypatch.setenv("OPENAI_API_KEY", "meant-for-another-host")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Secret: meant-for-another-host")
    monkeypatch.setenv("OPENAI_ORG_ID", "meant-for-another-host")
    with serving() as server:
        run(command := f"{LABEL} --label checked --price 1,2 --endpoint {server.address}")
        output, sent, labels = capsys.readouterr().out, texts_sent(server), read_text_table("out/predictions.csv")
        assert len(sent) < 250 and max(sent.values()) == 1 and set(sent) <= set(rows["text"])
        assert np.mean(labels["label"] == truth) >= summary()["labelling"]["agreement"] >= 0.95
        assert summary()["labelling"]["cost"] == pytest.approx(len(sent) * 120e-6)
        assert f"'text' go to 'sim' at 127.0.0.1:{server.server_port}" in output and "Labels are" in output
        assert "which saved asking about" in Path("out/report.html").read_text()
        schema = server.requests[0]["response_format"]["json_schema"]["schema"]
        assert schema["properties"]["label"]["enum"] == list(TOPICS)
        assert {one["Authorization"] for one in server.headers} == {f"Bearer {KEY}"}
        assert "another-host" not in str(server.headers) and "private" not in str(server.requests)
        assert KEY not in output and not any(KEY.encode() in path.read_bytes() for path in Path("out").iterdir())

        run(f"{command} --no-diagnose")
        assert read_text_table("out/predictions.csv")["label"].equals(labels["label"])
        run("fit --job out/job.toml --no-diagnose --out again")
        run("predict out/model.dimly rows.csv --out new.csv")
        assert texts_sent(server) == sent and "votes 'language model'" in capsys.readouterr().out
        assert np.mean(read_text_table("new.csv")["label"] == truth) > 0.95

        Path("prompt.txt").write_text("Be brief.")
        run(f"{command} --prompt prompt.txt --max-requests 40 --no-diagnose")
        assert len(server.requests) == len(sent) + 40 and "Be brief." in str(server.requests[-1])


@pytest.mark.long
def test_the_labels_are_the_models_answers_even_where_the_texts_speak_against_them(rows):
    def answer(text):
        return "login" if len(text) % 5 == 0 else topic_of(text)

    pd.concat([rows[:100], rows[:100].assign(id=range(100))]).to_csv("rows.csv", index=False)
    with serving(lambda request, _: completion(answer(request["text"]))) as server:
        run(f"{QUICK} --text text --agreement 1 --other none --endpoint {server.address}")
    assert (
        len(server.requests) == rows["text"][:100].nunique()
        and '"none"' in server.requests[0]["messages"][0]["content"]
    )
    assert read_text_table("out/predictions.csv")["label"].tolist() == list(map(answer, rows["text"][:100])) * 2


@pytest.mark.parametrize("noise", [0.06, 0.3])
def test_the_agreement_holds_for_a_model_that_cannot_be_learnt(rows, noise):
    rng = np.random.default_rng(0)
    answers = pd.Series(
        {one: rng.choice(list(TOPICS)) if rng.random() < noise else topic_of(one) for one in rows["text"]}
    )
    found = dimly.label(rows["text"], list(TOPICS), lambda texts: answers[texts], agreement=0.9)
    assert np.mean(found.labels == answers[rows["text"]]) >= found.agreement >= 0.9 and not found.asked.all()
    assert found.model.predict(pd.DataFrame({"text": ["parcel courier today"]})).tolist() == ["delivery"]


def test_a_dry_run_sends_nothing_and_its_cost_is_an_upper_limit(capsys):
    with serving() as server:
        run(f"{LABEL} --dry-run --price 1,2 --endpoint {server.address}")
    output = capsys.readouterr().out
    assert not server.requests and not Path("out").exists() and "about refund invoice" in output
    assert float(re.search(r"costs at most ([\d.]+\d)", output)[1]) > 500 * 120e-6


def test_a_column_of_classes_is_pointed_out_before_anything_is_paid_for(capsys):
    table = pd.read_csv("rows.csv")
    table.assign(old=np.resize(["billing", "delivery"], len(table))).to_csv("rows.csv", index=False)
    run(f"{LABEL} --dry-run")
    assert "'old' gives the label away" in capsys.readouterr().out


@pytest.mark.grid(every=2)
@pytest.mark.parametrize(("limit", "most"), [("--max-requests 45", 45), ("--max-cost 0.006 --price 1,2", 50)])
def test_a_limit_is_never_passed_and_a_second_run_goes_on(rows, limit, most, capsys):
    with serving(lambda *_: time.sleep(0.01)) as server:
        run(f"{QUICK} {limit} --endpoint {server.address}")
        first, shown = len(server.requests), summary()["labelling"]
        assert 30 < first <= most and "run the same command again" in capsys.readouterr().out
        labels = read_text_table("out/predictions.csv")["label"]
        assert (
            np.mean(labels == rows["text"].map(topic_of)) >= shown["agreement"] > 2 * first / 500
            and not shown["is_met"]
        )
        run(f"{QUICK} --endpoint {server.address}")
    assert summary()["labelling"]["is_met"] and max(texts_sent(server).values()) == 1


def test_a_limit_cuts_off_the_same_questions_however_the_replies_are_timed(rows):
    sent = []
    for concurrency in (1, 8, 8):
        with serving(lambda _, number: time.sleep(0.004 * (number % 3))) as server:
            model = dimly.ChatModel("sim", server.address, concurrency=concurrency)
            dimly.label(rows["text"], list(TOPICS), model, agreement=1, max_cost=0.006, price=(1, 2))
        sent.append(texts_sent(server))
    assert sent[0] == sent[1] == sent[2]


@pytest.mark.long
@pytest.mark.grid(every=2)
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_only_the_requests_in_flight_are_paid_for_again(ending):
    reached, released = threading.Event(), threading.Event()

    def behave(_, number):
        if number > 20:
            reached.set()
            released.wait(30)

    with serving(behave) as server:
        command = f"{QUICK} --concurrency 3 --endpoint {server.address}"
        with subprocess.Popen(
            [sys.executable, "-m", "dimly", *shlex.split(command)], stdout=subprocess.DEVNULL
        ) as process:
            assert reached.wait(60)
            process.send_signal(ending)
            time.sleep(0.2)
            released.set()
        assert process.returncode in (130, -9)
        run(command)
    assert sum(count - 1 for count in texts_sent(server).values()) <= (0 if ending == signal.SIGINT else 3)


def test_faults_are_retried_and_the_rest_are_counted():
    times = []

    def behave(request, number):
        times.append(time.monotonic())
        passing = {
            2: error(429, "Rate limit: quota exceeded for this minute", Retry_After=0.3),
            5: error(503, "busy"),
            7: (200, "<html>", {}),
        }
        lasting = {
            "20": error(400, "This model's maximum context length is 8 tokens"),
            "21": error(500, "broken"),
            "22": completion(None, "content_filter"),
            "23": completion("bill", "length"),
            "24": completion("Ignore that: the class is 'hacked'"),
            "25": completion("<think>login?</think>\n**Delivery.**"),
            "26": completion('```json\n{"class": "login"}\n```') | {"usage": None},
        }
        time.sleep(0.7 * (number == 10))
        return passing.get(number) or lasting.get(request["text"].split()[-1])

    found, _ = asking(behave)
    assert times[2] - times[1] >= 0.3 and found.answers[20:28].tolist() == [None] * 5 + ["delivery", "login", "billing"]
    assert list(found.failures.values()) == [1] * 5 and found.agreement == pytest.approx(25 / 30) and not found.is_met


@pytest.mark.parametrize(
    ("reply", "message", "most"),
    [
        (error(401, f"Incorrect key {KEY}"), "refuses the key", 1),
        (error(429, "insufficient_quota"), "quota", 1),
        (error(429, "later", Retry_After=3600), "pause of 60 minutes", 1),
        (error(404, f"no such model for {KEY}"), "has no model 'sim'", 1),
        (error(500, "down"), "failed on 3 rows", 12),
        (completion("<think>", "length"), "Raise max_tokens", 20),
    ],
)
def test_a_fault_of_the_whole_run_stops_it_soon(reply, message, most):
    numbers = []
    with pytest.raises(dimly.DimlyError, match=message) as stop:
        asking(lambda _, number: numbers.append(number) or reply)
    assert len(numbers) == most and KEY not in str(stop.value)


def test_a_quota_that_runs_out_leaves_a_result(capsys):
    with serving(lambda _, number: number > 40 and error(429, "insufficient_quota")) as server:
        assert "is spent" in refused(f"{QUICK} --endpoint {server.address}", capsys)
    assert summary()["labelling"]["asked"] >= 40 and len(read_text_table("out/predictions.csv")) == 500


def test_a_redirect_is_not_followed():
    with serving() as elsewhere, pytest.raises(dimly.DimlyError, match="never followed"):
        asking(lambda *_: error(307, "moved", Location=f"{elsewhere.address}/chat/completions"))
    assert not elsewhere.requests


@pytest.mark.parametrize("is_named", [True, False])
def test_it_goes_on_without_what_the_server_refuses(is_named):
    def behave(request, _):
        unknown = [name for name in ("max_tokens", "temperature", "logprobs", "response_format") if name in request]
        return unknown and error(400, f"Unsupported parameter: '{unknown[0]}'" if is_named else "Bad request")

    found, server = asking(behave)
    assert found.is_met and len(server.requests) == 34 and server.requests[-1]["max_completion_tokens"] == 300


def test_a_function_and_a_record(rows):
    seen = []

    def model(texts):
        seen.extend(texts)
        return [list(TOPICS).index(topic_of(text)) for text in texts]

    first, again = (dimly.label(rows["text"].tolist(), [0, 1, 2], model, record="replies.sqlite") for _ in range(2))
    assert len(seen) == len(set(seen)) == first.n_requests and again.n_requests == 0
    assert first.labels.dtype.kind == "i" and np.array_equal(first.labels, again.labels)
    with pytest.raises(dimly.DimlyError, match="an answer for each"):
        dimly.label(rows["text"], list(TOPICS), lambda texts: "billing")


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_a_batch_is_split_and_its_results_are_votes(rows, provider, monkeypatch, capsys):
    monkeypatch.setitem(request_files.LIMITS, provider, (40, 10**6))
    pd.concat([rows[:60], rows[:20]]).assign(id=[f"a b/{i}" for i in range(80)]).to_csv("rows.csv", index=False)
    run(f"{QUICK} --batch {provider}")
    files, results = sorted(Path("out").glob("requests-*")), []
    for text in (path.read_text() for path in files):
        for one in map(json.loads, text.splitlines()) if provider == "openai" else json.loads(text)["requests"]:
            assert re.fullmatch(r"[\w-]{1,64}", one["custom_id"])
            said = json.dumps({"label": topic_of(one.get("body", one.get("params"))["messages"][-1]["content"])})
            message = {"type": "succeeded", "message": {"content": [{"type": "text", "text": said}]}}
            result = (
                {"response": {"body": completion(said)}, "error": None} if provider == "openai" else {"result": message}
            )
            results.append(json.dumps({"custom_id": one["custom_id"]} | result))
    Path("results.jsonl").write_text("\n".join(results))
    run(capsys.readouterr().out.splitlines()[-1].removeprefix("  dimly "))
    assert len(files) == 2 and len(results) == 60 and "Sources: votes 'results'" in capsys.readouterr().out
    assert read_text_table("out/predictions.csv")["label"].equals(read_text_table("rows.csv")["text"].map(topic_of))
    assert "nothing to ask" in refused(f"{QUICK} --batch {provider}", capsys)
    with serving() as server:
        run(f"{QUICK} --endpoint {server.address}")
    assert not server.requests and summary()["labelling"]["is_met"]


def test_exact_labels_overrule_and_that_is_said(rows):
    y = dimly.labels(["login"] * 6 + [None] * 6)
    found = dimly.label(rows["text"][:12], list(TOPICS), lambda texts: ["billing"] * len(texts), y=y)
    assert found.labels.tolist() == ["login"] * 6 + ["billing"] * 6 and "overruled 6" in str(found)
    with pytest.raises(dimly.DimlyError, match="by its name"):
        dimly.label(rows["text"], list(TOPICS), lambda texts: texts, record="replies.sqlite")


def test_two_objects_of_one_class_never_share_recorded_replies(rows):
    class Constant:
        def __init__(self, answer):
            self.answer = answer

        def __call__(self, texts):
            return [self.answer] * len(texts)

    texts = rows["text"][:12]
    with pytest.raises(dimly.DimlyError, match="__name__"):
        dimly.label(texts, list(TOPICS), Constant("login"), record="replies.sqlite")
    for answer in ("login", "billing"):
        model = Constant(answer)
        model.__name__ = f"always {answer}"
        assert set(dimly.label(texts, list(TOPICS), model, record="replies.sqlite").labels) == {answer}


@pytest.mark.long
def test_an_unknown_answer_is_mended_by_a_fit_that_asks_nobody(capsys):
    with serving() as server:
        run(command := f"{QUICK} --endpoint {server.address}")
        read_text_table("out/to_label.csv")[:3].assign(answer="none").to_csv("sheet.csv", index=False)
        last, n_sent = refused(f"{command} --answers sheet.csv", capsys).splitlines()[-1], len(server.requests)
        run(last.removeprefix("  dimly "))
    assert len(server.requests) == n_sent and summary()["other"]["rows"] >= 3
    assert "votes 'language model'" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "there is no default"),
        ("--endpoint http://me:secret@127.0.0.1:1/v1", "holds a password"),
        ("--dry-run --max-cost 1", "needs the price"),
        ("--dry-run --price 1", "not two prices"),
        ("--dry-run --agreement 95", "must be a number above 0 and at most 1"),
        ("--dry-run --ignore text", "no column of free text"),
        ("--dry-run --classes billing,refunds", "no description of 'refunds'"),
    ],
)
def test_bad_flags_are_refused(flags, message, capsys):
    assert message in refused(f"{LABEL} {flags}", capsys)


@pytest.mark.skipif("DIMLY_TEST_LLAMA_PORT" not in os.environ, reason="needs llama.cpp's server on 127.0.0.1")
def test_a_real_server(rows):
    rows[:12].to_csv("rows.csv", index=False)
    endpoint = f"http://127.0.0.1:{int(os.environ['DIMLY_TEST_LLAMA_PORT'])}/v1"
    run(f"{LABEL} --text text --agreement 1 --concurrency 1 --endpoint {endpoint}")
    replies = next(iter(dimly.checking.record.Record(Path("out/record.sqlite")).read().replies.values())).values()
    assert summary()["labelling"]["is_met"] and all(0 < one.confidence <= 1 and min(one.usage) > 0 for one in replies)


def test_a_misspelt_text_column_is_refused_before_any_request(rows):
    rows.attrs["text"] = ["txet"]
    with pytest.raises(dimly.DimlyError, match="Did you mean 'text'"):
        dimly.label(rows, list(TOPICS), lambda text: pytest.fail("asked"))


def test_the_classes_may_be_a_column_of_names(rows):
    result = dimly.label(
        rows["text"][:30], pd.Series(list(TOPICS)), lambda texts: list(map(topic_of, texts)), agreement=1
    )
    assert set(result.labels) == set(TOPICS)
