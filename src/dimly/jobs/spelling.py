"""The class that a person means by what they typed."""

import difflib
import re
from collections.abc import Collection

from dimly.checking.rows import as_typed
from dimly.errors import DimlyError, suggestion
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
            raise DimlyError(
                f"is not a class. {suggestion(part, choices)} For a new class, list them all with --classes."
            )
        found += alike
    return job.target.spelt("|".join(found))


def _is_a_slip(typed: str, choices: Collection[str]) -> bool:
    """`topic 3` beside `topic 2` is none."""
    word, *words = (re.sub(r"\d+", "0", one.casefold()) for one in (typed, *choices))
    return word not in words and bool(difflib.get_close_matches(word, words, cutoff=0.8))
