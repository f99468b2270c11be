"""What held-out evidence shows of the sources: their facts, and their channels."""

from functools import cache

from dimly.arrays import Array, softmax
from dimly.errors import listed
from dimly.fitting import lone_voter
from dimly.fitting.crossvalidation import CrossValidation
from dimly.fitting.heldout import excess
from dimly.fitting.recipes import OWN
from dimly.fitting.training import EM_ROUNDS, EM_SETTLED
from dimly.label_model.calibration import Calibration
from dimly.objective.row_sources import RowSources
from dimly.progress import logger
from dimly.supervision.roles import Tunable
from dimly.supervision.source import Channels, Facts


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
    if validation.evidence.has_lone_votes:
        return lone_voter.with_noise_learnt(validation)
    sources = RowSources(validation.evidence)
    unseen = validation.held_out.pooled(validation.pilot().scores)[:, sources.rows]
    return validation.with_channels(sources.improved(validation.channels, unseen, EM_ROUNDS, EM_SETTLED))


def posterior_channels(validation: CrossValidation, scores: list[Array]) -> tuple[Channels | None, Calibration]:
    """Return the channels that go with the chosen scores, or None if the final fit is to learn them; and a scale."""
    if not (_learns_channels(validation) and validation.settings.may_calibrate):
        return None, Calibration()
    if validation.evidence.has_lone_votes:
        return lone_voter.final_channels(validation, scores)
    return validation.channels, Calibration()
