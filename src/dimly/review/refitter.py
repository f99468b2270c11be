"""Keeps an assessment up to date by refitting in a separate process, so that the review page never waits.

The process is started with `subprocess`, since `multiprocessing` would run the caller's script again in it.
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

from dimly.errors import DimlyError, cli_message
from dimly.parallel import single_threaded
from dimly.review.assessment import Assessment, assess
from dimly.review.owner import ReviewedProject

# How often the files are checked for changes, since another program may add answers too.
_POLL_SECONDS = 0.3
_FAILED = "The last refit failed ({}). Answers are still saved, and the next answer starts a new refit."


class Refitter:
    """Refits a project in the background, with a warm start, whenever the value of `stamp()` changes.

    `latest` is the newest assessment. `has_rows` is set once the first one has arrived, even if it is an error.
    """

    def __init__(self, project: ReviewedProject, stamp: Callable[[], Any]) -> None:
        self.latest, self.has_rows = Assessment({}), threading.Event()
        self._project, self._stamp, self._fitted_stamp, self._stopped = project, stamp, object(), threading.Event()
        self._process, self._process_lock = _start_worker(), threading.Lock()
        threading.Thread(target=self._refit_loop, daemon=True).start()

    @property
    def is_behind(self) -> bool:
        """Whether something has changed since the last finished refit."""
        return not self._stopped.is_set() and self._stamp() != self._fitted_stamp

    def _refit_loop(self) -> None:
        """Request a refit after each change, until closed. A worker that has died is replaced for the next change."""
        is_new = True
        while not self._stopped.wait(0 if self.is_behind else _POLL_SECONDS):
            if (stamp := self._stamp()) == self._fitted_stamp:
                continue
            try:
                for message in [self._project, True] if is_new else [True]:
                    _send(message, cast(IO[bytes], self._process.stdin))
                while (assessment := pickle.load(cast(IO[bytes], self._process.stdout))) is not None:
                    self._store(assessment)
                is_new = False
            except (EOFError, OSError, ValueError, pickle.UnpicklingError):
                self._store(Assessment({}, error=_FAILED.format("its process ended")))
                with self._process_lock:
                    _stop_worker(self._process)
                    self._process, is_new = self._process if self._stopped.is_set() else _start_worker(), True
            self._fitted_stamp = stamp

    def _store(self, new: Assessment) -> None:
        """Store a new assessment, filling its missing parts from the previous one if that is about the same rows."""
        old = self.latest if new.about in (None, self.latest.about) else Assessment({})
        new = new._replace(hints=new.hints or old.hints)
        self.latest = Assessment._make(kept if part is None else part for part, kept in zip(new, old, strict=True))
        self.has_rows.set()

    def close(self) -> None:
        """Stop refitting, and end the worker process."""
        with self._process_lock:
            self._stopped.set()
            _stop_worker(self._process)


def _start_worker() -> subprocess.Popen[bytes]:
    """Start a worker process that runs `refit_on_request`."""
    command = [sys.executable, "-P", "-c", f"from {__name__} import refit_on_request; refit_on_request()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)


def _stop_worker(process: subprocess.Popen[bytes]) -> None:
    """Terminate a process, close its pipes and wait for it."""
    with suppress(OSError), process:
        process.terminate()


def _send(message: Any, pipe: IO[bytes]) -> None:
    """Pickle a message into a pipe, and flush it."""
    pickle.dump(message, pipe)
    pipe.flush()


def refit_on_request() -> None:
    """Run the worker process: read a project from standard input, then refit it for each request there.

    The assessments of each refit are pickled to standard output, followed by None.
    """
    replies, requests = os.fdopen(os.dup(1), "wb"), SimpleQueue[bool]()
    # Redirect standard output, so that what a library prints cannot corrupt the replies.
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
                _send(Assessment({}, error=cli_message(error)), replies)
            except Exception as error:  # Each numerical library has errors of its own.
                _send(Assessment({}, error=_FAILED.format(error)), replies)
                # Copying the project drops its warm start, which may have caused the error.
                project = copy(project)
            _send(None, replies)
            is_first = False


def _listen_until_the_server_ends(requests: SimpleQueue[bool]) -> None:
    """Put the requests from standard input on the queue, and exit the process when the server closes the pipe."""
    with suppress(EOFError):
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    os._exit(0)
