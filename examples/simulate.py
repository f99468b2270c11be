"""Write the guides' files. Everything in them is simulated: no ticket, person or place is real."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

from dimly.cli.demo.tickets import simulate

HERE = Path(__file__).parent
TOPICS = {
    "billing": (
        ["I was charged twice for", "please refund", "the invoice is wrong for"],
        ["my plan", "last month", "the order"],
    ),
    "delivery": (
        ["I am still waiting for", "the courier lost", "tracking shows nothing for"],
        ["my parcel", "the order", "the box"],
    ),
    "login": (
        ["I cannot sign in to", "the reset link fails for", "I am locked out of"],
        ["my account", "the app", "my plan"],
    ),
}


def save(table, name):
    (HERE / name).parent.mkdir(exist_ok=True)
    pd.DataFrame(table).to_csv(HERE / name, index=False, lineterminator="\n")


def tickets(rng):
    def text(topic):
        if rng.random() < 0.12:
            return f"something is wrong with {rng.choice(TOPICS[topic][1])} and I need help"
        ending = rng.choice(["", " since Monday", " again", " and nobody replies", " please help", " today"])
        return f"{rng.choice(TOPICS[topic][0])} {rng.choice(TOPICS[topic][1])}{ending}"

    truth = rng.choice(list(TOPICS), 200, p=[0.45, 0.35, 0.2])
    rows = pd.DataFrame({"ticket": [f"{i:04}" for i in range(1, 201)], "text": [text(topic) for topic in truth]})
    rows["channel"] = rng.choice(["email", "chat"], 200)
    save(rows[:160].assign(checked=np.where(np.arange(160) % 16 == 0, truth[:160], "")), "tickets/tickets.csv")
    save(rows[160:].assign(topic=truth[160:]), "tickets/new.csv")
    skill = {"w1": 0.92, "w2": 0.85, "w3": 0.8, "w4": 0.7, "w5": 0.05}
    votes = [
        (rows["ticket"][i], worker, truth[i] if rng.random() < skill[worker] else rng.choice(list(TOPICS)))
        for i in range(160)
        for worker in sorted(rng.choice(list(skill), rng.integers(1, 4), replace=False))
    ]
    save(pd.DataFrame(votes, columns=["ticket", "worker", "label"]), "tickets/votes.csv")
    replies(rows["ticket"][:160], truth[:160], np.random.default_rng(1))


def replies(ids, truth, rng):
    """Two language models' batch results, cut down to the fields that matter."""

    def openai(text):
        return {"response": {"status_code": 200, "body": {"choices": [{"message": {"content": text}}]}}, "error": None}

    def anthropic(text):
        return {"result": {"type": "succeeded", "message": {"content": [{"type": "text", "text": text}]}}}

    for name, wrap, skill, style in (("model_a", openai, 0.75, "{}"), ("model_b", anthropic, 0.65, '"{}."')):
        said = np.where(rng.random(len(ids)) < skill, truth, rng.choice(list(TOPICS), len(ids)))
        lines = [json.dumps({"custom_id": one} | wrap(style.format(text))) for one, text in zip(ids, said, strict=True)]
        (HERE / f"tickets/{name}.jsonl").write_text("\n".join(lines) + "\n")


def channels(rng):
    """The demo's tickets. Those about returns come by email more often."""
    rows, *_, truth = (table[:600] for table in simulate(1))
    checked = truth.where(rng.permutation(600) < 150, "")
    by_email = rng.random(600) < np.where(truth == "returns", 0.7, 0.4)
    save(rows.assign(checked=checked, channel=np.where(by_email, "email", "chat")), "tickets/channels.csv")


def districts(rng):
    key = pd.DataFrame(
        {"county_fips": np.repeat(["01001", "01003", "01005"], 15), "precinct": np.tile(range(1, 16), 3)}
    )
    size, renting = rng.integers(400, 2500, 45), rng.beta(2, 2.5, 45)
    people = np.column_stack([size * renting, size * (1 - renting)]).round().astype(int)
    save(key.assign(renters=people[:, 0], owners=people[:, 1]), "districts/people.csv")
    # Renters: 45% for, 15% against. Owners: 25% for, 50% against. The rest stay at home.
    odds = np.array([[0.45, 0.15, 0.4], [0.25, 0.5, 0.25]]) * rng.lognormal(0, 0.1, (45, 2, 3))
    cast = rng.multinomial(people, odds / odds.sum(axis=2, keepdims=True)).sum(axis=1)
    lines = [
        (*place, choice, mode, votes)
        for place, totals in zip(key.itertuples(index=False), cast, strict=True)
        for choice, total in zip(("For", "Against"), totals, strict=False)
        for mode, votes in (("EARLY", total // 3), ("ELECTION DAY", total - total // 3))
    ]
    save(pd.DataFrame(lines, columns=[*key, "candidate", "mode", "votes"]), "districts/returns.csv")


def pools(rng):
    site, age = np.repeat(["north", "south"], 750), rng.integers(18, 70, 1500)
    symptoms = rng.random(1500) < 0.15
    infected = rng.random(1500) < expit(-4.2 + 3.0 * symptoms + 1.0 * (site == "south"))
    positive = rng.random(300) < np.where(infected.reshape(-1, 5).any(axis=1), 0.95, 0.01)
    table = {
        "specimen": [f"S{i:04}" for i in range(1500)],
        "site": site,
        "age": age,
        "symptoms": np.where(symptoms, "yes", "no"),
        "pool": np.arange(1500) // 5 + 1,
        "result": np.repeat(np.where(positive, "positive", "negative"), 5),
    }
    save(table, "pools/specimens.csv")


if __name__ == "__main__":
    for write in (tickets, channels, districts, pools):
        write(np.random.default_rng(0))
