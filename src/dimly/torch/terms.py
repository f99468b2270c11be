"""Compute the losses of group terms from PyTorch tensors.

On the CPU, the estimator's NumPy terms read the tensor's memory directly. On another device, the losses are computed on
that device in a fixed number of steps, so that nothing waits for a copy to the host.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dimly.arrays import as_array_like, softmax_and_logsumexp
from dimly.kinds.pairs import PairTerm
from dimly.kinds.presence_terms import IndependentPresence
from dimly.kinds.saddle_counts import MIN_COUNT_VARIANCE, SaddleCounts
from dimly.objective.lattice import LatticeTerm
from dimly.objective.mean_set import MeanInSet
from dimly.supervision.term import Members
from dimly.torch.minibatch import MinibatchGroups

# The device types on which the NumPy terms are used.
HOST_DEVICES = ("cpu",)
# The saddle-point solver's number of Newton steps, and the step length that its damping allows.
_NEWTON_STEPS, _LONGEST_STEP = 30, 3.0
# Added to the logit of a class that a group cannot contain.
_BARRED = -1e4


def groups_loss(bags: Sequence[MinibatchGroups], logits: Tensor, temperature: float) -> Tensor:
    """Return the weighted sum of the groups' losses, for logits of shape (batch_size, n_classes)."""
    is_on_host = logits.device.type in HOST_DEVICES
    hosted = [batch for batch in bags if is_on_host or not isinstance(batch.term, (MeanInSet, *_ON_DEVICE))]
    parts = [
        _loss_on_device(batch, logits.log_softmax(dim=1), temperature)
        for batch in bags
        if not any(batch is other for other in hosted)
    ]
    if hosted:
        parts.append(_OnHost.apply(logits, hosted, temperature))  # type: ignore[no-untyped-call]
    return sum(parts[1:], parts[0])


class _OnHost(torch.autograd.Function):
    """The group terms evaluated in NumPy, as a single autograd operation.

    For such small sums, the overhead of each PyTorch operation would exceed the arithmetic.
    """

    @staticmethod
    def forward(context: Any, logits: Tensor, bags: Sequence[MinibatchGroups], temperature: float) -> Tensor:
        """Return the groups' weighted loss, and save its gradient with respect to the logits."""
        dtype = None if all(batch.term.accepts_float32 for batch in bags) else float
        scores = np.array(logits.numpy(force=True).T, dtype=dtype, order="C")
        eta, log_total = softmax_and_logsumexp(scores)
        logp, value, slope = scores - log_total, 0.0, np.zeros_like(eta)
        starts = np.arange(0, eta.size, len(logits))[:, None, None]
        for term, positions, membership_weights, weights in bags:
            members = Members(logp.take(positions, axis=1), membership_weights.astype(eta.dtype))
            members.probabilities = eta.take(positions, axis=1)
            losses, message = term.solve(members, temperature)
            value += losses @ weights
            gradient = term.gradient(members, *message) * weights[:, None]
            slope += np.bincount((starts + positions).ravel(), gradient.ravel(), eta.size).reshape(eta.shape)
        context.slope = torch.from_numpy((slope - eta * slope.sum(axis=0)).T).to(logits)
        return torch.tensor(value, dtype=logits.dtype, device=logits.device)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        """Return the saved gradient times the incoming gradient."""
        return gradients[0] * context.slope, None, None


def _loss_on_device(bagged: MinibatchGroups, logp: Tensor, temperature: float) -> Tensor:
    """Return the weighted loss of one batch of groups, computed with PyTorch on the device of `logp`."""
    term, positions, membership_weights, weights = bagged
    members = logp.T.index_select(1, torch.from_numpy(positions).to(logp.device).ravel()).view(-1, *positions.shape)
    if isinstance(term, MeanInSet):
        shares = as_array_like(membership_weights / membership_weights.sum(axis=1, keepdims=True), members).log()
        losses = mean_losses(term, torch.logsumexp(members + shares, dim=2).T, temperature)
    else:
        function = next(function for kind, function in _ON_DEVICE.items() if isinstance(term, kind))
        losses = function(
            term, _to_double(members), as_array_like(membership_weights, _to_double(members.detach()))
        ).to(members.dtype)
    return torch.dot(losses, as_array_like(weights, losses))


def mean_losses(term: MeanInSet, log_means: Tensor, temperature: float) -> Tensor:
    """Return a `MeanInSet` term's differentiable losses, for log-means of shape (n_groups, n_classes)."""
    means: Any = _to_double(log_means.detach()).exp()
    is_on_host = not term.takes_tensors or means.device.type in HOST_DEVICES
    values, slope, _ = term.loss_at_means(means.cpu().numpy() if is_on_host else means, temperature)
    # The second summand is zero, but makes autograd use `slope` as the gradient.
    result: Tensor = as_array_like(values, log_means) + (
        (log_means - log_means.detach()) * as_array_like(slope, log_means)
    ).sum(dim=1)
    return result


def _to_double(tensor: Tensor) -> Tensor:
    """Cast a tensor to float64, except on Apple's MPS devices, which do not support it."""
    return tensor if tensor.device.type == "mps" else tensor.double()


def _log_complement(logp: Tensor) -> Tensor:
    """Return `log(1 - p)` from `log(p)`, in a numerically stable way."""
    return torch.log(-torch.expm1(logp.clamp(max=-torch.finfo(logp.dtype).eps)))


def _presence_losses(term: IndependentPresence, logp: Tensor, membership_weights: Tensor) -> Tensor:
    """Return each group's negative log-likelihood of its presence results, treating the classes as independent."""
    log_absent = (_log_complement(logp) * membership_weights).sum(dim=2).T * as_array_like(term.exponent, logp)
    if_absent, if_present = (as_array_like(np.maximum(logs, -1e30), logp) for logs in (term.if_absent, term.if_present))
    log_result = torch.logaddexp(if_absent + log_absent, if_present + _log_complement(log_absent))
    result: Tensor = -(log_result * as_array_like(term.tested, logp)).sum(dim=1)
    return result


def _pair_losses(term: PairTerm, logp: Tensor, membership_weights: Tensor) -> Tensor:
    """Return each pair's negative log-likelihood of its statement that the two classes are the same or differ."""
    if_same, if_different = (as_array_like(logs[:, 0], logp) for logs in term.logs)
    agree = torch.logsumexp(logp.sum(dim=2), dim=0)
    return -torch.logaddexp(if_same + agree, if_different + _log_complement(agree))


def _lattice_losses(term: LatticeTerm, logp: Tensor, membership_weights: Tensor) -> Tensor:
    """Return each small group's exact negative log-likelihood, by the forward recursion on partial counts.

    Autograd runs the backward recursion.
    """
    real, final = membership_weights > 0, as_array_like(term.final, logp)
    pooled = torch.einsum("bck,kbm->mcb", as_array_like(term.pooling, logp), logp.exp()) * real.T[:, None]
    pooled = pooled + torch.nn.functional.pad(~real.T[:, None], (0, 0, 0, pooled.shape[1] - 1))
    reached = torch.zeros_like(final)
    log_scale = torch.zeros_like(membership_weights[:, 0])
    tiny = torch.finfo(logp.dtype).tiny
    reached[(0,) * (final.ndim - 1)] = 1
    for step in pooled:
        after = reached * step[0]
        for axis, length in enumerate(final.shape[:-1]):
            before = reached.narrow(axis, 0, length - 1)
            last = reached.narrow(axis, length - 1, 1)
            moved = torch.cat([torch.zeros_like(last), before], axis)
            moved = moved + torch.cat([torch.zeros_like(before), last], axis) if term.saturating else moved
            after = after + moved * step[axis + 1]
        scale = after.reshape(-1, after.shape[-1]).sum(dim=0).clamp(min=tiny)
        reached, log_scale = after / scale, log_scale + scale.log()
    result: Tensor = -log_scale - (reached * final).reshape(-1, final.shape[-1]).sum(dim=0).clamp(min=tiny).log()
    return result


def _saddle_losses(term: SaddleCounts, logp: Tensor, membership_weights: Tensor) -> Tensor:
    """Return each group's saddle-point approximation to the negative log-likelihood of its counts.

    The formula is in `kinds/saddle_counts.py`. The tilt is solved for without gradients, and one last Newton step with
    gradients carries the tilt's derivative.
    """
    counts, free, variance = (as_array_like(array, logp) for array in (term.counts, term.free, term.variance[:, None]))
    pairs, barred = free[:, :, None] * free[:, None], as_array_like(term.barred, logp) * _BARRED
    # These terms make the Newton system non-singular: the gauge, the noise, and a 1 for each class whose tilt is fixed.
    fixed = as_array_like(term.gauge, logp)[:, None, None] * pairs + torch.diag_embed(
        free * (variance + 1e-9) + 1 - free
    )

    def moments(logp: Tensor, tilt: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the tilted members' total log-normaliser, the residual of the counts, and their covariance."""
        logits = logp.permute(1, 2, 0) + (tilt + barred)[:, None]
        q = logits.softmax(dim=2)
        expected = (weighted := q * membership_weights[:, :, None]).sum(dim=1)
        covariance = (torch.diag_embed(expected) - weighted.mT @ q) * pairs
        return (
            (logits.logsumexp(dim=2) * membership_weights).sum(dim=1),
            (counts - expected - variance * tilt) * free,
            covariance,
        )

    def newton(logp: Tensor, tilt: Tensor) -> Tensor:
        """Return the tilt after one damped Newton step."""
        _, residual, covariance = moments(logp, tilt)
        damped = torch.diag_embed((residual.detach().abs().amax(dim=1, keepdim=True) / _LONGEST_STEP).expand_as(tilt))
        step: Tensor = torch.linalg.solve_ex(covariance.detach() + fixed + damped, residual)[0]
        return tilt + step

    tilt = torch.zeros_like(counts)
    for _ in range(_NEWTON_STEPS):
        tilt = newton(logp.detach(), tilt)
    log_total, _, covariance = moments(logp, tilt := newton(logp, tilt))
    widened = torch.diag_embed(torch.ones_like(tilt)) + covariance / variance.clamp(min=MIN_COUNT_VARIANCE)[:, :, None]
    half_log_determinant = torch.linalg.cholesky_ex(widened)[0].diagonal(dim1=1, dim2=2).log().sum(dim=1)
    result: Tensor = half_log_determinant - log_total - (tilt * (variance * tilt / 2 - counts)).sum(dim=1)
    return result


# The PyTorch loss for each kind of term. Each takes the term, the members' log-probabilities of shape
# (n_classes, n_groups, n_slots), and their memberships.
_ON_DEVICE: dict[type, Callable[[Any, Tensor, Tensor], Tensor]] = {
    IndependentPresence: _presence_losses,
    PairTerm: _pair_losses,
    LatticeTerm: _lattice_losses,
    SaddleCounts: _saddle_losses,
}
