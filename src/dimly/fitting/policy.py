"""The constants that steer a fit, each with its reason. Budgets count work and not seconds, so that a seed repeats."""

from enum import IntEnum
from typing import NamedTuple


class Stream(IntEnum):
    """A random stream for each purpose, so that one choice does not disturb another's draws."""

    KERNEL, GRAPH, FOLDS, SAMPLE, RESTARTS, CLUSTERING, WORTH, QUERIES = 1, 2, 3, 4, 5, 6, 8, 9


# Temperatures. From a cold start, both principles lock in their first guess.
HOT_START = (2.0, 1.5, 1.2, 1.0)
COOLING = (1.0, 0.9, 0.8, 0.6, 0.3, 0.0)
# Relative gains at which a fit stops: rough ranks models, and fine gives the same result from any start.
ROUGH, FINE, ROUGH_ITERATIONS = 3e-5, 1e-10, 200
# A warm refit starts near its end, and is there to be quick.
WARM = 1e-6
# Entropy is almost flat near zero weights, and a rough fit would stop there.
ENTROPY_TOLERANCE = ROUGH / 100
# The balance's weight, relative to all unlabelled rows together. Without it, one class takes them all.
BALANCE_WEIGHT = 5.0
# Unlabelled rows weigh more as the statements grow, up to 1 at this many, since few statements are easily drowned.
FULL_ENTROPY_STATEMENTS, LEAST_ENTROPY_WEIGHT = 3600, 0.05
# Under this share of unlabelled rows, they cannot move a boundary. Past the other, a graph is the best guess.
SOME_UNLABELLED, MOSTLY_UNLABELLED = 0.2, 0.5
# So few groups leave local minima that are worth some random starts.
FEW_GROUPS, RESTARTS = 50, 3
# EM alternates short steps of channels and model, until no probability moves by EM_SETTLED.
EM_ROUNDS, EM_STEPS, EM_ITERATIONS, EM_SETTLED = 40, 3, 10, 2e-3

# Past this many rows local minima are rare. The search sees at most this many rows times classes.
MANY_ROWS, SEARCH_CELLS, LEAST_SEARCH_ROWS, LEAST_SEARCH_UNITS = 40_000, 1_000_000, 2000, 40
# With fewer statements, labels, or labels a class, held-out evidence cannot tell models apart.
LEAST_STATEMENTS, LEAST_LABELS, LEAST_LABELS_A_CLASS = 16, 24, 4
# Threads get in each other's way under these rows times classes; groups take many small steps.
THREADED_CELLS, THREADED_GROUP_CELLS = 3000, 20_000
# Trees and graphs need rows; trees grow one for each class; and on wide sparse rows the linear model wins.
LEAST_FLEXIBLE_ROWS, TREE_CLASSES, TREE_CELLS, WIDE_COLUMNS = 200, 30, 5000, 1000
# Vectors beside more columns than this stay sparse, for memory.
DENSE_COLUMNS = 4096
# A noisier channel must be better by this many standard errors.
NOISE_ERRORS = 2.5
# Boosting is dropped on the way, once even this many more of its last gain would not catch up.
BOOSTING_PATIENCE, LEAST_BOOSTING_STEPS = 1.5, 3
# A path is noisy at first, above all with few units and rows, where a cheap model walks most of it.
LEAST_STEPS, LEAST_CHEAP_STEPS, FEW_UNITS, FEW_FOLD_ROWS = 4, 7, 200, 500
# It ends this many steps past its best, or once a step gains only such a share of a span of some nats.
STEPS_PAST_BEST, LEVEL_SHARES, LEAST_SPAN = 3, (0.01, 0.03), 5
# The smoothest penalty within these standard errors of the best wins. A rescaled model needs less caution.
NEARLY_BEST, NEARLY_BEST_RESCALED = 0.5, 0.1
# The standard errors that make a difference clear.
CLEAR_ERRORS = 2

# Scores are rescaled within these limits, on a grid of logarithms.
LEAST_SCALE, MOST_SCALE, SCALE_STEP = 0.03, 3.0, 0.25
# A model with less of a blend is not worth its fit. A share grows by a step while that gains a nat.
LEAST_SHARE, SHARE_STEP, SHARE_STEPS = 0.1, 0.25, 3
# Held-out likelihood is only a guide to accuracy. A share fades over these standard errors, and ends at those.
BLEND_ERRORS, HOPELESS_ERRORS = 2.0, 5.0
# With fewer rows a class, a fold may lose one for good, so the final fit does not start from a fold's.
WARM_ROWS_A_CLASS = 100
# A lone source's channel is found on ever sharper scores, until they are some nats past the best.
SHARPENINGS, SHARPENING_STEPS, SHARPENING_NATS = (1.0, 1.25, 1.6, 2.0, 2.6, 3.4, 4.5, 6.0), 15, 3
# The folds are then fitted again under it, until no probability moves this much.
LONE_SETTLED = 0.03
# Noise and doubt look alike, so these shares of that channel's errors are tried first.
LESS_NOISE = (0.05, 0.5)
# Overlapping classes have over a quarter of their rows within half the median margin. Under this share they lie apart.
NEAR_BOUNDARY, APART_NATS, CONTINUOUS_VALUES = 0.2, 2.0, 10
# Identical rows share a fold, unless they are so common that they are kinds of row and no repeats.
LEAST_DISTINCT, LEAST_DISTINCT_SHARE, MOST_REPEATS_SHARE = 30, 0.19, 0.05

# Held-out rules cannot choose a penalty, and a weak one only memorises their keywords: this times the default.
RULES_PENALTY = 16.0
# A balance sets the shares of predicted classes, so scores are sharpened to this spread while they are shifted.
BALANCE_SHARPNESS, BALANCE_STEPS = 10.0, 200
# Fewer exact labels cannot judge, and more would only cost time.
LEAST_CALIBRATION_ROWS, MOST_CALIBRATION_ROWS, LABEL_FOLDS = 8, 5000, 5
# Precisions of the judge's priors. Some dozens of labels can move a model's weight or a source's, but hardly a voter's.
MODEL_PRECISION, MODEL_BIAS_PRECISION = 1.0, 1.0
USUAL_PRECISION, VOTE_BIAS_PRECISION, VOTER_TIES = 1.0, 3.0, (20.0, 2.0)
# Labels on picked rows say little of the classes' shares.
PICKED_BIAS_PRECISION = 30.0
# Fewer could not show that voters should be told apart.
LEAST_TIE_LABELS = 40
# A model with less weight from the judge is not worth its fit.
LEAST_STACKED_WEIGHT = 0.02
# In a clustering, the pairs together weigh this many times the rows, but none more than the second number of them.
PAIRS_SHARE, MOST_PAIR_WEIGHT = 1.0, 50.0


class Budget(NamedTuple):
    """How much the search tries. The defaults are the normal effort."""

    # It sees at most this many rows: more would hardly change the ranking.
    rows: int = 40_000
    # Up to this many rows with evidence there are five folds, and beyond it fewer are as steady. Groups get three.
    five_fold_rows: int = 500
    fewer_folds: int = 3
    # Models are compared on as few folds as hold this many units, but on no more than two.
    racing_units: int = 1000
    # The relative gains at which a fit stops: while models are ranked, and at the end.
    rough: float = 1e-4
    fine: float = 3e-6
    kernel_widths: tuple[float, ...] = (1.0, 0.5)
    # A kernel's landmarks, and the principal components of them that the search uses.
    landmarks: int = 1000
    sketch: int = 250
    # Boosting takes this many times fewer and larger steps, and goes as far as this many rounds of small ones.
    step_factor: float = 1.6
    rounds: int = 550
    # A model is dropped once it is this many standard errors behind the best.
    outclassed: float = 2.5
    graph_points: int = 12_000
    # The penalty falls by 4 to this power at each step.
    stride: int = 1
    # How often the folds are fitted again under a lone source's channel.
    lone_rounds: int = 4
    # A clustering makes no more starts than this.
    starts: int = 10**6


EFFORTS = {
    "quick": Budget(
        rows=5000,
        five_fold_rows=0,
        fewer_folds=2,
        racing_units=200,
        rough=2e-3,
        fine=2e-4,
        kernel_widths=(0.7,),
        landmarks=300,
        sketch=100,
        step_factor=4.0,
        rounds=120,
        outclassed=0.0,
        graph_points=2000,
        stride=2,
        lone_rounds=2,
        starts=3,
    ),
    "normal": Budget(),
    "thorough": Budget(
        rows=100_000,
        five_fold_rows=5000,
        racing_units=10**9,
        rough=3e-5,
        fine=1e-8,
        kernel_widths=(1.0, 0.5, 0.3),
        sketch=1000,
        step_factor=1.0,
        graph_points=30_000,
    ),
}
