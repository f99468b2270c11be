"""Estimate the sources' parameters and confusion matrices from held-out evidence."""

from functools import cache

from dimly.arrays import Array, softmax
from dimly.errors import format_list
from dimly.fitting import lone_voter
from dimly.fitting.crossvalidation import CrossValidation
from dimly.fitting.heldout import paired_difference
from dimly.fitting.recipes import USER_MODEL
from dimly.fitting.training import EM_ROUNDS, EM_TOLERANCE
from dimly.label_model.calibration import Calibration
from dimly.objective.row_sources import RowSources
from dimly.progress import logger
from dimly.supervision.roles import Tunable
from dimly.supervision.source import Channels, SourceParameters


def estimate_source_facts(validation: CrossValidation) -> tuple[CrossValidation, dict[str, SourceParameters]]:
    """Choose and estimate the sources' parameters, and return the updated cross-validation and those parameters.

    Discrete alternatives are compared by held-out loss. Then, if calibration is allowed, each source estimates its
    other parameters from the simplest model's out-of-fold probabilities.
    """
    choices = {
        str(source.name): source.parameter_grid()
        for source in validation.evidence.of(Tunable)
        if source.parameter_grid()
    }
    chosen: dict[str, SourceParameters] = {}
    if choices:
        logger.info(f"Choosing how to read {format_list(choices)}")
        options = [
            {name: alternatives[i % len(alternatives)] for name, alternatives in choices.items()}
            for i in range(max(map(len, choices.values())))
        ]
        validation, chosen = _choose_parameters(validation, options)
    if not validation.settings.may_calibrate:
        return validation, chosen
    probabilities = cache(lambda: softmax(validation.out_of_fold_scores(validation.best_simple_trial())))
    measured = {
        str(source.name): facts
        for source in validation.evidence.of(Tunable)
        if (facts := source.estimate_parameters(probabilities))
    }
    return validation.with_parameters(measured) if measured else validation, chosen | measured


def _choose_parameters(
    validation: CrossValidation, options: list[dict[str, SourceParameters]]
) -> tuple[CrossValidation, dict[str, SourceParameters]]:
    """Return the cross-validation under the best option for the sources' parameters, and that option.

    The first option is the default, and is kept unless another beats it by more than one standard error.
    """
    default, *others = validations = [validation.with_parameters(facts) for facts in options]
    rival = min(others, key=lambda candidate: candidate.best_simple_trial().total)
    if rival.best_simple_trial().total < default.best_simple_trial().total:
        # The rival may only have found a better local minimum, so also try the default from the rival's solution.
        default = min(default, default.starting_from(rival), key=lambda candidate: candidate.best_simple_trial().total)
    if sum(paired_difference(rival.best_simple_trial().losses, default.best_simple_trial().losses)) < 0:
        return rival, options[validations.index(rival)]
    return default, options[0]


def _learns_channels(validation: CrossValidation) -> bool:
    """Return whether the search should estimate the channels.

    That needs features and the likelihood principle. A user's classifier learns them between its own rounds instead.
    """
    settings = validation.settings
    return bool(validation.channels) and not (
        settings.criterion.is_min_entropy
        or validation.learners.learns_only_class_shares
        or settings.model == USER_MODEL
    )


def estimate_channels(validation: CrossValidation) -> CrossValidation:
    """Return the cross-validation with the sources' confusion matrices estimated by EM.

    Where voters overlap, EM uses out-of-fold scores, since a model memorises the votes that it is fitted to. Where most
    rows have one vote, only the features can reveal the noise, and `lone_voter` estimates it.
    """
    if not _learns_channels(validation):
        return validation
    logger.info("Learning the sources' reliability")
    if validation.evidence.has_mostly_single_votes:
        return lone_voter.estimate_lone_voter_noise(validation)
    sources = RowSources(validation.evidence)
    out_of_fold = validation.held_out.pooled(validation.best_simple_trial().scores)[:, sources.rows]
    return validation.with_channels(sources.run_em(validation.channels, out_of_fold, EM_ROUNDS, EM_TOLERANCE))


def posterior_channels(validation: CrossValidation, scores: list[Array]) -> tuple[Channels | None, Calibration]:
    """Return the channels for the posterior, and a scale for the chosen model's held-out `scores`.

    The channels are None if the final fit is to learn them.
    """
    if not (_learns_channels(validation) and validation.settings.may_calibrate):
        return None, Calibration()
    if validation.evidence.has_mostly_single_votes:
        return lone_voter.final_channels(validation, scores)
    return validation.channels, Calibration()
