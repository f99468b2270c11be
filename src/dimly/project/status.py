"""Implements `dimly status`: reports a project's state, and whether its results are out of date.

It reads no table and fits nothing, so it is quick at any size.
"""

import json
import os
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dimly.checking.events import Answer, Asked, Copy, Forgotten, Keyword, Sheet, digest_of
from dimly.checking.history import History
from dimly.checking.record import ANSWERS, KEPT_KEYWORDS, RECORD, SHEET, Record, sheet_was_changed
from dimly.errors import DimlyError, format_count, format_list, shell_join
from dimly.jobs.stamps import file_fingerprint
from dimly.project.names import ESTIMATES, JOB, MODEL, OUTDATED_ESTIMATES, SUMMARY


@dataclass(frozen=True, repr=False)
class Status:
    """The state of a project, as `Project.status` returns it.

    Printing it gives a readable summary. `Project` has an example.

    Attributes
    ----------
    verdict : The last run's result and its accuracy, and its advice, as sentences.
    contents : What the folder holds, as phrases.
    changes : The inputs that have changed since the last run, as phrases.
    is_out_of_date : Whether any input has changed.
    next_command : The command to run next.
    """

    verdict: list[str]
    contents: list[str]
    changes: list[str]
    next_command: str

    @property
    def is_out_of_date(self) -> bool:
        """Whether any input has changed since the last run."""
        return bool(self.changes)

    def __repr__(self) -> str:
        state = ["The results are out of date:", *(f"- {change}" for change in self.changes)]
        lines = [*self.verdict, f"The folder holds {'; '.join(self.contents)}."]
        return "\n".join([*lines, *(state if self.changes else ["The results are up to date."]), self.next_step])

    @property
    def next_step(self) -> str:
        """The last line of the printed status, which names the next command."""
        return f"Next command: {self.next_command}"


def read_summary(folder: Path) -> dict[str, Any]:
    """Return the content of `summary.json`, or an empty dict if no run has finished."""
    path = folder / SUMMARY
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise DimlyError(f"{path} is damaged. Delete it, and run: dimly update {shell_join(folder)}") from error


def input_fingerprints(
    folder: Path, job_text: bytes | None, files: dict[Path, str], history: History, digest: str = ""
) -> dict[str, Any]:
    """Return fingerprints of the job, files and record that the results were made from, for `summary.json`.

    `status` compares them with the current inputs. `job_text` is None for a clustering, which has no job file.
    """
    return {
        "job": job_text and _job_digest(job_text),
        "files": {_relative_to_folder(folder, path): file_stamp for path, file_stamp in files.items()},
        "events": history.counts(),
        "digest": digest,
    }


def _relative_to_folder(folder: Path, path: Path) -> str:
    """Return `path` relative to `folder` in POSIX form, or as an absolute path if it is on another drive."""
    is_on_one_drive = path.resolve().drive == folder.resolve().drive
    return Path(os.path.relpath(path.resolve(), folder.resolve()) if is_on_one_drive else path.resolve()).as_posix()


def parse_job_toml(text: bytes) -> dict[str, Any]:
    """Parse a job file's TOML without validating it. Invalid TOML gives a dict with only a digest of the text."""
    try:
        return tomllib.loads(text.decode("utf-8-sig", "replace"))
    except tomllib.TOMLDecodeError:
        return {"unreadable": digest_of(text)}


def _job_digest(text: bytes) -> str:
    """Return a digest of a job file that ignores its comments and layout."""
    return digest_of(json.dumps(parse_job_toml(text), sort_keys=True, default=str).encode())[:32]


def status(folder: Path) -> Status:
    """Return a `Status`: the last verdict, the folder's contents, what has changed since, and the next command."""
    summary, record = read_summary(folder), Record(folder / RECORD)
    job_text = (folder / JOB).read_bytes() if (folder / JOB).is_file() else b""
    if not (summary or job_text or record.path.exists()):
        raise DimlyError(
            f"{folder} holds no dimly project. Start one with dimly fit or dimly label, and --out {shell_join(folder)}."
        )
    history, counts = record.read_kinds(Answer, Keyword, Sheet, Copy, Forgotten), record.count()
    events = {kind.outdates_as: count for kind, count in counts.items() if kind.outdates_as}
    changes = list(_changed_inputs(folder, summary, job_text, history, events))
    lead = summary.get("lead", ["The last fit has no diagnosis."] if summary else [])
    verdict = [*lead, *summary.get("confusion", []), *summary.get("advice", [])]
    contents = _describe_contents(folder, summary, parse_job_toml(job_text), history, counts.get(Asked, 0))
    return Status(verdict, contents, changes, next_command(folder, summary, changes))


def _changed_inputs(
    folder: Path, summary: dict[str, Any], job_text: bytes, history: History, events: dict[str, int]
) -> Iterator[str]:
    """Yield a phrase for each input that differs from what the results were made from."""
    if not summary or "inputs" not in summary:
        yield "an earlier dimly wrote them, and did not record their inputs" if summary else "no run has ended"
        return
    made_from = summary["inputs"]
    for name, file_stamp in made_from["files"].items():
        if (fingerprint := file_fingerprint(folder / name)) != file_stamp:
            yield f"{os.path.normpath(folder / name)} {'has changed' if fingerprint else 'is missing'}"
    if made_from["job"] is None:
        return
    if made_from["job"] != _job_digest(job_text):
        yield f"{folder / JOB} {'has changed' if job_text else 'is missing'}"
    if not (folder / RECORD).exists() and "record" in parse_job_toml(job_text):
        yield f"{folder / RECORD} is missing"
        return
    if changed_kinds := [
        event_kind
        for event_kind in events | made_from["events"]
        if events.get(event_kind) != made_from["events"].get(event_kind)
    ]:
        yield f"there are new {', '.join(changed_kinds)}"
    if sheet_was_changed(folder, history):
        yield f"{folder / SHEET} has been filled in or changed"
    for name in (ANSWERS, KEPT_KEYWORDS):
        path, copies = folder / name, history.copies[name]
        fingerprint = digest_of(path.read_bytes()) if path.exists() else ""
        # Deleting answers.csv changes nothing, but deleting kept_keywords.csv withdraws the keywords.
        if fingerprint != (copies[-1].digest if copies else "") and (
            fingerprint or (name == KEPT_KEYWORDS and history.keywords)
        ):
            yield f"{path} has been edited"


def _describe_contents(
    folder: Path, summary: dict[str, Any], job: dict[str, Any], history: History, n_replies: int
) -> list[str]:
    """Return a phrase for each thing that the folder holds, such as rows, batches, answers and estimates."""
    classes, n_batches = summary.get("classes", []), len(job.get("batches", ()))
    kind = "cluster" if "cluster_sizes" in summary else "class"
    rows = f"{format_count(summary.get('rows', 0), 'row')} in {len(classes):,} {kind}{'es' if kind == 'class' else 's'}"
    phrases = {
        rows + (f" ({format_list(classes)})" if kind == "class" else ""): classes,
        f"{n_batches:,} added batch{'es' * (n_batches != 1)}": n_batches,
        format_count(n_answers := sum(map(bool, history.labels.values())), "answer"): n_answers or classes,
        f"{n_replies:,} {'reply' if n_replies == 1 else 'replies'} from a language model": n_replies,
        format_count(len(history.keywords), "kept keyword"): history.keywords,
        f"the ids of {format_count(len(history.forgotten_ids), 'forgotten row')}": history.forgotten_ids,
        "a goal": job.get("goal"),
    }
    if (estimates := folder / ESTIMATES[0]).exists():
        is_outdated = OUTDATED_ESTIMATES.encode() in estimates.read_bytes().partition(b"\n")[0]
        phrases["estimates" + " from before the last fit, which dimly estimate renews" * is_outdated] = True
    return [text for text, is_there in phrases.items() if is_there] or ["no results"]


def next_command(folder: Path, summary: dict[str, Any], changes: list[str]) -> str:
    """Return the command that the user should run next, given the last run's summary and the changes since."""
    quoted_folder, is_out_of_date = shell_join(folder), bool(changes)
    if "cluster_sizes" in summary and is_out_of_date:
        return f"dimly cluster DATA -k {len(summary['cluster_sizes'])} --out {quoted_folder}"
    if summary.get("next_command"):
        return str(summary["next_command"])
    if (folder / JOB).is_file() and any(change.endswith("is missing") for change in changes):
        return f"dimly update {quoted_folder}, once the missing file is back or {JOB} has its new path"
    if is_out_of_date:
        return (
            f"dimly update {quoted_folder}"
            if (folder / JOB).is_file()
            else f"dimly label ... --out {quoted_folder}, as before"
        )
    is_done = any(line.startswith("Next: use") for line in summary.get("advice", ()))
    if (folder / SHEET).exists() and not is_done and "cluster_sizes" not in summary:
        return f"dimly review {quoted_folder}"
    return f"dimly predict {shell_join(folder / MODEL)} DATA --out FILE"
