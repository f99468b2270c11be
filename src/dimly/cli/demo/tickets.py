"""Simulate support tickets, with keywords, a language model's labels and a few exact labels."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

N_TICKETS, N_NEW, N_CHECKED = 1500, 300, 100
SHARES = {"billing": 0.36, "delivery": 0.3, "returns": 0.2, "account": 0.14}
COMPLAINTS = {
    "billing": (
        "I was charged twice for the {item}|the invoice for the {item} shows the wrong amount|my card was declined|"
        "the discount code was not applied to the {item}|why is there an extra fee on my statement|"
        "I paid more for the {item} than the listed price|please send a receipt with the tax shown|"
        "the monthly payment went up without notice|money left my account but the order failed|"
        "I need a refund of the double payment"
    ),
    "delivery": (
        "the {item} has still not arrived|tracking has not moved for a week|the courier left the {item} next door|"
        "my parcel went to the wrong address|when will you ship the {item}|it says delivered but there is nothing here|"
        "can the driver come on another day|the {item} is stuck at the depot|only half of the order turned up|"
        "I was home all day and nobody rang"
    ),
    "returns": (
        "the {item} arrived broken and I want to send it back|the {item} does not fit|how do I return the {item}|"
        "I would like to swap the {item} for another colour|you have had my parcel back for weeks with no refund|"
        "the {item} stopped working after two days|the label for sending it back will not print|"
        "this is not the {item} in the photo|is the {item} still under warranty|I have changed my mind about the {item}"
    ),
    "account": (
        "I cannot sign in|the password link has expired|please change the email on my profile|I am locked out|"
        "the code by text never arrived|someone else is using my account|please delete all my details|"
        "the app logs me out all the time|I have two profiles and want one|stop sending me the newsletter"
    ),
}
# These name other topics in passing, which is what misleads keywords.
ASIDES = (
    "the invoice was fine|I already changed my password|the parcel itself arrived on time|I do not want a refund yet|"
    "the courier was very polite|I have had an account for years|I paid by card|this is my third order with you|"
    "it was meant as a gift|I wrote to you last week too|your phone line is always busy"
)
VAGUE = "something is wrong with my order of the {item}|nobody has answered me about the {item}|please call me back"
ITEMS = "kettle|lamp|jacket|desk|toaster|rug|backpack|blender|chair|mirror|tent|speaker|scarf|clock|heater|bicycle pump"
OPENINGS, CLOSINGS = "||Hello|Hi there|Good morning|Urgent", "||thanks|please help|this is not good enough|kind regards"
KEYWORDS = {
    "billing": ["charged", "invoice", "fee", "payment", "receipt"],
    "delivery": ["tracking", "courier", "ship", "delivered", "address"],
    "returns": ["return", "broken", "swap", "warranty", "refund"],
    "account": ["password", "sign in", "locked out", "profile"],
}
DESCRIPTIONS = {
    "billing": "charges, invoices and payments",
    "delivery": "a parcel that is late, lost or misdirected",
    "returns": "sending an item back, or swapping it",
    "account": "signing in, and personal details",
}
# The simulated model misreads two complaints of each topic most of the time, and any other now and then.
_N_HARD_COMPLAINTS, _MISREAD_RATE, _SLIP_RATE = 2, 0.7, 0.1


class Simulation(NamedTuple):
    """The demo's tables, and the true topics by ticket id, which no file holds."""

    tickets: Any
    keywords: Any
    descriptions: Any
    new_tickets: Any
    true_topics: Any


def _random_ticket(rng: np.random.Generator) -> tuple[str, str, str]:
    """Return a random ticket's text, its true topic, and the simulated language model's label."""

    def pick(choices: str) -> str:
        """Return a random item of a list that is separated by bars."""
        return str(rng.choice(choices.split("|")))

    topics = list(SHARES)
    topic, number = int(rng.choice(len(topics), p=list(SHARES.values()))), int(rng.integers(10))
    is_vague = rng.random() < 0.08
    complaint = pick(VAGUE) if is_vague else COMPLAINTS[topics[topic]].split("|")[number]
    body = rng.permutation([complaint, *rng.choice(ASIDES.split("|"), rng.integers(3), replace=False)])
    parts = [pick(OPENINGS), *body, f"order {rng.integers(10_000, 100_000)}", pick(CLOSINGS)]
    text = " ".join(f"{part[0].upper()}{part[1:]}." for part in parts if part).format(item=pick(ITEMS))
    if is_vague or rng.random() < _SLIP_RATE:
        return text, topics[topic], str(rng.choice(topics))
    is_misread = number < _N_HARD_COMPLAINTS and rng.random() < _MISREAD_RATE
    return text, topics[topic], topics[topic - is_misread]


def simulate(seed: int) -> Simulation:
    """Simulate the demo's tables."""
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame([_random_ticket(rng) for _ in range(N_TICKETS + N_NEW)], columns=["text", "topic", "llm"])
    rows.insert(0, "id", [f"t{number:04}" for number in rows.index])
    tickets, new = rows[:N_TICKETS], rows[N_TICKETS:]
    checked = tickets["topic"].where(rng.permutation(N_TICKETS) < N_CHECKED, "")
    keywords = pd.Series(KEYWORDS).explode().rename_axis("class").reset_index(name="phrase")
    described = pd.Series(DESCRIPTIONS).rename_axis("class").reset_index(name="description")
    return Simulation(
        tickets=tickets.drop(columns="topic").assign(checked=checked),
        keywords=keywords,
        descriptions=described,
        new_tickets=new.drop(columns="llm"),
        true_topics=tickets.set_index("id")["topic"],
    )
