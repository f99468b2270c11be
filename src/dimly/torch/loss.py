"""Define `WeakLoss`, which evaluates the estimator's objective on a batch of logits.

The evidence is compiled once. The evidence on single rows is kept in buffers on the logits' device.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dimly.arrays import Array
from dimly.errors import DimlyError, check_choice
from dimly.fitting.training import COOLING, EM_STEPS, HOT_START
from dimly.kinds.descriptions import Descriptions
from dimly.kinds.labels import as_supervision
from dimly.label_model.recall import channel_tables, learnt_by_source
from dimly.label_model.voter_structure import detect_voter_structure
from dimly.objective.compiled import Objective, criterion_for
from dimly.objective.inference import check_no_contradictions
from dimly.objective.paper_reading import with_default_weights
from dimly.objective.row_evidence import Annealing
from dimly.simplex.losses import ProperLoss
from dimly.supervision.evidence import resolve_evidence
from dimly.supervision.roles import Tunable
from dimly.supervision.source import Channels
from dimly.torch.minibatch import GroupedSource
from dimly.torch.terms import groups_loss, mean_losses


class WeakLoss(torch.nn.Module):
    """A PyTorch loss for any supervision, called as `loss(logits, row_indices)`.

    The logits' columns follow `classes_`. Call `end_epoch(progress)` after each epoch, to anneal the temperature and
    learn the sources' confusion matrices.

    Parameters
    ----------
    y : The `Supervision` of all the rows.
    principle, loss : As for `WeakClassifier`.
    reduction : "sum" is the estimator's objective without its penalty. "mean" divides that by the statements'
        weight, so that for exact labels it is the usual cross-entropy.

    Examples
    --------
    >>> import dimly, torch
    >>> loss = dimly.torch.WeakLoss(dimly.candidates(["a|b", "c"]))
    >>> round(loss(torch.zeros(2, 3), [0, 1]).item(), 3)
    0.752
    """

    # Buffers with an entry for each row of y. Each layer of `evidence` and `weights` is one term on single rows.
    evidence: Tensor
    weights: Tensor
    targets: Tensor | None
    total_weights: Tensor

    def __init__(
        self, y: Any, *, principle: str = "auto", loss: str | ProperLoss = "log", reduction: str = "mean"
    ) -> None:
        super().__init__()
        check_choice("reduction", reduction, ("mean", "sum"))
        y = as_supervision(y)
        if any(isinstance(source, Descriptions) for source in y.sources):
            raise DimlyError(
                "Descriptions need the texts, which a loss never sees. Fit WeakClassifier(embed=True) on them, and "
                "give its posterior_ as dimly.soft."
            )
        if y.n_rows is None:
            raise DimlyError("A balance alone does not say how many rows there are. Add dimly.unlabelled(mask).")
        evidence = resolve_evidence(y, y.n_rows)
        for source in evidence.sources:
            if isinstance(source, Tunable) and source.parameter_grid():
                raise DimlyError(
                    f"{source.where}: {min(source.parameter_grid()[0])}='auto' needs WeakClassifier's "
                    "cross-validation. Give a number."
                )
        self.criterion = criterion_for(principle, loss, evidence.sources)
        evidence = detect_voter_structure(evidence, self.criterion.is_min_entropy)[0]
        if self.criterion.is_min_entropy:
            evidence = evidence.with_sources(
                with_default_weights(source, evidence.n_rows) for source in evidence.sources
            )
        self._objective = Objective(evidence, self.criterion)
        if not self.criterion.is_min_entropy:
            check_no_contradictions(self._objective)
        self._grouped = [GroupedSource(source, self._objective) for source in self._objective.grouped]
        self._latest_logp: Tensor | None = None
        self._learns_channels = self._objective.row_sources.has_learnt_channels
        self._layers = list[Annealing]()
        for name in ("evidence", "weights", "targets", "total_weights"):
            self.register_buffer(name, None, persistent=False)
        self._fill_buffers(torch.device("cpu"), torch.float32)
        self.classes_ = np.array(evidence.classes)
        self.reduction = reduction
        self.temperature = 1.0

    def _fill_buffers(self, device: torch.device, dtype: torch.dtype) -> None:
        """Copy the single-row evidence, weights and pseudo-labels into buffers with this device and dtype."""
        self._layers, evidence, weights, targets = _dense_row_terms(self._objective)
        total = weights.sum(axis=0) + (0 if targets is None else targets.sum(axis=1))
        # Tensors that are made in inference mode could never be trained with.
        with torch.inference_mode(False):
            self.evidence, self.weights, self.total_weights = (
                torch.tensor(array, dtype=dtype, device=device) for array in (evidence, weights, total)
            )
            self.targets = None if targets is None else torch.tensor(targets, dtype=dtype, device=device)
            if self._learns_channels and (
                self._latest_logp is None or self._latest_logp.device != device or self._latest_logp.dtype != dtype
            ):
                self._latest_logp = torch.zeros(
                    self._objective.n_rows, self._objective.n_classes, dtype=dtype, device=device
                )

    def forward(self, logits: Tensor, row_indices: Any) -> Tensor:
        """Return the scalar loss of a batch.

        `logits` has shape (batch_size, n_classes), and `row_indices` gives each row's position in `y`.
        """
        logits = logits if logits.dtype == torch.float64 else logits.float()
        rows = self._validate_batch(logits, row_indices)
        if (self.weights.device, self.weights.dtype) != (logits.device, logits.dtype) or (
            self._latest_logp is not None and self._latest_logp.device != logits.device
        ):
            self._fill_buffers(logits.device, logits.dtype)
        parts, conditioned, row_weight = list[Tensor](), logits, None
        if self._layers or self.targets is not None:
            parts, conditioned = self._row_losses(logits.log_softmax(dim=1), index := rows.to(logits.device))
            row_weight = self.total_weights.index_select(0, index).sum()
        bags = [batch for source in self._grouped for batch in source.terms_for(rows.numpy(force=True))]
        for group_logits, is_conditioned in ((conditioned, True), (logits, False)):
            if chosen := [batch for batch in bags if batch.term.conditioned == is_conditioned]:
                parts.append(groups_loss(chosen, group_logits, self.temperature))
        # A balance is estimated from the batch's mean probabilities, and weighted by the batch's share of the rows.
        for balance, balance_weight in self._objective.balances:
            log_means = (logits.log_softmax(dim=1).logsumexp(dim=0) - np.log(len(rows)))[None]
            parts.append(
                balance_weight
                * len(rows)
                / self._objective.n_rows
                * mean_losses(balance, log_means, self.temperature)[0]
            )
        total = sum(parts[1:], parts[0]) if parts else logits.log_softmax(dim=1).sum() * 0
        if self.reduction == "sum":
            return total
        group_weight = float(sum(batch.weights.sum() for batch in bags))
        if row_weight is None:
            return total / (group_weight or len(rows))
        return total / (
            row_weight + group_weight if group_weight else torch.where(row_weight > 0, row_weight, len(rows))
        )

    def _row_losses(self, logp: Tensor, index: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return the single-row losses, and the logits conditioned on the single-row evidence, for the group terms.

        In training mode, this also records the log-probabilities for `end_epoch`.
        """
        parts, conditioned = [], logp
        if self.training and self._latest_logp is not None:
            self._latest_logp.index_copy_(0, index, logp.detach().to(self._latest_logp.dtype))
        if self.targets is not None:
            parts.append(-(self.targets.index_select(0, index) * logp).sum())
        for layer, annealing in enumerate(self._layers):
            joint = logp + self.evidence[layer].index_select(0, index)
            T = max(self.temperature, 1) if annealing == "hot" else min(self.temperature, 1)
            logs = (
                joint.amax(dim=1) if T == 0 else joint.logsumexp(dim=1) if T == 1 else T * (joint / T).logsumexp(dim=1)
            )
            parts.append(-torch.dot(logs, self.weights[layer].index_select(0, index)))
            conditioned = joint if annealing == "hot" else conditioned
        return parts, conditioned

    def _validate_batch(self, logits: Tensor, row_indices: Any) -> Tensor:
        """Validate the logits' shape and the row indices, and return the indices as an int64 tensor.

        Indices on a GPU are not range-checked, to avoid copying them to the host.
        """
        rows = row_indices if isinstance(row_indices, Tensor) else np.asarray(row_indices)
        if rows.ndim != 1 or not len(rows) or tuple(logits.shape) != (len(rows), len(self.classes_)):
            raise DimlyError(
                f"logits has shape {tuple(logits.shape)}, for {math.prod(rows.shape)} rows and {len(self.classes_)} "
                "classes. "
                "Give a row of logits for each index, and a column for each class."
            )
        if isinstance(rows, Tensor) and rows.device.type != "cpu":
            return rows.long()
        indices = np.asarray(rows)
        if indices.dtype.kind not in "iu" or indices.min() < 0 or indices.max() >= self._objective.n_rows:
            raise DimlyError(f"row_indices must be positions in y, from 0 to {self._objective.n_rows - 1:,}.")
        return torch.from_numpy(np.array(indices, dtype=np.int64))

    def end_epoch(self, progress: float | None = None) -> None:
        """Update the sources' confusion matrices by EM, from each row's latest logits.

        If `progress`, the fraction of training that is done, is given, also set the annealing temperature.
        """
        if progress is not None:
            self.anneal(progress)
        if self._latest_logp is None or not (logp := self._pool_across_ranks(self._latest_logp)).any():
            return
        sources = self._objective.row_sources
        self._set_channels(sources.run_em(self._objective.channels, logp[sources.rows].T, EM_STEPS))

    def _pool_across_ranks(self, local_logp: Tensor) -> Array:
        """Return the rows' latest log-probabilities, averaged over the ranks under `DistributedDataParallel`.

        A row that was not seen, or whose logits overflowed, is all zeros.
        """
        logp = torch.where(local_logp.isnan().any(dim=1, keepdim=True), 0, local_logp.clamp(min=-100))
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            logp_and_count = torch.cat([logp, logp.any(dim=1, keepdim=True)], dim=1)
            torch.distributed.all_reduce(logp_and_count)
            logp = logp_and_count[:, :-1] / logp_and_count[:, -1:].clamp(min=1)
            # Another rank may have a row next time.
            local_logp.zero_()
        return logp.cpu().numpy()

    def _set_channels(self, channels: Channels) -> None:
        """Replace the noise models, and refill the buffers."""
        self._objective = self._objective.with_channels(channels)
        self._fill_buffers(self.weights.device, self.weights.dtype)

    def anneal(self, progress: float) -> None:
        """Set the annealing temperature for `progress`, the fraction of training that is done.

        The temperature follows the estimator's schedule, spread over the first half of training.
        """
        schedule = COOLING if self.criterion.is_min_entropy else HOT_START
        self.temperature = float(np.interp(progress, np.linspace(0, 0.5, len(schedule)), schedule))

    @property
    def channels_(self) -> dict[str, Any]:
        """The learnt confusion matrices, by source name."""
        evidence = self._objective.evidence
        return (
            channel_tables(learnt_by_source(evidence, self._objective.channels), evidence.classes)
            if self._objective.channels
            else {}
        )

    def get_extra_state(self) -> dict[str, Any]:
        """Return the temperature and the noise models, for `state_dict`."""
        return {
            "temperature": self.temperature,
            "channels": {name: torch.tensor(table) for name, table in self._objective.channels.items()},
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        """Restore the temperature and the noise models, for `load_state_dict`."""
        channels: Channels = {name: table.cpu().numpy() for name, table in state["channels"].items()}
        self.temperature = state["temperature"]
        self._set_channels(channels)


def _dense_row_terms(objective: Objective) -> tuple[list[Annealing], Array, Array, Array | None]:
    """Convert an objective's single-row terms to dense arrays, packed into as few layers as possible.

    Returns each layer's annealing mode, the log-evidence of shape (n_layers, n_rows, n_classes), the weights of shape
    (n_layers, n_rows), and the pseudo-labels or None.
    """
    shape, targets = (objective.n_rows, objective.n_classes), None
    layers: list[tuple[Annealing, Array, Array]] = []
    for block in objective.blocks:
        if block.targets is not None:
            targets = np.zeros(shape) if targets is None else targets
            targets[block.rows] = block.targets.targets.T
        for term in block.row_terms:
            rows = block.rows[term.rows]
            free = [layer for layer in layers if layer[0] == term.annealing and not layer[2][rows].any()]
            layers += [] if free else [(term.annealing, np.zeros(shape), np.zeros(shape[0]))]
            _, evidence, weights = (free or layers)[-1]
            evidence[rows] = 0 if term.log_evidence is None else term.log_evidence.T
            weights[rows] = term.weights
    stacked = np.array([layer[1] for layer in layers]).reshape(-1, *shape)
    return (
        [layer[0] for layer in layers],
        stacked,
        np.array([layer[2] for layer in layers]).reshape(-1, shape[0]),
        targets,
    )
