"""The service with many callers, idle connections and large replies, on 127.0.0.1."""

import http.client
import json
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import numpy as np
import pandas as pd
import pytest

import dimly
from dimly.service import listening as server
from dimly.service.app import create_app
from dimly.service.model import ModelFile

from tiny_models import TOPICS, write_text_model, write_transformer

pytestmark = pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")
TRUTH = np.array(list(TOPICS))[np.arange(50) % 2]
TEXTS = [f"about {'the ' * (i % 23)}{TOPICS[topic][i // 2 % 4]} number {i}" for i, topic in enumerate(TRUTH)]


@contextmanager
def serving(folder, embed=False):
    model = dimly.WeakClassifier("linear", alpha=0.1, embed=embed).fit(pd.DataFrame({"text": TEXTS}), TRUTH)
    model.save(folder / "model.dimly")
    with server.running_server(create_app(ModelFile(folder / "model.dimly", None, print), ""), "127.0.0.1", 0) as port:
        yield port


def predicted(port, texts):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request("POST", "/predict", json.dumps({"rows": [{"text": text} for text in texts]}))
        return json.loads(connection.getresponse().read())["predictions"]


@pytest.mark.xdist_group("transformers")
@pytest.mark.parametrize("write", [None, write_text_model, write_transformer], ids=["words", "onnx", "transformer"])
def test_fifty_callers_at_once_get_the_answers_of_one_at_a_time(tmp_path, write):
    with serving(tmp_path, bool(write) and write(tmp_path / "encoder", 0)) as port, ThreadPoolExecutor(50) as callers:
        alone = predicted(port, TEXTS)
        together = [answer for (answer,) in callers.map(lambda text: predicted(port, [text]), TEXTS)]
    assert [answer["label"] for answer in together] == [answer["label"] for answer in alone]
    assert [answer["confidence"] for answer in together] == pytest.approx([a["confidence"] for a in alone], abs=1e-4)


@pytest.mark.parametrize(("limit", "n_idle"), [(None, 150), (12, 14)])
def test_idle_connections_keep_nobody_out(tmp_path, monkeypatch, limit, n_idle):
    if limit:
        monkeypatch.setattr(server, "_max_connections", lambda: limit)
    with serving(tmp_path) as port, ExitStack() as idle:
        for _ in range(n_idle):
            idle.enter_context(socket.create_connection(("127.0.0.1", port)))
        assert predicted(port, ["about the cat"])[0]["label"] == "pets"


def test_large_requests_and_replies_stay_off_the_disk(tmp_path, monkeypatch):
    with serving(tmp_path) as port:
        monkeypatch.setattr(tempfile, "TemporaryFile", None)
        answers = predicted(port, TEXTS * 200)
    assert len(answers) == 10_000 and len(json.dumps(answers)) > 1 << 20
