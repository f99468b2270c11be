"""What held-out evidence shows of the sources: their facts, and their channels."""

from functools import cache

import numpy as np
from scipy import sparse

from dimly.arrays import Array, Matrix, safe_log, softmax, split_by
from dimly.errors import listed
from dimly.fitting.calibration import to_noisy_labels
from dimly.fitting.crossvalidation import CrossValidation
from dimly.fitting.heldout import excess
from dimly.fitting.recipes import OWN, Recipe
from dimly.fitting.training import EM_ROUNDS, EM_SETTLED, learn_channels, train
from dimly.label_model.calibration import Calibration
from dimly.objective.compiled import Objective
from dimly.objective.row_sources import RowSources, error_rate, largest_change
from dimly.progress import logger
from dimly.supervision.roles import Tunable
from dimly.supervision.source import Channels, Facts

# A noisier channel must be better by this many standard errors.
_NOISE_ERRORS = 2.5
# The folds are then fitted again under it, until no probability moves this much.
_LONE_SETTLED = 0.03
# Noise and doubt look alike, so these shares of that channel's errors are tried first.
_LESS_NOISE = (0.05, 0.5)
# Noise is harmless while a vote still favours its class by such odds, as much noise does among many classes.
_VOTE_ODDS = 100
# Overlapping classes have over a quarter of their rows within half the median margin. Under this share they lie apart.
_NEAR_BOUNDARY, _APART_NATS, _CONTINUOUS_VALUES = 0.2, 2.0, 10
# A row within so many nats of the boundary is near it in any case: there the model is in doubt.
_DOUBTFUL_MARGIN = 1.0


def with_facts_settled(validation: CrossValidation) -> tuple[CrossValidation, dict[str, Facts]]:
    """Choose among each source's readings, and then let it measure itself against the simplest model."""
    choices = {str(source.name): source.choices() for source in validation.evidence.of(Tunable) if source.choices()}
    chosen: dict[str, Facts] = {}
    if choices:
        logger.info(f"Choosing how to read {listed(choices)}")
        options = [
            {name: own[i % len(own)] for name, own in choices.items()} for i in range(max(map(len, choices.values())))
        ]
        validation, chosen = _best_reading(validation, options)
    if not validation.settings.may_calibrate:
        return validation, chosen
    probabilities = cache(lambda: softmax(validation.unseen_scores(validation.pilot())))
    measured = {
        str(one.name): facts for one in validation.evidence.of(Tunable) if (facts := one.measured(probabilities))
    }
    return validation.having(measured) if measured else validation, chosen | measured


def _best_reading(
    validation: CrossValidation, options: list[dict[str, Facts]]
) -> tuple[CrossValidation, dict[str, Facts]]:
    """The first stands unless another is better by a standard error."""
    default, *others = readings = [validation.having(one) for one in options]
    rival = min(others, key=lambda one: one.pilot().total)
    if rival.pilot().total < default.pilot().total:
        # The rival may only have found a better minimum, so the default gets to start from there too.
        default = min(default, default.starting_from(rival), key=lambda one: one.pilot().total)
    if sum(excess(rival.pilot().losses, default.pilot().losses)) < 0:
        return rival, options[readings.index(rival)]
    return default, options[0]


def _learns_channels(validation: CrossValidation) -> bool:
    """The user's own model learns them between its own rounds."""
    settings = validation.settings
    return bool(validation.channels) and not (
        settings.criterion.is_min_entropy or validation.learners.has_only_shares or settings.model == OWN
    )


def with_channels_learnt(validation: CrossValidation) -> CrossValidation:
    """Where voters overlap, their tables are learnt beside held-out scores, since a model memorises its own votes.

    A lone voter has only the model to go by, so there EM starts with the simplest one.
    """
    if not _learns_channels(validation):
        return validation
    logger.info("Learning the sources' reliability")
    recipe, sources = validation.pilot().recipe, RowSources(validation.evidence)
    if not validation.evidence.has_lone_votes:
        unseen = validation.held_out.pooled(validation.pilot().scores)[:, sources.rows]
        return validation.with_channels(sources.improved(validation.channels, unseen, EM_ROUNDS, EM_SETTLED))
    likeliest = _with_likeliest_noise(validation, recipe)
    least = _with_least_noise(likeliest, validation)
    return _with_one_rate_if_it_will_do(least) if least is likeliest and least.learners.n_classes == 2 else least


def _with_likeliest_noise(validation: CrossValidation, recipe: Recipe) -> CrossValidation:
    effort = validation.settings.rough(recipe)
    if recipe.traits.refits:
        objective = Objective(validation.evidence, channels=validation.channels)
        fitter = train(validation.learners[recipe], objective, recipe.penalty, effort)
        validation = validation.with_channels(learn_channels(fitter, recipe.penalty, effort).objective.channels)
    trial = validation.pilot(2)
    for _ in range(validation.settings.effort.lone_rounds):
        before = validation.channels
        validation = validation.with_channels(_sharpened(validation, trial.scores, shift=True)[0])
        if largest_change(validation.channels, before) < _LONE_SETTLED:
            break
        trial = validation.trial(trial.recipe, validation.scores(trial.recipe))
    return validation


def _with_one_rate_if_it_will_do(validation: CrossValidation) -> CrossValidation:
    """Of two classes, one that is nowhere certain has a noise that the votes leave open. It then gets the other's."""
    channels, trial = validation.channels, validation.pilot(2)
    if any(one.ndim < 3 for one in channels.values()):
        return validation
    scores = validation.held_out.pooled(trial.scores)
    plain = validation.with_channels(to_noisy_labels(validation.evidence, channels, scores, True, has_one_rate=True)[0])
    # It may share out the noise that was shown, but not bring in much more.
    is_noisier = _LESS_NOISE[-1] * error_rate(plain.channels) > error_rate(channels)
    if is_noisier or largest_change(plain.channels, channels) < _LONE_SETTLED:
        return validation
    rival = plain.best_of_model(trial.recipe)
    return validation if _is_clearly_better(trial.losses, rival.losses, channels, plain.channels) else plain


def _with_least_noise(likeliest: CrossValidation, first: CrossValidation) -> CrossValidation:
    """The least noise that held-out evidence cannot tell from the likeliest. More would overrule good labels.

    Classes that lie apart leave no room for doubt, so there the likeliest noise need only be somewhat better.
    """
    best, channels = likeliest.pilot(2), likeliest.channels
    lie_apart = _are_continuous(likeliest.learners.X) and _lie_apart(np.hstack(best.scores))
    sources, n_wrong = RowSources(likeliest.evidence), len(likeliest.evidence.classes) - 1
    harmless = min(n_wrong / (n_wrong + _VOTE_ODDS) / max(error_rate(channels), 1e-9), 1.0)
    for share in sorted({max(share, harmless) for share in _LESS_NOISE}):
        milder = sources.milder(channels, share)
        if not largest_change(milder, channels):
            break
        # A class that has died out under more noise would stay dead in a fit that went on from there.
        validation = first.with_channels(milder)
        trial = validation.best_of_model(best.recipe)
        losses = _or_shares_alone(validation, trial.scores)
        is_favoured = lie_apart and losses.sum() - best.total > _APART_NATS
        if not (is_favoured or _is_clearly_better(best.losses, losses, channels, milder)):
            return validation
    return likeliest


def _or_shares_alone(validation: CrossValidation, scores: list[Array]) -> Array:
    """The lower held-out losses. Noise that explains a class away would otherwise win by muting useless features."""
    shares = [np.broadcast_to(safe_log(softmax(one).mean(axis=1, keepdims=True)), one.shape) for one in scores]
    return min(map(validation.held_out.unit_losses, (scores, shares)), key=np.sum)


def _are_continuous(X: Matrix) -> bool:
    """Categories lie apart by their nature, whatever the classes do."""
    if sparse.issparse(X):
        return False
    steps = np.count_nonzero(np.diff(np.sort(X[:: 1 + X.shape[0] // 1000], axis=0), axis=0), axis=0)
    return bool(np.all((steps == 0) | (steps >= _CONTINUOUS_VALUES)))


def _lie_apart(scores: Array) -> bool:
    """Whether every class has few rows near its boundary. Where classes overlap, rows are densest there."""
    second, top = np.partition(scores, -2, axis=0)[-2:]
    margins = [(top - second)[rows] for rows in split_by(scores.argmax(axis=0))]
    near = np.mean([np.mean(own < max(np.median(own) / 2, _DOUBTFUL_MARGIN)) for own in margins])
    return bool(len(margins) == len(scores) and near < _NEAR_BOUNDARY)


def _is_clearly_better(losses: Array, rival: Array, channels: Channels, before: Channels) -> bool:
    """The channels were learnt on these statements, and so pay for each probability that they moved."""
    gap, error = excess(rival, losses)
    moved = sum(np.count_nonzero(np.abs(channels[name] - before[name]) > _LONE_SETTLED) for name in channels)
    return bool(gap > _NOISE_ERRORS * error + moved / 2)


def posterior_channels(validation: CrossValidation, scores: list[Array]) -> tuple[Channels | None, Calibration]:
    """The channels that go with the chosen scores, if the final fit is not to learn them; and the scores' scale."""
    if not (_learns_channels(validation) and validation.settings.may_calibrate):
        return None, Calibration()
    if validation.evidence.has_lone_votes:
        channels, calibration = _sharpened(validation, scores, shift=False)
        losses = validation.with_channels(channels).held_out.unit_losses(list(map(calibration, scores)))
        before, votes = _or_shares_alone(validation, scores), RowSources(validation.evidence).majority_statistics
        is_milder = error_rate(channels, votes) < error_rate(validation.channels, votes) and losses.sum() < before.sum()
        if is_milder or _is_clearly_better(losses, before, channels, validation.channels):
            return channels, calibration if validation.settings.may_rescale else Calibration()
    return validation.channels, Calibration()


def _sharpened(validation: CrossValidation, scores: list[Array], shift: bool) -> tuple[Channels, Calibration]:
    return to_noisy_labels(validation.evidence, validation.channels, validation.held_out.pooled(scores), shift)
