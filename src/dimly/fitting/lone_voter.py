"""The noise of a voter whom no other seconds. Only the features can show it, and there it looks much like doubt.

A penalised model is unsure of itself, and in its own fit passes that off as the truth of noisy labels. So the likeliest
noise is found on held-out scores that are free to sharpen. The least noise that is not clearly worse is
then kept, since more would overrule good labels.
"""

import numpy as np
from scipy import sparse

from dimly.arrays import TINY, Array, Matrix, log_softmax, normalise_logs, safe_log, softmax, split_by
from dimly.fitting.crossvalidation import CrossValidation
from dimly.fitting.heldout import excess
from dimly.fitting.training import EM_SETTLED, learn_channels, train
from dimly.kinds.voter_tables import symmetric_tables
from dimly.label_model.calibration import Calibration
from dimly.objective.compiled import Objective
from dimly.objective.row_sources import RowSources, error_rate, largest_change
from dimly.supervision.source import Channels

# The scales at which the noise is estimated, each starting from the last. A jump would end in a poor optimum.
_SHARPENINGS = (1.0, 1.25, 1.6, 2.0, 2.6, 3.4, 4.5, 6.0)
# The scales end so many nats past the best. The likelihood dips while EM is still on its way to heavy noise.
_PAST_THE_BEST = 3
# The EM steps at each scale. Where noise and doubt look alike, EM would creep on for long and gain nothing.
SHARPENING_STEPS = 20
# A probability that moves by less has not changed, which saves fitting the folds again.
_SETTLED = 0.03
# More noise must be better by this many standard errors, or a model's own flaws would pass for the voter's.
_NOISE_ERRORS = 2.5
# Noise is harmless while a vote favours its class by such odds. Among many classes, less would mend nothing.
_VOTE_ODDS = 100
# Classes lie apart if under this share of their rows is near a boundary. Overlapping ones have over a quarter there.
_NEAR_BOUNDARY = 0.2
# A column with fewer values is a category, and those lie apart whatever the classes do.
_CONTINUOUS_VALUES = 10


def with_noise_learnt(validation: CrossValidation) -> CrossValidation:
    """Return the validation under a harmless noise, or else half the likeliest, unless the likeliest is clearly better.

    Classes that lie apart leave no room for doubt, so there the likeliest noise need only be better.
    """
    likeliest = _with_likeliest_noise(validation)
    best, channels, n_wrong = likeliest.pilot(2), likeliest.channels, len(validation.evidence.classes) - 1
    lie_apart = _are_continuous(validation.learners.X) and _lie_apart(np.hstack(best.scores))
    harmless = n_wrong / (n_wrong + _VOTE_ODDS) / max(error_rate(channels), TINY)
    for share in sorted({min(harmless, 1), np.clip(harmless, 0.5, 1)}):
        if not largest_change(milder := RowSources(validation.evidence).milder(channels, share), channels):
            break
        # A class that has died out under more noise would stay dead in a fit that went on from there.
        rival = validation.with_channels(milder)
        losses = _losses_or_those_of_shares(rival, rival.best_of_model(best.recipe).scores)
        if not ((lie_apart and best.total < losses.sum()) or _is_clearly_better(best.losses, losses, channels, milder)):
            return rival
    return _with_one_rate_if_it_will_do(likeliest) if n_wrong == 1 else likeliest


def _with_one_rate_if_it_will_do(validation: CrossValidation) -> CrossValidation:
    """Give two classes one error rate, unless two are clearly better. That of a class that is nowhere sure is open."""
    channels, best = validation.channels, validation.pilot(2)
    if any(table.ndim < 3 for table in channels.values()):
        return validation
    even = {name: symmetric_tables(np.einsum("akk->ak", table).min(axis=1), 2) for name, table in channels.items()}
    # It may share out the noise that was shown, but not bring in much more.
    if largest_change(even, channels) < _SETTLED or error_rate(even) > 1.5 * error_rate(channels):
        return validation
    rival = validation.with_channels(even)
    losses = rival.best_of_model(best.recipe).losses
    return validation if _is_clearly_better(best.losses, losses, channels, even) else rival


def final_channels(validation: CrossValidation, scores: list[Array]) -> tuple[Channels, Calibration]:
    """Return the channels and the scale for the chosen model's scores. More noise must be clearly better."""
    channels, calibration = _fit_noise_and_scale(validation, scores, may_shift=False)
    losses = validation.with_channels(channels).held_out.unit_losses(list(map(calibration, scores)))
    before, votes = _losses_or_those_of_shares(validation, scores), RowSources(validation.evidence).majority_statistics
    is_milder = error_rate(channels, votes) < error_rate(validation.channels, votes) and losses.sum() < before.sum()
    if is_milder or _is_clearly_better(losses, before, channels, validation.channels):
        return channels, calibration if validation.settings.may_rescale else Calibration()
    return validation.channels, Calibration()


def _with_likeliest_noise(validation: CrossValidation) -> CrossValidation:
    """Start from EM with the simplest model, and then estimate the noise and fit the folds in turn."""
    recipe = validation.pilot().recipe
    if recipe.traits.refits:
        effort, objective = (
            validation.settings.rough(recipe),
            Objective(validation.evidence, channels=validation.channels),
        )
        fitter = train(validation.learners[recipe], objective, recipe.penalty, effort)
        validation = validation.with_channels(learn_channels(fitter, recipe.penalty, effort).objective.channels)
    trial = validation.pilot(2)
    for _ in range(validation.settings.effort.lone_rounds):
        before = validation.channels
        validation = validation.with_channels(_fit_noise_and_scale(validation, trial.scores, may_shift=True)[0])
        if largest_change(validation.channels, before) < _SETTLED:
            break
        trial = validation.trial(trial.recipe, validation.scores(trial.recipe))
    return validation


def _fit_noise_and_scale(
    validation: CrossValidation, fold_scores: list[Array], may_shift: bool
) -> tuple[Channels, Calibration]:
    """Return the channels and the scale that together explain the evidence best. The class shares `may_shift` too."""
    sources, channels = RowSources(validation.evidence), validation.channels
    scores = sources.rounded(validation.held_out.pooled(fold_scores).take(sources.rows, axis=1))
    best_likelihood, best = -np.inf, (channels, Calibration())
    for scale in _SHARPENINGS:
        channels, sharp = _expectation_maximisation(sources, channels, scale * scores, may_shift)
        scores = sharp / scale
        by_row = normalise_logs(log_softmax(sharp) + sources.log_evidence(channels)[0])[1]
        likelihood = float(by_row @ sources.weights)
        if likelihood < best_likelihood - _PAST_THE_BEST:
            break
        if likelihood > best_likelihood:
            best_likelihood, best = likelihood, (channels, Calibration(scale))
    return best


def _expectation_maximisation(
    sources: RowSources, channels: Channels, scores: Array, may_shift: bool
) -> tuple[Channels, Array]:
    """Return the channels after some steps, and the scores with any shift, which takes a Newton step each time.

    EM creeps toward more noise, so such steps are summed as a geometric series (Aitken's acceleration).
    """
    weights, change, shift = sources.rounded(sources.weights), 0.0, np.zeros((len(scores), 1), scores.dtype)
    for _ in range(SHARPENING_STEPS):
        posterior, before = sources.posterior(channels, scores), channels
        channels = sources.updated(channels, sources.statistics(channels, posterior))
        if may_shift:
            eta = softmax(scores)
            shift = np.clip((posterior.T - eta) @ weights / (1 + (eta * (1 - eta)) @ weights), -1, 1)[:, None]
            scores = scores + shift
        change, last_change = largest_change(channels, before), change
        if last_change > change and error_rate(channels) > error_rate(before):
            steps = {name: channel - before[name] for name, channel in channels.items()}
            leap = min(change / (last_change - change), _room(channels, steps))
            channels = {name: channel + leap * steps[name] for name, channel in channels.items()}
            scores, change = scores + leap * shift, 0.0
        elif sources.is_large and change < min(last_change, EM_SETTLED):
            break
    return channels, scores


def _room(channels: Channels, steps: Channels) -> float:
    """Return how many such steps take some probability half way to 0 or 1."""
    gaps = {name: np.where(step < 0, channels[name], 1 - channels[name]) for name, step in steps.items()}
    return float(min((gaps[name] / (np.abs(step) + TINY)).min() for name, step in steps.items()) / 2)


def _are_continuous(X: Matrix) -> bool:
    if sparse.issparse(X):
        return False
    n_steps = np.count_nonzero(np.diff(np.sort(X[:: 1 + X.shape[0] // 1000], axis=0), axis=0), axis=0)
    return bool(np.all((n_steps == 0) | (n_steps >= _CONTINUOUS_VALUES)))


def _lie_apart(scores: Array) -> bool:
    """Return whether few rows of each class lie within half its median margin of a boundary."""
    second, top = np.partition(scores, -2, axis=0)[-2:]
    margins = [(top - second)[rows] for rows in split_by(scores.argmax(axis=0))]
    near = np.mean([np.mean(margin < np.median(margin) / 2) for margin in margins])
    return bool(len(margins) == len(scores) and near < _NEAR_BOUNDARY)


def _losses_or_those_of_shares(validation: CrossValidation, scores: list[Array]) -> Array:
    """Return the held-out losses of the scores, or of the class shares if those are lower.

    Noise that explains a class away would otherwise win by muting useless features.
    """
    shares = [np.broadcast_to(safe_log(softmax(part).mean(axis=1, keepdims=True)), part.shape) for part in scores]
    return min(map(validation.held_out.unit_losses, (scores, shares)), key=np.sum)


def _is_clearly_better(losses: Array, rival: Array, channels: Channels, before: Channels) -> bool:
    """Compare held-out losses. The channels were learnt on these statements, so they must pay for what moved."""
    gap, error = excess(rival, losses)
    n_moved = sum(np.count_nonzero(np.abs(channels[name] - before[name]) > _SETTLED) for name in channels)
    return bool(gap > _NOISE_ERRORS * error + n_moved / 2)
