"""The page's server. It listens on 127.0.0.1 only, and answers only the holder of its token."""

import hmac
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import flask
import jinja2
from pydantic import BaseModel, ValidationError

from dimly.errors import DimlyError, on_command_line, shown
from dimly.jobs.job import Job
from dimly.loopback import LOOPBACK
from dimly.review.answers import Clash, Given, save, team
from dimly.review.class_sizes import class_sizes
from dimly.review.job_changes import ClassChange, JobChange, can_change, with_classes
from dimly.review.lookup import Search, find
from dimly.review.questions import Questions
from dimly.review.rules import RuleEditor, Switch
from dimly.review.session import ReviewSession
from dimly.service.listening import is_from_this_machine, listening

_LONGEST_NAME = 60
Body = TypeVar("Body", bound=BaseModel)


class _Switches(BaseModel, strict=True):
    switches: list[Switch]


class _Tab(BaseModel, strict=True):
    tab: str


class _Keys(BaseModel, strict=True):
    """To take a change back: what it made of the keys, the class and the rules that it added."""

    keys: JobChange
    expected: dict[str, Any] | None = None
    gone: str | None = None
    switches: list[Switch] = []


def _body(kind: type[Body]) -> Body:
    return kind.model_validate_json(flask.request.get_data())


def _asked(name: str) -> str:
    return flask.request.args.get(name, "")


def _reviewer() -> str:
    return " ".join(_asked("reviewer").split())[:_LONGEST_NAME]


def _guarded(token: str) -> flask.Flask:
    app = flask.Flask("dimly.review", static_folder=None)
    app.config["MAX_CONTENT_LENGTH"] = 1 << 16
    app.jinja_loader = jinja2.ChoiceLoader([jinja2.PackageLoader(name) for name in ("dimly.review", "dimly.report")])

    @app.before_request
    def check() -> None:
        flask.g.nonce = secrets.token_urlsafe()
        if not (is_from_this_machine(flask.request) and hmac.compare_digest(_asked("token").encode(), token.encode())):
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

    app.before_request(session.refresh)

    def existing(row: int) -> int:
        return row if 0 <= row < session.evidence.n_rows else flask.abort(404)

    @app.get("/")
    def page() -> str:
        job = session.job
        setup = {
            "classes": session.choices,
            "other": job.other,
            "numbering": session.numbering,
            "images": [name for name, kind in session.inputs.kinds.items() if kind == "image"],
            "canChange": can_change(job),
            "canAim": job.diagnose and not job.model.multi_label,
            "hasText": bool(session.texts),
            "empty": job.model.multi_label and session.choices[-1],
        }
        return flask.render_template("review.html", title=session.inputs.rows.table.path.name, setup=setup)

    @app.get("/status")
    def status() -> dict[str, Any]:
        return session.status() | {
            "others": sorted({one.reviewer or "no name" for one in questions.in_other_tabs(_asked("tab"))})
        }

    @app.get("/next")
    def next_question() -> dict[str, Any]:
        return {"status": status(), "question": questions.next(_asked("tab"), _reviewer())}

    @app.post("/leave")
    def leave() -> dict[str, Any]:
        questions.leave(_body(_Tab).tab)
        return {}

    @app.post("/answer")
    def answer() -> dict[str, Any]:
        with session.lock:
            if _asked("numbering") not in ("", str(session.numbering)):
                raise Clash("The table has changed since that row was shown, so that answer was not saved.")
            existing((given := _body(Given)).row)
            save(session, given, _reviewer())
        return next_question()

    @app.get("/team")
    def reviewers() -> dict[str, Any]:
        return team(session)

    @app.post("/find")
    def look_up() -> dict[str, Any]:
        return find(session, _body(Search))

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

    def undoing(keys: JobChange, before: Job) -> dict[str, Any]:
        return {"keys": keys.in_job(before), "expected": keys.in_job(session.job)}

    @app.get("/classes")
    def classes() -> dict[str, Any]:
        return class_sizes(session)

    @app.post("/classes")
    def change_classes() -> dict[str, Any]:
        """Like `/keys`, it returns the body that takes it back there."""
        with session.editing_job():
            change, before, known = _body(ClassChange), session.job, set(session.choices)
            keys, label = with_classes(before, session.choices, change, session.checks().history), change.name
            added = [Switch(label=label, rule=phrase) for phrase in change.phrases if rules.holds(phrase)]
            session.change_job(keys.applied_to, gone=change.old if change.old != label else None)
            rules.switch(added)
            switches = [one.model_dump() | {"is_on": False} for one in added]
            return undoing(keys, before) | {
                "switches": switches,
                "gone": next(iter(set(session.choices) - known), None),
            }

    @app.post("/keys")
    def change_keys() -> dict[str, Any]:
        with session.editing_job():
            asked, before = _body(_Keys), session.job
            if asked.expected not in (None, asked.keys.in_job(before)):
                raise Clash("Another tab has changed that since, so it is not taken back.")
            if asked.gone in session.checks().history.labels.values():
                raise Clash(f"Rows have been answered {shown(asked.gone)}, so it stays. Merge it under Classes.")
            rules.switch(asked.switches)
            session.change_job(asked.keys.applied_to)
            return undoing(asked.keys, before)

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
    with listening(create_app(session, token), LOOPBACK, port) as port:
        yield f"http://{LOOPBACK}:{port}/?token={token}"
