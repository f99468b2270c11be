"""The service in OpenAPI 3.1, with the fields and the classes of the model at hand."""

from typing import Any

from dimly import limits

Schema = dict[str, Any]
_TEXT, _NUMBER, _FLAG = ({"type": name} for name in ("string", "number", "boolean"))
_FIELDS: dict[str, Schema] = {
    "number": {"type": ["number", "string", "boolean", "null"]},
    "category": {"type": ["string", "number", "boolean", "null"]},
    "date": {"type": ["string", "null"], "description": "Such as 2024-01-31."},
    "text": {"type": ["string", "null"]},
    "vector": {"type": ["array", "null"], "items": _NUMBER},
    "image": {"type": ["string", "null"], "contentEncoding": "base64"},
}


def _object(required: Schema, **optional: Schema) -> Schema:
    return {"type": "object", "properties": required | optional, "required": list(required)}


def _json(about: str, schema: Schema) -> Schema:
    return {"description": about, "content": {"application/json": {"schema": schema}}}


def description(model: dict[str, Any], needs_token: bool) -> Schema:
    fields = {name: _FIELDS[kind] for name, kind in model["features"].items()}
    votes = {"type": "object", "description": "Each voter's class.", "examples": [dict.fromkeys(model["voters"][:3])]}
    rows = {"type": "array", "items": _object(fields, **{} if "votes" in fields else {"votes": votes})}
    prediction = _object(
        {
            "label": {
                "description": "The class, or null where --accuracy cannot vouch for it.",
                "examples": model["classes"],
            },
            "confidence": _NUMBER,
            "probabilities": {"type": "object", "additionalProperties": _NUMBER},
            "unfamiliar": _FLAG,
            "accepted": _FLAG,
        }
    )
    shift = {"shifted": {"type": ["boolean", "null"]}, "message": _TEXT}
    reply = {"predictions": {"type": "array", "items": prediction}, "drift": _object(shift), "model": _TEXT}
    predict = {
        "summary": "Predict rows.",
        "requestBody": _json("The rows.", _object({"rows": rows | {"maxItems": limits.REQUEST_ROWS}}))
        | {"required": True},
        "responses": {
            "200": _json("A prediction for each row, in order.", _object(reply)),
            "400": _json("What is wrong, with the row (from 0) and the field.", _object({"error": _TEXT})),
            "413": {"description": f"The body is past {limits.REQUEST_BYTES:,} bytes."},
        },
    }
    reports = {
        "/health": _json("It runs. `problem` says why a new model file was not taken up.", _object({"status": _TEXT})),
        "/model": _json("Its version, classes, fields and voters.", _object({"model": _TEXT})),
        "/drift": _json("Whether the last 1,000 rows have drifted.", _object(shift, moved={"type": "array"})),
    }
    paths = {"/predict": {"post": predict}} | {
        path: {"get": {"responses": {"200": one}}} for path, one in reports.items()
    }
    guard = {
        "components": {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{"token": []}],
    }
    whole = {"openapi": "3.1.0", "info": {"title": "dimly", "version": model["model"]}, "paths": paths}
    return whole | guard if needs_token else whole
