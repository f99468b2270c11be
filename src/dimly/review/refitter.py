"""Keeps an assessment up to date. The refits run in a process of their own, so that the page never waits.

That process is started afresh. `multiprocessing` would run the caller's own script again in it.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from queue import SimpleQueue
from typing import IO, Any, cast

from dimly.errors import DimlyError, on_command_line
from dimly.parallel import single_threaded
from dimly.review.assessment import Assessment, assess
from dimly.review.owner import Owner

# Another program may add answers too, so the files are looked at this often, in seconds.
_GLANCE = 0.3
_FAILED = "The last refit failed ({}). Answers are still saved, and the next one is followed by a new refit."


class Refitter:
    """Whenever `stamp()` has changed, the project is fitted again with a warm start."""

    def __init__(self, project: Owner, stamp: Callable[[], Any]) -> None:
        self.latest, self.has_rows = Assessment({}), threading.Event()
        self._project, self._stamp, self._fitted, self._stopped = project, stamp, object(), threading.Event()
        self._process, self._replacing = _started(), threading.Lock()
        threading.Thread(target=self._keep_up, daemon=True).start()

    @property
    def is_behind(self) -> bool:
        return not self._stopped.is_set() and self._stamp() != self._fitted

    def _keep_up(self) -> None:
        """Refit after each change. A process that has died is replaced, and the next change is tried afresh."""
        is_new = True
        while not self._stopped.wait(0 if self.is_behind else _GLANCE):
            if (stamp := self._stamp()) == self._fitted:
                continue
            try:
                for message in [self._project, True] if is_new else [True]:
                    _send(message, cast(IO[bytes], self._process.stdin))
                while (assessment := pickle.load(cast(IO[bytes], self._process.stdout))) is not None:
                    self._take(assessment)
                is_new = False
            except (EOFError, OSError, ValueError, pickle.UnpicklingError):
                self._take(Assessment({}, error=_FAILED.format("its process ended")))
                with self._replacing:
                    _end(self._process)
                    self._process, is_new = self._process if self._stopped.is_set() else _started(), True
            self._fitted = stamp

    def _take(self, new: Assessment) -> None:
        """Keep a new assessment, with whatever it lacks from the last one about the same rows."""
        old = self.latest if new.about in (None, self.latest.about) else Assessment({})
        new = new._replace(hints=new.hints or old.hints)
        self.latest = Assessment._make(kept if part is None else part for part, kept in zip(new, old, strict=True))
        self.has_rows.set()

    def close(self) -> None:
        with self._replacing:
            self._stopped.set()
            _end(self._process)


def _started() -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", "-c", f"from {__name__} import refit_on_request; refit_on_request()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), process:
        process.terminate()


def _send(message: Any, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def refit_on_request() -> None:
    """Read a project from standard input. For each request there, send its assessments, and then None."""
    replies, requests = os.fdopen(os.dup(1), "wb"), SimpleQueue[bool]()
    # Whatever a library prints must not get among the replies.
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    warnings.simplefilter("ignore")
    if hasattr(os, "nice"):
        os.nice(10)
    project, is_first = pickle.load(sys.stdin.buffer), True
    threading.Thread(target=_listen_until_the_server_ends, args=[requests], daemon=True).start()
    with single_threaded():
        while requests.get():
            try:
                for assessment in assess(project, is_first):
                    _send(assessment, replies)
            except DimlyError as error:
                _send(Assessment({}, error=on_command_line(error)), replies)
            except Exception as error:  # Each numerical library has errors of its own.
                _send(Assessment({}, error=_FAILED.format(error)), replies)
                # A copy has no warm start, which may have been the cause.
                project = copy(project)
            _send(None, replies)
            is_first = False


def _listen_until_the_server_ends(requests: SimpleQueue[bool]) -> None:
    with suppress(EOFError):
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    os._exit(0)
