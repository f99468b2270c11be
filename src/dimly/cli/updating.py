"""`dimly update`: add a batch of rows to a finished fit."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dimly.cli import runs
from dimly.cli.applying import say_drift, say_how_read
from dimly.cli.printing import collected_warnings, say, working
from dimly.diagnosis.drift import drift_in
from dimly.errors import DimlyError
from dimly.files import read_votes
from dimly.jobs.applying import features_for
from dimly.jobs.batches import adding, unseen_rows
from dimly.jobs.dataset import placed_in
from dimly.jobs.inputs import finished_fit
from dimly.jobs.job import Job
from dimly.jobs.sources.voters import VotesSpec


def update(folder: Path, data: Path, flags: Job, votes: Sequence[str]) -> None:
    """`flags` say how the new file is read, where that differs from the job's own."""
    with working("Reading"), collected_warnings():
        inputs, model = finished_fit(folder)
    job, state = inputs.job, model.state_
    again = f"dimly fit --job {folder / 'job.toml'} --out {folder}"
    if not job.data:
        raise DimlyError(f"The rows of {folder} come from no table. Add a file of votes with: {again} --votes FILE")
    if data.resolve() == Path(job.data).resolve():
        raise DimlyError(f"{data} is the job's own table. To fit it as it is now, run: {again}")
    with working("Reading"), collected_warnings() as warnings:
        reading = job.with_keys(read=job.read.model_copy(update=flags.read.as_table()), where=job.where | flags.where)
        table = reading.table(str(data)).spelt_as(inputs.dataset.table.names)
        table = unseen_rows(inputs, replace(table, conventions=dict(state.conventions)))
        for one in votes:
            if (
                not {*read_votes(one, known_columns=inputs.dataset.ids, missing="").key} - {"row"}
                or not inputs.dataset.ids
            ):
                raise DimlyError(f"{one} must name its rows by the job's ids. Or make the votes columns of {data}.")
        with placed_in(table):
            drift = drift_in(state, state.sample_of(features_for(state, table, []))) if inputs.kinds else None
    say_how_read([table], warnings)
    say(f"Adding {len(table):,} rows to the {len(inputs.rows):,} of {folder}", "bold")
    if drift is not None:
        say_drift(drift, has_guarantee=False)
    with adding(inputs, table, list(map(Path, votes))) as (path, *copies):
        keys: dict[str, Any] = {
            # An id that was only found to be unique must stay the id.
            "id": inputs.dataset.ids,
            "batches": [*job.batches, str(path)],
            "source": [*job.source, *(VotesSpec(file=str(one), classes=job.classes) for one in copies)],
        }
        if drift is not None and drift.shifted:
            say("From now on, the model is measured on these rows and later ones.")
            keys["measured_from"] = len(job.batches) + 1
        runs.fit(job.with_keys(**keys), folder, folder / "job.toml")
