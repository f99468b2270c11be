"""One method on one case, timed, in a process of its own."""

import contextlib
import io
import logging
import time
import warnings
from functools import partial

import dimly


def run(job, folder, repeats, effort=None):
    protocol, method, case = job
    for name in ("WeakClassifier", "WeakClustering") if effort else ():
        setattr(dimly, name, partial(getattr(dimly, name), effort=effort))
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    start = time.perf_counter()
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            measures = protocol(method, folder, case, repeats)
    except ImportError as error:
        print(f"skipped {method}: {error}", flush=True)
        return None
    measures["seconds"] = time.perf_counter() - start
    print(case, method, *(f"| {name} {value:.3f}" for name, value in measures.items()), flush=True)
    return measures
