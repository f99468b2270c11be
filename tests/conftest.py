import gc
import os
from collections import Counter

# The suite runs in several processes, which threads would only slow down.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
from hypothesis import settings

from helpers import BROWSER

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = Counter()
    for item in items:
        if grid := item.get_closest_marker("grid"):
            if seen[item.function] % grid.kwargs["every"]:
                item.add_marker("long")
            seen[item.function] += 1


def pytest_collection_finish():
    """The libraries that are loaded by now would be searched for garbage again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    os.environ["DIMLY_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module")
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=BROWSER, args=flags)


@pytest.fixture
def browser(chromium):
    chromium.errors = []
    yield chromium
    for context in chromium.contexts:
        context.close()
    assert not chromium.errors


@pytest.fixture(autouse=True)
def no_plots_where_nobody_looks(request, monkeypatch):
    """Drawing them is most of a small fit's time."""
    if not (request.path.parent.name == "report" or "README" in request.node.name):
        monkeypatch.setattr("dimly.report.plots._render_svg", lambda *_: "<svg></svg>")
