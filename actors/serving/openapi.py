"""Describes a server's protocol in OpenAPI 3.1, with its own spaces."""

from typing import Any

import msgspec

import repertory
from repertory.actors.serving.encodings import JSON, MSGPACK
from repertory.actors.serving.schema import MOST_CALLS, SUMMARIES, Schema

_REFUSED = "The request has changed nothing. After 429 or 503, send it again."


def _named(name: str) -> dict[str, str]:
    return {"$ref": f"#/components/schemas/{name}"}


def _object(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _content(schema: Any) -> dict[str, Any]:
    return {encoding.media_type: {"schema": schema} for encoding in (JSON, MSGPACK)}


def _post(name: str, summary: str, request: Any, answer: Any) -> dict[str, Any]:
    responses = {
        "200": {"description": "The request has counted.", "content": _content(answer)},
        "default": {"description": _REFUSED, "content": _content(_named("Refusal"))},
    }
    body = {"required": True, "content": _content(request)}
    return {"post": {"operationId": name, "summary": summary, "requestBody": body, "responses": responses}}


def _get(name: str, summary: str, media_type: str, **more: Any) -> dict[str, Any]:
    responses = {"200": {"description": summary, "content": {media_type: {}}}}
    return {"get": {"operationId": name, "summary": summary, "responses": responses, **more}}


def document(schema: Schema, *, token: bool) -> dict[str, Any]:
    """Returns the description of a server that takes these requests, and may ask for a token."""
    types = [schema.action, *schema.requests.values()]
    (action, *requests), components = msgspec.json.schema_components(
        types, ref_template=_named("{name}")["$ref"]
    )
    text, whole = {"type": "string"}, {"type": "integer"}
    components["Refusal"] = _object(error=text, field={"type": ["string", "null"]}, status=whole)
    answers = {
        "start": _object(episode=text, scoring={"type": "boolean"}),
        "act": _object(action=action),
        "reward": _object(),
        "end": _object(**{"return": {"type": "number"}, "length": whole}),
    }
    bodies = dict(zip(schema.requests, requests, strict=True))
    paths = {f"/v1/{kind}": _post(kind, SUMMARIES[kind], bodies[kind], answers[kind]) for kind in bodies}

    calls = [_object(call={"const": kind}, body=body) for kind, body in bodies.items()]
    paths["/v1/batch"] = _post(
        "batch",
        "Makes many calls. Each has its own answer or refusal, and those of one episode are taken in order.",
        _object(calls={"type": "array", "maxItems": MOST_CALLS, "items": {"oneOf": calls}}),
        _object(answers={"type": "array", "items": {"anyOf": [*answers.values(), _named("Refusal")]}}),
    )
    paths["/health"] = _get("health", "Says that the server answers.", JSON.media_type, security=[])
    paths["/metrics"] = _get("metrics", "Gives the server's figures for Prometheus.", "text/plain")
    return {
        "openapi": "3.1.0",
        "info": {"title": "Repertory", "version": repertory.__version__},
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"token": []}] if token else [],
    }
