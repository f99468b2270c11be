"""Defines the Flask application of the prediction service. It never logs the content of a row."""

import hmac
import re
import sys
from typing import Any

import flask
from werkzeug.exceptions import HTTPException

from dimly import limits
from dimly.errors import DimlyError, cli_message
from dimly.service.listening import is_from_this_machine
from dimly.service.model import ModelFile
from dimly.service.openapi import openapi_document
from dimly.service.rows import parse_rows


def create_app(file: ModelFile, token: str) -> flask.Flask:
    """Return the Flask application that serves the model in `file`.

    With a `token`, every route but `/health` requires it as a bearer token. With an empty token, only programs on this
    machine are answered.
    """
    app = flask.Flask("dimly.service", static_folder=None)
    app.config["MAX_CONTENT_LENGTH"] = limits.REQUEST_BYTES
    app.json.sort_keys = False  # type: ignore[attr-defined]

    def is_trusted() -> bool:
        """Return whether the request has the right token or, if none is set, comes from this machine."""
        if not token:
            return is_from_this_machine(flask.request)
        scheme, _, credentials = flask.request.headers.get("Authorization", "").partition(" ")
        return scheme.lower() == "bearer" and hmac.compare_digest(credentials.strip().encode(), token.encode())

    @app.before_request
    def authorise() -> Any:
        """Reject an untrusted request with status 401 or 403. Returning None lets the request through."""
        if is_trusted() or (token and flask.request.path == "/health"):
            return None
        if token:
            return {"error": "Send the header Authorization: Bearer TOKEN."}, 401, {"WWW-Authenticate": "Bearer"}
        return {"error": "Without a token, the service only answers programs on this machine, at 127.0.0.1."}, 403

    @app.post("/predict")
    def predict() -> dict[str, Any]:
        """Return predictions for the request's rows."""
        return file.served.predict(parse_rows(flask.request.get_data()))

    @app.get("/health")
    def health() -> dict[str, Any]:
        """Report that the service is up. Trusted callers also get the model's version and any problem."""
        details = {"model": file.served.version, "problem": file.problem or None} if is_trusted() else {}
        return {"status": "ok"} | details

    @app.get("/model")
    def model() -> dict[str, Any]:
        """Return the model's classes, fields and voters."""
        return file.served.metadata()

    @app.get("/drift")
    def drift() -> dict[str, Any]:
        """Return the drift test of the latest rows."""
        return file.served.drift()

    @app.get("/openapi.json")
    def openapi() -> dict[str, Any]:
        """Return the OpenAPI description."""
        return openapi_document(file.served.metadata(), bool(token))

    @app.errorhandler(Exception)
    def error_response(error: Exception) -> Any:
        """Turn an exception into a JSON error: 400 for bad input, an HTTP error's own status, or else 500."""
        if isinstance(error, DimlyError):
            # Remove any advice to pass a flag, since a caller of the service has no flags.
            return {"error": re.sub(r",? or pass --.*|(?<=\.) Pass --.*", "", cli_message(error))}, 400
        if isinstance(error, HTTPException):
            headers = [(name, value) for name, value in error.get_headers() if name != "Content-Type"]
            return {"error": f"{error.name}. See /openapi.json."}, error.code or 400, headers
        # Report only the exception's type, since its message could quote a row.
        print(f"dimly: a request failed with {type(error).__name__}.", file=sys.stderr)
        return {"error": f"The service failed on this request, with {type(error).__name__}."}, 500

    return app
