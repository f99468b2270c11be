"""`dimly serve`: answer requests until told to stop."""

import os
import signal
import threading
import warnings
from pathlib import Path

from dimly import limits
from dimly.cli.printing import say
from dimly.errors import DimlyError
from dimly.loopback import is_loopback
from dimly.service.app import create_app
from dimly.service.listening import listening
from dimly.service.model import ModelFile

_TOKEN, _SHORTEST_TOKEN = "DIMLY_TOKEN", 16
# Seconds between two looks at the model's file.
_GLANCE = 0.25


def serve(path: Path, host: str, port: int, accuracy: float | None) -> None:
    token, stopped = os.environ.get(_TOKEN, "").strip(), threading.Event()
    if len(token) < _SHORTEST_TOKEN and (token or not is_loopback(host)):
        why = "" if token else f"--host {host} would answer other machines. "
        raise DimlyError(f"{why}Put a secret of {_SHORTEST_TOKEN} characters or more in the variable {_TOKEN}.")
    # A warning could quote a row.
    warnings.simplefilter("ignore")
    file = ModelFile(path, accuracy, say)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopped.set())
    with listening(create_app(file, token), host, port, max_request_body_size=limits.REQUEST_BYTES + 1) as port:
        say(f"Serving {path} at http://{f'[{host}]' if ':' in host else host}:{port}", "bold")
        while not stopped.wait(_GLANCE):
            file.take_up_a_change()
    say("Stopped.")
