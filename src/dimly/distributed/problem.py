"""Carry out the steps of a fit on the workers of a Dask cluster."""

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
from dimly.kinds.copies import drop_copied_votes, find_copied_voters
from dimly.label_model.model import LabelModel
from dimly.label_model.recall import learnt_by_source
from dimly.models.base import Blend, Fitter, Learner, Predictor
from dimly.models.coordinates import Moments
from dimly.models.kernel import Nystrom, gamma_for, landmark_rows, n_landmarks
from dimly.objective.compiled import Objective
from dimly.progress import logger
from dimly.supervision.evidence import fingerprint
from dimly.supervision.roles import PseudoLabels, Tunable
from dimly.supervision.source import Channels


class PartitionedProblem(Problem):
    """A `Problem` whose rows and evidence are spread over files that the workers read."""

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
        """Send each file's plan to the workers, compute the features' moments, and detect duplicate voters.

        `sample` is the problem on a sample of the rows. It determines how the sources are interpreted and, if they all
        concern single rows, how they are weighted.
        """
        if choices := [
            choice for source in layout.sources if isinstance(source, Tunable) for choice in source.parameter_grid()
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
        # Submit the plans as tasks, so that they stay on the workers and Dask recomputes them if a worker dies.
        self.plans: list[Any] = [client.submit(replace, plan, pure=False) for plan in plans]
        self.moments = self._moments()
        self.feature_map: Nystrom | None = None
        sources, parts = zip(*self._map_partitions(partition.voters_overlaps), strict=True)
        originals = find_copied_voters(
            sources[0].sources, *(sum(sums[1:], sums[0]) for sums in zip(*parts, strict=True))
        )
        self.copies = drop_copied_votes(sources[0], originals)[1]
        if originals:
            self._update_plans(originals=originals)

    def _map_partitions(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Run `function(plan, *arguments)` for every partition, and return the results in order."""
        return run_all(self.client, function, ((plan, *arguments) for plan in self.plans))

    def _update_plans(self, **changes: Any) -> None:
        """Change fields of every partition's plan, and clear the workers' cached partitions."""
        self.client.run(partition.clear_cache, self.run, on_error="ignore")
        self.plans = [self.client.submit(replace, plan, **changes, pure=False) for plan in self.plans]

    def _moments(self) -> Moments:
        """Return the features' moments over all partitions."""
        parts = self._map_partitions(partition.moments)
        sums, products = (np.sum(part, axis=0) / self.layout.n_rows for part in zip(*parts, strict=True))
        if products.ndim == 1:
            return Moments(sums, np.maximum(products - sums**2, 0), None)
        return Moments.of_covariance(sums, products - np.outer(sums, sums))

    def search(self) -> SearchResult:
        """Choose the recipes: from the user's `alpha`, else from a fit to the sample, else on the largest file."""
        if self.sample is not None:
            self._learn_from_sample(self.sample)
        if self.settings.alpha is not None:
            return SearchResult([Recipe(self.settings.model, penalty=self.settings.alpha)], {})
        if self.pilot is not None:
            weak = [recipe for recipe in self.pilot.recipes if not recipe.exact_only]
            return SearchResult(weak or [replace(self.pilot.recipes[0], exact_only=False, weight=0.0)], {})
        logger.info("Choosing alpha on the largest file")
        largest = self.plans[int(self.layout.sizes.argmax())]
        result: SearchResult = run_all(self.client, partition.best_recipes, [(largest, self.settings)])[0]
        return result

    def _learn_from_sample(self, sample: Problem) -> None:
        """Send the workers the source parameters learnt on the sample, and the pseudo-label totals of all files.

        Without a fixed `alpha` or group sources, this also fits the `pilot` model to the sample.
        """
        if self.settings.alpha is None and not self.layout.columns:
            logger.info("Fitting a sample")
            self.pilot = procedure.fit(sample)
        learnt = learnt_by_source(sample.evidence, sample.likelihood.channels)
        # Duplicate voters were already detected on all the rows, so ignore those of the sample.
        facts = {
            name: {key: value for key, value in source_state.numbers.items() if key != "copies"}
            for name, source_state in learnt.items()
        }
        if any(facts.values()):
            self._update_plans(facts=facts)
        if sample.evidence.of(PseudoLabels):
            self._update_plans(target_totals=np.sum(self._map_partitions(partition.target_totals), axis=0))

    def with_pilot_calibration(self, state: FitState) -> FitState:
        """Return the state with what the pilot fit learnt from the sample's exact labels.

        That is any model fitted to the exact labels alone, the calibration, and the voters' weights.
        """
        if (pilot := self.pilot) is None:
            return state
        assert isinstance(pilot.predictor, Blend) and isinstance(state.predictor, Blend)
        exact_only = [
            (recipe, member)
            for recipe, member in zip(pilot.recipes, pilot.predictor.members, strict=True)
            if recipe.exact_only
        ]
        recipes = state.recipes + [recipe for recipe, _ in exact_only]
        members = state.predictor.members + [member for _, member in exact_only]
        predictor = Blend([recipe.weight for recipe in recipes], members)
        return replace(
            state,
            recipes=recipes,
            predictor=predictor,
            calibration=pilot.calibration,
            label_model=replace(pilot.label_model, sources=state.sources),
            baseline=pilot.baseline,
        )

    def objective(self, selection: SearchResult) -> Objective:
        """Return the partitioned objective for the final fit, and set up the learner and its checkpoint."""
        if selection.recipes[0].model == "kernel":
            self._fit_feature_map(selection.recipes[0].size)
        objective = PartitionedObjective(
            self.client, self.plans, self.layout, self.placement.spanning, len(self.moments.mean)
        )
        self.evidence = objective.evidence.with_sources([*objective.evidence.sources, *self.layout.sources])
        stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in self.files]
        # The user's functions may read the same files in another way, so the features and statements count too.
        content = self.moments.mean.round(6).tolist(), [summary.fingerprints for summary in objective.summaries]
        facts = stamps, content, self.encoder.names, self.classes, selection.recipes, self.settings.seed
        identity = hashlib.sha256(repr([facts, *map(fingerprint, self.layout.sources)]).encode()).hexdigest()
        self._learner = PartitionedLearner(
            self.moments, self.dtype, self.feature_map, Checkpoint(self.checkpoint, identity)
        )
        return objective

    def _fit_feature_map(self, width: float) -> None:
        """Fit a Nyström feature map to landmarks from all partitions, and have the workers apply it."""
        n_rows, ends = self.layout.n_rows, np.cumsum(self.layout.sizes)
        chosen = landmark_rows(n_rows, n_landmarks(min(n_rows, 1_000_000)), self.settings.rng(Stream.KERNEL))
        rows = [chosen[(start <= chosen) & (chosen < end)] - start for start, end in pairwise([0, *ends])]
        landmarks = np.vstack(run_all(self.client, partition.encoded_rows, zip(self.plans, rows, strict=True)))
        self.feature_map = Nystrom.from_landmarks(landmarks, gamma_for(self.moments.total_variance, width))
        self._update_plans(feature_map=self.feature_map)
        self.moments = self._moments()

    def predictor(self, recipe: Recipe, fitter: Fitter) -> Predictor:
        """Return the fitter's predictor, which uses all the encoded columns."""
        return fitter.predictor()

    def learner(self, recipe: Recipe) -> Learner:
        """Return the one partitioned learner, whatever the recipe."""
        return self._learner

    def compute_outcome(self, selection: SearchResult, fitters: list[Fitter], channels: Channels) -> Outcome:
        """Return the calibration and the label model, but no per-row results, since the rows stay on the workers."""
        no_rows = np.zeros((0, len(self.classes)))
        return Outcome(no_rows, no_rows, selection.calibration, LabelModel.of_channels(self.evidence, channels))

    def digest(self) -> str:
        """Return an empty string, since the rows of a partitioned fit are not hashed."""
        return ""

    def findings(self) -> list[Finding]:
        """Return the findings about duplicate voters and about the sources.

        A finding about a single-row source is kept only if it appears in every file that has statements of that
        source.
        """
        others = [
            source if source.is_balance else source.select(np.arange(min(len(source), 1)))
            for source in self.layout.sources
        ]
        parts = self._map_partitions(partition.findings, others)
        kept = [copy.finding for copy in self.copies]
        for name in dict.fromkeys(name for part in parts for name in part):
            first, *rest = (part[name] for part in parts if name in part)
            kept += [finding for finding in first if all(finding in found for found in rest)]
        return kept + self.evidence.findings()
