"""`WeakLoss`: the estimator's objective, for a batch of logits.

Each batch is compiled by the estimator's own `Objective`. Row evidence and terms on a mean then run
on the logits' device. Counts and presence solve their small inner problems on the host.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dimly.arrays import Array, like
from dimly.errors import DimlyError, check_choice
from dimly.fitting import policy
from dimly.fitting.learnt import channel_tables, learnt_from
from dimly.kinds.appraisal import appraised
from dimly.kinds.labels import as_supervision
from dimly.objective.batches import GroupBatch
from dimly.objective.compiled import Objective, criterion_for
from dimly.objective.inference import refuse_contradictions
from dimly.objective.mean_set import MeanInSet
from dimly.objective.paper_reading import with_fit_weights
from dimly.objective.row_evidence import RowEvidence
from dimly.objective.targets import soft_targets
from dimly.simplex.losses import ProperLoss
from dimly.supervision.evidence import resolve
from dimly.supervision.source import Channels
from dimly.supervision.term import Members
from dimly.torch.batches import BatchEvidence


class WeakLoss(torch.nn.Module):
    """`loss(logits, row_indices)` for any supervision. The logits' columns follow `classes_`.

    With `reduction="sum"` it is the estimator's objective without its penalty. `"mean"` divides that
    by the statements' weight, so that for exact labels it is the usual cross-entropy. Call
    `end_epoch(progress)` after each epoch, to follow the temperature's schedule and learn the channels.

    >>> import dimly
    >>> loss = WeakLoss(dimly.candidates(["a|b", "c"]))
    >>> round(loss(torch.zeros(2, 3), [0, 1]).item(), 3)
    0.752
    """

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
            if source.choices():
                raise DimlyError(
                    f"{source.where}: {min(source.choices()[0])}='auto' needs WeakClassifier's folds. Give a number."
                )
        self.criterion = criterion_for(principle, loss, evidence.sources)
        evidence = appraised(evidence, self.criterion.is_paper)[0]
        # Classes get equal weight over all the rows, and not within each batch.
        self._targets = None if self.criterion.is_paper else soft_targets(evidence)
        if self.criterion.is_paper:
            evidence = evidence.with_sources(with_fit_weights(source, evidence.n_rows) for source in evidence.sources)
        self._whole = Objective(evidence, self.criterion)
        if not self.criterion.is_paper:
            refuse_contradictions(self._whole)
        self._batches, self._channels = BatchEvidence(evidence), self._whole.channels
        self._seen: Tensor | None = None
        self.classes_, self.reduction, self.temperature = np.array(evidence.classes), reduction, 1.0

    def forward(self, logits: Tensor, row_indices: Any) -> Tensor:
        rows = self._checked(logits, row_indices)
        logp = torch.log_softmax(logits if logits.dtype == torch.float64 else logits.float(), dim=1).T
        if self.training and self._whole.row_sources.has_learnt_channels:
            if self._seen is None or self._seen.device != logp.device:
                self._seen = torch.zeros((len(logp), self._whole.n_rows), device=logp.device)
            self._seen[:, rows] = logp.detach().float()
        targets = None if self._targets is None else self._targets[rows]
        objective = Objective(self._batches.of(rows), self.criterion, self._channels, len(rows), targets)
        total, weight = logp.sum() * 0, 0.0
        for block in objective.blocks:
            own = given = logp[:, block.rows]
            if block.targets is not None:
                total, weight = (
                    total - (like(block.targets.targets, own) * own).sum(),
                    weight + block.targets.weights.sum(),
                )
            for term in block.row_terms:
                total, weight = total + self._of_rows(term, own), weight + term.weights.sum()
            if block.likelihood is not None and block.groups:
                evidence = np.zeros(own.shape)
                evidence[:, block.likelihood.rows] = block.likelihood.log_evidence
                given = torch.log_softmax(own + like(evidence, own), dim=0)
            for batch in block.groups:
                total = total + self._of_groups(batch, given if batch.term.conditioned else own)
                weight += batch.weights.sum()
        for balance, heaviness in objective.balances:
            total = (
                total + heaviness * self._of_means(balance, (torch.logsumexp(logp, dim=1) - np.log(len(rows)))[None])[0]
            )
        return total / float(weight or len(rows)) if self.reduction == "mean" else total

    def _checked(self, logits: Tensor, row_indices: Any) -> Array:
        rows = np.asarray(row_indices.tolist() if isinstance(row_indices, Tensor) else row_indices)
        if rows.ndim != 1 or not len(rows) or tuple(logits.shape) != (len(rows), len(self.classes_)):
            raise DimlyError(
                f"logits has shape {tuple(logits.shape)}, for {rows.size} rows and {len(self.classes_)} classes. "
                "Give a row of logits for each index, and a column for each class."
            )
        if rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() >= self._whole.n_rows:
            raise DimlyError(f"row_indices must be positions in y, from 0 to {self._whole.n_rows - 1:,}.")
        return rows

    def _of_rows(self, term: RowEvidence, logp: Tensor) -> Tensor:
        joint, T = logp[:, term.rows], term.own_temperature(self.temperature)
        if term.log_evidence is not None:
            joint = joint + like(term.log_evidence, joint)
        losses = -joint.amax(dim=0) if T == 0 else -T * torch.logsumexp(joint / T, dim=0)
        return torch.dot(losses, like(term.weights, losses))

    def _of_groups(self, batch: GroupBatch, logp: Tensor) -> Tensor:
        members, people = logp[:, batch.bags.rows], batch.bags.weights
        if isinstance(batch.term, MeanInSet):
            shares = like(people / people.sum(axis=1, keepdims=True), logp).log()
            losses = self._of_means(batch.term, torch.logsumexp(members + shares, dim=2).T)
        else:
            on_host = Members(members.detach().cpu().double().numpy(), people)
            values, message = batch.term.solve(on_host, self.temperature)
            losses = _with_slope(values, members, batch.term.gradient(on_host, *message), dims=(0, 2))
        return torch.dot(losses, like(batch.weights, losses))

    def _of_means(self, term: MeanInSet, log_means: Tensor) -> Tensor:
        # Apple's devices have no float64.
        means: Any = (log_means.detach() if log_means.device.type == "mps" else log_means.detach().double()).exp()
        values, slope, _ = term.of_means(means if term.takes_tensors else means.cpu().numpy(), self.temperature)
        return _with_slope(values, log_means, slope, dims=(1,))

    def end_epoch(self, progress: float | None = None) -> None:
        """Learn the channels from the logits seen last. `progress`, from 0 to 1, also moves the temperature."""
        if progress is not None:
            self.anneal(progress)
        if self._seen is not None:
            sources = self._whole.row_sources
            logp = self._seen.cpu().numpy()[:, sources.rows]
            self._channels = sources.improved(self._channels, logp, policy.EM_STEPS)

    def anneal(self, progress: float) -> None:
        """Set the temperature: the estimator's schedule, spread over the first half of training."""
        schedule = policy.COOLING if self.criterion.is_paper else policy.HOT_START
        self.temperature = float(np.interp(progress, np.linspace(0, 0.5, len(schedule)), schedule))

    @property
    def channels_(self) -> dict[str, Any]:
        evidence = self._whole.evidence
        return channel_tables(learnt_from(evidence, self._channels), evidence.classes) if self._channels else {}

    def get_extra_state(self) -> dict[str, Any]:
        return {
            "temperature": self.temperature,
            "channels": {name: torch.tensor(table) for name, table in self._channels.items()},
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        channels: Channels = {name: table.cpu().numpy() for name, table in state["channels"].items()}
        self.temperature, self._channels = state["temperature"], channels


def _with_slope(values: Any, inputs: Tensor, slope: Any, dims: tuple[int, ...]) -> Tensor:
    """`values`, whose gradient in `inputs` autograd will take to be `slope`."""
    result: Tensor = like(values, inputs) + ((inputs - inputs.detach()) * like(slope, inputs)).sum(dim=dims)
    return result
