"""The project's own rules: imports run one way, and the extras are optional."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")
ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "src" / "dimly"
LAYERS = """
    __main__ cli project review service jobs labelling checking report files diagnosis torch distributed estimators
    fitting monitoring input_checks label_model models kinds features objective supervision estimation losses
    simplex findings archive limits errors arrays loopback parallel progress version
""".split()  # noqa: SIM905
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
