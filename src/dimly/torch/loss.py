"""`WeakLoss`: the estimator's objective, for a batch of logits.

The evidence is compiled once. What is said of single rows lies in buffers on the logits' device.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dimly.arrays import Array
from dimly.errors import DimlyError, check_choice
from dimly.fitting.training import COOLING, EM_STEPS, HOT_START
from dimly.kinds.labels import as_supervision
from dimly.label_model.recall import channel_tables, learnt_from
from dimly.label_model.voter_structure import detect_voter_structure
from dimly.objective.compiled import Objective, criterion_for
from dimly.objective.inference import refuse_contradictions
from dimly.objective.paper_reading import with_fit_weights
from dimly.objective.row_evidence import Annealing
from dimly.simplex.losses import ProperLoss
from dimly.supervision.evidence import resolve
from dimly.supervision.roles import Tunable
from dimly.supervision.source import Channels
from dimly.torch.minibatch import GroupedSource
from dimly.torch.terms import groups_loss, mean_losses


class WeakLoss(torch.nn.Module):
    """`loss(logits, row_indices)` for any supervision. The logits' columns follow `classes_`.

    Call `end_epoch(progress)` after each epoch, to follow the temperature's schedule and learn the channels.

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

    # By row. Each layer of `evidence` and `weights` is one term on single rows.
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
        if y.n_rows is None:
            raise DimlyError("A balance alone does not say how many rows there are. Add dimly.unlabelled(mask).")
        evidence = resolve(y, y.n_rows)
        for source in evidence.sources:
            if isinstance(source, Tunable) and source.choices():
                raise DimlyError(
                    f"{source.where}: {min(source.choices()[0])}='auto' needs WeakClassifier's folds. Give a number."
                )
        self.criterion = criterion_for(principle, loss, evidence.sources)
        evidence = detect_voter_structure(evidence, self.criterion.is_min_entropy)[0]
        if self.criterion.is_min_entropy:
            evidence = evidence.with_sources(with_fit_weights(source, evidence.n_rows) for source in evidence.sources)
        self._whole = Objective(evidence, self.criterion)
        if not self.criterion.is_min_entropy:
            refuse_contradictions(self._whole)
        self._grouped = [GroupedSource(source, self._whole) for source in self._whole.grouped]
        self._seen: Tensor | None = None
        self._learns = self._whole.row_sources.has_learnt_channels
        self._layers = list[Annealing]()
        for name in ("evidence", "weights", "targets", "total_weights"):
            self.register_buffer(name, None, persistent=False)
        self._fill_buffers(torch.device("cpu"), torch.float32)
        self.classes_ = np.array(evidence.classes)
        self.reduction = reduction
        self.temperature = 1.0

    def _fill_buffers(self, device: torch.device, dtype: torch.dtype) -> None:
        self._layers, evidence, weights, targets = _by_row(self._whole)
        total = weights.sum(axis=0) + (0 if targets is None else targets.sum(axis=1))
        # Tensors that are made in inference mode could never be trained with.
        with torch.inference_mode(False):
            self.evidence, self.weights, self.total_weights = (
                torch.tensor(one, dtype=dtype, device=device) for one in (evidence, weights, total)
            )
            self.targets = None if targets is None else torch.tensor(targets, dtype=dtype, device=device)
            if self._learns and (self._seen is None or self._seen.device != device or self._seen.dtype != dtype):
                self._seen = torch.zeros(self._whole.n_rows, self._whole.n_classes, dtype=dtype, device=device)

    def forward(self, logits: Tensor, row_indices: Any) -> Tensor:
        logits = logits if logits.dtype == torch.float64 else logits.float()
        rows = self._checked(logits, row_indices)
        if (self.weights.device, self.weights.dtype) != (logits.device, logits.dtype) or (
            self._seen is not None and self._seen.device != logits.device
        ):
            self._fill_buffers(logits.device, logits.dtype)
        parts, given, of_rows = list[Tensor](), logits, None
        if self._layers or self.targets is not None:
            parts, given = self._row_losses(logits.log_softmax(dim=1), index := rows.to(logits.device))
            of_rows = self.total_weights.index_select(0, index).sum()
        bags = [one for source in self._grouped for one in source.on(rows.numpy(force=True))]
        for own, is_conditioned in ((given, True), (logits, False)):
            if chosen := [one for one in bags if one.term.conditioned == is_conditioned]:
                parts.append(groups_loss(chosen, own, self.temperature))
        for balance, heaviness in self._whole.balances:
            log_means = (logits.log_softmax(dim=1).logsumexp(dim=0) - np.log(len(rows)))[None]
            parts.append(
                heaviness * len(rows) / self._whole.n_rows * mean_losses(balance, log_means, self.temperature)[0]
            )
        total = sum(parts[1:], parts[0]) if parts else logits.log_softmax(dim=1).sum() * 0
        if self.reduction == "sum":
            return total
        of_groups = float(sum(one.weights.sum() for one in bags))
        if of_rows is None:
            return total / (of_groups or len(rows))
        return total / (of_rows + of_groups if of_groups else torch.where(of_rows > 0, of_rows, len(rows)))

    def _row_losses(self, logp: Tensor, index: Tensor) -> tuple[list[Tensor], Tensor]:
        """Each layer's loss; and the logits given the rows' own evidence, which is what their groups see."""
        parts, given = [], logp
        if self.training and self._seen is not None:
            self._seen.index_copy_(0, index, logp.detach().to(self._seen.dtype))
        if self.targets is not None:
            parts.append(-(self.targets.index_select(0, index) * logp).sum())
        for layer, annealing in enumerate(self._layers):
            joint = logp + self.evidence[layer].index_select(0, index)
            T = max(self.temperature, 1) if annealing == "hot" else min(self.temperature, 1)
            logs = (
                joint.amax(dim=1) if T == 0 else joint.logsumexp(dim=1) if T == 1 else T * (joint / T).logsumexp(dim=1)
            )
            parts.append(-torch.dot(logs, self.weights[layer].index_select(0, index)))
            given = joint if annealing == "hot" else given
        return parts, given

    def _checked(self, logits: Tensor, row_indices: Any) -> Tensor:
        """Positions that lie on another device are not read back to be checked."""
        rows = row_indices if isinstance(row_indices, Tensor) else np.asarray(row_indices)
        if rows.ndim != 1 or not len(rows) or tuple(logits.shape) != (len(rows), len(self.classes_)):
            raise DimlyError(
                f"logits has shape {tuple(logits.shape)}, for {math.prod(rows.shape)} rows and {len(self.classes_)} "
                "classes. "
                "Give a row of logits for each index, and a column for each class."
            )
        if isinstance(rows, Tensor) and rows.device.type != "cpu":
            return rows.long()
        known = np.asarray(rows)
        if known.dtype.kind not in "iu" or known.min() < 0 or known.max() >= self._whole.n_rows:
            raise DimlyError(f"row_indices must be positions in y, from 0 to {self._whole.n_rows - 1:,}.")
        return torch.from_numpy(np.array(known, dtype=np.int64))

    def end_epoch(self, progress: float | None = None) -> None:
        """Learn the channels from the logits seen last. `progress`, from 0 to 1, also moves the temperature."""
        if progress is not None:
            self.anneal(progress)
        if self._seen is None or not (seen := self._seen_by_all(self._seen)).any():
            return
        sources = self._whole.row_sources
        self._use(sources.improved(self._whole.channels, seen[sources.rows].T, EM_STEPS))

    def _seen_by_all(self, own: Tensor) -> Array:
        """A row whose logits overflowed says nothing. Under `DistributedDataParallel`, the ranks pool their rows."""
        seen = torch.where(own.isnan().any(dim=1, keepdim=True), 0, own.clamp(min=-100))
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            both = torch.cat([seen, seen.any(dim=1, keepdim=True)], dim=1)
            torch.distributed.all_reduce(both)
            seen = both[:, :-1] / both[:, -1:].clamp(min=1)
            # Another rank may have a row next time.
            own.zero_()
        return seen.cpu().numpy()

    def _use(self, channels: Channels) -> None:
        self._whole = self._whole.with_channels(channels)
        self._fill_buffers(self.weights.device, self.weights.dtype)

    def anneal(self, progress: float) -> None:
        """Set the temperature: the estimator's schedule, spread over the first half of training."""
        schedule = COOLING if self.criterion.is_min_entropy else HOT_START
        self.temperature = float(np.interp(progress, np.linspace(0, 0.5, len(schedule)), schedule))

    @property
    def channels_(self) -> dict[str, Any]:
        evidence = self._whole.evidence
        return (
            channel_tables(learnt_from(evidence, self._whole.channels), evidence.classes)
            if self._whole.channels
            else {}
        )

    def get_extra_state(self) -> dict[str, Any]:
        return {
            "temperature": self.temperature,
            "channels": {name: torch.tensor(table) for name, table in self._whole.channels.items()},
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        channels: Channels = {name: table.cpu().numpy() for name, table in state["channels"].items()}
        self.temperature = state["temperature"]
        self._use(channels)


def _by_row(objective: Objective) -> tuple[list[Annealing], Array, Array, Array | None]:
    """The blocks' terms on single rows, in as few layers as hold them all; and any soft targets."""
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
