"""Fit the linear model over partitions, with checkpoints."""

from pathlib import Path
from typing import Any

import numpy as np

from dimly import archive
from dimly.arrays import Array
from dimly.distributed.objective import PartitionedObjective
from dimly.errors import DimlyError
from dimly.models.base import Fitter, Predictor, StoppingRule
from dimly.models.coordinates import Moments, as_linear
from dimly.models.kernel import Nystrom
from dimly.models.linear import LinearFitter, LinearLearner
from dimly.models.products import Linear
from dimly.objective.compiled import Objective
from dimly.supervision.source import Channels


class Checkpoint:
    """The saved progress of a fit: the result of each finished stage, and the latest weights of the current one.

    A fit is a fixed sequence of stages, so a new run replays the finished ones and resumes from there. `identity` is a
    hash of the files and settings. If `path` is None, nothing is written.
    """

    def __init__(self, path: Path | None, identity: str) -> None:
        self.path, self.identity, self.position = path, identity, 0
        self.finished: list[tuple[Array, float, bool, int]] = []
        self.latest: Array | None = None
        if path is not None and path.exists():
            content = archive.read(path)
            if not isinstance(content, dict) or content.get("checkpoint") != identity:
                raise DimlyError(f"{path} is not a checkpoint of these files and settings. Delete it, or name another.")
            self.finished, self.latest = content["finished"], content["latest"]

    def save(self, latest: Array | None) -> None:
        """Write the finished stages, and the current stage's `latest` weights, to the checkpoint file."""
        self.latest = latest
        if self.path is not None:
            archive.write(self.path, {"checkpoint": self.identity, "finished": self.finished, "latest": latest})


class PartitionedLearner(LinearLearner):
    """A linear or kernel learner whose rows stay on the workers, so that it needs only their moments."""

    def __init__(self, moments: Moments, dtype: type, feature_map: Nystrom | None, checkpoint: Checkpoint) -> None:
        self.moments, self.dtype, self.feature_map, self.checkpoint = moments, dtype, feature_map, checkpoint

    def start(self, objective: Objective, warm: Fitter | None = None, initial_scores: Array | None = None) -> Fitter:
        """Return a fitter with zero weights. `warm` and `initial_scores` are ignored."""
        return PartitionedFitter(self, objective, np.zeros((objective.n_classes, len(self.moments.mean) + 1)))

    def predictor(self, head: Linear) -> Predictor:
        """Return the linear head, composed with the kernel feature map if there is one."""
        return head if self.feature_map is None else self.feature_map.with_head(head)


class PartitionedFitter(LinearFitter):
    """A linear fitter that gets its loss and gradient from the workers, and checkpoints every iteration."""

    learner: PartitionedLearner
    objective: PartitionedObjective
    reports_steps, _columns = True, None

    def _loss_and_gradient(self, model: Linear) -> Any:
        """Return the loss and its gradient, summed over all partitions."""
        return self.objective.loss_and_gradient(model)

    def _row_curvature(self) -> float:
        """Return the upper bound on a row's curvature, since the driver has no rows to estimate it from."""
        return 0.5 / self.objective.n_classes

    def _intercept_drift(self, moments: Moments) -> None:
        """Return None: a partitioned fit makes no correction of the intercepts for large groups."""
        return None

    def _on_step(self, weights: Array) -> None:
        """Save the weights to the checkpoint, and log progress."""
        self.learner.checkpoint.save(weights)
        super()._on_step(weights)

    def channels_after_em(self, steps: int) -> Channels:
        """Return the sources' noise models after `steps` EM steps, with the E steps run on the workers."""
        model = as_linear(self.weights, self.learner.moments)
        return self.objective.row_sources.run_em(self.objective.channels, model, steps)

    def fit(self, penalty: float, effort: StoppingRule) -> None:
        """Run the next stage of the fit, or restore its result if the checkpoint has it."""
        checkpoint = self.learner.checkpoint
        if checkpoint.position < len(checkpoint.finished):
            self.weights, self.value, self.converged, self.n_iter = checkpoint.finished[checkpoint.position]
        else:
            self.weights = self.weights if checkpoint.latest is None else checkpoint.latest
            super().fit(penalty, effort)
            checkpoint.finished.append((self.weights, self.value, self.converged, self.n_iter))
            checkpoint.save(None)
        checkpoint.position += 1
