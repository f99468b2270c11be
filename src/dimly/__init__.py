"""dimly: one classifier for any mix of imperfect labels.

It implements *Degrees of supervision*, by Darío García-García and Robert C. Williamson (2011).
Names are imported on first use, so that the command line starts at once.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dimly.errors import DimlyError as DimlyError
from dimly.errors import DimlyWarning as DimlyWarning
from dimly.version import __version__ as __version__

_HOMES = {
    "diagnosis.diagnosis": ["Diagnosis", "diagnose"],
    "diagnosis.evaluation": ["evaluate"],
    "estimators.classifier": ["WeakClassifier"],
    "estimators.clustering": ["WeakClustering"],
    "estimators.persistence": ["load"],
    "estimators.scoring": ["information", "log_likelihood"],
    "estimators.validation": ["EvidenceKFold", "cross_val_predict"],
    "report.page": ["write_report"],
    "simplex.sets": ["AllowedSet", "Box", "Points"],
    "supervision.core": ["Supervision"],
    "supervision.groups": ["Groups", "from_margins"],
    "supervision.of_groups": ["counts", "presence", "proportions"],
    "supervision.of_rows": ["candidates", "coarse", "excluded", "labels", "positives", "unlabelled"],
    "supervision.of_shares": ["allowed", "balance", "intervals", "soft"],
    "supervision.of_votes": ["votes"],
}
_MODULES = ["distributed", "files", "losses", "torch"]
_HOME_OF = {name: module for module, names in _HOMES.items() for name in names}

if TYPE_CHECKING:
    from dimly import losses as losses
    from dimly.diagnosis.diagnosis import Diagnosis as Diagnosis
    from dimly.diagnosis.diagnosis import diagnose as diagnose
    from dimly.diagnosis.evaluation import evaluate as evaluate
    from dimly.estimators.classifier import WeakClassifier as WeakClassifier
    from dimly.estimators.clustering import WeakClustering as WeakClustering
    from dimly.estimators.persistence import load as load
    from dimly.estimators.scoring import information as information
    from dimly.estimators.scoring import log_likelihood as log_likelihood
    from dimly.estimators.validation import EvidenceKFold as EvidenceKFold
    from dimly.estimators.validation import cross_val_predict as cross_val_predict
    from dimly.report.page import write_report as write_report
    from dimly.simplex.sets import AllowedSet as AllowedSet
    from dimly.simplex.sets import Box as Box
    from dimly.simplex.sets import Points as Points
    from dimly.supervision.core import Supervision as Supervision
    from dimly.supervision.groups import Groups as Groups
    from dimly.supervision.groups import from_margins as from_margins
    from dimly.supervision.of_groups import counts as counts
    from dimly.supervision.of_groups import presence as presence
    from dimly.supervision.of_groups import proportions as proportions
    from dimly.supervision.of_rows import candidates as candidates
    from dimly.supervision.of_rows import coarse as coarse
    from dimly.supervision.of_rows import excluded as excluded
    from dimly.supervision.of_rows import labels as labels
    from dimly.supervision.of_rows import positives as positives
    from dimly.supervision.of_rows import unlabelled as unlabelled
    from dimly.supervision.of_shares import allowed as allowed
    from dimly.supervision.of_shares import balance as balance
    from dimly.supervision.of_shares import intervals as intervals
    from dimly.supervision.of_shares import soft as soft
    from dimly.supervision.of_votes import votes as votes
else:
    __all__ = ["DimlyError", "DimlyWarning", *_HOME_OF]

    def __getattr__(name: str) -> Any:
        if name in _MODULES:
            return import_module(f"dimly.{name}")
        if name not in _HOME_OF:
            raise AttributeError(f"module 'dimly' has no attribute {name!r}")
        return getattr(import_module(f"dimly.{_HOME_OF[name]}"), name)

    def __dir__() -> list[str]:
        return sorted([*__all__, "files", "losses", "__version__"])
