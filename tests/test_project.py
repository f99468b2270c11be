"""The project's own rules: imports run one way, the docs run, and the extras are optional."""

import ast
import doctest
import importlib
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from dimly.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")
ROOT = Path(__file__).parent.parent
PACKAGE, PAGES = ROOT / "src" / "dimly", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LAYERS = ["__main__", "cli", "review", "jobs", "report", "files", "diagnosis", "torch", "distributed", "estimators"]
LAYERS += [
    "fitting",
    "models",
    "kinds",
    "features",
    "objective",
    "supervision",
    "losses",
    "simplex",
    "findings",
    "archive",
]
LAYERS += ["limits", "errors", "arrays", "parallel", "progress", "version"]
MODULES = [path for path in sorted(PACKAGE.rglob("*.py")) if path != PACKAGE / "__init__.py"]


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [f"{prefix}{alias.name}".split(".") for alias in node.names]
            yield from (name[1] if len(name) > 1 else "cli" for name in names if name[0] == "dimly")


def test_imports_run_one_way():
    for path in MODULES:
        own = LAYERS.index(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        assert all(LAYERS.index(layer) >= own for layer in imported_layers(path)), path


def nodes_outside(*packages):
    paths = [path for path in MODULES if path.relative_to(PACKAGE).parts[0] not in packages]
    return [(path.name, node) for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def test_few_places_switch_on_the_kind_of_a_source():
    kinds = [
        node.name
        for path in MODULES
        for node in ast.parse(path.read_text()).body
        if path.parent.name == "kinds" and isinstance(node, ast.ClassDef)
    ]
    switch = re.compile(
        rf"isinstance\(.*\b({'|'.join(kinds)})\b|({'|'.join(kinds)})\(|\S*(\.kind|\['kind'\]) (==|!=|in|not in) ['(]"
    )
    tests = [
        (name, ast.unparse(node))
        for name, node in nodes_outside("kinds", "supervision")
        if isinstance(node, ast.Compare | ast.MatchClass)
        or (isinstance(node, ast.Call) and ast.unparse(node.func) == "isinstance")
    ]
    found = [(name, text) for name, text in tests if switch.match(text) and "dtype" not in text]
    assert 0 < len(found) <= 10, found


def test_only_the_estimators_read_a_models_private_attributes():
    read = [ast.unparse(node) for _, node in nodes_outside("estimators") if isinstance(node, ast.Attribute)]
    assert not [text for text in read if re.search(r"model\._[a-z]", text)]


@pytest.mark.parametrize("path", [path for path in MODULES if ">>>" in path.read_text()], ids=lambda path: path.stem)
def test_docstring_examples(path):
    module = importlib.import_module(".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts))
    results = doctest.testmod(module)
    assert results.attempted and not results.failed


def run_page(page, folder, monkeypatch):
    shutil.copytree(ROOT / "examples", folder / "examples")
    (folder / "out").mkdir()
    monkeypatch.chdir(folder)
    ran = 0
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "python":
            exec(code, {})
            ran += 1
        for words in (
            shlex.split(line, comments=True) for line in code.replace("\\\n", "").splitlines() if language == "sh"
        ):
            if words[0] == "dimly" and words[1] not in ("demo", "review"):
                main(words[1:])
                ran += 1
    return ran


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.stem
)
def test_the_docs_examples_run(page, tmp_path, monkeypatch):
    assert run_page(page, tmp_path, monkeypatch)


def test_the_tickets_tutorial(tmp_path, monkeypatch, capsys):
    run_page(ROOT / "docs/tutorial-tickets.md", tmp_path, monkeypatch)
    output, summary = capsys.readouterr().out, pd.read_json("out/tickets/summary.json", typ="series")
    assert "has learnt" in output and float(re.search(r"accuracy +([\d.]+)", output)[1]) > 0.9
    assert summary["annotators"][0]["annotator"] == "w5" and summary["annotators"][0]["lower"] < 0.4


def test_the_districts_tutorial(tmp_path, monkeypatch):
    run_page(ROOT / "docs/tutorial-districts.md", tmp_path, monkeypatch)
    shares = pd.DataFrame(pd.read_json("out/districts/summary.json", typ="series")["shares_by"]["kind"])
    assert shares["adjusted"].tolist() == pytest.approx([0.5, 0.25, 0.25, 0.15, 0.45, 0.4], abs=0.03)


def test_the_pools_tutorial(tmp_path, monkeypatch):
    run_page(ROOT / "docs/tutorial-pools.md", tmp_path, monkeypatch)
    symptoms = pd.read_csv("examples/pools/specimens.csv")["symptoms"]
    risk = pd.read_csv("out/pools/predictions.csv")["p_positive"].groupby(symptoms).mean()
    assert risk["yes"] > 3 * risk["no"] and "has learnt" in Path("out/pools/summary.json").read_text()


@pytest.mark.parametrize("name", ["spectral_clustering", "laplacian_proportions"])
def test_the_slides_examples(name, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    assert float(capsys.readouterr().out.split()[-1]) > 0.95


def test_the_docs_name_only_files_and_tests_that_exist():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("*.py"))
    for page in PAGES:
        text = page.read_text()
        assert all((page.parent / target).exists() for target in re.findall(r"\]\(([\w./-]+)[)#]", text)), page
        assert all(
            (ROOT / name).exists() or (PACKAGE / name).exists() for name in re.findall(r"`(\w+/[\w/]+\.py)`", text)
        )
        assert all(f"def {name}(" in tests for name in re.findall(r"`(test_\w+)`", text)), page


def test_it_fits_with_neither_extra_and_names_the_one_that_is_needed(tmp_path):
    code = """
import sys

class Absent:
    def find_spec(self, name, *rest):
        if name.split(".")[0] in ("torch", "dask", "distributed", "array_api_compat"):
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Absent())
import dimly
print(dimly.WeakClassifier().fit([[0], [1]], ["a", "b"]).predict([[1]]))
for name in ("torch", "distributed"):
    try:
        getattr(dimly, name)
    except ImportError as error:
        print(error)
from dimly.cli.main import main
main(["fit", ".", "--label", "y", "--out", "out"])
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert all(text in done.stdout for text in ("['b']", "[torch]", "[dask]"))
    assert done.returncode == 2 and "[dask]" in done.stderr
