"""The evidence about one batch of rows, at a cost that does not grow with the other rows."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from dimly.arrays import Array, first
from dimly.supervision.evidence import Evidence
from dimly.supervision.groups import Groups
from dimly.supervision.source import Source


class BatchEvidence:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self._by_row = [sparse.csr_array(source.membership(evidence.n_rows).T) for source in evidence.sources]

    def of(self, rows: Array) -> Evidence:
        parts = zip(self.evidence.sources, self._by_row, strict=True)
        return Evidence(
            len(rows), self.evidence.classes, tuple(self._part(source, by_row[rows], rows) for source, by_row in parts)
        )

    def _part(self, source: Source, by_row: Any, rows: Array) -> Source:
        if source.is_balance:
            return (
                source
                if source.weight is None
                else replace(source, weight=source.weight * len(rows) / self.evidence.n_rows)
            )
        if source.rows is not None:
            return replace(source.select(by_row.indices), rows=np.flatnonzero(np.diff(by_row.indptr)))
        statements, number = np.unique(by_row.indices, return_inverse=True)
        whole = source.select(statements)
        assert whole.groups is not None
        inside = Groups(
            sparse.csr_array((by_row.data, number, by_row.indptr), (len(rows), len(statements))).T, whole.groups.ids
        )
        cut = inside.row_counts != whole.groups.row_counts
        avoidable = cut & (whole.groups.row_counts <= len(rows))
        if avoidable.any():
            raise whole.refusal(
                first(avoidable), "this batch cuts the group. Draw batches with dimly.torch.GroupSampler."
            )
        return whole.on_sample(inside) if cut.any() else replace(whole, groups=inside)
