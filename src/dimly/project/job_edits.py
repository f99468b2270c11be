"""How a job keeps the changes that were made in its folder: on the review page, or by adding a batch.

Such a change goes into `job.toml` and into the record. A job that comes from flags or from another file gets it
again from the record. It ends once the user edits that key in `job.toml`, or gives it a new value.
"""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from dimly.checking.events import Batches, JobEdit
from dimly.checking.history import History
from dimly.errors import for_shell, listed, warn
from dimly.jobs.dataset import BATCHES
from dimly.jobs.job import Job
from dimly.jobs.job_file import job_of, relative_path
from dimly.jobs.keys import Toml
from dimly.jobs.stamps import stamp
from dimly.project.status import read_summary

_RENAME = "rename "
# A job without a diagnosis cannot have these. They wait for the next job that has one.
_AIMS = ("goal", "focus")


def _page_keys(job: Job) -> dict[str, Any]:
    """Return the keys that the page can change, with each renaming as a key of its own."""
    keys = {"classes": job.classes, "other": job.model.other, "focus": job.focus, "goal": job.goal.as_table() or None}
    keys |= {"added_classes": job.added_classes or None} | {_RENAME + old: new for old, new in job.rename.items()}
    return {key: value for key, value in keys.items() if value is not None}


def _edits_for(job: Job, history: History) -> dict[str, tuple[Any, Any]]:
    can_aim = job.diagnose and not job.model.multi_label
    return {key: values for key, values in history.job_edits.items() if can_aim or key not in _AIMS}


def edit_event(before: Job, after: Job) -> JobEdit:
    """Return the event for a change that the page makes."""
    old, new = _page_keys(before), _page_keys(after)
    return JobEdit(
        {key: [old.get(key), new.get(key)] for key in old | new if old.get(key) != new.get(key)}, time.time()
    )


def note_job(history: History, folder: Path, job: Job | None) -> None:
    """Bring the record in line with the folder's job: end the changes that it no longer has, and note its batches."""
    if job is None:
        return
    keys = _page_keys(job)
    if ended := [key for key, (_, after) in _edits_for(job, history).items() if keys.get(key) != after]:
        history.add(JobEdit({key: [keys.get(key)] * 2 for key in ended}, time.time()))
    if job.data:
        now, last = _batches_of(job, folder), _recorded_batches(history, job, folder)
        if (now.files or now.votes or last) and (last is None or replace(last, time=now.time) != now):
            history.add(now)


def _batches_of(job: Job, folder: Path) -> Batches:
    def in_folder(path: str | Path) -> str:
        return Path(relative_path(Path(path), folder)).as_posix()

    votes = [in_folder(spec.path) for spec in job.source if spec.path and spec.path.parent.parent.name == BATCHES]
    return Batches(
        in_folder(str(job.data)), list(map(in_folder, job.batches)), votes, job.id, job.measured_from, time.time()
    )


def _recorded_batches(history: History, job: Job, folder: Path) -> Batches | None:
    table = _batches_of(job, folder).table
    return next((event for event in reversed(history.of(Batches)) if event.table == table), None)


def with_recorded_changes(job: Job, history: History, folder: Path, current: Job | None) -> Job:
    """Return a job from flags or from another file, with the folder's own changes. `current` is the folder's job."""
    history = History(history.events)
    note_job(history, folder, current)
    table = job.as_table() | _batch_keys(job, history, folder, current)
    keys = _page_keys(job)
    # A value that the page has changed is no new wish, just because the same command gives it again.
    kept = {key: after for key, (before, after) in _edits_for(job, history).items() if keys.get(key) in (None, before)}
    if overridden := [key for key in kept if key in keys]:
        warn(
            f"The review page has changed {listed(overridden)}, and that stays. To undo it, edit {folder / 'job.toml'}."
        )
    keys |= kept
    table |= {"classes": keys.get("classes"), "focus": keys.get("focus"), "goal": keys.get("goal") or {}}
    table["added_classes"] = keys.get("added_classes") or []
    table["model"] = table.get("model", {}) | {"other": keys.get("other")}
    renamings = {key: new for key, new in keys.items() if key.startswith(_RENAME) and new is not None}
    table["rename"] = {key.removeprefix(_RENAME): new for key, new in renamings.items()}
    return job_of(table, "the flags")


def _is_same_table(job: Job, current: Job, folder: Path) -> bool:
    """Return whether the job's table has the content that was last fitted, as after a renaming or a move."""
    fitted = read_summary(folder).get("inputs", {}).get("files", {})
    return bool(job.data) and stamp(Path(str(job.data))) == fitted.get(_batches_of(current, folder).table)


def _batch_keys(job: Job, history: History, folder: Path, current: Job | None) -> Toml:
    """Return the job keys that add the batches of this job's table."""
    added = _recorded_batches(history, job, folder) if job.data else None
    if added is None and current is not None and current.batches and not job.batches:
        if _is_same_table(job, current, folder):
            added = _batches_of(current, folder)
        else:
            warn(
                f"The batches in {folder} were added to {current.data}, and are not used with another table. To add "
                f"one to this table, run: dimly update {for_shell(folder, current.batches[0])}"
            )
    if added is None:
        return {}
    named = {path.resolve() for path in job.inputs}
    files, votes = (
        [relative_path(folder / name, Path.cwd()) for name in names if (folder / name).resolve() not in named]
        for names in (added.files, added.votes)
    )
    # A file of votes keeps any keys that the user has given it.
    specs = {str(spec.path): spec for spec in (current.source if current else ())}
    sources = [{"kind": "votes", "file": name} | (specs[name].as_table() if name in specs else {}) for name in votes]
    return {
        "batches": [*job.batches, *files],
        "measured_from": added.measured_from if files else job.measured_from,
        "id": job.id or added.id_columns,
        "source": [*job.as_table()["source"], *(source | {"classes": None} for source in sources)],
    }


def merged(base: Any, ours: Any, theirs: Any) -> Any:
    """Return a job's table with two sets of changes to `base`. Where both change one value, `theirs` wins."""
    if theirs == base or ours == base:
        return ours if theirs == base else theirs
    if isinstance(ours, dict) and isinstance(theirs, dict):
        values = {key: merged((base or {}).get(key), ours.get(key), theirs.get(key)) for key in ours | theirs}
        return {key: value for key, value in values.items() if value is not None}
    if isinstance(ours, list) and isinstance(theirs, list):
        kept = [item for item in theirs if item in ours or item not in (base or ())]
        return kept + [item for item in ours if item not in (*(base or ()), *theirs)]
    return theirs
