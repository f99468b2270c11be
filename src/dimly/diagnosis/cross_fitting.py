"""Cross-fit the label model, so that no checked row's posterior depends on its own exact label."""

import numpy as np

from dimly.arrays import Array
from dimly.fitting.training import EM_STEPS
from dimly.label_model.calibration import LABEL_FOLDS
from dimly.label_model.model import LabelModel
from dimly.objective.row_sources import RowSources
from dimly.supervision.evidence import Evidence
from dimly.supervision.source import Channels


def refit_channels(evidence: Evidence, channels: Channels, scores: Array) -> Channels:
    """Re-estimate the sources' confusion matrices by a few EM steps on `evidence`, with `scores` held fixed."""
    sources = RowSources(evidence)
    return sources.run_em(channels, scores[:, sources.rows], EM_STEPS * bool(channels))


def cross_fitted_posterior(
    model: LabelModel,
    evidence: Evidence,
    channels: Channels,
    scores: Array,
    checked: Array,
    first_copy: Array | None,
    applied_to: Evidence | None = None,
) -> Array:
    """Return a posterior in which each `checked` row is predicted without its own exact label.

    The checked rows are split into folds. For each fold, the confusion matrices and the voters' weights are
    re-estimated without that fold's labels. Unchecked rows get the first fold's posterior. The label models learn from
    `evidence`, and are applied to `applied_to`, a part of it, if that is given. The shape is (n_classes, n_rows).
    """
    posterior = np.empty_like(scores, dtype=float)
    for fold in range(min(LABEL_FOLDS, len(checked))):
        rest = evidence.without_labels_of(rows := checked[fold::LABEL_FOLDS])
        fold_channels = refit_channels(rest, channels, scores)
        fold_model = (
            model.with_weights_from(rest, fold_channels, scores, rest.exact_labels())
            if model.has_fitted_weights
            else model
        )
        rest = rest if applied_to is None else applied_to.without_labels_of(rows)
        # The first fold fills in every row. Later folds overwrite only their checked rows.
        columns = rows if fold else slice(None)
        posterior[:, columns] = fold_model.posterior(rest, fold_channels, scores, first_copy=first_copy)[:, columns]
    return posterior
