"""The steps of a fit, carried out on the workers."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, cast

import numpy as np

from dimly import limits
from dimly.distributed import partition
from dimly.distributed.cluster import run_all
from dimly.distributed.layout import Layout, Reader
from dimly.distributed.learner import Checkpoint, PartitionedLearner
from dimly.distributed.objective import PartitionedObjective, Placement
from dimly.distributed.partition import Plan
from dimly.errors import DimlyError
from dimly.features.encoder import FLOAT64_CELLS
from dimly.findings import Finding
from dimly.fitting import procedure
from dimly.fitting.effort import Stream
from dimly.fitting.problem import Outcome, Problem
from dimly.fitting.recipes import Recipe, Settings
from dimly.fitting.search import SearchResult
from dimly.fitting.state import FitState
from dimly.kinds.copies import originals_of, thinned
from dimly.label_model.model import LabelModel
from dimly.label_model.recall import learnt_from
from dimly.models.base import Blend, Fitter, Learner, Predictor
from dimly.models.coordinates import Moments
from dimly.models.kernel import Nystrom, gamma_for, landmark_rows, n_landmarks
from dimly.objective.compiled import Objective
from dimly.progress import logger
from dimly.supervision.evidence import fingerprint
from dimly.supervision.roles import PseudoLabels, Tunable
from dimly.supervision.source import Channels


class PartitionedProblem(Problem):
    has_features = True

    def __init__(
        self,
        client: Any,
        run: str,
        files: list[Path],
        reader: Reader,
        layout: Layout,
        settings: Settings,
        checkpoint: Any,
        sample: Problem | None,
    ) -> None:
        """`sample` settles how the sources are read and weighed, where they all concern single rows."""
        if choices := [
            choice for source in layout.sources if isinstance(source, Tunable) for choice in source.choices()
        ]:
            raise DimlyError(
                f"{min(choices[0])}='auto' cannot be chosen on partitions. Choose it on a sample, and give the number."
            )
        if not layout.encoder.is_sparse:
            limits.check(
                "Encoded columns of a partitioned fit", layout.width, limits.PARTITIONED_COLUMNS, "Drop columns."
            )
        elif settings.model == "kernel":
            raise DimlyError("On partitions, text needs model='linear'. Use that, or 'auto'.")
        self.sample, self.pilot = sample, cast(FitState | None, None)
        self.client = client
        self.run = run
        self.files = files
        self.layout = layout
        self.placement = Placement(layout)
        self.encoder = layout.encoder
        self.classes = layout.classes
        self.checkpoint = checkpoint and Path(checkpoint)
        self.settings = settings
        self.dtype = np.float32 if layout.n_rows * layout.width > FLOAT64_CELLS else float
        files_parts = zip(files, self.placement.whole, self.placement.shares, strict=True)
        plans = [
            Plan(f"{run}-{i}", path, reader, self.encoder, self.dtype, self.classes, whole, shares)
            for i, (path, whole, shares) in enumerate(files_parts)
        ]
        # As tasks' results, plans stay on the workers, and are made again if one dies.
        self.plans: list[Any] = [client.submit(replace, plan, pure=False) for plan in plans]
        self.moments = self._moments()
        self.feature_map: Nystrom | None = None
        sources, parts = zip(*self._each(partition.voters_overlaps), strict=True)
        originals = originals_of(sources[0].sources, *(sum(sums[1:], sums[0]) for sums in zip(*parts, strict=True)))
        self.copies = thinned(sources[0], originals)[1]
        if originals:
            self._revise(originals=originals)

    def _each(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        return run_all(self.client, function, ((plan, *arguments) for plan in self.plans))

    def _revise(self, **changes: Any) -> None:
        self.client.run(partition.forget, self.run, on_error="ignore")
        self.plans = [self.client.submit(replace, plan, **changes, pure=False) for plan in self.plans]

    def _moments(self) -> Moments:
        parts = self._each(partition.moments)
        sums, products = (np.sum(part, axis=0) / self.layout.n_rows for part in zip(*parts, strict=True))
        if products.ndim == 1:
            return Moments(sums, np.maximum(products - sums**2, 0), None)
        return Moments.of_covariance(sums, products - np.outer(sums, sums))

    def search(self) -> SearchResult:
        if self.sample is not None:
            self._read_as_the_sample_is(self.sample)
        if self.settings.alpha is not None:
            return SearchResult([Recipe(self.settings.model, penalty=self.settings.alpha)], {})
        if self.pilot is not None:
            weak = [one for one in self.pilot.recipes if not one.exact_only]
            return SearchResult(weak or [replace(self.pilot.recipes[0], exact_only=False, weight=0.0)], {})
        logger.info("Choosing alpha on the largest file")
        largest = self.plans[int(self.layout.sizes.argmax())]
        found: SearchResult = run_all(self.client, partition.best_recipes, [(largest, self.settings)])[0]
        return found

    def _read_as_the_sample_is(self, sample: Problem) -> None:
        if self.settings.alpha is None and not self.layout.columns:
            logger.info("Fitting a sample")
            self.pilot = procedure.fit(sample)
        learnt = learnt_from(sample.evidence, sample.likelihood.channels)
        # Copies were found on all the rows.
        facts = {
            name: {key: value for key, value in one.numbers.items() if key != "copies"} for name, one in learnt.items()
        }
        if any(facts.values()):
            self._revise(facts=facts)
        if sample.evidence.of(PseudoLabels):
            self._revise(target_totals=np.sum(self._each(partition.target_totals), axis=0))

    def calibrated(self, state: FitState) -> FitState:
        """With what the sample's exact labels chose: their own model, a bias, and the voters' weights."""
        if (pilot := self.pilot) is None:
            return state
        assert isinstance(pilot.predictor, Blend) and isinstance(state.predictor, Blend)
        own = [
            (recipe, member)
            for recipe, member in zip(pilot.recipes, pilot.predictor.members, strict=True)
            if recipe.exact_only
        ]
        recipes = state.recipes + [one for one, _ in own]
        members = state.predictor.members + [one for _, one in own]
        predictor = Blend([recipe.weight for recipe in recipes], members)
        return replace(
            state,
            recipes=recipes,
            predictor=predictor,
            calibration=pilot.calibration,
            label_model=replace(pilot.label_model, sources=state.sources),
            baseline=pilot.baseline,
        )

    def objective(self, found: SearchResult) -> Objective:
        if found.recipes[0].model == "kernel":
            self._map_features(found.recipes[0].size)
        objective = PartitionedObjective(
            self.client, self.plans, self.layout, self.placement.spanning, len(self.moments.mean)
        )
        self.evidence = objective.evidence.with_sources([*objective.evidence.sources, *self.layout.sources])
        stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in self.files]
        facts = stamps, self.encoder.names, self.classes, found.recipes, self.settings.seed, objective.total_masses
        identity = hashlib.sha256(repr([facts, *map(fingerprint, self.layout.sources)]).encode()).hexdigest()
        self._learner = PartitionedLearner(
            self.moments, self.dtype, self.feature_map, Checkpoint(self.checkpoint, identity)
        )
        return objective

    def _map_features(self, width: float) -> None:
        n_rows, ends = self.layout.n_rows, np.cumsum(self.layout.sizes)
        chosen = landmark_rows(n_rows, n_landmarks(min(n_rows, 1_000_000)), self.settings.rng(Stream.KERNEL))
        rows = [chosen[(start <= chosen) & (chosen < end)] - start for start, end in pairwise([0, *ends])]
        landmarks = np.vstack(run_all(self.client, partition.encoded_rows, zip(self.plans, rows, strict=True)))
        self.feature_map = Nystrom.on(landmarks, gamma_for(self.moments.total_variance, width))
        self._revise(feature_map=self.feature_map)
        self.moments = self._moments()

    def predictor(self, recipe: Recipe, fitter: Fitter) -> Predictor:
        return fitter.predictor()

    def learner(self, recipe: Recipe) -> Learner:
        return self._learner

    def outcome(self, found: SearchResult, fitters: list[Fitter], channels: Channels) -> Outcome:
        """The rows stay on the workers."""
        none = np.zeros((0, len(self.classes)))
        return Outcome(none, none, found.calibration, LabelModel.of_channels(self.evidence, channels))

    def digest(self) -> str:
        return ""

    def findings(self) -> list[Finding]:
        """A row source's warning stands where no file that has the source is free of it."""
        others = [one if one.is_balance else one.select(np.arange(min(len(one), 1))) for one in self.layout.sources]
        parts = self._each(partition.findings, others)
        found = [copy.finding for copy in self.copies]
        for one in dict.fromkeys(finding for part in parts for finding in part):
            if all(one in part for part in parts if any(other.source == one.source for other in part)):
                found.append(one)
        return found + self.evidence.findings()
