"""Copies the batches that a job borrows from another project's folder, so that no project depends on another."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dimly.checking.record import RECORD, Record
from dimly.jobs.batches import BATCHES
from dimly.jobs.job import Job
from dimly.jobs.job_file import relative_path, with_paths
from dimly.project.stored_rows import erase_rows, erase_votes


def with_local_copies(job: Job, folder: Path) -> Job:
    """Return the job with each borrowed file's path replaced by that of this folder's copy, where a copy exists."""
    copies = {name: copy for name, copy in _paths_for_copies(job, folder).items() if copy.exists()}
    return with_paths(job, lambda name: relative_path(copies[name], Path.cwd()) if name in copies else name)


@contextmanager
def copying_borrowed_batches(job: Job, folder: Path) -> Iterator[Job]:
    """Copy the borrowed files into this folder, and yield the job with the paths of the copies.

    Forgotten rows are erased from the copies. If the block fails, the new copies are removed.
    """
    copy_paths = _paths_for_copies(job, folder).items()
    new_copies = {name: copy for name, copy in copy_paths if Path(name).exists() and not copy.exists()}
    try:
        for name, copy in new_copies.items():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(name, copy)
            if forgotten := Record(folder / RECORD).read().forgotten_ids:
                erase_rows(copy, [job.id], forgotten) if name in job.batches else erase_votes(copy, forgotten)
        yield with_local_copies(job, folder)
    except BaseException:
        for copy in new_copies.values():
            copy.unlink(missing_ok=True)
        raise


def _paths_for_copies(job: Job, folder: Path) -> dict[str, Path]:
    """Map each of the job's files that lies among another project's batches to the path of its copy in `folder`."""
    copy_paths = {}
    for name in (*job.batches, *(str(getattr(spec, "file", None)) for spec in job.source)):
        path = Path(name).resolve()
        batch = path if name in job.batches else path.parent
        other_project = batch.parent.parent
        if batch.parent.name == BATCHES and other_project != folder.resolve() and (other_project / RECORD).exists():
            stem = f"{path.stem if batch is path else batch.name} from {other_project.name}"
            copy_paths[name] = folder / BATCHES / (stem + path.suffix if batch is path else f"{stem}/{path.name}")
    return copy_paths
