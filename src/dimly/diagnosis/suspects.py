"""One ranked list of the statements that the out-of-fold model disbelieves.

Each gets the log-odds that it is wrong. A statement that claims to be certain is taken to be a
blunder one time in twenty before the model has its say.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from dimly.arrays import Array, Label, log_softmax, safe_log, softmax
from dimly.diagnosis.annotators import majority
from dimly.diagnosis.study import Study
from dimly.objective.channels import log_likelihoods
from dimly.objective.paper_reading import class_masks, set_term
from dimly.objective.presence import log_complement, result_likelihoods
from dimly.simplex.losses import Log
from dimly.supervision.kinds import Bounds, ClassSets, Counts, Positives, Presence, Votes
from dimly.supervision.source import Source

COLUMNS = ["source", "row", "group", "given", "suggestion", "doubt", "reason"]
_BLUNDER = float(logit(0.05))
Judged = tuple[Array, Any, Any, Any]  # log-odds, given, suggestion, reason


def suspect_table(study: Study) -> Any:
    parts = []
    for source in study.evidence.observed:
        if not len(source):
            continue
        of_rows = isinstance(source, ClassSets | Votes | Positives)
        odds, given, suggestion, reason = _judge_rows(study, source) if of_rows else _judge_groups(study, source)
        rows = pd.array([None] * len(source) if source.rows is None else source.rows, dtype="Int64")
        groups = pd.Series([None] * len(source) if source.groups is None else list(source.groups.ids), dtype=object)
        reason = np.where(odds < logit(0.2), np.array("it fits the rest of the evidence", dtype=object), reason)
        given, suggestion = (pd.Series(values, dtype=object) for values in (given, suggestion))
        parts.append(
            pd.DataFrame(dict(zip(COLUMNS, (source.name, rows, groups, given, suggestion, odds, reason), strict=True)))
        )
    table = pd.concat(parts) if parts else pd.DataFrame(columns=COLUMNS).astype({"doubt": float})
    table = table.sort_values("doubt", ascending=False, kind="stable", ignore_index=True)
    return table.assign(doubt=expit(table["doubt"]))


def _named_sets(masks: Array, classes: Sequence[Label]) -> Array:
    """A class, or "a|b" for several."""
    names = np.array(classes, dtype=object)[masks.argmax(axis=1)]
    several = np.flatnonzero(masks.sum(axis=1) > 1)
    if len(several):
        packed = np.packbits(masks[several], axis=1)
        _, examples, kind = np.unique(np.ascontiguousarray(packed).view(f"V{packed.shape[1]}").ravel(), True, True)
        texts = ["|".join(str(classes[int(k)]) for k in np.flatnonzero(masks[several[i]])) for i in examples]
        names[several] = np.array(texts, dtype=object)[kind]
    return np.asarray(names)


def _log_mass(logp: Array, masks: Array) -> Array:
    return np.asarray(np.logaddexp.reduce(np.where(masks, logp, -1e5), axis=1))


def _judge_rows(study: Study, source: Source) -> Judged:
    classes, rows = study.classes, np.asarray(source.rows)
    if isinstance(source, Votes):
        given, logp = majority(source), safe_log(study.posterior[:, rows].T)
        tied = given.sum(axis=1) > 1
        best = np.eye(len(classes), dtype=bool)[np.where(given, logp, -np.inf).argmax(axis=1)]
        # Whichever way a tie is broken, it is as likely wrong as right on the votes' own word.
        odds = np.maximum(_log_mass(logp, ~best) - _log_mass(logp, best), np.where(tied, 0, -np.inf))
        overruled = ~given[np.arange(len(rows)), logp.argmax(axis=1)]
        against = "the features and the voters' records favour another class"
        reason = np.array(["the evidence is divided", against, "the votes are tied"], dtype=object)[
            np.where(tied, 2, overruled)
        ]
        return odds, _named_sets(given, classes), np.array(classes, dtype=object)[logp.argmax(axis=1)], reason
    given = np.asarray(class_masks(source))
    logs = study.out_of_fold.T.copy()
    for other in study.row_sources.sources:
        if isinstance(other, Votes):
            logs[other.rows] += log_likelihoods(other, study.channels)
    logp = log_softmax(logs[rows], axis=1)
    inside = given.sum(axis=1)
    odds = (
        _BLUNDER
        + _log_mass(logp, ~given)
        - _log_mass(logp, given)
        + np.log(inside / np.maximum(len(classes) - inside, 1))
    )
    names = _named_sets(given, classes)
    if isinstance(source, Positives):
        names = np.where(source.flagged, names, np.array("unflagged", dtype=object))
    return (
        odds,
        names,
        np.array(classes, dtype=object)[logp.argmax(axis=1)],
        np.array("rows like it are of another class", dtype=object),
    )


def held_out_groups(study: Study, source: Source) -> Iterator[tuple[Array, Source, Array]]:
    """For each fold: the statements that it holds out, as a source, and the log-probabilities of all rows."""
    held_out, conditioned = study.held_out, isinstance(source, Counts | Presence)
    folds = held_out.folds.fold_of_unit[held_out.folds.unit_of[source.name]]
    for fold in np.unique(folds):
        scores = held_out.padded(fold, study.fold_scores[fold]) if study.can_hold_out else study.scores
        statements = np.flatnonzero(folds == fold)
        yield statements, source.select(statements), log_softmax(scores + conditioned * study.log_evidence)


def expected_counts(study: Study, source: Counts) -> tuple[Array, Array]:
    """The out-of-fold mean and variance of each count."""
    mean, variance = np.zeros((2, *source.counts.shape))
    for statements, part, logp in held_out_groups(study, source):
        eta, membership = np.exp(logp).T, part.membership(study.n_rows)
        mean[statements], variance[statements] = membership @ eta, membership @ (eta * (1 - eta))
    people = source.sizes if source.sample_size is None else source.sample_size
    if source.sample_size is not None:
        variance = mean * (source.sizes[:, None] - mean) / people[:, None]
    return mean, variance * (1 + source.spread * (people - 1))[:, None] + source.noise_sd[:, None] ** 2 + 0.16


def chance_of_finding(study: Study, source: Presence) -> Array:
    """The out-of-fold probability that each test finds each class."""
    absent = np.zeros(source.found.shape)
    for statements, part, logp in held_out_groups(study, source):
        absent[statements] = part.membership(study.n_rows) @ log_complement(logp)[0].T
    absent = np.exp(absent * np.maximum(source.sizes, 1)[:, None] ** -(source.dependence or 0.0))
    if_absent, if_present = result_likelihoods(np.ones_like(absent), source.sensitivity, source.specificity)
    return np.asarray(absent * if_absent + (1 - absent) * if_present)


def _judge_groups(study: Study, source: Source) -> Judged:
    classes, each = np.array(study.classes, dtype=object), np.arange(len(source))
    if isinstance(source, Counts):
        mean, variance = expected_counts(study, source)
        squares = np.nan_to_num((source.counts - mean) ** 2 / variance, nan=-1.0)
        k = np.where(source.counts >= mean, squares + 1e-6, squares).argmax(axis=1)
        odds = _BLUNDER + squares[each, k] / 2 - np.log(np.maximum((squares >= 0).sum(axis=1) - 1, 1) * 2)
        scale, form = (source.sizes, ".3f") if source.kind == "proportions" else (np.ones(len(source)), ".1f")
        given, expected = (
            [f"{c}: {v:{form}}" for c, v in zip(classes[k], t[each, k] / scale, strict=True)]
            for t in (source.counts, mean)
        )
        return (
            odds,
            given,
            expected,
            [f"{np.sqrt(z):.1f} standard deviations from what its rows suggest" for z in squares[each, k]],
        )
    if isinstance(source, Presence):
        chance = chance_of_finding(study, source).clip(1e-12, 1 - 1e-12)
        against = np.where(np.isnan(source.found), -np.inf, logit(np.where(source.found == 1, 1 - chance, chance)))
        k = against.argmax(axis=1)
        given, expected = (
            [f"{c} {'found' if v else 'not found'}" for c, v in zip(classes[k], t[each, k] > 0.5, strict=True)]
            for t in (source.found, chance)
        )
        return (
            _BLUNDER + against[each, k],
            given,
            expected,
            [f"its rows give it a {p:.1%} chance of being found" for p in chance[each, k]],
        )
    means = np.zeros((len(source), len(classes)))
    for statements, part, logp in held_out_groups(study, source):
        means[statements] = part.membership(study.n_rows) @ softmax(logp).T / part.sizes[:, None]
    losses, _, nearest = set_term(source, Log(), anneals=False).of_means(means, 1.0)
    k = np.abs(nearest - means).argmax(axis=1)
    exact = isinstance(source, Bounds) and source.kind == "soft"
    given = [
        f"{c}: {'' if exact else 'at least ' if v > m else 'at most '}{v:.2f}"
        for c, v, m in zip(classes[k], nearest[each, k], means[each, k], strict=True)
    ]
    expected = [f"{c}: {m:.2f}" for c, m in zip(classes[k], means[each, k], strict=True)]
    return (
        _BLUNDER + losses * source.sizes,
        given,
        expected,
        np.array("the model expects a share outside it", dtype=object),
    )
