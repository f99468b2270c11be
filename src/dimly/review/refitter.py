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
from queue import SimpleQueue
from typing import IO, Any

from dimly.errors import DimlyError, on_command_line
from dimly.parallel import single_threaded
from dimly.review.assessment import Assessment, assess
from dimly.review.owner import Owner

# Another program may add answers too, so the files are looked at this often, in seconds.
_GLANCE = 0.3


class Refitter:
    """Whenever `stamp()` has changed, the project is fitted again with a warm start."""

    def __init__(self, project: Owner, stamp: Callable[[], Any]) -> None:
        self.latest, self.has_rows = Assessment({}), threading.Event()
        self._project, self._stamp, self._fitted, self._stopped = project, stamp, object(), threading.Event()
        command = [sys.executable, "-P", "-c", f"from {__name__} import refit_on_request; refit_on_request()"]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        threading.Thread(target=self._keep_up, args=[self._process.stdin, self._process.stdout], daemon=True).start()

    @property
    def is_behind(self) -> bool:
        return self._process.poll() is None and self._stamp() != self._fitted

    def _keep_up(self, requests: IO[bytes], replies: IO[bytes]) -> None:
        with suppress(EOFError, OSError, pickle.UnpicklingError), requests, replies:
            _send(self._project, requests)
            while not self._stopped.wait(0 if self.is_behind else _GLANCE):
                if (stamp := self._stamp()) != self._fitted:
                    _send(True, requests)
                    while (assessment := pickle.load(replies)) is not None:
                        self._take(assessment)
                    self._fitted = stamp
        self._take(Assessment({}, error="The background refit has stopped. Answers are still saved."))

    def _take(self, new: Assessment) -> None:
        """Keep a new assessment, with whatever it lacks from the last one about the same rows."""
        old = self.latest if new.about in (None, self.latest.about) else Assessment({})
        new = new._replace(hints=new.hints or old.hints)
        self.latest = Assessment._make(kept if part is None else part for part, kept in zip(new, old, strict=True))
        self.has_rows.set()

    def close(self) -> None:
        self._stopped.set()
        self._process.terminate()
        self._process.wait()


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
            except (ValueError, ArithmeticError, LookupError, MemoryError) as error:
                _send(Assessment({}, error=f"The last refit failed ({error}). Answers are still saved."), replies)
            _send(None, replies)
            is_first = False


def _listen_until_the_server_ends(requests: SimpleQueue[bool]) -> None:
    with suppress(EOFError):
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    os._exit(0)
