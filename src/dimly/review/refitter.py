"""Keeps an assessment up to date in the background."""

import multiprocessing
import threading
from collections.abc import Callable
from typing import Any

from dimly.errors import DimlyError, on_command_line
from dimly.review.assessment import Assessment, Task, work

# Another program may add answers too, so the files are looked at this often, in seconds.
_GLANCE = 0.3


class Refitter:
    """Whenever `stamp()` has changed, the model is fitted again for `task()`."""

    def __init__(self, model: Any, X: Any, stamp: Callable[[], Any], task: Callable[[], Task]) -> None:
        self.latest, self.has_rows = Assessment({}), threading.Event()
        self._stamp = stamp
        self._task = task
        self._fitted = object()
        self._stopped = threading.Event()
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=work, args=(theirs, model, X), daemon=True)
        self._process.start()
        theirs.close()
        threading.Thread(target=self._keep_up, daemon=True).start()

    @property
    def is_behind(self) -> bool:
        return self._process.is_alive() and self._stamp() != self._fitted

    def _keep_up(self) -> None:
        try:
            while not self._stopped.wait(0 if self.is_behind else _GLANCE):
                if (stamp := self._stamp()) != self._fitted:
                    self._refit()
                    self._fitted = stamp
        except (EOFError, OSError):
            self._take(Assessment({}, error="The background refit has stopped. Answers are still saved."))

    def _refit(self) -> None:
        try:
            self._pipe.send(self._task())
        except DimlyError as error:
            self._take(Assessment({}, error=on_command_line(error)))
            return
        while (assessment := self._pipe.recv()) is not None:
            self._take(assessment)

    def _take(self, new: Assessment) -> None:
        """What is not known anew stays as it was."""
        new = new._replace(hints=new.hints or self.latest.hints)
        self.latest = Assessment._make(old if one is None else one for one, old in zip(new, self.latest, strict=True))
        self.has_rows.set()

    def close(self) -> None:
        self._stopped.set()
        self._process.terminate()
        self._process.join()
