"""The posterior of checked rows, as it would be without their own answers."""

import numpy as np

from dimly.arrays import Array
from dimly.fitting.training import EM_STEPS
from dimly.label_model.calibration import LABEL_FOLDS
from dimly.label_model.model import LabelModel
from dimly.objective.row_sources import RowSources
from dimly.supervision.evidence import Evidence
from dimly.supervision.source import Channels


def relearnt_channels(evidence: Evidence, channels: Channels, scores: Array) -> Channels:
    """Return the channels after some EM steps on this evidence, with the held-out scores fixed."""
    sources = RowSources(evidence)
    return sources.improved(channels, scores[:, sources.rows], EM_STEPS * bool(channels))


def cross_fitted_posterior(
    model: LabelModel,
    evidence: Evidence,
    channels: Channels,
    scores: Array,
    checked: Array,
    first_copy: Array | None,
    applied_to: Evidence | None = None,
) -> Array:
    """Return the posterior, by class and row, from label models that each lack a part of the `checked` rows' labels.

    A checked row has that of the model which lacks its label. The other rows have the first model's. The models
    learn from the `evidence`, and may be `applied_to` a part of it.
    """
    result = np.empty_like(scores, dtype=float)
    for fold in range(min(LABEL_FOLDS, len(checked))):
        rest = evidence.without_labels_of(rows := checked[fold::LABEL_FOLDS])
        relearnt = relearnt_channels(rest, channels, scores)
        weighed = model.with_weights_from(rest, relearnt, scores, rest.exact_labels()) if model.is_weighed else model
        rest, columns = (
            rest if applied_to is None else applied_to.without_labels_of(rows),
            rows if fold else slice(None),
        )
        result[:, columns] = weighed.posterior(rest, relearnt, scores, first_copy=first_copy)[:, columns]
    return result
