"""The page's server. It listens on 127.0.0.1 only, and answers only the holder of its token."""

import hmac
import logging
import re
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import flask
import jinja2
from pydantic import BaseModel, ValidationError
from waitress.server import create_server

from dimly.errors import DimlyError, on_command_line
from dimly.review.classes import Change, Naming, can_change
from dimly.review.session import Clash, ReviewSession

_HOST = "127.0.0.1"


class _Answer(BaseModel, strict=True):
    row: int
    answer: str | None
    before: str | None = None
    random: bool = False


class _Keyword(BaseModel, strict=True):
    label: str
    phrase: str
    is_kept: bool = True


class _Earlier(BaseModel):
    naming: Naming
    kept: list[tuple[str, str]]


def _guarded(token: str) -> flask.Flask:
    app = flask.Flask("dimly.review", static_folder=None)
    app.config["MAX_CONTENT_LENGTH"] = 1 << 16
    app.jinja_loader = jinja2.ChoiceLoader([jinja2.PackageLoader(name) for name in ("dimly.review", "dimly.report")])

    @app.before_request
    def check() -> None:
        request, flask.g.nonce = flask.request, secrets.token_urlsafe()
        host = request.headers.get("Host", "")
        # Any port will do, so that the page can be reached through an SSH tunnel.
        is_local = re.fullmatch(rf"({re.escape(_HOST)}|localhost)(:\d+)?", host)
        is_own = request.headers.get("Origin", f"http://{host}") == f"http://{host}"
        if not (is_local and is_own and hmac.compare_digest(request.args.get("token", "").encode(), token.encode())):
            flask.abort(403, "Open the whole address that dimly review printed. It changes with each start.")

    @app.after_request
    def confine(response: flask.Response) -> flask.Response:
        own = f"'nonce-{flask.g.nonce}'"
        response.headers.update(
            {
                "Content-Security-Policy": f"default-src 'none'; script-src {own}; style-src {own}; "
                "img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
                "Cache-Control": "no-store",
                "Referrer-Policy": "same-origin",
                "X-Content-Type-Options": "nosniff",
            }
        )
        return response

    app.register_error_handler(Clash, lambda error: ({"error": on_command_line(error)}, 409))
    app.register_error_handler(DimlyError, lambda error: ({"error": on_command_line(error)}, 400))
    app.register_error_handler(
        ValidationError, lambda _: ({"error": "The request is not one that the page makes."}, 400)
    )
    app.register_error_handler(OSError, lambda error: ({"error": f"It could not be saved: {error.strerror}."}, 500))
    return app


def create_app(session: ReviewSession, token: str) -> flask.Flask:
    app = _guarded(token)

    def existing(row: int) -> int:
        return row if 0 <= row < session.evidence.n_rows else flask.abort(404)

    @app.get("/")
    def page() -> str:
        setup = {
            "classes": session.choices,
            "other": session.job.other,
            "images": [name for name, kind in session.inputs.kinds.items() if kind == "image"],
            "canChange": can_change(session.job),
            "hasText": session.texts is not None,
            "empty": session.job.model.multi_label and session.choices[-1],
        }
        return flask.render_template("review.html", title=session.inputs.rows.table.path.name, setup=setup)

    @app.get("/status")
    def status() -> dict[str, Any]:
        return session.status()

    @app.get("/next")
    def next_question() -> dict[str, Any]:
        return {"question": session.next_question(flask.request.args.get("tab", "")), "status": session.status()}

    @app.post("/answer")
    def answer() -> dict[str, Any]:
        given = _Answer.model_validate_json(flask.request.get_data())
        session.answer(existing(given.row), given.answer, given.before, given.random)
        return next_question()

    @app.get("/answers")
    def answers() -> dict[str, Any]:
        return {"answers": session.answers()}

    @app.post("/preview")
    def preview() -> dict[str, Any]:
        asked = _Keyword.model_validate_json(flask.request.get_data())
        return session.preview(asked.label, asked.phrase)

    @app.post("/keep")
    def keep() -> dict[str, Any]:
        session.keep(**dict(_Keyword.model_validate_json(flask.request.get_data())))
        return session.status()

    @app.get("/suggestions")
    def suggestions() -> dict[str, Any]:
        return {"phrases": session.suggestions()}

    @app.post("/classes")
    def change_classes() -> dict[str, Any]:
        return session.change_classes(Change.model_validate_json(flask.request.get_data()))

    @app.post("/restore")
    def restore() -> dict[str, Any]:
        session.restore(**dict(_Earlier.model_validate_json(flask.request.get_data())))
        return {}

    @app.get("/image/<int:row>")
    def image(row: int) -> flask.Response:
        return flask.Response(session.image(existing(row), flask.request.args.get("column", "")), mimetype="image/jpeg")

    @app.post("/finish")
    def finish() -> dict[str, Any]:
        session.finish()
        return session.status()

    return app


@contextmanager
def serving(session: ReviewSession, port: int) -> Iterator[str]:
    """The page's address, token included."""
    token = secrets.token_urlsafe(24)
    try:
        server: Any = create_server(create_app(session, token), host=_HOST, port=port)
    except OSError as error:
        raise DimlyError(f"Cannot listen on port {port}: {error.strerror}. Choose another --port, or none.") from error
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    threading.Thread(target=server.run, daemon=True).start()
    try:
        yield f"http://{_HOST}:{server.effective_port}/?token={token}"
    finally:
        server.trigger.pull_trigger(server.close)
