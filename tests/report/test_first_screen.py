"""On a phone, the report's first screen has the result, how sure it is, and the next step: in the terminal's words."""

import json
import os
import re
from pathlib import Path

import pytest

from helpers import BROWSER, read_text_table, run, tagged

pytestmark = [
    pytest.mark.skipif(BROWSER is None and not os.environ.get("CI"), reason="needs Chromium"),
    pytest.mark.xdist_group("browser"),
]
EXAMPLES = Path(__file__).parents[2] / "examples"
TICKETS, POOLS = "tickets/tickets.csv --id ticket", "pools/specimens.csv --id specimen --presence result --group pool"
JOBS = {
    "crowd": (f"fit {TICKETS} --label checked --votes tickets/votes.csv", r"Labels are \d+% to 100% right, from 10"),
    "by": (f"fit {TICKETS} --label checked --keywords tickets/keywords.csv --by channel", r"In 'chat': \d+% to"),
    "districts": ("fit --margins districts/people.csv --counts districts/returns.csv", r"In 'owners': \d+% to"),
    "pools": (f"fit {POOLS}", r"Of all rows: 8\.\d% \(\d\.\d% to \d+\.\d%\) 'positive'"),
    "many groups": (f"fit {POOLS} --by age", r"Lowest of \d+ groups"),
    "clusters": (f"cluster {TICKETS} --ignore checked -k 3", "clusters"),
    "several labels": ("fit tagged.csv --vote vote --multi-label --empty none", "Accuracy is unknown"),
}


@pytest.mark.grid(every=3)
@pytest.mark.parametrize("job", JOBS)
def test_the_first_screen(job, browser, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for folder in ("tickets", "pools", "districts"):
        Path(folder).symlink_to(EXAMPLES / folder)
    rows, _, sets = tagged(60)
    rows.assign(vote=sets).to_csv("tagged.csv", index=False)
    run(f"{JOBS[job][0]} --model linear --alpha 0.1 --out out")
    summary, printed = json.loads(Path("out/summary.json").read_text()), capsys.readouterr().out
    page = browser.new_page(viewport={"width": 390, "height": 720})
    page.goto((tmp_path / "out/report.html").as_uri())
    box, whole = page.get_by_label("The verdict"), page.inner_text("body")
    assert box.bounding_box()["y"] + box.bounding_box()["height"] <= 720
    assert re.search(JOBS[job][1], summary["lead"][0]) and summary["advice"][0].startswith("Next: ")
    first = [line for part in ("sizes", "lead", "confusion", "advice") for line in summary[part]]
    assert all(line in box.inner_text() and line in printed for line in first)
    assert not re.search(r"keywords_\d|random answers|likelier|[-\u2212]\d+ points|\w\|\w", whole)
    if job == "crowd":
        sizes = read_text_table("out/predictions.csv")["label"].value_counts()
        assert box.locator("h2").count() == 4 and len(printed.splitlines()) <= 12
        assert all(re.search(f"{size} (are labelled )?'{label}'", summary["sizes"][0]) for label, size in sizes.items())
        labels = read_text_table("out/predictions.csv").set_index("ticket")["label"]
        guesses = re.findall(r"^(\d{4})\t[^\t]+\t(\w+)$", whole.partition("Best guess")[2], re.MULTILINE)
        assert guesses and all(labels[row] == guess for row, guess in guesses)
