"""The HTML page, in a real browser."""

import json
import os
import re
import subprocess

import numpy as np
import pandas as pd
import pytest

import dimly
from dimly.diagnosis.verdict.sentences import describe_shares
from dimly.supervision.target import single_label_target

from helpers import BROWSER, blobs, flip, tally

HOSTILE = "<img src=x onerror=alert(1)></svg><script>$\\frac$</script>"
PROBE = """<iframe src="report.html" style="width: 360px; height: 700px; border: 0" onload="
  const page = this.contentDocument, count = (what) => page.querySelectorAll(what).length;
  page.querySelectorAll('details').forEach((folded) => folded.open = true);
  document.body.textContent = JSON.stringify({
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    active: count('script, img, link, iframe'),
    plots: [...page.querySelectorAll('svg')].map((plot) => plot.getBoundingClientRect().width),
    first: page.querySelector('.verdict').innerText,
    text: page.body.innerText})"></iframe>"""


def report(path, n_rows):
    (X, truth), rng = blobs(n_rows), np.random.default_rng(0)
    names, bags = np.array([HOSTILE, "b", "c"]), np.arange(n_rows) // 10
    votes = {name: names[flip(truth, 0.2, rng)] for name in (HOSTILE, "q", "r")}
    y = dimly.votes(votes, name=HOSTILE) + dimly.counts(bags, tally(bags, names[truth]))
    dimly.write_report(dimly.diagnose(dimly.WeakClassifier("linear", alpha=0.1).fit(X, y), X, y), path)
    return path.read_text()


@pytest.mark.long
def test_the_page_is_offline_and_does_not_grow_with_the_rows(tmp_path):
    page = report(tmp_path / "report.html", 6000)
    assert len(page) < 250_000 and "<script" not in page and "<img" not in page
    assert all(target.startswith("#") for target in re.findall(r'(?:href="|url\()([^")]*)', page))


@pytest.mark.long
@pytest.mark.skipif(BROWSER is None and not os.environ.get("CI"), reason="needs Chromium or Chrome on PATH")
def test_on_a_phone_the_verdict_comes_first_and_users_text_stays_text(tmp_path):
    report(tmp_path / "report.html", 150)
    (tmp_path / "probe.html").write_text(PROBE)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --allow-file-access-from-files --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [BROWSER, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "probe.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    seen = json.loads(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1].replace("&lt;", "<").replace("&gt;", ">"))
    assert seen["overflow"] == 0 and seen["active"] == 0 and HOSTILE in seen["text"]
    assert seen["first"].startswith("NOT CONFIRMED") and "Next: check" in seen["first"]
    assert len(seen["plots"]) == 3 and all(280 < width <= 360 for width in seen["plots"])


def test_the_classes_that_are_confused_most_are_shown_with_their_rows(tmp_path):
    rng, names = np.random.default_rng(0), np.array(["cat", "dog", "fox"])
    truth = rng.integers(3, size=400)
    said = np.where((truth == 2) & (rng.random(400) < 0.4), 1, truth)
    X = [f"the animal with the number {i} was seen" for i in range(400)]
    y = dimly.votes({"llm": names[said]}) + dimly.labels(np.where(np.arange(400) < 100, names[truth], None))
    diagnosis = dimly.diagnose(dimly.WeakClassifier("linear", alpha=1).fit(X, y), X, y)
    (pair,) = diagnosis.confusions.itertuples()
    assert (pair.true, pair.given, pair.errors) == ("fox", "dog", np.sum(said[:100] != truth[:100]))
    assert all(truth[row] == 2 and said[row] == 1 for row in pair.examples)
    dimly.write_report(diagnosis, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert page.index("commonest error") < page.index(X[pair.examples[0]]) < page.index("How the labels were made")


def test_groups_with_ordered_classes_are_ranked_by_their_mean():
    shares = {"best": [0, 0.1, 0.9], "middling": [0.1, 0.8, 0.1], "worst": [0.6, 0.4, 0]}
    lines = [(group, k + 1, p, p, p) for group, line in shares.items() for k, p in enumerate(line)]
    table = pd.DataFrame(lines, columns=["group", "class", "adjusted", "lower", "upper"])
    lowest, highest = describe_shares(table, single_label_target((1, 2, 3), (1, 2, 3)))
    assert lowest.startswith("Lowest mean of 3 groups, 'worst'") and "Highest mean of 3 groups, 'best': 90" in highest
