"""The class that a person means by what they typed."""

import difflib
import re
from collections.abc import Collection

from dimly.checking.rows import as_typed
from dimly.errors import DimlyError, command_with, nearest, shown, suggestion
from dimly.jobs.job import Job


def class_meant(job: Job, known: Collection[str], may_be_new: bool, typed: str) -> str:
    """Spelt as its class is, but not renamed. Even a class that `may_be_new` is refused if it looks like a slip."""
    choices, found = job.target.choices(known), []
    names = [*choices, *(old for old, new in job.rename.items() if new in choices)]
    if typed not in names and len(job.target.parts(barred := re.sub("[,;]", "|", typed))) > 1 and "|" not in typed:
        typed = barred
    for part in job.target.parts(typed):
        alike = [part] if part in names else [name for name in names if as_typed(name) == as_typed(part)]
        if not alike and may_be_new and not _is_a_slip(part, choices):
            alike = [part]
        if len(alike) != 1:
            raise DimlyError(f"is not a class. {suggestion(part, choices)}{_ways_out(job, choices, part)}")
        found += alike
    return job.target.spelt("|".join(found))


def _ways_out(job: Job, choices: list[str], typed: str) -> str:
    """A line for each thing that an unknown answer may mean, with its command."""
    ways = {f"If it means {shown(near)}": ("--rename", f"{typed}={near}") for near in nearest(typed, choices)}
    if job.order:
        ways["If it is a new class, put it in its place"] = "--order", ",".join([*choices, typed])
    elif not any("," in name for name in (*choices, typed)):
        ways["If it is a new class"] = "--classes", ",".join([*choices, typed])
    if job.other is not None:
        ways["If it means none of the classes"] = "--rename", f"{typed}={job.other}"
    elif not (job.order or job.model.multi_label):
        ways["If it means none of the classes"] = "--other", typed
    return " Correct it, or run one of these." + "".join(
        f"\n{when}:\n  {command_with(*flags)}" for when, flags in ways.items()
    )


def _is_a_slip(typed: str, choices: Collection[str]) -> bool:
    """`topic 3` beside `topic 2` is none."""
    word, *words = (re.sub(r"\d+", "0", one.casefold()) for one in (typed, *choices))
    return word not in words and bool(difflib.get_close_matches(word, words, cutoff=0.8))
