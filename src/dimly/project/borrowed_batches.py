"""Batches that a job brings from another project's folder. A project copies them, so that it depends on no other."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dimly.checking.record import RECORD, Record
from dimly.jobs.dataset import BATCHES
from dimly.jobs.job import Job
from dimly.jobs.job_file import relative_path, with_paths
from dimly.project.stored_rows import erase_rows, erase_votes


def with_own_copies(job: Job, folder: Path) -> Job:
    """Return the job with the folder's own copy in place of each borrowed file that has one."""
    copies = {name: copy for name, copy in _places_for_copies(job, folder).items() if copy.exists()}
    return with_paths(job, lambda name: relative_path(copies[name], Path.cwd()) if name in copies else name)


@contextmanager
def copying_borrowed_batches(job: Job, folder: Path) -> Iterator[Job]:
    """Copy the borrowed files without forgotten rows, and yield the job with the copies. A failure removes them."""
    places = _places_for_copies(job, folder).items()
    new = {name: copy for name, copy in places if Path(name).exists() and not copy.exists()}
    try:
        for name, copy in new.items():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(name, copy)
            if forgotten := Record(folder / RECORD).read().forgotten_ids:
                erase_rows(copy, [job.id], forgotten) if name in job.batches else erase_votes(copy, forgotten)
        yield with_own_copies(job, folder)
    except BaseException:
        for copy in new.values():
            copy.unlink(missing_ok=True)
        raise


def _places_for_copies(job: Job, folder: Path) -> dict[str, Path]:
    """Return where this folder keeps each file of rows or votes that lies among another folder's batches."""
    places = {}
    for name in (*job.batches, *(str(getattr(spec, "file", None)) for spec in job.source)):
        path = Path(name).resolve()
        batch = path if name in job.batches else path.parent
        lender = batch.parent.parent
        if batch.parent.name == BATCHES and lender != folder.resolve() and (lender / RECORD).exists():
            stem = f"{path.stem if batch is path else batch.name} from {lender.name}"
            places[name] = folder / BATCHES / (stem + path.suffix if batch is path else f"{stem}/{path.name}")
    return places
