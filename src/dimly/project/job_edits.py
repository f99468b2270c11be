"""Keeps a job's changes from the review page and from added batches when the folder is given a new job.

Each such change goes into both `job.toml` and the record. A job that comes from flags or from another file gets the
change again from the record. A change ends once the user edits that key in `job.toml`, or gives it a new value.
"""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from dimly.checking.events import Batches, JobEdit
from dimly.checking.history import History
from dimly.errors import format_list, shell_join, warn
from dimly.jobs.batches import BATCHES
from dimly.jobs.job import Job
from dimly.jobs.job_file import parse_job, relative_path
from dimly.jobs.keys import Toml
from dimly.jobs.stamps import file_fingerprint
from dimly.project.status import read_summary

# The prefix of the key under which the renaming of one class is recorded.
_RENAME_PREFIX = "rename "
# Keys that need a single-label job with a diagnosis. Their edits are kept for the next such job.
_DIAGNOSIS_KEYS = ("goal", "focus")


def _editable_keys(job: Job) -> dict[str, Any]:
    """Return the job's values of the keys that the review page can change, with one key per renamed class."""
    keys = {"classes": job.classes, "other": job.model.other, "focus": job.focus, "goal": job.goal.as_table() or None}
    keys |= {"added_classes": job.added_classes or None} | {
        _RENAME_PREFIX + old: new for old, new in job.rename.items()
    }
    return {key: value for key, value in keys.items() if value is not None}


def _edits_for(job: Job, history: History) -> dict[str, tuple[Any, Any]]:
    """Return the recorded edits that can apply to this job, as (before, after) values by key."""
    can_aim = job.diagnose and not job.model.multi_label
    return {key: values for key, values in history.job_edits.items() if can_aim or key not in _DIAGNOSIS_KEYS}


def edit_event(before: Job, after: Job) -> JobEdit:
    """Return the event that records which keys the review page changed, with their old and new values."""
    old, new = _editable_keys(before), _editable_keys(after)
    return JobEdit(
        {key: [old.get(key), new.get(key)] for key in old | new if old.get(key) != new.get(key)}, time.time()
    )


def sync_history_with_job(history: History, folder: Path, job: Job | None) -> None:
    """Update the history to match the job: end the edits that the job no longer has, and record its batches."""
    if job is None:
        return
    keys = _editable_keys(job)
    if ended := [key for key, (_, after) in _edits_for(job, history).items() if keys.get(key) != after]:
        history.add(JobEdit({key: [keys.get(key)] * 2 for key in ended}, time.time()))
    if job.data:
        current, recorded = _batches_of(job, folder), _recorded_batches(history, job, folder)
        if (current.files or current.votes or recorded) and (
            recorded is None or replace(recorded, time=current.time) != current
        ):
            history.add(current)


def _batches_of(job: Job, folder: Path) -> Batches:
    """Return an event that lists the job's table, batches and stored votes, with paths relative to the folder."""

    def in_folder(path: str | Path) -> str:
        """Return a path relative to the project's folder, with forward slashes."""
        return Path(relative_path(Path(path), folder)).as_posix()

    votes = [in_folder(spec.path) for spec in job.source if spec.path and spec.path.parent.parent.name == BATCHES]
    return Batches(
        in_folder(str(job.data)), list(map(in_folder, job.batches)), votes, job.id, job.measured_from, time.time()
    )


def _recorded_batches(history: History, job: Job, folder: Path) -> Batches | None:
    """Return the latest recorded `Batches` event for the job's table, or None."""
    table = _batches_of(job, folder).table
    return next((event for event in reversed(history.of(Batches)) if event.table == table), None)


def with_recorded_changes(job: Job, history: History, folder: Path, current: Job | None) -> Job:
    """Return a job from flags or another file, with the folder's recorded batches and review page edits applied.

    `current` is the folder's present job. A recorded edit is skipped if `job` gives its key a new value.
    """
    history = History(history.events)
    sync_history_with_job(history, folder, current)
    table = job.as_table() | _batch_keys(job, history, folder, current)
    keys = _editable_keys(job)
    # Repeating the original command gives the value from before the edit again, and that must not undo the edit.
    edits = {key: after for key, (before, after) in _edits_for(job, history).items() if keys.get(key) in (None, before)}
    if overridden := [key for key in edits if key in keys]:
        warn(
            f"The review page has changed {format_list(overridden)}, and that change is kept. "
            f"To undo it, edit {folder / 'job.toml'}."
        )
    keys |= edits
    table |= {"classes": keys.get("classes"), "focus": keys.get("focus"), "goal": keys.get("goal") or {}}
    table["added_classes"] = keys.get("added_classes") or []
    table["model"] = table.get("model", {}) | {"other": keys.get("other")}
    renamings = {key: new for key, new in keys.items() if key.startswith(_RENAME_PREFIX) and new is not None}
    table["rename"] = {key.removeprefix(_RENAME_PREFIX): new for key, new in renamings.items()}
    return parse_job(table, "the flags")


def _is_same_table(job: Job, current: Job, folder: Path) -> bool:
    """Return whether the job's table has the same content as the last fitted table, as after a rename or a move."""
    fitted = read_summary(folder).get("inputs", {}).get("files", {})
    return bool(job.data) and file_fingerprint(Path(str(job.data))) == fitted.get(_batches_of(current, folder).table)


def _batch_keys(job: Job, history: History, folder: Path, current: Job | None) -> Toml:
    """Return the job keys that add the batches, and their votes, that the folder has stored for this job's table.

    If the folder's batches belong to another table, warn and return no keys.
    """
    added = _recorded_batches(history, job, folder) if job.data else None
    if added is None and current is not None and current.batches and not job.batches:
        if _is_same_table(job, current, folder):
            added = _batches_of(current, folder)
        else:
            warn(
                f"The batches in {folder} were added to {current.data}, and are not used with another table. To add "
                f"one to this table, run: dimly update {shell_join(folder, current.batches[0])}"
            )
    if added is None:
        return {}
    job_inputs = {path.resolve() for path in job.input_paths}
    files, votes = (
        [relative_path(folder / name, Path.cwd()) for name in names if (folder / name).resolve() not in job_inputs]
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


def three_way_merge(base: Any, other: Any, preferred: Any) -> Any:
    """Return the three-way merge of two edited versions of a job's TOML value `base`.

    Dicts are merged by key and lists by item. Where both versions change the same value, `preferred` wins.
    """
    if preferred == base or other == base:
        return other if preferred == base else preferred
    if isinstance(other, dict) and isinstance(preferred, dict):
        values = {
            key: three_way_merge((base or {}).get(key), other.get(key), preferred.get(key)) for key in other | preferred
        }
        return {key: value for key, value in values.items() if value is not None}
    if isinstance(other, list) and isinstance(preferred, list):
        kept = [item for item in preferred if item in other or item not in (base or ())]
        return kept + [item for item in other if item not in (*(base or ()), *preferred)]
    return preferred
