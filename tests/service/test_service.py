"""`dimly serve`, on 127.0.0.1. All rows are simulated."""

import base64
import http.client
import io
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import sparse

import dimly
from dimly.service.app import create_app
from dimly.service.model import ModelFile

from helpers import refused, run, tagged, tickets
from tiny_models import write_image_model

pytestmark = pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")
SECRET = "my-card-is-4242"


def rows_of(n_rows, seed):
    rows, truth = tickets(n_rows, seed)
    rng = np.random.default_rng(seed)
    llm = np.where(rng.random(n_rows) < 0.8, truth, "login")
    return rows.assign(age=rng.normal(40, 9, n_rows).round(1), shop=rng.choice(["a", "b"], n_rows), llm=llm), truth


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, (rows, truth) = tmp_path_factory.mktemp("served"), rows_of(500, 0)
    rows.assign(checked=np.where(rows.index % 2, truth, None)).to_csv(folder / "rows.csv", index=False)
    run(f"fit {folder}/rows.csv --label checked --vote llm --model linear --alpha 0.1 --accuracy 0.9 --out {folder}")
    return folder


def client_of(path, accuracy=None, token=""):
    return create_app(ModelFile(Path(path), accuracy, print), token).test_client()


def records(rows):
    return json.loads(rows.to_json(orient="records"))


@pytest.mark.parametrize("flags", ["", "--vote llm", "--accuracy 0.9"])
def test_it_answers_as_predict_does(folder, tmp_path, flags):
    rows = rows_of(60, 1)[0].drop(columns=[] if "llm" in flags else "llm")
    rows.loc[3, ["text", "age"]], rows.loc[4, "text"] = None, "совсем другой язык"
    rows.to_csv(tmp_path / "new.csv", index=False)
    run(f"predict {folder}/model.dimly {tmp_path}/new.csv {flags} --out {tmp_path}/out.parquet")
    written, client = (
        pd.read_parquet(tmp_path / "out.parquet"),
        client_of(folder / "model.dimly", 0.9 * ("0.9" in flags) or None),
    )
    together = client.post("/predict", json={"rows": records(rows)}).json["predictions"]
    nested = [{"votes": {"llm": row.pop("llm", None)}} | row for row in records(rows[:6])]
    singly = [client.post("/predict", json={"rows": [row]}).json["predictions"][0] for row in nested]
    for replies in (together, singly):
        got, own = pd.DataFrame(replies), written[: len(replies)]
        for name in ("id", "label", "accepted", "unfamiliar"):
            assert got[name].fillna("").tolist() == own[name].fillna("").tolist()
        chances = own.filter(like="posterior_" if "llm" in flags else "p_")
        assert np.allclose(pd.DataFrame(list(got["probabilities"])), chances) and np.allclose(
            got["confidence"], own["confidence"]
        )
    assert written["accepted"].any() and written["unfamiliar"][4] and written["label"].isna().any() == ("0.9" in flags)


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"age": "old"}, "age"),
        ({"age": 1e999}, "age"),
        ({"age": 10**400}, "age"),
        ({"text": {"a": 1}}, "text"),
        ({"shop": ["a"]}, "shop"),
        ({"llm": "refunds"}, "llm"),
        ({"votes": "login"}, "votes"),
        ({"text": ...}, "text"),
    ],
)
def test_a_bad_row_is_named_with_its_field(folder, change, field):
    good, bad = records(rows_of(2, 1)[0])
    bad = {name: value for name, value in (bad | change).items() if value is not ...}
    reply = client_of(folder / "model.dimly").post("/predict", data=json.dumps({"rows": [good, bad]}))
    assert reply.status_code == 400 and "row 1" in reply.json["error"] and f"'{field}'" in reply.json["error"]


def test_its_guards_and_its_description(folder, capsys, monkeypatch):
    client, guarded = client_of(folder / "model.dimly"), client_of(folder / "model.dimly", token="t" * 16)
    for body in (b"", b"[]", b'{"rows": [1]}', b"[" * 100_000, b"\xff", json.dumps({"rows": [{}] * 10_001})):
        assert client.post("/predict", data=body).status_code == 400
    assert client.post("/predict", json={"rows": []}).json["predictions"] == []
    assert client.get("/predict").status_code == 405 and client.get("/job.toml").status_code == 404
    for headers in ({"Host": "example.test"}, {"Origin": "http://example.test"}):
        assert client.get("/model", headers=headers).status_code == 403
    assert (
        guarded.get("/model").status_code
        == guarded.get("/model", headers={"Authorization": "Bearer x"}).status_code
        == 401
    )
    assert "POST" in client.get("/predict").headers["Allow"] and client.get("/predict").json["error"]
    assert guarded.get("/model", headers={"Authorization": f"bearer  {'t' * 16}"}).status_code == 200
    assert guarded.get("/model", headers={"Authorization": f"Basic {'t' * 16}"}).status_code == 401
    assert guarded.get("/health").json == {"status": "ok"}
    about = guarded.get("/model", headers={"Authorization": f"Bearer {'t' * 16}", "Host": "example.test"}).json
    assert about["features"] == {"text": "text", "age": "number", "shop": "category"} and about["voters"] == ["llm"]
    paths = client.get("/openapi.json").json["paths"]
    row = paths["/predict"]["post"]["requestBody"]["content"]["application/json"]["schema"]["properties"]["rows"][
        "items"
    ]
    assert row["required"] == list(about["features"]) and all(
        client.get(one).status_code == 200 for one in list(paths)[1:]
    )
    monkeypatch.delenv("DIMLY_TOKEN", raising=False)
    # It is refused before the model is opened, or anything listens.
    assert "DIMLY_TOKEN" in refused("serve absent.dimly --host 192.0.2.1", capsys)


def test_under_drift_each_reply_says_so_until_the_rows_are_usual_again(folder):
    client = client_of(folder / "model.dimly", 0.9)
    usual = records(rows_of(1000, 2)[0].drop(columns="llm"))
    assert client.post("/predict", json={"rows": usual[:99]}).json["drift"]["shifted"] is None
    assert client.post("/predict", json={"rows": usual[:1]}).json["drift"]["shifted"] is False
    for rows in ([row | {"shop": "a"} for row in usual[:300]], usual[:1]):
        reply = client.post("/predict", json={"rows": rows}).json
        assert "has lapsed" in reply["drift"]["message"] and {one["label"] for one in reply["predictions"]} == {None}
    assert {one["column"] for one in client.get("/drift").json["moved"]} == {"shop"}
    reply = client.post("/predict", json={"rows": usual}).json
    assert reply["drift"]["shifted"] is False and any(one["accepted"] for one in reply["predictions"])
    assert client.get("/drift").json["rows"] == 1000


@pytest.mark.xdist_group("transformers")
def test_other_kinds_of_model(tmp_path, monkeypatch):
    monkeypatch.setenv("DIMLY_CACHE", str(tmp_path / "cache"))
    rows, _, sets = tagged(60)
    X, path = np.random.default_rng(0).normal(size=(40, 2)), tmp_path / "model.dimly"

    def answered(model, row):
        model.save(path)
        return client_of(path).post("/predict", json={"rows": [row]}).json

    several = dimly.WeakMultiLabelClassifier("linear", alpha=0.01).fit(rows[["text"]], sets)
    assert set(answered(several, {"text": "refund parcel"})["predictions"][0]["probabilities"]) == set(several.classes_)
    plain = dimly.WeakClassifier("linear", alpha=0.1).fit(X, (X[:, 0] > 0) * 1)
    assert answered(plain, {"x0": 2, "x1": 0})["predictions"][0]["label"] == 1
    thin = dimly.WeakClassifier("linear", alpha=0.1).fit(sparse.csr_array(X), (X[:, 0] > 0) * 1)
    assert answered(thin, {"x0": 2, "x1": 0})["predictions"][0]["label"] == 1
    votes = dimly.WeakClassifier().fit(None, dimly.votes({"p": ["a", "b"] * 9, "q": ["a", "b"] * 9}))
    assert (
        answered(votes, {"p": "b"})["predictions"][0]["label"] == "b" and "need votes" in answered(votes, {})["error"]
    )

    write_image_model(tmp_path / "tiny")
    files = [io.BytesIO() for _ in range(9)]
    for shade, file in enumerate(files):
        Image.new("RGB", (8, 8), (30 * shade, 0, 0)).save(file, "PNG")
    *known, new = (file.getvalue() for file in files)
    model = dimly.WeakClassifier("linear", alpha=0.01, images={"photo": tmp_path / "tiny"})
    model.fit(pd.DataFrame({"photo": known}), ["dark"] * 4 + ["red"] * 4)
    cached = (tmp_path / "cache" / "vectors.sqlite").read_bytes()
    assert answered(model, {"photo": base64.b64encode(new).decode()})["predictions"][0]["label"] == "red"
    assert (tmp_path / "cache" / "vectors.sqlite").read_bytes() == cached
    (tmp_path / "private.png").write_bytes(new)
    assert "row 0, field 'photo'" in answered(model, {"photo": str(tmp_path / "private.png")})["error"]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.long
def test_the_guides_server_takes_up_a_new_model_and_ends_cleanly(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows, truth = tickets(60)
    for name, labels in (("model", truth), ("next", np.char.upper(truth))):
        dimly.WeakClassifier("linear", alpha=0.1).fit(rows[["text"]], labels).save(f"{name}.dimly")
    command = [sys.executable, "-u", "-m", "dimly", "serve", "model.dimly", "--port", "0"]
    environment = {name: value for name, value in os.environ.items() if name != "DIMLY_TOKEN"}
    server = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment)
    body, labels, done = json.dumps({"rows": [{"text": f"refund invoice {SECRET}"}]}), [], threading.Event()

    def call(path, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        connection.request("POST" if body else "GET", path, body)
        return json.loads(connection.getresponse().read())

    def keep_asking():
        while not done.is_set():
            labels.append("failed")
            labels[-1] = call("/predict", body)["predictions"][0]["label"]

    try:
        port = int(re.search(r"http://127.0.0.1:(\d+)", server.stdout.readline())[1])
        guide = (Path(__file__).parents[2] / "docs/guide/production.md").read_text().replace("\\\n", "")
        curl = shlex.split(re.search(r"^curl .*", guide, re.MULTILINE)[0].replace(":8000/", f":{port}/"))
        assert json.loads(subprocess.check_output([*curl, "--noproxy", "*"]))["predictions"][0]["label"] == "billing"

        (asking := threading.Thread(target=keep_asking)).start()
        Path("model.dimly").write_bytes(Path("next.dimly").read_bytes()[:500])
        until(lambda: "damaged" in str(call("/health")["problem"]))
        shutil.copy("next.dimly", "model.dimly")
        until(lambda: "BILLING" in labels)
        done.set()
        asking.join()
        assert list(dict.fromkeys(labels)) == ["billing", "BILLING"] and call("/health")["problem"] is None
        assert "row 0" in call("/predict", json.dumps({"rows": [{"text": [SECRET]}]}))["error"]

        with socket.create_connection(("127.0.0.1", port), timeout=60) as large:
            large.sendall(b"POST /predict HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: 10000001\r\n\r\n")
            assert b" 413 " in large.recv(100)
        with socket.create_connection(("127.0.0.1", port), timeout=60) as slow:
            slow.sendall(f"POST /predict HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}\r\n\r\n".encode())
            call("/health")
            server.send_signal(signal.SIGTERM)
            time.sleep(0.5)
            slow.sendall(body.encode())
            assert b" 200 " in slow.recv(100)
        assert server.wait(60) == 0
    finally:
        done.set()
        server.kill()
    log = server.communicate()[0]
    assert "Loaded the model" in log and SECRET not in log and "Traceback" not in log
