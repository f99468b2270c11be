from pathlib import Path

import pytest
from folders import KEYWORDS_FILE, TOPICS_FILE, distinct_tickets


@pytest.fixture(autouse=True)
def rows(tmp_path, monkeypatch):
    """`rows.csv` has the first 120 of them, and `new.csv` the next 40."""
    monkeypatch.chdir(tmp_path)
    rows = distinct_tickets(200)
    rows[:120].drop(columns="email").to_csv("rows.csv", index=False)
    rows[120:160].drop(columns="email").to_csv("new.csv", index=False)
    Path("keywords.csv").write_text(KEYWORDS_FILE)
    Path("topics.csv").write_text(TOPICS_FILE)
    return rows.drop(columns="email")
