"""Classes that no statement tells apart."""

import hashlib
from collections import defaultdict

import numpy as np

from dimly.arrays import Label
from dimly.supervision.evidence import Evidence


def indistinguishable_classes(evidence: Evidence) -> list[list[Label]]:
    """Classes of which every statement says the same, so that swapping them would fit exactly as well."""
    tables = [table for source in evidence.sources for table in source.by_class()]
    alike = defaultdict(list)
    for k, label in enumerate(evidence.classes):
        columns = b"".join(np.nan_to_num(table[:, k].astype(float), nan=-1e300).tobytes() for table in tables)
        alike[hashlib.sha256(columns).digest()].append(label)
    return [labels for labels in alike.values() if len(labels) > 1]
