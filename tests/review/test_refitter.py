"""A refit that fails does not end the refits."""

import os
import time
from pathlib import Path

import pytest

from dimly.review.refitter import Refitter


class Failing:
    """A project whose fit fails in the way that a file names."""

    def __init__(self, path):
        self.path = path

    def run(self, warm_start):
        if (text := self.path.read_text()) == "crash":
            os._exit(1)
        raise RuntimeError(text)

    @property
    def model(self):
        return self.run(True)


@pytest.mark.long
@pytest.mark.parametrize("first", ["no convergence", "crash"])
def test_the_next_refit_is_tried(tmp_path, monkeypatch, first):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    (path := tmp_path / "next").write_text(first)
    refitter, deadline = Refitter(Failing(path), path.read_text), time.monotonic() + 60
    try:
        assert refitter.has_rows.wait(60) and "The last refit failed" in refitter.latest.error
        path.write_text("tried again")
        while "tried again" not in refitter.latest.error:
            assert time.monotonic() < deadline
            time.sleep(0.05)
    finally:
        refitter.close()
