"""Runs a Flask application on a waitress server, for both the prediction service and the review page."""

import logging
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import flask
from waitress import wasyncore
from waitress.server import create_server

from dimly.errors import DimlyError
from dimly.loopback import LOOPBACK, is_loopback

# Seconds to wait for running requests at shutdown.
_SHUTDOWN_GRACE = 20
# Waitress would buffer a large body in a temporary file. These sizes prevent that, so that no row reaches the disk.
_IN_MEMORY = {"inbuf_overflow": sys.maxsize, "outbuf_overflow": sys.maxsize}
# Seconds that a connection may stay idle: normally, and while the connection limit is reached.
_IDLE, _IDLE_WHEN_FULL = 120, 1


def is_from_this_machine(request: flask.Request) -> bool:
    """Return whether a request's Host header is a loopback name and its Origin, if any, is that same host.

    This rejects requests that another site's page makes through a browser. Any port is allowed, so that an SSH tunnel
    works.
    """
    host = request.headers.get("Host", "")
    name = re.sub(r":\d+$", "", host).strip("[]")
    return is_loopback(name) and request.headers.get("Origin", f"http://{host}") == f"http://{host}"


@contextmanager
def running_server(app: flask.Flask, host: str, port: int, **settings: Any) -> Iterator[int]:
    """Serve an application in a background thread during the block, and yield its port.

    On exit, running requests get up to 20 seconds to finish. `settings` are passed to waitress.
    """
    settings |= _IN_MEMORY | {"connection_limit": _max_connections(), "cleanup_interval": 1}
    try:
        server: Any = create_server(app, host=LOOPBACK if host == "localhost" else host, port=port, **settings)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or "there is no such address"
        raise DimlyError(f"Cannot listen on {host}, port {port}: {reason}. Choose another --port, or 0.") from error
    logging.getLogger("waitress").setLevel(logging.ERROR)
    server.maintenance = partial(_close_idle_connections, server, server.maintenance)
    (loop := threading.Thread(target=server.run, daemon=True)).start()
    try:
        yield int(server.effective_port)
    finally:
        server.accepting, deadline = False, time.monotonic() + _SHUTDOWN_GRACE
        while time.monotonic() < deadline and any(map(_is_busy, list(server.active_channels.values()))):
            time.sleep(0.02)
        server.trigger.pull_trigger(partial(_close_sockets, server))
        loop.join()
        server.task_dispatcher.shutdown(timeout=1)
        # Close the wake-up pipe only if no worker is left. A worker writes to it by file descriptor, and a closed
        # descriptor could be reused for the record's file.
        if not server.task_dispatcher.threads:
            server.trigger.close()


def _close_sockets(server: Any) -> None:
    """End the server's loop by closing its sockets, but leave open the pipe that workers use to wake the loop.

    This must run in the loop's own thread.
    """
    for channel in list(server.active_channels.values()):
        channel.handle_close()
    wasyncore.dispatcher.close(server)
    server.trigger.del_channel()


def _max_connections() -> int:
    """Return the connection limit: the number of sockets that `select` can watch, minus a reserve for other files."""
    return 400 if sys.platform == "win32" else max(min(os.sysconf("SC_OPEN_MAX"), 1024) - 100, 100)


def _close_idle_connections(server: Any, maintenance: Callable[[float], None], now: float) -> None:
    """Run waitress's clean-up of idle connections, with a short timeout while the connection limit is reached."""
    server.adj.channel_timeout = _IDLE_WHEN_FULL if server.in_connection_overflow else _IDLE
    maintenance(now)


def _is_busy(channel: Any) -> bool:
    """Return whether a connection is receiving a request, handling one, or still sending a response."""
    return bool(channel.request or channel.requests or channel.total_outbufs_len)
