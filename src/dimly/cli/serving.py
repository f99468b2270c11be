"""Runs `dimly serve`, which answers prediction requests until it is stopped."""

import os
import signal
import threading
import warnings
from pathlib import Path

from dimly import limits
from dimly.cli.printing import print_line
from dimly.errors import DimlyError
from dimly.loopback import is_loopback
from dimly.service.app import create_app
from dimly.service.listening import running_server
from dimly.service.model import ModelFile

# The environment variable that holds the bearer token, and the token's minimum length.
_TOKEN_VARIABLE, _MIN_TOKEN_LENGTH = "DIMLY_TOKEN", 16
# Seconds between two checks of whether the model file has changed.
_RELOAD_INTERVAL = 0.25


def serve(path: Path, host: str, port: int, accuracy: float | None) -> None:
    """Serve the model at `path` until SIGINT or SIGTERM, and reload it whenever the file changes.

    A host other than loopback requires a bearer token in the environment variable `DIMLY_TOKEN`.
    """
    token, stopped = os.environ.get(_TOKEN_VARIABLE, "").strip(), threading.Event()
    if len(token) < _MIN_TOKEN_LENGTH and (token or not is_loopback(host)):
        reason = "" if token else f"--host {host} is open to other machines. "
        raise DimlyError(
            f"{reason}Put a secret of {_MIN_TOKEN_LENGTH} characters or more in the environment "
            f"variable {_TOKEN_VARIABLE}."
        )
    # A warning could quote a request's row, which must not reach a log.
    warnings.simplefilter("ignore")
    model_file = ModelFile(path, accuracy, print_line)
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: stopped.set())
    with running_server(
        create_app(model_file, token), host, port, max_request_body_size=limits.REQUEST_BYTES + 1
    ) as port:
        print_line(f"Serving {path} at http://{f'[{host}]' if ':' in host else host}:{port}", "bold")
        while not stopped.wait(_RELOAD_INTERVAL):
            model_file.reload_if_changed()
    print_line("Stopped.")
