"""The rows of the table: each setting, its sets, its peers and its targets."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.accuracy import real, simulated


@dataclass(frozen=True)
class Row:
    """The measure is averaged over `cases`. `quick` rows also run in the quick mode, on fewer folds and draws."""

    setting: str
    name: str
    protocol: Callable
    cases: tuple
    measure: str
    peers: tuple
    must: float | None = None
    aim: float | None = None
    ceiling: bool = True
    quick: bool = False


def _rows():
    for name, must, aim in [("lost", 0.73, 0.80), ("msrcv2", 0.53, 0.60), ("birdsong", 0.72, 0.76)]:
        yield Row(
            "Candidate labels",
            name,
            real.candidate_labels,
            (name,),
            "accuracy",
            ("naive logistic",),
            must,
            aim,
            quick=name == "lost",
        )
    five = ("musk1", "musk2", "elephant", "fox", "tiger")
    yield Row("Bags", "mean of five sets", real.bags, five, "AUC", ("MILES", "naive logistic"), 0.87, 0.91, False)
    yield Row(
        "Bags, rows scored",
        "brown_creeper",
        real.bags,
        ("brown_creeper",),
        "AUC",
        ("naive logistic",),
        0.90,
        0.94,
        quick=True,
    )
    crowd = ("crowd-kit DawidSkene", "crowd-kit OneCoinDawidSkene", "crowd-kit MajorityVote")
    four = ("bluebirds", "rte", "dog", "web")
    yield Row("Votes alone", "mean of four sets", real.votes, four, "label accuracy", crowd, 0.87, 0.89, False, True)
    for name, musts, aims in [("music", (0.81, 0.68), (0.85, 0.73)), ("labelme", (0.83, 0.77), (0.87, 0.82))]:
        for measure, must, aim in zip(("label accuracy", "accuracy"), musts, aims, strict=True):
            yield Row("Votes and features", name, real.votes, (name,), measure, crowd, must, aim, quick=name == "music")
    for size, must, aim in [(8, 0.91, 0.925), (64, 0.89, 0.91), (512, 0.83, 0.88)]:
        yield Row(
            "Proportions", f"adult, bags of {size}", real.proportions, (size,), "AUC", ("mean matching",), must, aim
        )
    for name, must, aim in [("eco_census", 0.065, 0.05), ("eco_reg", 0.13, 0.08), ("eco_senc", None, None)]:
        yield Row(
            "Two margins", name, real.two_margins, (name,), "error", ("Goodman, projected",), must, aim, False, True
        )
    graph = ("graphlearning Poisson MBO", "graphlearning Laplace", "self-training", "logistic")
    for name, count, must, aim in [
        ("digits", 10, 0.10, 0.05),
        ("ssl_Digit1", 10, 0.04, 0.018),
        ("ssl_USPS", 100, 0.045, 0.033),
        ("ssl_COIL", 100, 0.22, 0.08),
        ("ssl_g241c", 100, 0.22, 0.14),
        ("ssl_BCI", 100, 0.30, 0.25),
    ]:
        yield Row(
            "Few labels and the balance",
            f"{name}, {count} labels",
            real.few_labels,
            ((name, count),),
            "error",
            graph,
            must,
            aim,
            quick=name == "ssl_BCI",
        )
    for name, must, aim in [("digits", 0.93, 0.96), ("pendigits", 0.88, 0.93)]:
        yield Row(
            "Clustering",
            name,
            real.clustering,
            (name,),
            "accuracy",
            ("spectral", "k-means"),
            must,
            aim,
            quick=name == "digits",
        )
    for name in ("digits", "pendigits", "adult"):
        like = ("cleanlab, trees",) if name == "adult" else ("cleanlab, logistic", "cleanlab, trees")
        for rate in (0.2, 0.4):
            for by_class in (False, True):
                title = f"{name}, {rate:.0%} {'by class' if by_class else 'uniform'}"
                yield Row("Label noise", title, simulated.label_noise, ((name, rate, by_class),), "accuracy", like)
    for name in ("breast_cancer", "pendigits", "adult"):
        for prior in (True, False):
            title = f"{name}, {'with' if prior else 'no'} prior"
            yield Row(
                "Positives only",
                title,
                simulated.positives_only,
                ((name, prior),),
                "accuracy",
                ("Elkan–Noto",),
                quick=name == "breast_cancer",
            )
    alone = ("exact labels alone", "noisy labels alone", "counts alone")
    for name in ("digits", "pendigits", "adult"):
        yield Row("Mixed sources", name, simulated.mixed, (name,), "accuracy", alone)


ROWS = list(_rows())
