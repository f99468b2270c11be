"""The page's server. It listens on 127.0.0.1 only, and answers only the holder of its token."""

import hmac
import logging
import os
import re
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import flask
import jinja2
from pydantic import BaseModel, ValidationError
from waitress.server import create_server

from dimly.errors import DimlyError, on_command_line
from dimly.review.answers import Clash, Given, save, team
from dimly.review.job_changes import ClassChange, JobChange, can_change, with_classes
from dimly.review.lookup import Search, find, speakers
from dimly.review.questions import Questions
from dimly.review.rules import RuleEditor, Switch
from dimly.review.session import ReviewSession

_HOST = "127.0.0.1"
_LONGEST_NAME = 60
Body = TypeVar("Body", bound=BaseModel)


class _Switches(BaseModel, strict=True):
    switches: list[Switch]


class _Keys(BaseModel, strict=True):
    """With the rules that came with a class, where that is taken back."""

    keys: JobChange
    switches: list[Switch] = []


def _body(kind: type[Body]) -> Body:
    return kind.model_validate_json(flask.request.get_data())


def _asked(name: str) -> str:
    return flask.request.args.get(name, "")


def _reviewer() -> str:
    name = " ".join(_asked("reviewer").split())[:_LONGEST_NAME]
    return name or os.environ.get("USER") or os.environ.get("USERNAME", "")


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
    app, questions, rules = _guarded(token), Questions(session), RuleEditor(session)

    def existing(row: int) -> int:
        return row if 0 <= row < session.evidence.n_rows else flask.abort(404)

    @app.get("/")
    def page() -> str:
        job = session.job
        setup = {
            "classes": session.choices,
            "other": job.other,
            "images": [name for name, kind in session.inputs.kinds.items() if kind == "image"],
            "canChange": can_change(job),
            "canAim": job.diagnose and not job.model.multi_label,
            "hasText": bool(session.texts),
            "empty": job.model.multi_label and session.choices[-1],
        }
        return flask.render_template("review.html", title=session.inputs.rows.table.path.name, setup=setup)

    @app.get("/status")
    def status() -> dict[str, Any]:
        return session.status() | {"others": sorted({one.reviewer for one in questions.in_other_tabs(_asked("tab"))})}

    @app.get("/next")
    def next_question() -> dict[str, Any]:
        return {"status": status(), "question": questions.next(_asked("tab"), _reviewer())}

    @app.post("/answer")
    def answer() -> dict[str, Any]:
        existing((given := _body(Given)).row)
        save(session, given, _reviewer())
        return next_question()

    @app.get("/team")
    def reviewers() -> dict[str, Any]:
        return team(session)

    @app.post("/find")
    def look_up() -> dict[str, Any]:
        return find(session, _body(Search)) | {"sources": list(speakers(session.evidence))}

    @app.get("/rules")
    def listed() -> dict[str, Any]:
        return rules.listed(_asked("words"))

    @app.get("/suggestions")
    def suggestions() -> dict[str, Any]:
        return {"phrases": rules.suggestions()}

    @app.post("/preview")
    def preview() -> dict[str, Any]:
        asked = _body(Switch)
        return rules.preview(asked.label or "", asked.rule)

    @app.post("/switch")
    def switch() -> dict[str, Any]:
        rules.switch(_body(_Switches).switches)
        return {}

    @app.post("/classes")
    def change_classes() -> dict[str, Any]:
        """Like `/keys`, it returns the body that takes it back there."""
        with session.lock:
            change, before = _body(ClassChange), session.job
            keys, label = with_classes(before, session.choices, change), change.name
            added = [Switch(label=label, rule=phrase) for phrase in change.phrases if rules.holds(phrase)]
            session.change_job(keys.applied_to(before), gone=change.old if change.old != label else None)
            rules.switch(added)
        return {"keys": keys.inverse(before), "switches": [one.model_dump() | {"is_on": False} for one in added]}

    @app.post("/keys")
    def change_keys() -> dict[str, Any]:
        with session.lock:
            asked, before = _body(_Keys), session.job
            rules.switch(asked.switches)
            session.change_job(asked.keys.applied_to(before))
        return {"keys": asked.keys.inverse(before)}

    @app.get("/image/<int:row>")
    def image(row: int) -> flask.Response:
        return flask.Response(session.image(existing(row), _asked("column")), mimetype="image/jpeg")

    @app.post("/finish")
    def finish() -> dict[str, Any]:
        session.finish()
        return status()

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
