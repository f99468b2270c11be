"""Match a typed answer to the class that it means."""

import difflib
import re
from collections.abc import Collection

from dimly.checking.rows import normalise_cell
from dimly.errors import DimlyError, closest_name, command_with, did_you_mean, short_repr
from dimly.jobs.job import Job


def parse_answer(job: Job, known: Collection[str], may_be_new: bool, typed: str) -> str:
    """Return the class that a typed answer means, in that class's spelling but without applying `--rename`.

    Raise DimlyError if the answer matches no class. With `may_be_new` it is accepted as a new class instead, unless it
    looks like a typo.
    """
    choices, labels = job.target.choices(known), []
    names = [*choices, *(old for old, new in job.rename.items() if new in choices)]
    # Several labels may be separated by "," or ";" as well as by "|".
    if (
        typed not in names
        and len(job.target.split_answer(with_bars := re.sub("[,;]", "|", typed))) > 1
        and "|" not in typed
    ):
        typed = with_bars
    for part in job.target.split_answer(typed):
        matches = [part] if part in names else [name for name in names if normalise_cell(name) == normalise_cell(part)]
        if not matches and may_be_new and not _looks_like_typo(part, choices):
            matches = [part]
        if len(matches) != 1:
            raise DimlyError(f"is not a class. {did_you_mean(part, choices)}{_suggest_fixes(job, choices, part)}")
        labels += matches
    return job.target.canonical_answer("|".join(labels))


def _suggest_fixes(job: Job, choices: list[str], typed: str) -> str:
    """Return the end of an error message: each thing that an unknown answer may mean, with the command for it."""
    fixes = {
        f"If it means {short_repr(near)}": ("--rename", f"{typed}={near}") for near in closest_name(typed, choices)
    }
    if job.order:
        fixes["If it is a new class, put it in its place"] = "--order", ",".join([*choices, typed])
    elif not any("," in name for name in (*choices, typed)):
        fixes["If it is a new class"] = "--classes", ",".join([*choices, typed])
    if job.other is not None:
        fixes["If it means none of the classes"] = "--rename", f"{typed}={job.other}"
    elif not (job.order or job.model.multi_label):
        fixes["If it means none of the classes"] = "--other", typed
    return " Correct it, or run one of these." + "".join(
        f"\n{when}:\n  {command_with(*flags)}" for when, flags in fixes.items()
    )


def _looks_like_typo(typed: str, choices: Collection[str]) -> bool:
    """Return whether a typed answer looks like a misspelling of one of the choices.

    A difference only in digits, as between `topic 3` and `topic 2`, does not count.
    """
    word, *words = (re.sub(r"\d+", "0", name.casefold()) for name in (typed, *choices))
    return word not in words and bool(difflib.get_close_matches(word, words, cutoff=0.8))
