"""Running a web application, for the service and the review page alike."""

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

# Seconds that the requests under way get to end in.
_GRACE = 20
# Waitress would move a body past these sizes into a file, and no row may reach the disk.
_IN_MEMORY = {"inbuf_overflow": sys.maxsize, "outbuf_overflow": sys.maxsize}
# Seconds that a connection may stay idle: as a rule, and while others wait for its place.
_IDLE, _IDLE_WHEN_FULL = 120, 1


def is_from_this_machine(request: flask.Request) -> bool:
    """Not from another site's page in a browser. Any port will do, so that an SSH tunnel works."""
    host = request.headers.get("Host", "")
    name = re.sub(r":\d+$", "", host).strip("[]")
    return is_loopback(name) and request.headers.get("Origin", f"http://{host}") == f"http://{host}"


@contextmanager
def listening(app: flask.Flask, host: str, port: int, **settings: Any) -> Iterator[int]:
    """Serve an application in a thread, and yield its port. At the end the requests under way are answered."""
    settings |= _IN_MEMORY | {"connection_limit": _most_connections(), "cleanup_interval": 1}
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
        server.accepting, deadline = False, time.monotonic() + _GRACE
        while time.monotonic() < deadline and any(map(_is_busy, list(server.active_channels.values()))):
            time.sleep(0.02)
        server.trigger.pull_trigger(partial(_close_sockets, server))
        loop.join()
        server.task_dispatcher.shutdown(timeout=1)
        # A worker writes to this pipe by its number, which once closed may become that of the record's file.
        if not server.task_dispatcher.threads:
            server.trigger.close()


def _close_sockets(server: Any) -> None:
    """End the server's loop, from within it, and leave the pipe open by which its workers wake it."""
    for channel in list(server.active_channels.values()):
        channel.handle_close()
    wasyncore.dispatcher.close(server)
    server.trigger.del_channel()


def _most_connections() -> int:
    """Return how many sockets `select` can watch here, less some for the process's own files."""
    return 400 if sys.platform == "win32" else max(min(os.sysconf("SC_OPEN_MAX"), 1024) - 100, 100)


def _close_idle_connections(server: Any, maintenance: Callable[[float], None], now: float) -> None:
    """Run waitress's own clean-up, with little patience while no further connection can be taken."""
    server.adj.channel_timeout = _IDLE_WHEN_FULL if server.in_connection_overflow else _IDLE
    maintenance(now)


def _is_busy(channel: Any) -> bool:
    return bool(channel.request or channel.requests or channel.total_outbufs_len)
