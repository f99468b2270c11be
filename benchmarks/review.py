"""How soon the review page shows the next row after a key, on 20,000 simulated texts: `python -m benchmarks.review`."""

import shutil
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
from playwright.sync_api import sync_playwright

from benchmarks.common import publish
from dimly import Project
from dimly.cli.main import main
from dimly.review.server import serving
from dimly.review.session import ReviewSession

N_ROWS, N_ANSWERS = 20_000, 150
# The milliseconds from the key to the frame that shows another row.
TIMER = """() => {
  window.waited = new Promise(done => addEventListener("keydown", ({timeStamp}) => {
    const shown = () => document.querySelector("#fields").textContent, before = shown();
    const look = () => shown() === before ? requestAnimationFrame(look) : done(performance.now() - timeStamp);
    look();
  }, {once: true, capture: true}));
}"""


def write_texts(folder):
    rng = np.random.default_rng(0)
    topics, words = rng.integers(4, size=(N_ROWS, 1)), rng.zipf(1.3, (N_ROWS, 30)) % 5000
    words = np.where(rng.random(words.shape) < 0.1, 5000 + 100 * topics + words % 100, words)
    texts = [" ".join(f"w{word}" for word in line) for line in words]
    pd.DataFrame({"id": range(N_ROWS), "text": texts}).to_csv(folder / "rows.csv", index=False)
    phrases = [(f"topic {k}", f"w{5000 + 100 * k + rank}") for k in range(4) for rank in (2, 3, 4)]
    pd.DataFrame(phrases, columns=["class", "phrase"]).to_csv(folder / "phrases.csv", index=False)


def waits(session, address):
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(address)
        page.wait_for_function("() => document.querySelector('#fields').textContent")
        for number in range(N_ANSWERS):
            page.wait_for_timeout(150)
            is_refitting = session.refitter.is_behind
            page.evaluate(TIMER)
            page.keyboard.press(str(1 + number % 4))
            yield page.evaluate("() => window.waited"), is_refitting


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        write_texts(folder := Path(name))
        main(["fit", f"{folder}/rows.csv", "--keywords", f"{folder}/phrases.csv", "--out", f"{folder}/out"])
        with closing(ReviewSession(Project(folder / "out"))) as session, serving(session, 0) as address:
            times, refitting = np.array(list(waits(session, address))).T
    text = (
        f"On {N_ROWS:,} simulated texts, the next row shows {np.median(times):.0f} ms after the key in the median, and "
        f"within {np.quantile(times, 0.95):.0f} ms for 95% of {N_ANSWERS} answers. A refit was running during "
        f"{refitting.mean():.0%} of them."
    )
    print(text)
    publish("review", text)
