"""Running a web application, for the service and the review page alike."""

import logging
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import flask
from waitress.server import create_server

from dimly.errors import DimlyError
from dimly.loopback import LOOPBACK, is_loopback

# Seconds that the requests under way get to end in.
_GRACE = 20


def is_from_this_machine(request: flask.Request) -> bool:
    """Not from another site's page in a browser. Any port will do, so that an SSH tunnel works."""
    host = request.headers.get("Host", "")
    name = re.sub(r":\d+$", "", host).strip("[]")
    return is_loopback(name) and request.headers.get("Origin", f"http://{host}") == f"http://{host}"


@contextmanager
def listening(app: flask.Flask, host: str, port: int, **settings: Any) -> Iterator[int]:
    """The port. At the end no new connection is taken, and the requests under way are answered."""
    try:
        server: Any = create_server(app, host=LOOPBACK if host == "localhost" else host, port=port, **settings)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or "there is no such address"
        raise DimlyError(f"Cannot listen on {host}, port {port}: {reason}. Choose another --port, or 0.") from error
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    threading.Thread(target=server.run, daemon=True).start()
    try:
        yield int(server.effective_port)
    finally:
        server.accepting, deadline = False, time.monotonic() + _GRACE
        while time.monotonic() < deadline and any(map(_is_busy, list(server.active_channels.values()))):
            time.sleep(0.02)
        server.trigger.pull_trigger(server.close)


def _is_busy(channel: Any) -> bool:
    return bool(channel.request or channel.requests or channel.total_outbufs_len)
