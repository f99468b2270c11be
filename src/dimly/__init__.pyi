from . import distributed as distributed, files as files, losses as losses, torch as torch
from .diagnosis.accuracy.evaluation import evaluate as evaluate
from .diagnosis.comparison import Comparison as Comparison
from .diagnosis.diagnose import diagnose as diagnose
from .diagnosis.diagnosis import Diagnosis as Diagnosis
from .errors import DimlyError as DimlyError, DimlyWarning as DimlyWarning
from .estimators.classifier import WeakClassifier as WeakClassifier
from .estimators.clustering import WeakClustering as WeakClustering
from .estimators.multilabel import WeakMultiLabelClassifier as WeakMultiLabelClassifier
from .estimators.persistence import load as load
from .estimators.predictions import drift as drift
from .estimators.scoring import information as information, log_likelihood as log_likelihood
from .estimators.validation import EvidenceKFold as EvidenceKFold, cross_val_predict as cross_val_predict
from .jobs.result import Result as Result
from .kinds.ballots import votes as votes
from .kinds.bounds import allowed as allowed, balance as balance, intervals as intervals, soft as soft
from .kinds.class_sets import candidates as candidates, coarse as coarse, excluded as excluded
from .kinds.counts import counts as counts, proportions as proportions
from .kinds.descriptions import descriptions as descriptions
from .kinds.keywords import keywords as keywords
from .kinds.labels import labels as labels, unlabelled as unlabelled
from .kinds.pairs import pairs as pairs
from .kinds.positives import positives as positives
from .kinds.presence import presence as presence
from .kinds.rules import rules as rules
from .labelling.chat import ChatModel as ChatModel
from .labelling.label import label as label
from .labelling.outcome import Labelling as Labelling
from .monitoring.drift import Drift as Drift
from .project.project import Project as Project
from .project.status import Status as Status
from .report.page import write_report as write_report
from .simplex.sets import AllowedSet as AllowedSet, Box as Box, Points as Points
from .supervision.core import Supervision as Supervision
from .supervision.groups import Groups as Groups, from_margins as from_margins
from .version import __version__ as __version__
