"""The rows of the table: each setting, its sets and its peers."""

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
    ceiling: bool = True
    quick: bool = False


def _rows():
    naive = ("naive logistic",)
    for name in ("lost", "msrcv2", "birdsong"):
        yield Row("Candidate labels", name, real.candidate_labels, (name,), "accuracy", naive, quick=name == "lost")
    five = ("musk1", "musk2", "elephant", "fox", "tiger")
    yield Row("Bags", "mean of five sets", real.bags, five, "AUC", ("MILES", *naive), False)
    yield Row("Bags, rows scored", "brown_creeper", real.bags, ("brown_creeper",), "AUC", naive, quick=True)
    crowd = ("crowd-kit DawidSkene", "crowd-kit OneCoinDawidSkene", "crowd-kit MajorityVote")
    four = ("bluebirds", "rte", "dog", "web")
    yield Row("Votes alone", "mean of four sets", real.votes, four, "label accuracy", crowd, False, True)
    for name in ("music", "labelme"):
        for measure in ("label accuracy", "accuracy"):
            yield Row("Votes and features", name, real.votes, (name,), measure, crowd, quick=name == "music")
    for size in (8, 64, 512):
        yield Row("Proportions", f"adult, bags of {size}", real.proportions, (size,), "AUC", ("mean matching",))
    for name in ("eco_census", "eco_reg", "eco_senc"):
        yield Row("Two margins", name, real.two_margins, (name,), "error", ("Goodman, projected",), False, True)
    graph = ("graphlearning Poisson MBO", "graphlearning Laplace", "self-training", "logistic")
    for name in ("digits", "ssl_Digit1", "ssl_USPS", "ssl_COIL", "ssl_g241c", "ssl_BCI"):
        count = 10 if name in ("digits", "ssl_Digit1") else 100
        title, quick = f"{name}, {count} labels", name == "ssl_BCI"
        yield Row("Few labels and the balance", title, real.few_labels, ((name, count),), "error", graph, quick=quick)
    for name in ("digits", "pendigits"):
        yield Row(
            "Clustering", name, real.clustering, (name,), "accuracy", ("spectral", "k-means"), quick=name == "digits"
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
