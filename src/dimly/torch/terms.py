"""The losses of terms on groups, from their members' log-probabilities as tensors.

On the CPU, the estimator's own terms read the tensor's memory. On another device they are worked out there,
in a fixed number of steps, so that nothing waits for a copy to the host.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dimly.arrays import Array, like
from dimly.kinds.pairs import PairTerm
from dimly.kinds.presence_terms import IndependentPresence
from dimly.kinds.saddle_counts import LEAST_VARIANCE, SaddleCounts
from dimly.objective.lattice import LatticeTerm
from dimly.objective.mean_set import MeanInSet
from dimly.supervision.term import Members, Term

HOST_DEVICES = ("cpu",)
_NEWTON_STEPS, _LONGEST_STEP = 30, 3.0
_BARRED = -1e4


def group_losses(term: Term, members: Tensor, people: Array, temperature: float) -> Tensor:
    """`members` are classes by groups by slots."""
    if isinstance(term, MeanInSet):
        shares = like(people / people.sum(axis=1, keepdims=True), members).log()
        return mean_losses(term, torch.logsumexp(members + shares, dim=2).T, temperature)
    on_device = next((function for kind, function in _ON_DEVICE.items() if isinstance(term, kind)), None)
    if on_device is not None and members.device.type not in HOST_DEVICES:
        return on_device(term, _precise(members), like(people, _precise(members.detach()))).to(members.dtype)
    on_host = Members(members.detach().cpu().double().numpy(), people)
    values, message = term.solve(on_host, temperature)
    return _with_slope(values, members, term.gradient(on_host, *message), dims=(0, 2))


def mean_losses(term: MeanInSet, log_means: Tensor, temperature: float) -> Tensor:
    means: Any = _precise(log_means.detach()).exp()
    is_on_host = not term.takes_tensors or means.device.type in HOST_DEVICES
    values, slope, _ = term.of_means(means.cpu().numpy() if is_on_host else means, temperature)
    return _with_slope(values, log_means, slope, dims=(1,))


def _precise(tensor: Tensor) -> Tensor:
    """Apple's devices have no float64."""
    return tensor if tensor.device.type == "mps" else tensor.double()


def _with_slope(values: Any, inputs: Tensor, slope: Any, dims: tuple[int, ...]) -> Tensor:
    """`values`, whose gradient in `inputs` autograd will take to be `slope`."""
    result: Tensor = like(values, inputs) + ((inputs - inputs.detach()) * like(slope, inputs)).sum(dim=dims)
    return result


def _log_complement(logp: Tensor) -> Tensor:
    return torch.log(-torch.expm1(logp.clamp(max=-torch.finfo(logp.dtype).eps)))


def _presence(term: IndependentPresence, logp: Tensor, people: Tensor) -> Tensor:
    log_absent = (_log_complement(logp) * people).sum(dim=2).T * like(term.exponent, logp)
    if_absent, if_present = (like(np.maximum(logs, -1e30), logp) for logs in (term.if_absent, term.if_present))
    log_result = torch.logaddexp(if_absent + log_absent, if_present + _log_complement(log_absent))
    result: Tensor = -(log_result * like(term.tested, logp)).sum(dim=1)
    return result


def _pairs(term: PairTerm, logp: Tensor, people: Tensor) -> Tensor:
    if_same, if_different = (like(logs[:, 0], logp) for logs in term.logs)
    agree = torch.logsumexp(logp.sum(dim=2), dim=0)
    return -torch.logaddexp(if_same + agree, if_different + _log_complement(agree))


def _lattice(term: LatticeTerm, logp: Tensor, people: Tensor) -> Tensor:
    """The forward recursion on partial counts. Autograd runs the backward one."""
    real, final = people > 0, like(term.final, logp)
    pooled = torch.einsum("bck,kbm->mcb", like(term.pooling, logp), logp.exp()) * real.T[:, None]
    pooled = pooled + torch.nn.functional.pad(~real.T[:, None], (0, 0, 0, pooled.shape[1] - 1))
    reached = torch.zeros_like(final)
    log_scale = torch.zeros_like(people[:, 0])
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


def _saddle(term: SaddleCounts, logp: Tensor, people: Tensor) -> Tensor:
    """The formula of `kinds/saddle_counts.py`. A last Newton step carries the tilt's own derivative."""
    counts, free, variance = (like(one, logp) for one in (term.counts, term.free, term.variance[:, None]))
    pairs, barred = free[:, :, None] * free[:, None], like(term.barred, logp) * _BARRED
    # What makes the system regular: the gauge, the noise, and a 1 for each class whose tilt is fixed.
    fixed = like(term.gauge, logp)[:, None, None] * pairs + torch.diag_embed(free * (variance + 1e-9) + 1 - free)

    def moments(logp: Tensor, tilt: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = logp.permute(1, 2, 0) + (tilt + barred)[:, None]
        q = logits.softmax(dim=2)
        expected = (weighted := q * people[:, :, None]).sum(dim=1)
        spread = (torch.diag_embed(expected) - weighted.mT @ q) * pairs
        return (logits.logsumexp(dim=2) * people).sum(dim=1), (counts - expected - variance * tilt) * free, spread

    def newton(logp: Tensor, tilt: Tensor) -> Tensor:
        _, residual, spread = moments(logp, tilt)
        damped = torch.diag_embed((residual.detach().abs().amax(dim=1, keepdim=True) / _LONGEST_STEP).expand_as(tilt))
        step: Tensor = torch.linalg.solve_ex(spread.detach() + fixed + damped, residual)[0]
        return tilt + step

    tilt = torch.zeros_like(counts)
    for _ in range(_NEWTON_STEPS):
        tilt = newton(logp.detach(), tilt)
    log_total, _, spread = moments(logp, tilt := newton(logp, tilt))
    widened = torch.diag_embed(torch.ones_like(tilt)) + spread / variance.clamp(min=LEAST_VARIANCE)[:, :, None]
    half_log_determinant = torch.linalg.cholesky_ex(widened)[0].diagonal(dim1=1, dim2=2).log().sum(dim=1)
    result: Tensor = half_log_determinant - log_total - (tilt * (variance * tilt / 2 - counts)).sum(dim=1)
    return result


_ON_DEVICE: dict[type, Callable[[Any, Tensor, Tensor], Tensor]] = {
    IndependentPresence: _presence,
    PairTerm: _pairs,
    LatticeTerm: _lattice,
    SaddleCounts: _saddle,
}
