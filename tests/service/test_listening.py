"""What is left of a server after its end."""

from contextlib import ExitStack
from http.client import HTTPConnection, HTTPException

import flask
import pytest

from dimly.service.listening import running_server


def test_a_connection_that_was_kept_open_ends_with_the_server_and_damages_no_file(tmp_path):
    app = flask.Flask(__name__)
    app.get("/")(lambda: "here")
    with running_server(app, "127.0.0.1", 0) as port:
        connection = HTTPConnection("127.0.0.1", port, timeout=5)
        connection.request("GET", "/")
        assert connection.getresponse().read() == b"here"
    with ExitStack() as stack, pytest.raises((OSError, HTTPException)):
        # These take the numbers of the server's descriptors.
        for number in range(8):
            stack.enter_context((tmp_path / str(number)).open("wb"))
        connection.request("GET", "/")
        connection.getresponse()
    connection.close()
    assert not any(path.read_bytes() for path in tmp_path.iterdir())
