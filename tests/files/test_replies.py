"""Replies as models really give them. They are all simulated."""

import json
import math
from pathlib import Path

import pytest

from dimly.files import read_votes

from helpers import read_text_table, run


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(records):
    Path("replies.jsonl").write_text(
        "\n".join(json.dumps({"custom_id": f"r{i}"} | one) for i, one in enumerate(records))
    )
    return read_votes("replies.jsonl")


def choices(content, ending="stop", **more):
    return {"choices": [{"message": {"content": content}, "finish_reason": ending} | more]}


LAYOUTS = {
    "batch": lambda text, is_cut: {"response": {"body": choices(text, "length" if is_cut else "stop")}, "error": None},
    "plain": lambda text, is_cut: {"object": "chat.completion"} | choices(text, "length" if is_cut else "stop"),
    "anthropic": lambda text, is_cut: {
        "result": {
            "type": "succeeded",
            "message": {
                "content": [{"type": "text", "text": text}],
                "stop_reason": "max_tokens" if is_cut else "end_turn",
            },
        }
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_cut_off_replies_are_counted_and_an_answer_may_come_last(layout):
    texts = ["shipping", "It is not 1.\n\n**Final answer:** 2", "<think>2?</think> 1", "classic", "ship", "2"]
    export = written(LAYOUTS[layout](text, i > 3) for i, text in enumerate(texts))
    assert export.votes["label"].tolist() == ["shipping", "2", "1", "classic"]
    assert "left out as a reply that was cut off: 2 answer(s)" in export.notes


def test_a_class_is_found_by_its_bytes_in_its_own_field():
    pieces = [
        (b'{"label": "caf', -0.1),
        (b"\xc3", -0.2),
        (b"\xa9", -0.3),
        (b'", "confidence": "', -5),
        ("café".encode(), -5),
        (b'"}', 0),
    ]
    tokens = [{"token": "?", "bytes": list(piece), "logprob": logp} for piece, logp in pieces]
    export = written(
        [
            {"object": "chat.completion"}
            | choices(b"".join(piece for piece, _ in pieces).decode(), logprobs={"content": tokens})
        ]
    )
    assert export.votes["confidence"].tolist() == pytest.approx([math.exp(-0.6)])


def test_a_column_of_votes_is_matched_as_replies_are(capsys):
    Path("rows.csv").write_text("id,llm\n1,delivery.\n2,delivery.\n3,delivery\n4,**Billing**\n5,billing\n6,etc.\n")
    run("fit --verbose rows.csv --vote llm --no-diagnose --out out")
    assert read_text_table("out/predictions.csv")["label"].tolist()[:5] == ["delivery"] * 3 + ["billing"] * 2
    assert "3 classes: 'billing', 'delivery', 'etc.'" in capsys.readouterr().out
