"""Gathers the data of the Classes view: each class's size, and the renames and merges that can be undone."""

from collections import Counter
from typing import Any

from dimly.review.job_changes import was_merged
from dimly.review.session import ReviewSession


def class_sizes(session: ReviewSession) -> dict[str, Any]:
    """Return each class's numbers of rows and answers, and the former classes.

    "sizes" has [class, rows, answers] for each class. "former" has [old name, current name, whether it was merged].
    The number of rows is None until every row has a label.
    """
    with session.lock:
        checks, job = session.checks(), session.job
        n_rows, n_answers = Counter(session.current_labels().tolist()), Counter(session.labels(checks).values())
        were_classes = {name for event in checks.history.classes for name in event.names}
        former = [
            [old, new, was_merged(job, old, checks.history)] for old, new in job.rename.items() if old in were_classes
        ]
        # Until the first refit on these classes, most rows have no label to count.
        sizes = [[label, None if n_rows[""] else n_rows[label], n_answers[label]] for label in session.choices]
    return {"sizes": sizes, "former": former}
