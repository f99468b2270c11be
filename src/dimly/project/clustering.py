"""`cluster`: group a table's rows with no labels, and publish the result."""

from typing import Any

import numpy as np

from dimly.checking.record import RECORD, Record
from dimly.diagnosis.diagnose import diagnose
from dimly.errors import DimlyError, recorded_warnings
from dimly.estimators.clustering import WeakClustering
from dimly.jobs.assembly import features_of, supervision_of
from dimly.jobs.dataset import Dataset, placed_in
from dimly.jobs.job import Job
from dimly.jobs.result import Result
from dimly.jobs.stamps import stamp
from dimly.progress import logger
from dimly.project.estimating import stage_outdated_estimates
from dimly.project.names import REPORT
from dimly.project.outputs import write_fit, write_summary
from dimly.project.status import stamp_of_results
from dimly.project.turn import Turn
from dimly.report.page import write_report


def cluster(turn: Turn, job: Job, n_clusters: int, balance: Any) -> Result:
    """Replace the folder's results with a clustering. Its job and its record stay, for the next fit."""
    turn.check_not_overwritten(job)
    files, history = {path: stamp(path) for path in job.inputs}, Record(turn.path / RECORD).read()
    with recorded_warnings() as warnings_so_far, turn.publishing() as (stage, _):
        dataset = Dataset(job, history=history)
        y = supervision_of(dataset) if job.source else None
        X, kinds = features_of(dataset)
        if X is None:
            raise DimlyError(f"{job.data} has no feature to cluster by. Ignore fewer columns.")
        turn.listener.table_read(dataset, kinds, None)
        logger.info("Clustering")
        with placed_in(dataset.table):
            model = WeakClustering(n_clusters, balance, **job.parameters).fit(X, y)
        diagnosis = diagnose(model, X)
        write_report(diagnosis, stage / REPORT, title=dataset.table.path.name)
        stage_outdated_estimates(turn.path, None, stage)
        summary = write_fit(model, dataset, X, kinds, stage, np.zeros(len(X), dtype=bool))
        summary |= diagnosis.judgement.summary() | {
            "warnings": warnings_so_far(),
            "cluster_sizes": np.bincount(model.labels_, minlength=n_clusters).tolist(),
            "inputs": stamp_of_results(turn.path, None, files, history),
        }
        return Result(model, diagnosis, summary, write_summary(summary, stage))
