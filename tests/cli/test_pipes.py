"""`dimly predict` between other programs, and commands that are printed for pasting."""

import io
import json
import shlex
import sys

import pandas as pd
import pytest

from dimly.errors import shell_join

from helpers import refused, run, tickets

pytestmark = pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")
NEW = tickets(12, 1)[0][["text"]].assign(id=range(12), llm="login")
NEW.loc[0, "text"] = 'a refund, "please"\nfor the invoice ü'
STREAMS = {
    "csv": NEW.to_csv(index=False).encode(),
    "tsv": NEW.to_csv(index=False, sep="\t").encode(),
    "jsonl": NEW.to_json(orient="records", lines=True).encode("utf-8-sig"),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, (rows, truth) = tmp_path_factory.mktemp("piped"), tickets(90)
    rows.assign(topic=truth).to_csv(folder / "rows.csv", index=False)
    run(f"fit {folder}/rows.csv --id id --label topic --model linear --alpha 0.1 --no-diagnose --out {folder}")
    return folder / "model.dimly"


def pipe_in(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


@pytest.mark.parametrize("flags", ["", "--vote llm --min-confidence 0.9"])
@pytest.mark.parametrize("suffix", STREAMS)
def test_a_stream_gives_what_a_file_gives_and_nothing_else(model, tmp_path, monkeypatch, capsys, suffix, flags):
    monkeypatch.chdir(tmp_path)
    (tmp_path / f"new.{suffix}").write_bytes(STREAMS[suffix])
    run(f"predict {model} new.{suffix} {flags} --out out.{suffix}")
    pipe_in(monkeypatch, STREAMS[suffix])
    for data in ("-", f"new.{suffix}"):
        capsys.readouterr()
        run(f"predict {model} {data} {flags} --out -")
        printed = capsys.readouterr()
        assert printed.out == (tmp_path / f"out.{suffix}").read_text() and "Wrote 12 predictions" in printed.err
    assert len(list(tmp_path.iterdir())) == 2
    if suffix == "jsonl":
        assert [json.loads(line)["id"] for line in printed.out.splitlines()] == list(range(12))
    else:
        assert pd.read_csv(io.StringIO(printed.out), sep=None, engine="python")["id"].tolist() == list(range(12))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "standard input is empty"),
        (b'{"text": "a"}\n{"text": \n', "standard input, line 2"),
        (b"a,b\n1,x", "'text'"),
    ],
)
def test_a_bad_stream_is_named(model, monkeypatch, capsys, data, message):
    pipe_in(monkeypatch, data)
    assert message in refused(f"predict {model} - --out -", capsys)


def test_printed_commands_can_be_pasted(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows, truth = tickets(90)
    rows.assign(llm=truth).to_csv("rows.csv", index=False)
    run("fit rows.csv --id id --vote llm --model linear --alpha 0.1 --out 'my results'")
    assert "dimly review 'my results'" in capsys.readouterr().out
    words = ["dimly", "my results", "it's", "a&b"]
    assert shlex.split(shell_join(*words)) == words
    with monkeypatch.context() as windows:
        windows.setattr(sys, "platform", "win32")
        quoted = shell_join("fit", r"C:\data\rows.csv", "C:\\My Files\\", "a&b", "it's")
    assert quoted == r'''fit C:\data\rows.csv "C:\My Files\\" "a&b" "it's"'''
