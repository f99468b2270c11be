"""Builds the service's OpenAPI 3.1 description from the served model's fields and classes."""

from typing import Any

from dimly import limits

Schema = dict[str, Any]
_TEXT, _NUMBER, _FLAG = ({"type": name} for name in ("string", "number", "boolean"))
# The JSON schema of a request's field, for each kind of feature.
_FIELDS: dict[str, Schema] = {
    "number": {"type": ["number", "string", "boolean", "null"]},
    "category": {"type": ["string", "number", "boolean", "null"]},
    "date": {"type": ["string", "null"], "description": "Such as 2024-01-31."},
    "text": {"type": ["string", "null"]},
    "vector": {"type": ["array", "null"], "items": _NUMBER},
    "image": {"type": ["string", "null"], "contentEncoding": "base64"},
}


def _object(required: Schema, **optional: Schema) -> Schema:
    """Return the JSON schema of an object with these required and optional properties."""
    return {"type": "object", "properties": required | optional, "required": list(required)}


def _json(text: str, schema: Schema) -> Schema:
    """Return the OpenAPI entry for a JSON request or response body."""
    return {"description": text, "content": {"application/json": {"schema": schema}}}


def openapi_document(model: dict[str, Any], needs_token: bool) -> Schema:
    """Return the OpenAPI document for a model, given its metadata from `ServedModel.metadata`."""
    fields = {name: _FIELDS[kind] for name, kind in model["features"].items()}
    votes = {
        "type": "object",
        "description": "The class that each voter chose.",
        "examples": [dict.fromkeys(model["voters"][:3])],
    }
    rows = {"type": "array", "items": _object(fields, **{} if "votes" in fields else {"votes": votes})}
    prediction = _object(
        {
            "label": {
                "description": "The predicted class, or null if it is not guaranteed to reach --accuracy.",
                "examples": model["classes"],
            },
            "confidence": _NUMBER,
            "probabilities": {"type": "object", "additionalProperties": _NUMBER},
            "unfamiliar": _FLAG,
            "accepted": _FLAG,
        }
    )
    drift_fields = {"shifted": {"type": ["boolean", "null"]}, "message": _TEXT}
    reply = {"predictions": {"type": "array", "items": prediction}, "drift": _object(drift_fields), "model": _TEXT}
    predict = {
        "summary": "Predict the class of each row.",
        "requestBody": _json("The rows to predict.", _object({"rows": rows | {"maxItems": limits.REQUEST_ROWS}}))
        | {"required": True},
        "responses": {
            "200": _json("A prediction for each row, in order.", _object(reply)),
            "400": _json("Invalid input. The error names the row (from 0) and the field.", _object({"error": _TEXT})),
            "413": {"description": f"The body is larger than {limits.REQUEST_BYTES:,} bytes."},
        },
    }
    get_responses = {
        "/health": _json(
            "The service is running. `problem` says why a new model file was not loaded.", _object({"status": _TEXT})
        ),
        "/model": _json("The model's version, classes, fields and voters.", _object({"model": _TEXT})),
        "/drift": _json("Whether the last 1,000 rows have drifted.", _object(drift_fields, moved={"type": "array"})),
    }
    paths = {"/predict": {"post": predict}} | {
        path: {"get": {"responses": {"200": response}}} for path, response in get_responses.items()
    }
    security = {
        "components": {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{"token": []}],
    }
    document = {"openapi": "3.1.0", "info": {"title": "dimly", "version": model["model"]}, "paths": paths}
    return document | security if needs_token else document
