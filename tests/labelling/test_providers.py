"""`dimly label` against the ways of real providers, played by a stand-in on 127.0.0.1. All rows are simulated."""

import json
import shlex
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import httpx2
import numpy as np
import pandas as pd
import pytest
from stand_in import completion, error, serving, topic_of

import dimly
from dimly.checking.events import Asked, VoterName
from dimly.checking.record import Record
from dimly.labelling import chat
from dimly.labelling.questions import random_order

from helpers import TOPICS, read_text_table, refused, run, tickets

pytestmark = pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")
LABEL = "label rows.csv --id id --describe classes.csv --llm sim --model linear --effort quick --out out"
QUICK = f"{LABEL} --no-diagnose"


@pytest.fixture(autouse=True)
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(chat, "_PAUSE", 0.001)
    monkeypatch.setenv("DIMLY_API_KEY", "sk-0123456789secret")
    Path("classes.csv").write_text("class,description\n" + "".join(f"{name},about {name}\n" for name in TOPICS))
    (table := tickets(400)[0]).to_csv("rows.csv", index=False)
    return table


def asking(behave, classes=tuple(TOPICS), texts=None, concurrency=1, **keywords):
    """Ask about every row."""
    texts = texts or [f"refund number {i}" for i in range(30)]
    with serving(behave) as server:
        model = dimly.ChatModel("sim", server.address, concurrency=concurrency)
        return dimly.label(texts, classes, model, agreement=1, **keywords), server


def texts_in(requests):
    return [request["text"] for request in requests]


@pytest.mark.parametrize(
    "hidden", [{"total_tokens": 2110}, {"completion_tokens_details": {"reasoning_tokens": 2000}}], ids=str
)
def test_the_cap_holds_where_reasoning_is_not_among_the_completion_tokens(hidden):
    reply = completion("billing") | {"usage": {"prompt_tokens": 100, "completion_tokens": 10} | hidden}
    found, server = asking(lambda *_: time.sleep(0.01) or reply, concurrency=8, price=(1, 10), max_cost=0.25)
    assert 0.2 < len(server.requests) * 20_200e-6 == pytest.approx(found.cost) and found.cost <= 0.25


@pytest.mark.long
def test_a_grown_table_costs_only_its_new_rows():
    table, counts = tickets(1503)[0], []
    with serving() as server:
        for n_rows in (1500, 1501, 1503, 1503):
            table[:n_rows].sample(frac=1, random_state=n_rows).to_csv("rows.csv", index=False)
            run(f"{QUICK} --endpoint {server.address}")
            counts.append(len(server.requests))
    labels, shown = (
        read_text_table("out/predictions.csv"),
        json.loads(Path("out/summary.json").read_text())["labelling"],
    )
    agreement = np.mean(labels["label"] == read_text_table("rows.csv")["text"].map(topic_of))
    assert np.all(np.diff(counts) <= [1, 2, 0]) and agreement >= shown["agreement"] >= 0.95


def test_an_earlier_proof_does_not_cover_further_copies_or_a_higher_target(rows):
    def model(texts):
        return list(map(topic_of, texts))

    texts = rows["text"].tolist()
    first = dimly.label(texts, list(TOPICS), model, agreement=0.9, record="record.sqlite")
    texts += [texts[np.flatnonzero(~first.asked)[0]]] * 300
    copied = dimly.label(texts, list(TOPICS), model, agreement=0.9, record="record.sqlite")
    assert copied.n_requests == 1 and copied.asked[-1]
    higher = dimly.label(texts, list(TOPICS), model, agreement=0.99, record="record.sqlite")
    assert higher.n_requests > 0 and higher.is_met


def test_further_names_move_no_other_in_the_random_order():
    names = np.array([f"row {i}" for i in range(300)])
    longer = random_order(names, 7)
    assert np.array_equal(longer[longer < 200], random_order(names[:200], 7))
    assert not np.array_equal(longer, random_order(names, 8)) and 120 < longer[:100].mean() < 180


def with_personal_columns(table):
    numbers = np.arange(len(table))
    return table.assign(
        c1=[f"+44 20 7946 {i:04d}" for i in numbers],
        c2=[f"GB29 NWBK 6016 1331 {i:04d}" for i in numbers],
        c3=[f"Flat {i}, {['Mill', 'Park', 'Oak'][i % 3]} Road, Leeds" for i in numbers],
    )


def test_only_the_main_text_is_sent_unless_columns_are_named(rows, capsys):
    with_personal_columns(rows[:60]).to_csv("rows.csv", index=False)
    with serving(lambda *_: completion("billing")) as server:
        run(f"{QUICK} --agreement 1 --endpoint {server.address}")
        assert set(texts_in(server.requests)) == set(rows["text"][:60])
        server.requests.clear()
        run(f"{QUICK} --agreement 1 --text c3 --endpoint {server.address}")
        assert len(server.requests) == 60 and all(text.endswith("Leeds") for text in texts_in(server.requests))
        rows.assign(reply=rows["text"][::-1].to_numpy()).to_csv("rows.csv", index=False)
        assert "'text', 'reply' could each be" in refused(f"{QUICK} --out new --endpoint {server.address}", capsys)
        assert len(server.requests) == 60
    with pytest.raises(dimly.DimlyError, match="could each be the main text"):
        dimly.label(pd.read_csv("rows.csv"), list(TOPICS), lambda texts: pytest.fail("It was sent."))


def test_a_voter_from_before_there_were_names_keeps_its_columns(rows, capsys):
    with_personal_columns(rows[:60]).to_csv("rows.csv", index=False)
    with serving(lambda *_: completion("billing")) as server:
        run(f"{QUICK} --agreement 1 --text text --text c3 --endpoint {server.address}")
        record = Record(Path("out/record.sqlite"))
        record.rewrite([event for event in record.read().events if not isinstance(event, VoterName)])
        assert "add --as NAME" in refused(f"{QUICK} --agreement 1 --text c3 --endpoint {server.address}", capsys)
        run(f"{QUICK} --agreement 1 --endpoint {server.address}")
    assert len(server.requests) == 60 and "'text', 'c3' go to" in capsys.readouterr().out


@pytest.mark.grid(every=2)
@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        (error(400, "You have reached your specified API usage limits."), "spending limit"),
        (error(403, "Key limit exceeded"), "spending limit"),
        (error(403, "Something that no table foresaw"), "no table foresaw"),
        ((200, {"error": {"code": 402, "message": "Pay"}}, {}), "spending limit"),
    ],
)
def test_an_account_that_is_cut_off_ends_the_run_with_its_reason(refusal, message, capsys):
    with serving(lambda _, number: number > 60 and refusal) as server:
        assert message in refused(f"{QUICK} --agreement 1 --endpoint {server.address}", capsys)
    assert len(server.requests) < 85 and len(read_text_table("out/predictions.csv")) == 400


@pytest.mark.parametrize(
    "passing",
    [
        error(402, "Credits are held for requests in flight", Retry_After=0),
        error(429, "You exceeded your current quota, please check your plan and billing details"),
        completion("bill", "error"),
        completion("", error={"message": "Upstream failed"}),
        completion(None, None) | {"error": {"code": 502, "message": "Upstream failed"}},
    ],
)
def test_a_passing_error_is_tried_again_and_never_kept(passing):
    found, server = asking(lambda _, number: number == 5 and passing, record="record.sqlite")
    assert found.is_met and len(server.requests) == 31
    assert {reply.label for reply in Record(Path("record.sqlite")).read().of(Asked)} == {"billing"}


def test_recorded_errors_are_asked_again_and_recorded_sentences_are_read_again():
    asking(lambda *_: None, record="record.sqlite")
    events = (record := Record(Path("record.sqlite"))).read().events
    failed = replace(events[-1], label=None, failure="a failed request")
    wordy = replace(events[-2], label=None, failure="a reply that names no class", content='Sure: {"label": "login"}')
    record.rewrite([*events[:-2], wordy, failed])
    found, server = asking(lambda *_: None, record="record.sqlite")
    assert len(server.requests) == 1 and Counter(found.answers) == {"billing": 29, "login": 1}


@pytest.mark.parametrize("message", ["You are not allowed to request logprobs from this model", "Forbidden"])
def test_a_403_for_log_probabilities_is_not_blamed_on_the_key(message):
    found, server = asking(lambda request, _: "logprobs" in request and error(403, message))
    assert found.is_met and len(server.requests) == 31
    with pytest.raises(dimly.DimlyError, match="refuses the key"):
        asking(lambda *_: error(403, "Forbidden"))


def test_a_rows_own_words_in_an_error_do_not_stop_the_run():
    texts = ["refund please", "refund since my usage limit is reached", "refund me"]
    found, _ = asking(lambda request, _: "usage" in request["text"] and error(400, f"Bad: {texts[1]}"), texts=texts)
    assert found.stopped is None and found.answers.tolist() == ["billing", None, "billing"]


@pytest.mark.parametrize(
    ("reply", "label"),
    [
        ('Sure! Here it is: {"label": "login"}. I hope that helps.', "login"),
        ('{"label": "login"}\n\nIt is about {passwords}.\n{"label": "login", "why": "clear"}', "login"),
        ('Either {"label": "login"} or {"label": "delivery"}', None),
        ('The user wrote {"order": 5}.\ndelivery', "delivery"),
    ],
)
def test_json_among_other_words_is_read_where_it_holds_one_answer(reply, label):
    assert asking(lambda request, _: request["text"].endswith(" 3") and completion(reply))[0].answers[3] == label


@pytest.mark.long
@pytest.mark.grid(every=2)
@pytest.mark.parametrize("names", [['27" screens', "home|garden", "home|kitchen"], ["a | b", ">=3", "-1"]])
def test_classes_keep_their_names_also_where_the_server_fails_on_the_schema(names, rows):
    name_of = dict(zip(TOPICS, names, strict=True))
    pd.DataFrame({"class": names, "description": list(TOPICS)}).to_csv("classes.csv", index=False)
    truth = rows["text"].map(topic_of).map(name_of)
    rows.assign(checked=truth.where(rows.index % 40 == 0)).to_csv("rows.csv", index=False)

    def behave(request, _):
        answer = completion(json.dumps({"label": name_of[topic_of(request["text"])]}))
        return error(500, "Internal error") if "response_format" in request else answer

    with serving(behave) as server:
        run(f"{LABEL} --label checked --endpoint {server.address}")
    sheet = read_text_table("out/to_label.csv")
    sheet.assign(answer=sheet["id"].map(truth.set_axis(rows["id"]))).to_csv("out/to_label.csv", index=False)
    run("update out")
    assert np.mean(dimly.Project("out").labels["label"] == truth) > 0.95


def test_prompts_that_the_server_cuts_are_counted_and_named(rows, capsys):
    lengths = np.where(rows.index % 20 == 3, 400 + 20 * rows.index, 1 + rows.index)
    rows.assign(text=(rows["text"] + " ") * (lengths // 10 + 1))[:60].to_csv("rows.csv", index=False)

    def behave(request, _):
        n_tokens = sum(len(message["content"]) for message in request["messages"]) // 4
        cut.append(n_tokens > 512)
        return completion("billing") | {"usage": {"prompt_tokens": min(n_tokens, 512), "completion_tokens": 5}}

    with serving(behave) as server:
        cut = []
        run(f"{QUICK} --agreement 1 --endpoint {server.address}")
    output = capsys.readouterr().out
    assert sum(cut) >= 2 and f"cut the prompts of {sum(cut)} rows" in output and repr(rows["id"][43]) in output


@pytest.mark.parametrize(
    ("endpoint", "url", "headers"),
    [
        (
            "https://shop.openai.azure.com/openai/deployments/d/chat/completions?api-version=2024-10-21",
            "https://shop.openai.azure.com/openai/deployments/d/chat/completions?api-version=2024-10-21",
            {"api-key": "azure-key-1", "authorization": "Bearer azure-key-1"},
        ),
        (
            "https://api.openai.com/v1",
            "https://api.openai.com/v1/chat/completions",
            {"authorization": "Bearer openai-key-1", "openai-organization": "org-1"},
        ),
        ("https://api.openai.com.example.test/v1", "https://api.openai.com.example.test/v1/chat/completions", {}),
    ],
)
def test_each_provider_gets_its_own_address_and_headers(endpoint, url, headers, monkeypatch):
    """The transport is a mock, so no connection is opened."""
    import openai

    requests, make_client = [], openai.DefaultHttpxClient
    transport = httpx2.MockTransport(lambda sent: requests.append(sent) or httpx2.Response(200, json=completion("b")))
    monkeypatch.setattr(
        openai, "DefaultHttpxClient", lambda **given: make_client(**given | {"trust_env": False}, transport=transport)
    )
    monkeypatch.delenv("DIMLY_API_KEY")
    secrets = {"AZURE_OPENAI_API_KEY": "azure-key-1", "OPENAI_API_KEY": "openai-key-1", "OPENAI_ORG_ID": "org-1"}
    for variable, value in secrets.items():
        monkeypatch.setenv(variable, value)
    dimly.label(["one text"], ["a", "b"], dimly.ChatModel("sim", endpoint), agreement=1)
    assert str(requests[0].url) == url
    assert {name: value for name, value in requests[0].headers.items() if value.endswith("-1")} == headers


@pytest.mark.long
def test_pilots_share_their_rows_and_a_full_run_reuses_them(rows, capsys):
    checked = rows["text"].map(topic_of).where(rows.index % 20 == 0)
    rows.assign(checked=checked).to_csv("rows.csv", index=False)
    Path("prompt.txt").write_text("Be brief.")
    with serving() as server:
        run(f"{(command := f'{LABEL} --label checked --endpoint {server.address}')} --pilot 25 --as plain")
        first = set(texts_in(server.requests))
        assert set(rows["text"][checked.notna()]) < first and 25 <= len(first) <= 45
        assert (
            "from 20 checks. Without --pilot" in capsys.readouterr().out
            and not dimly.Project("out").status().is_out_of_date
        )
        assert "another model, prompt or column" in refused(f"{command} --prompt prompt.txt --as plain", capsys)
        run(f"{command} --pilot 25 --prompt prompt.txt --as brief --seed 5")
        assert Counter(texts_in(server.requests)) == dict.fromkeys(first, 2)
        server.requests.clear()
        run(command)
    assert not first & set(texts_in(server.requests))
    assert set(pd.read_csv("out/annotators.csv")["annotator"]) == {"plain", "brief"}


def answering(error_rate):
    """Return a model whose answer is any class on this share of the texts."""

    def behave(request, _):
        rng = np.random.default_rng(list(request["text"].encode()))
        return rng.random() < error_rate and completion(str(rng.choice(list(TOPICS))))

    return behave


@pytest.mark.long
@pytest.mark.grid(every=2)
@pytest.mark.parametrize(
    ("behave", "flags", "reason"),
    [
        (answering(0.6), "--keywords words.csv", "worse than the sources that cost nothing"),
        (answering(1), "", "commonest class"),
        (answering(0.2), "", ""),
        (lambda *_: completion("billing"), "", "commonest class"),
    ],
)
def test_a_run_stops_where_the_checks_show_the_model_to_be_of_no_use(behave, flags, reason, rows, capsys):
    rows.assign(checked=rows["text"].map(topic_of).where(rows.index % 5 == 0)).to_csv("rows.csv", index=False)
    words = [(topic, word) for topic, own in TOPICS.items() for word in own.split()]
    pd.DataFrame(words, columns=["class", "phrase"]).to_csv("words.csv", index=False)
    with serving(behave) as server:
        command = f"{QUICK} --label checked {flags} --agreement 1 --endpoint {server.address}"
        if reason:
            message = refused(command, capsys)
            assert reason in message and "--embed" in message and len(server.requests) <= 80
            assert "labelling" not in json.loads(Path("out/summary.json").read_text())
            command = shlex.join(shlex.split(message.splitlines()[-1])[1:])
        run(command)
    assert Counter(texts_in(server.requests)) == dict.fromkeys(rows["text"], 1)


def test_a_first_run_without_checks_suggests_a_pilot_and_the_free_descriptions(capsys):
    run(f"{LABEL} --dry-run")
    assert "--pilot 50" in (output := capsys.readouterr().out) and "--describe FILE --embed" in output
    run(f"{LABEL} --dry-run --pilot 20")
    assert "at most 20 are asked about" in (output := capsys.readouterr().out) and "--pilot 50" not in output


def test_a_server_that_reports_no_tokens_is_charged_the_most():
    reply = completion("billing") | {"usage": {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}}
    found, server = asking(lambda *_: reply, price=(10, 10), max_cost=0.03)
    assert 0 < len(server.requests) < 30 and 0 < found.cost <= 0.03 and "saved" not in str(found)
    with pytest.raises(dimly.DimlyError, match="One request could cost"):
        asking(lambda *_: reply, price=(10, 10), max_cost=1e-5)


def test_an_address_without_a_number_is_not_taken_for_the_main_text(rows):
    homes = [f"Customer {chr(65 + i % 26)}{chr(97 + i // 26)}, Elm Road, Hull, United Kingdom" for i in range(60)]
    table, sent = pd.DataFrame({"account_notes": rows["text"][:60], "customer": homes}), []
    dimly.label(table, list(TOPICS), lambda texts: sent.extend(texts) or map(topic_of, texts), agreement=1)
    assert set(sent) == set(table["account_notes"])


@pytest.mark.long
def test_a_low_limit_does_not_skip_the_stop_and_a_stop_withdraws_the_labels(rows, capsys):
    truth = rows["text"].map(topic_of)
    rows.assign(checked=truth.where(rows.index % 5 == 0)).to_csv("rows.csv", index=False)
    with serving(lambda *_: completion("billing")) as server:
        command = f"{QUICK} --label checked --endpoint {server.address} --max-requests"
        assert "commonest class" in refused(f"{command} 55", capsys) and len(server.requests) == 30
        run(f"{command} 50 --regardless")
        assert "read as rules" not in capsys.readouterr().out
        assert "commonest class" in refused(f"{command} 0", capsys)
    assert "labelling" not in json.loads(Path("out/summary.json").read_text())


def test_a_model_that_finds_a_rare_class_goes_on_despite_its_false_alarms(rows):
    is_rare = (rows["text"].map(topic_of) == "login") & (rows.index % 7 == 0)
    rows["text"] += np.where(is_rare | (rows.index % 6 == 1), " urgent", "")
    rows.assign(checked=is_rare.map({True: "rare", False: "usual"}).where(rows.index < 100)).to_csv("rows.csv")
    Path("classes.csv").write_text("class,description\nrare,seldom\nusual,often\n")
    with serving(lambda request, _: completion("rare" if "urgent" in request["text"] else "usual")) as server:
        run(f"{QUICK} --label checked --agreement 1 --endpoint {server.address}")
    assert len(server.requests) == rows["text"].nunique()
