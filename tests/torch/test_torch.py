"""`WeakLoss` against the estimator's objective."""

import numpy as np
import pytest

import dimly

from helpers import KINDS, all_losses, blobs, every_kind, flip, objective_of, tally

torch = pytest.importorskip("torch")
from dimly.torch import GroupSampler, WeakLoss  # noqa: E402

TRUTH = blobs(24)[1]
SOURCES, ROWS = every_kind(TRUTH), np.arange(24)
SCORES = np.random.default_rng(0).normal(size=(24, 3))
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


def value_and_gradient(loss, rows=ROWS, dtype=torch.float64, device="cpu"):
    logits = torch.tensor(SCORES[rows], dtype=dtype, device=device, requires_grad=True)
    value = loss(logits, torch.tensor(rows))
    value.backward()
    return value.item(), logits.grad.double().cpu().numpy()


def assert_matches(y, T, device="cpu", **reading):
    loss, objective = WeakLoss(y, reduction="sum", **reading), objective_of(y, **reading)
    loss.temperature, objective = T, objective.at_temperature(T)
    order = np.random.default_rng(1).permutation(24)
    (value, gradient), (expected, slope) = value_and_gradient(loss, order, device=device), objective(SCORES.T.copy())
    assert value == pytest.approx(expected, abs=1e-6)
    np.testing.assert_allclose(gradient, slope.T[order], atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("principle", "T"), [("likelihood", 1.5), ("min_entropy", 0.5), ("min_entropy", 0)])
@pytest.mark.parametrize("device", DEVICES)
def test_values_and_gradients_match_the_estimators(kind, principle, T, device):
    assert_matches(SOURCES[kind], T, device, principle=principle)


@pytest.mark.parametrize("sureness", [1, 10, 100])
def test_large_bags_match_newtons_steps_alone_however_sure_and_wrong_the_logits_are(sureness, monkeypatch):
    rng, bags = np.random.default_rng(0), np.arange(320) // 40
    counts = tally(bags, rng.choice(8, 320, p=np.arange(1, 9) / 36)).astype(float)
    counts.iloc[0, :2] = np.nan
    y, scores = dimly.counts(bags, counts), sureness * rng.normal(size=(320, 8))
    value = WeakLoss(y, reduction="sum")(logits := torch.tensor(scores, requires_grad=True), np.arange(320))
    value.backward()
    monkeypatch.setattr("dimly.supervision.term.Members.is_local", False)
    expected, slope = objective_of(y)(scores.T.copy())
    assert value.item() == pytest.approx(expected, rel=1e-6)
    np.testing.assert_allclose(logits.grad, slope.T, atol=1e-4)


@pytest.mark.parametrize("loss", all_losses(3), ids=lambda loss: type(loss).__name__)
def test_every_loss_matches(loss):
    assert_matches(SOURCES["balance"] + SOURCES["allowed"], 0.5, principle="min_entropy", loss=loss)


@pytest.mark.parametrize("kind", ["votes", "mixed", "presence", "intervals", "balance"])
def test_gradcheck(kind):
    loss = WeakLoss(SOURCES[kind])
    assert torch.autograd.gradcheck(lambda logits: loss(logits, ROWS), torch.tensor(SCORES, requires_grad=True))


def test_the_mean_is_the_usual_cross_entropy():
    logits = torch.tensor(SCORES)
    assert WeakLoss(TRUTH)(logits, ROWS).item() == pytest.approx(
        torch.nn.functional.cross_entropy(logits, torch.tensor(TRUTH)).item()
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("device", DEVICES)
def test_half_precision(dtype, device):
    loss = WeakLoss(SOURCES["mixed"] + SOURCES["intervals"])
    half, full = value_and_gradient(loss, dtype=dtype, device=device), value_and_gradient(loss)
    assert half[0] == pytest.approx(full[0], rel=0.02)
    np.testing.assert_allclose(half[1], full[1], atol=2e-3)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "allowed"])
def test_the_terms_on_a_device_match_and_never_leave_it(kind, monkeypatch):
    """A tensor on the meta device has no values, so any copy to the host would raise."""
    monkeypatch.setattr("dimly.torch.terms._NEWTON_STEPS", 2)
    for principle in ("likelihood", "min_entropy")[: 1 + (kind != "pairs")]:
        logits = torch.zeros(24, 3, device="meta", requires_grad=True)
        WeakLoss(SOURCES[kind], principle=principle)(logits, ROWS).backward()
        assert logits.grad.device.type == "meta"
    monkeypatch.undo()
    monkeypatch.setattr("dimly.torch.terms.HOST_DEVICES", ())
    assert_matches(SOURCES[kind], 1.0)


def test_batches_keep_groups_whole_and_add_up_to_the_objective():
    y = SOURCES["small_counts"] + SOURCES["votes"] + SOURCES["presence_table"]
    loss, sampler = WeakLoss(y, reduction="sum"), GroupSampler(y, 10)
    count, batches = len(sampler), list(sampler)
    assert len(batches) == count and sorted(np.concatenate(batches)) == list(ROWS) and batches != list(sampler)
    assert sum(value_and_gradient(loss, np.array(rows))[0] for rows in batches) == pytest.approx(
        value_and_gradient(loss)[0]
    )
    with pytest.raises(dimly.DimlyError, match="GroupSampler"):
        value_and_gradient(loss, ROWS[:7])


@pytest.mark.parametrize("kind", ["large groups", "votes"])
def test_training_learns_the_classes_and_the_channels(kind):
    (X, truth), rng = blobs(900), np.random.default_rng(0)
    groups = np.where(rng.random(900) < 0.6, truth, rng.integers(3, size=900))
    votes = dimly.votes({"good": flip(truth, 0.1, rng), "poor": flip(truth, 0.5, rng)})
    y = votes if kind == "votes" else dimly.counts(groups, tally(groups, truth)) + dimly.balance({0: 1 / 3})
    torch.manual_seed(0)
    network, loss, sampler = torch.nn.Linear(2, 3), WeakLoss(y), GroupSampler(y, 100)
    optimiser, X = torch.optim.Adam(network.parameters(), 0.1), torch.tensor(X, dtype=torch.float32)
    for epoch in range(12):
        for rows in sampler:
            optimiser.zero_grad()
            loss(network(X[rows]), rows).backward()
            optimiser.step()
        loss.end_epoch((epoch + 1) / 12)
    assert np.mean(network(X).argmax(dim=1).numpy() == truth) > 0.97 and loss.temperature == 1
    if kind == "votes":
        restored = WeakLoss(y)
        restored.load_state_dict(loss.state_dict())
        np.testing.assert_allclose(np.diag(restored.channels_["votes"].loc["poor"]), 0.5, atol=0.08)


def test_an_overflow_or_a_first_call_for_inference_leaves_no_trace():
    loss = WeakLoss(SOURCES["votes"])
    with torch.inference_mode():
        loss(torch.tensor(SCORES), ROWS)
    broken = torch.tensor(SCORES, dtype=torch.float16)
    broken[3, 0] = torch.inf
    loss(broken, ROWS)
    loss.end_epoch()
    value, gradient = value_and_gradient(loss)
    assert np.isfinite(loss.channels_["votes"].to_numpy()).all() and value < 10 and np.abs(gradient).max() > 1e-3


def test_uneven_bags_give_the_same_number_of_batches_and_ranks_share_them():
    bags = np.repeat(np.arange(60), np.random.default_rng(0).integers(1, 20, 60))
    y = dimly.presence(bags, bags % 2 == 0, per_row=True)
    sampler = GroupSampler(y, 32)
    epochs = [list(sampler) for _ in range(20)]
    assert {len(one) for one in epochs} == {len(sampler)} and max(len(rows) for one in epochs for rows in one) <= 32
    assert len({frozenset(map(frozenset, one)) for one in epochs}) == 20
    shares = [list(GroupSampler(y, 32, rank=rank, world_size=2)) for rank in range(2)]
    assert len(shares[0]) == len(shares[1]) and len(set(np.concatenate(shares[0] + shares[1]))) == len(bags)
    assert sum(rows in shares[1] for rows in shares[0]) <= 1


def test_batches_keep_most_of_a_chain_of_pairs():
    ends = np.random.default_rng(0).permutation(200)
    batches = list(GroupSampler(dimly.pairs(np.column_stack([ends[:-1], ends[1:]]), n_rows=200), 20))
    batch_of = {row: number for number, rows in enumerate(batches) for row in rows}
    assert max(map(len, batches)) <= 20 and np.mean(np.diff([batch_of[row] for row in ends]) == 0) > 0.9


def test_ranks_pool_their_rows_so_that_the_channels_agree(monkeypatch):
    """Two ranks, with the sum between them done by hand."""
    ranks, alone, logits = (
        [WeakLoss(SOURCES["votes"]) for _ in range(2)],
        WeakLoss(SOURCES["votes"]),
        torch.tensor(SCORES),
    )
    alone(logits, ROWS), alone.end_epoch()
    sent = []
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    for turn in ("record", "deliver"):
        monkeypatch.setattr(
            torch.distributed,
            "all_reduce",
            (lambda own: (sent.append(own.clone()), own.zero_()))
            if turn == "record"
            else lambda own: own.copy_(sum(sent)),
        )
        for rank, loss in enumerate(ranks):
            loss(logits[rank::2], ROWS[rank::2]), loss.end_epoch()
    for loss in ranks:
        np.testing.assert_allclose(loss.channels_["votes"], alone.channels_["votes"])


def test_descriptions_are_refused_and_not_ignored():
    with pytest.raises(dimly.DimlyError, match="Descriptions need the texts"):
        WeakLoss(dimly.labels(["a", "b", None]) + dimly.descriptions({"a": "one", "b": "another"}))
