"""The review page's web server. It listens only on 127.0.0.1, and answers only requests that carry its token."""

import hmac
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import flask
import jinja2
from pydantic import BaseModel, ValidationError

from dimly.errors import DimlyError, cli_message, short_repr
from dimly.jobs.job import Job
from dimly.loopback import LOOPBACK
from dimly.review.answers import AnswerRequest, ConflictError, reviewer_summary, save_answer
from dimly.review.class_sizes import class_sizes
from dimly.review.job_changes import ClassChange, JobChange, can_change_classes, job_change_for
from dimly.review.lookup import Search, find_rows
from dimly.review.questions import Questions
from dimly.review.rules import RuleEditor, RuleSwitch
from dimly.review.session import ReviewSession
from dimly.service.listening import is_from_this_machine, running_server

# The most characters in a reviewer's name.
_MAX_NAME_LENGTH = 60
Body = TypeVar("Body", bound=BaseModel)


class _Switches(BaseModel, strict=True):
    """The body of a request to turn rules on or off."""

    switches: list[RuleSwitch]


class _Tab(BaseModel, strict=True):
    """The body of a request that names a browser tab."""

    tab: str


class _Keys(BaseModel, strict=True):
    """The body of a request to set job keys, which is also how a change of the job is undone.

    For an undo, `expected` has the values that the keys must still have, `gone` the class that the change added, and
    `switches` the rules to turn off.
    """

    keys: JobChange
    expected: dict[str, Any] | None = None
    gone: str | None = None
    switches: list[RuleSwitch] = []


def _parse_body(kind: type[Body]) -> Body:
    """Parse the request's JSON body as the given pydantic model."""
    return kind.model_validate_json(flask.request.get_data())


def _query_parameter(name: str) -> str:
    """Return a parameter of the request's query string, or an empty string."""
    return flask.request.args.get(name, "")


def _reviewer() -> str:
    """Return the reviewer's name from the request, with its whitespace normalised and its length limited."""
    return " ".join(_query_parameter("reviewer").split())[:_MAX_NAME_LENGTH]


def _create_guarded_app(token: str) -> flask.Flask:
    """Return a Flask app without routes, which checks the token, sets security headers and returns errors as JSON."""
    app = flask.Flask("dimly.review", static_folder=None)
    app.config["MAX_CONTENT_LENGTH"] = 1 << 16
    app.jinja_loader = jinja2.ChoiceLoader([jinja2.PackageLoader(name) for name in ("dimly.review", "dimly.report")])

    @app.before_request
    def check_access() -> None:
        """Refuse a request that lacks the token or does not come from this machine."""
        flask.g.nonce = secrets.token_urlsafe()
        if not (
            is_from_this_machine(flask.request)
            and hmac.compare_digest(_query_parameter("token").encode(), token.encode())
        ):
            flask.abort(403, "Open the whole address that dimly review printed. It changes with each start.")

    @app.after_request
    def add_security_headers(response: flask.Response) -> flask.Response:
        """Add the headers that stop the page from being cached or framed, or loading anything from elsewhere."""
        nonce = f"'nonce-{flask.g.nonce}'"
        response.headers.update(
            {
                "Content-Security-Policy": f"default-src 'none'; script-src {nonce}; style-src {nonce}; "
                "img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
                "Cache-Control": "no-store",
                "Referrer-Policy": "same-origin",
                "X-Content-Type-Options": "nosniff",
            }
        )
        return response

    app.register_error_handler(ConflictError, lambda error: ({"error": cli_message(error)}, 409))
    app.register_error_handler(DimlyError, lambda error: ({"error": cli_message(error)}, 400))
    app.register_error_handler(
        ValidationError, lambda _: ({"error": "The request is malformed. Reload the page."}, 400)
    )
    app.register_error_handler(
        OSError, lambda error: ({"error": f"The change could not be saved: {error.strerror}."}, 500)
    )
    return app


def create_app(session: ReviewSession, token: str) -> flask.Flask:
    """Return the Flask app that serves the review page and its JSON routes for a session."""
    app, questions, rules = _create_guarded_app(token), Questions(session), RuleEditor(session)

    app.before_request(session.refresh)

    def existing_row(row: int) -> int:
        """Return the row's position, or abort with 404 if there is no such row."""
        return row if 0 <= row < session.evidence.n_rows else flask.abort(404)

    @app.get("/")
    def page() -> str:
        """Render the page, with the settings that its scripts read."""
        job = session.job
        setup = {
            "classes": session.choices,
            "other": job.other,
            "numbering": session.numbering,
            "images": [name for name, kind in session.inputs.kinds.items() if kind == "image"],
            "canChange": can_change_classes(job),
            "canAim": job.diagnose and not job.model.multi_label,
            "hasText": bool(session.text_columns),
            "empty": job.model.multi_label and session.choices[-1],
        }
        return flask.render_template("review.html", title=session.inputs.rows.table.path.name, setup=setup)

    @app.get("/status")
    def status() -> dict[str, Any]:
        """Return the session's status, with the names of the reviewers in other open tabs."""
        return session.status() | {
            "others": sorted(
                {other_tab.reviewer or "no name" for other_tab in questions.in_other_tabs(_query_parameter("tab"))}
            )
        }

    @app.get("/next")
    def next_question() -> dict[str, Any]:
        """Return the status, and the next row for this tab."""
        return {"status": status(), "question": questions.next(_query_parameter("tab"), _reviewer())}

    @app.post("/leave")
    def leave() -> dict[str, Any]:
        """Release the row that a closed tab was showing."""
        questions.leave(_parse_body(_Tab).tab)
        return {}

    @app.post("/answer")
    def answer() -> dict[str, Any]:
        """Save an answer, and return the next question and the status."""
        with session.lock:
            if _query_parameter("numbering") not in ("", str(session.numbering)):
                raise ConflictError("The table has changed since that row was shown, so that answer was not saved.")
            existing_row((body := _parse_body(AnswerRequest)).row)
            save_answer(session, body, _reviewer())
        return next_question()

    @app.get("/team")
    def reviewers() -> dict[str, Any]:
        """Return the summary of the reviewers' work."""
        return reviewer_summary(session)

    @app.post("/find")
    def look_up() -> dict[str, Any]:
        """Return the rows that match a search."""
        return find_rows(session, _parse_body(Search))

    @app.get("/rules")
    def listed() -> dict[str, Any]:
        """Return the rules that match the given words."""
        return rules.list_rules(_query_parameter("words"))

    @app.get("/suggestions")
    def suggestions() -> dict[str, Any]:
        """Return suggested keywords."""
        return {"phrases": rules.suggestions()}

    @app.post("/preview")
    def preview() -> dict[str, Any]:
        """Return what a rule would cover."""
        body = _parse_body(RuleSwitch)
        return rules.preview(body.label or "", body.rule)

    @app.post("/switch")
    def switch() -> dict[str, Any]:
        """Turn rules on or off."""
        rules.switch(_parse_body(_Switches).switches)
        return {}

    def undo_request(keys: JobChange, before: Job) -> dict[str, Any]:
        """Return the body of the request to `/keys` that undoes a change of the job `before`."""
        return {"keys": keys.values_in(before), "expected": keys.values_in(session.job)}

    @app.get("/classes")
    def classes() -> dict[str, Any]:
        """Return the size of each class."""
        return class_sizes(session)

    @app.post("/classes")
    def change_classes() -> dict[str, Any]:
        """Add, rename, merge or restore a class, and return the body of the request to `/keys` that undoes it."""
        with session.editing_job():
            change, before, old_classes = _parse_body(ClassChange), session.job, set(session.choices)
            keys, label = job_change_for(before, session.choices, change, session.checks().history), change.name
            added = [RuleSwitch(label=label, rule=phrase) for phrase in change.phrases if rules.has_matches(phrase)]
            session.change_job(keys.applied_to, gone=change.old if change.old != label else None)
            rules.switch(added)
            switches = [rule.model_dump() | {"is_on": False} for rule in added]
            return undo_request(keys, before) | {
                "switches": switches,
                "gone": next(iter(set(session.choices) - old_classes), None),
            }

    @app.post("/keys")
    def change_keys() -> dict[str, Any]:
        """Set job keys, and return the body of the request that undoes it."""
        with session.editing_job():
            body, before = _parse_body(_Keys), session.job
            if body.expected not in (None, body.keys.values_in(before)):
                raise ConflictError("Another tab has changed that since, so it cannot be undone.")
            if body.gone in session.checks().history.labels.values():
                raise ConflictError(
                    f"Rows have been answered {short_repr(body.gone)}, so it stays a class. Merge it under Classes."
                )
            rules.switch(body.switches)
            session.change_job(body.keys.applied_to)
            return undo_request(body.keys, before)

    @app.get("/image/<int:row>")
    def image(row: int) -> flask.Response:
        """Return a row's image as JPEG."""
        return flask.Response(session.image(existing_row(row), _query_parameter("column")), mimetype="image/jpeg")

    @app.post("/finish")
    def finish() -> dict[str, Any]:
        """Start the final fit, and return the status."""
        session.finish()
        return status()

    return app


@contextmanager
def serving(session: ReviewSession, port: int) -> Iterator[str]:
    """Serve the review page in the background, and yield its URL, which includes the token."""
    token = secrets.token_urlsafe(24)
    with running_server(create_app(session, token), LOOPBACK, port) as port:
        yield f"http://{LOOPBACK}:{port}/?token={token}"
