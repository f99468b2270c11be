"""The job keys that the review page and `dimly update` set. A later fit from flags into the same folder keeps them."""

from pathlib import Path
from typing import Any

from dimly.checking.record import RECORD, Record
from dimly.jobs.job import Job
from dimly.jobs.job_file import job_of, read_job

BATCHES, _RENAME = "batches", "rename "


def _flat(job: Job) -> dict[str, Any]:
    keys = {"classes": job.classes, "other": job.model.other, "goal": job.goal.as_table() or None}
    return {key: value for key, value in keys.items() if value is not None} | {
        _RENAME + old: new for old, new in job.rename.items()
    }


def changed_keys(before: Job, after: Job) -> dict[str, Any]:
    old = _flat(before)
    return {key: value for key, value in _flat(after).items() if old.get(key) != value}


def with_folder_keys(job: Job, folder: Path) -> Job:
    """Those that the folder's job file still has, and that this job does not set itself."""
    recorded = Record(folder / RECORD).read().settings
    if not ((recorded or (folder / BATCHES).is_dir()) and (folder / "job.toml").exists()):
        return job
    standing = _flat(old := read_job(folder / "job.toml"))
    if old.batches and job.data and Path(job.data).resolve() == Path(str(old.data)).resolve():
        votes = [
            one for one in old.source if one.path and one.path.resolve().is_relative_to((folder / BATCHES).resolve())
        ]
        job = job.with_keys(
            batches=old.batches, measured_from=old.measured_from, id=job.id or old.id, source=job.source + votes
        )
    keys = {key: value for key, value in recorded.items() if standing.get(key) == value} | _flat(job)
    table = job.as_table() | {key: keys[key] for key in ("classes", "goal") if key in keys}
    table["model"] = table.get("model", {}) | {"other": keys.get("other")}
    table["rename"] = {key.removeprefix(_RENAME): new for key, new in keys.items() if key.startswith(_RENAME)}
    has_figures = job.diagnose and not job.model.multi_label
    return job_of(table if has_figures else table | {"goal": {}}, "the flags")
