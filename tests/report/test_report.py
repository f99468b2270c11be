"""The HTML page, in a real browser."""

import json
import os
import re
import subprocess

import numpy as np
import pytest

import dimly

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


def test_the_page_is_offline_and_does_not_grow_with_the_rows(tmp_path):
    page = report(tmp_path / "report.html", 6000)
    assert len(page) < 250_000 and "<script" not in page and "<img" not in page
    assert all(target.startswith("#") for target in re.findall(r'(?:href="|url\()([^")]*)', page))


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
