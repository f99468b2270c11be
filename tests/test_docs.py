"""The manual: its examples run, what it says of them is true, and its reference is current."""

import doctest
import importlib
import inspect
import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest

import dimly
from dimly.cli.commands import commands
from dimly.cli.demo.tour import write_files
from dimly.cli.main import main
from dimly.features.text_models import DEFAULT_TEXT_MODEL, load_text_model

pytestmark = pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")
ROOT = Path(__file__).parent.parent
PACKAGE, DOCS = ROOT / "src" / "dimly", ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
# These need a language model's server, or minutes of tuning.
TESTED_APART = {"compare.md", "fine-tuning.md"}
SLOW = {"plan.md", "paper.md", "cluster.md"}
EXAMPLE = re.compile(r"```(sh|python)\n(.*?)```", re.DOTALL)


@pytest.mark.parametrize(
    "path", [path for path in sorted(PACKAGE.rglob("*.py")) if ">>>" in path.read_text()], ids=lambda path: path.stem
)
def test_docstring_examples(path):
    module = importlib.import_module(".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts))
    results = doctest.testmod(module)
    assert results.attempted and not results.failed


def run_command(words):
    """The demo itself, the review page and the service have tests of their own."""
    if "--embed" in words:
        try:
            load_text_model(DEFAULT_TEXT_MODEL)
        except dimly.DimlyError:
            pytest.skip("the text model cannot be downloaded")
    if words[:2] == ["dimly", "label"] and not {"--dry-run", "--batch"} & set(words):
        # Its endpoint is no server of the tests'.
        words = [*words, "--dry-run"]
    if words[:2] == ["dimly", "demo"]:
        write_files(Path("dimly-demo"), 0)
    elif words[0] == "dimly" and words[1] not in ("review", "serve"):
        main(words[1:])


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def check_readme(output):
    quoted = re.search(r"Labels are about (\d+)% right", (ROOT / "README.md").read_text())[1]
    assert summary("demo")["accuracy"]["labels"]["accuracy"] == pytest.approx(int(quoted) / 100, abs=0.025)
    assert set(pd.read_csv("topics.csv")["label"]) <= set(pd.read_csv("result/classes.csv")["class"])


def check_rules(output):
    rules = pd.read_csv("out/first/rules.csv").set_index("rule")
    assert "Accuracy is unknown" in output and rules["conflicts"]["delivery: the order"] > 0.25


def check_language_model(output):
    assert set(pd.read_csv("out/models/annotators.csv")["annotator"]) == {"model_a", "model_b"}
    assert summary("out/models")["classes"] == ["billing", "delivery", "login"]


def check_annotators(output):
    worst = summary("out/tickets")["annotators"][0]
    assert "Labels are " in output and float(re.search(r"accuracy +([\d.]+)", output)[1]) > 0.9
    assert worst["annotator"] == "w5" and worst["lower"] < 0.4


def check_totals(output):
    shares = pd.DataFrame(summary("out/districts")["shares_by"]["kind"])
    assert shares["adjusted"].tolist() == pytest.approx([0.5, 0.25, 0.25, 0.15, 0.45, 0.4], abs=0.03)
    symptoms = pd.read_csv("examples/pools/specimens.csv")["symptoms"]
    risk = pd.read_csv("out/pools/predictions.csv")["p_positive"].groupby(symptoms).mean()
    assert risk["yes"] > 3 * risk["no"] and "has learnt" in summary("out/pools")["verdict"]


def check_nothing(output):
    checked = pd.read_csv("examples/tickets/tickets.csv")["checked"].dropna()
    assert (pd.read_csv("out/tickets/predictions.csv")["label"][checked.index] == checked).mean() >= 0.7
    assert len(pd.read_csv("out/tickets/classes.csv")) == 9


CHECKS = {
    "README.md": check_readme,
    "docs/guide/rules.md": check_rules,
    "docs/guide/language-model.md": check_language_model,
    "docs/guide/annotators.md": check_annotators,
    "docs/guide/totals.md": check_totals,
    "docs/guide/nothing.md": check_nothing,
}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page.relative_to(ROOT).as_posix(), marks=[pytest.mark.long] * (page.name in SLOW))
        for page in PAGES
        if EXAMPLE.search(page.read_text()) and page.name not in TESTED_APART
    ],
)
def test_a_pages_examples_run(page, tmp_path, monkeypatch, capsys):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    # The README speaks of the reader's own files.
    for name, example in (("texts.csv", "tickets.csv"), ("new.csv", "new.csv")):
        pd.read_csv(f"examples/tickets/{example}")[["text"]].to_csv(name, index=False)
    for language, code in EXAMPLE.findall((ROOT / page).read_text()):
        if language == "python":
            exec(code, {"__name__": "__main__"})
        for line in code.replace("\\\n", "").splitlines() if language == "sh" else ():
            run_command(shlex.split(line, comments=True))
    if page in CHECKS:
        CHECKS[page](capsys.readouterr().out)


@pytest.mark.parametrize("name", ["spectral_clustering", "laplacian_proportions"])
def test_the_slides_examples(name, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    assert float(capsys.readouterr().out.split()[-1]) > 0.95


@pytest.mark.long
def test_weak_sources_together_beat_each_alone(capsys):
    runpy.run_path(str(ROOT / "examples" / "sources_add_up.py"))
    *alone, together, _ = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert together >= 0.92 and together > max(alone)


def test_the_docs_name_only_files_and_tests_that_exist():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("*.py"))
    for page in (*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", ROOT / "benchmarks" / "README.md"):
        text = page.read_text()
        assert all((page.parent / target).exists() for target in re.findall(r"\]\(([\w./-]+)[)#]", text)), page
        assert all(
            (ROOT / name).exists() or (PACKAGE / name).exists() for name in re.findall(r"`(\w+/[\w/]+\.py)`", text)
        )
        assert all(f"def {name}(" in tests for name in re.findall(r"`(test_\w+)`", text)), page


def test_the_readmes_figures_are_the_benchmarks():
    figures = re.findall(r"\b0\.\d{3}\b", (ROOT / "README.md").read_text())
    assert figures and all(figure in (DOCS / "benchmarks.md").read_text() for figure in figures)


def test_the_reference_is_current_and_whole():
    writer = runpy.run_path(str(ROOT / "tools" / "write_reference.py"))
    pages = {name: (DOCS / "reference" / name).read_text("utf-8") for name in writer["PAGES"]}
    assert pages == {name: writer["text_of"](name) for name in pages}, "Run make reference."
    assert all(f"## dimly {name}\n" in pages["flags.md"] for name in commands.commands)
    for module in (dimly, *writer["MODULES"]):
        for name in module.__all__:
            text = inspect.getdoc(thing := getattr(module, name))
            assert f"### {name}\n" in pages["python.md"] and (">>>" in text or "has an example" in text), name
            if inspect.isfunction(thing) or "\nParameters\n" in text:
                described = re.findall(r"\w+", " ".join(re.findall(r"^(.*) : ", text, re.MULTILINE)))
                assert set(inspect.signature(thing).parameters) <= set(described), name
