"""What the tests of a project share. All rows are simulated."""

import json
from pathlib import Path

from stand_in import topic_of

from helpers import read_text_table, tickets

FIT = "fit rows.csv --keywords keywords.csv --model linear --alpha 0.1 --out out"
QUICK = FIT + " --no-diagnose"
LABEL = "label rows.csv --describe topics.csv --llm sim --model linear --alpha 0.1 --agreement 0.8 --out out"
TOPICS_FILE = "class,description\nbilling,money\ndelivery,parcels\nlogin,passwords\n"
KEYWORDS_FILE = "class,phrase\nbilling,refund\ndelivery,courier\nlogin,password\nlogin,today\n"


def distinct_tickets(n_rows):
    """Rows whose last word no other has, with an address that no job uses."""
    rows = tickets(n_rows)[0]
    return rows.assign(text=rows["text"] + " case" + rows["id"] + "x", email="user" + rows["id"] + "@example.test")


class SimulatedModel:
    """It is always right, and keeps every text that it was asked about."""

    __name__ = "sim"

    def __init__(self):
        self.asked = []

    def __call__(self, texts):
        self.asked += texts
        return list(map(topic_of, texts))


def fill_sheet(count=100, path="out/to_label.csv", rename=None):
    """Answer the first rows of the sheet, and return the answers by id."""
    sheet = read_text_table("out/to_label.csv")
    sheet.loc[: count - 1, "answer"] = sheet["text"][:count].map(topic_of).replace(rename or {})
    sheet.to_csv(path, index=False)
    return dict(zip(sheet["id"][:count], sheet["answer"], strict=False))


def answers(folder="out"):
    path = Path(folder, "answers.csv")
    return read_text_table(path).set_index("id")["answer"].to_dict() if path.exists() else {}


def ids(folder="out"):
    return read_text_table(f"{folder}/predictions.csv")["id"].tolist()


def summary(folder="out"):
    return json.loads(Path(folder, "summary.json").read_text())


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
