"""Estimate a voter's noise rate from the features alone, where most rows have only one vote.

Label noise then looks much like uncertainty between classes. A regularised model is underconfident, so its own fit
explains noisy labels as uncertainty. The maximum-likelihood noise is therefore estimated on held-out scores whose scale
is free to grow. The lowest noise that is not significantly worse is kept, since more would overrule good labels.
"""

import numpy as np
from scipy import sparse

from dimly.arrays import TINY, Array, Matrix, indices_by_key, log_softmax, safe_log, softmax, softmax_and_logsumexp
from dimly.fitting.crossvalidation import CrossValidation
from dimly.fitting.heldout import paired_difference
from dimly.fitting.training import EM_TOLERANCE, learn_channels, train
from dimly.kinds.voter_tables import symmetric_tables
from dimly.label_model.calibration import Calibration
from dimly.objective.compiled import Objective
from dimly.objective.row_sources import RowSources, error_rate, largest_change
from dimly.supervision.source import Channels

# The score scales at which the noise is estimated, each warm-started from the last. A jump would find a poor optimum.
_SCORE_SCALES = (1.0, 1.25, 1.6, 2.0, 2.6, 3.4, 4.5, 6.0)
# No larger scale is tried once the likelihood is this many nats below its best. It dips while EM nears heavy noise.
_MAX_LIKELIHOOD_DROP = 3
# The most EM steps at each scale. Where noise and uncertainty look alike, more would gain nothing.
EM_STEPS_PER_SCALE = 20
# A probability in a channel that moves by less than this counts as unchanged, which saves refitting the folds.
_CHANNEL_TOLERANCE = 0.03
# More noise must be better by this many standard errors, or a model's own flaws would pass for the voter's.
_NOISE_STANDARD_ERRORS = 2.5
# Noise is harmless while a vote favours its class over each other by these odds. Less noise would improve no label.
_VOTE_ODDS = 100
# Classes are separated if under this share of their rows is near a boundary. Overlapping ones have over a quarter.
_NEAR_BOUNDARY = 0.2
# A column with no more distinct values is categorical, and would look separated even where the classes overlap.
_CONTINUOUS_VALUES = 10


def estimate_lone_voter_noise(validation: CrossValidation) -> CrossValidation:
    """Return the cross-validation with channels estimated for lone votes, preferring low noise rates.

    The candidates are a harmless noise rate, half the maximum-likelihood rate, and that rate itself, in this order. A
    lower one is kept unless the maximum-likelihood rate has a significantly lower held-out loss. Well-separated classes
    leave no uncertainty to confuse with noise, so there any lower loss is enough.
    """
    likeliest = _with_likeliest_noise(validation)
    best, channels, n_wrong_classes = (
        likeliest.best_simple_trial(2),
        likeliest.channels,
        len(validation.evidence.classes) - 1,
    )
    is_separated = _are_continuous(validation.learners.X) and _are_classes_separated(np.hstack(best.scores))
    harmless_share = n_wrong_classes / (n_wrong_classes + _VOTE_ODDS) / max(error_rate(channels), TINY)
    for share in sorted({min(harmless_share, 1), np.clip(harmless_share, 0.5, 1)}):
        if not largest_change(milder := RowSources(validation.evidence).with_scaled_noise(channels, share), channels):
            break
        # Do not warm-start from the noisier fit: a class that vanished there would never come back.
        rival = validation.with_channels(milder)
        losses = _losses_or_baseline(rival, rival.best_of_model(best.recipe).scores)
        if not (
            (is_separated and best.total < losses.sum())
            or _is_significantly_better(best.losses, losses, channels, milder)
        ):
            return rival
    return _prefer_symmetric_noise(likeliest) if n_wrong_classes == 1 else likeliest


def _prefer_symmetric_noise(validation: CrossValidation) -> CrossValidation:
    """Return the cross-validation with one error rate for both classes, unless two rates are significantly better.

    The error rate of a class is not identifiable if no row belongs to it with confidence.
    """
    channels, best = validation.channels, validation.best_simple_trial(2)
    if any(table.ndim < 3 for table in channels.values()):
        return validation
    symmetric = {name: symmetric_tables(np.einsum("akk->ak", table).min(axis=1), 2) for name, table in channels.items()}
    # The symmetric rate may redistribute the estimated noise, but not add much to it.
    if largest_change(symmetric, channels) < _CHANNEL_TOLERANCE or error_rate(symmetric) > 1.5 * error_rate(channels):
        return validation
    rival = validation.with_channels(symmetric)
    losses = rival.best_of_model(best.recipe).losses
    return validation if _is_significantly_better(best.losses, losses, channels, symmetric) else rival


def final_channels(validation: CrossValidation, scores: list[Array]) -> tuple[Channels, Calibration]:
    """Re-estimate lone voters' channels on the chosen model's held-out scores, and return them with a score scale.

    Lower noise is accepted if it lowers the held-out loss at all, and any other change only if it does so
    significantly. Otherwise the current channels are returned, with no scaling.
    """
    channels, calibration = _fit_noise_and_scale(validation, scores, may_shift=False)
    losses = validation.with_channels(channels).held_out.unit_losses(list(map(calibration, scores)))
    current_losses, vote_counts = (
        _losses_or_baseline(validation, scores),
        RowSources(validation.evidence).majority_statistics,
    )
    is_milder = (
        error_rate(channels, vote_counts) < error_rate(validation.channels, vote_counts)
        and losses.sum() < current_losses.sum()
    )
    if is_milder or _is_significantly_better(losses, current_losses, channels, validation.channels):
        return channels, calibration if validation.settings.may_rescale else Calibration()
    return validation.channels, Calibration()


def _with_likeliest_noise(validation: CrossValidation) -> CrossValidation:
    """Return the cross-validation with the maximum-likelihood channels.

    EM with the simplest model gives a start. Then noise estimation and refits of the folds alternate until the channels
    converge or the effort's rounds are used up.
    """
    recipe = validation.best_simple_trial().recipe
    if recipe.traits.refits:
        effort, objective = (
            validation.settings.rough_effort(recipe),
            Objective(validation.evidence, channels=validation.channels),
        )
        fitter = train(validation.learners[recipe], objective, recipe.penalty, effort)
        validation = validation.with_channels(learn_channels(fitter, recipe.penalty, effort).objective.channels)
    trial = validation.best_simple_trial(2)
    for _ in range(validation.settings.effort.lone_rounds):
        before = validation.channels
        validation = validation.with_channels(_fit_noise_and_scale(validation, trial.scores, may_shift=True)[0])
        if largest_change(validation.channels, before) < _CHANNEL_TOLERANCE:
            break
        trial = validation.trial(trial.recipe, validation.scores(trial.recipe))
    return validation


def _fit_noise_and_scale(
    validation: CrossValidation, fold_scores: list[Array], may_shift: bool
) -> tuple[Channels, Calibration]:
    """Return the channels and the scale of the held-out scores that jointly maximise the evidence's likelihood.

    With `may_shift`, a bias for each class is fitted too, but not returned.
    """
    sources, channels = RowSources(validation.evidence), validation.channels
    scores = sources.to_working_dtype(validation.held_out.pooled(fold_scores).take(sources.rows, axis=1))
    best_likelihood, best = -np.inf, (channels, Calibration())
    for scale in _SCORE_SCALES:
        channels, scaled_scores = _expectation_maximisation(sources, channels, scale * scores, may_shift)
        scores = scaled_scores / scale
        by_row = softmax_and_logsumexp(log_softmax(scaled_scores) + sources.log_evidence(channels)[0])[1]
        likelihood = float(by_row @ sources.weights)
        if likelihood < best_likelihood - _MAX_LIKELIHOOD_DROP:
            break
        if likelihood > best_likelihood:
            best_likelihood, best = likelihood, (channels, Calibration(scale))
    return best


def _expectation_maximisation(
    sources: RowSources, channels: Channels, scores: Array, may_shift: bool
) -> tuple[Channels, Array]:
    """Run EM steps on the channels, and return them with the scores.

    With `may_shift`, each step also adds a Newton update of the class biases to the scores. EM converges slowly towards
    more noise, so such steps are extrapolated as a geometric series (Aitken's acceleration).
    """
    weights, change, shift = sources.to_working_dtype(sources.weights), 0.0, np.zeros((len(scores), 1), scores.dtype)
    for _ in range(EM_STEPS_PER_SCALE):
        posterior, before = sources.posterior(channels, scores), channels
        channels = sources.m_step(channels, sources.statistics(channels, posterior))
        if may_shift:
            eta = softmax(scores)
            shift = np.clip((posterior.T - eta) @ weights / (1 + (eta * (1 - eta)) @ weights), -1, 1)[:, None]
            scores = scores + shift
        change, last_change = largest_change(channels, before), change
        if last_change > change and error_rate(channels) > error_rate(before):
            steps = {name: channel - before[name] for name, channel in channels.items()}
            leap = min(change / (last_change - change), _max_extrapolation(channels, steps))
            channels = {name: channel + leap * steps[name] for name, channel in channels.items()}
            scores, change = scores + leap * shift, 0.0
        elif sources.is_large and change < min(last_change, EM_TOLERANCE):
            break
    return channels, scores


def _max_extrapolation(channels: Channels, steps: Channels) -> float:
    """Return the multiple of `steps` at which some probability in the channels first gets halfway to 0 or 1."""
    distance_to_bound = {name: np.where(step < 0, channels[name], 1 - channels[name]) for name, step in steps.items()}
    return float(min((distance_to_bound[name] / (np.abs(step) + TINY)).min() for name, step in steps.items()) / 2)


def _are_continuous(X: Matrix) -> bool:
    """Return whether X is dense and each non-constant column has many distinct values, in a sample of rows."""
    if sparse.issparse(X):
        return False
    n_steps = np.count_nonzero(np.diff(np.sort(X[:: 1 + X.shape[0] // 1000], axis=0), axis=0), axis=0)
    return bool(np.all((n_steps == 0) | (n_steps >= _CONTINUOUS_VALUES)))


def _are_classes_separated(scores: Array) -> bool:
    """Return whether the predicted classes are well separated.

    Every class must be predicted, and few of a class's rows may have a margin below half of its median margin.
    """
    second, top = np.partition(scores, -2, axis=0)[-2:]
    margins = [(top - second)[rows] for rows in indices_by_key(scores.argmax(axis=0))]
    share_near_boundary = np.mean([np.mean(margin < np.median(margin) / 2) for margin in margins])
    return bool(len(margins) == len(scores) and share_near_boundary < _NEAR_BOUNDARY)


def _losses_or_baseline(validation: CrossValidation, scores: list[Array]) -> Array:
    """Return the held-out losses of the scores, or those of predicting only the class shares if their sum is lower.

    Without this baseline, noise that explains a class away would win merely by muting useless features.
    """
    shares = [np.broadcast_to(safe_log(softmax(part).mean(axis=1, keepdims=True)), part.shape) for part in scores]
    return min(map(validation.held_out.unit_losses, (scores, shares)), key=np.sum)


def _is_significantly_better(losses: Array, rival_losses: Array, channels: Channels, rival_channels: Channels) -> bool:
    """Return whether the held-out `losses` under `channels` are significantly lower than the rival's.

    The channels were learnt on these same statements, so each entry that differs from the rival's costs half a nat.
    """
    gap, error = paired_difference(rival_losses, losses)
    n_moved = sum(
        np.count_nonzero(np.abs(channels[name] - rival_channels[name]) > _CHANNEL_TOLERANCE) for name in channels
    )
    return bool(gap > _NOISE_STANDARD_ERRORS * error + n_moved / 2)
