"""The server's description of itself, as OpenAPI and as a page that loads nothing else."""

import html
import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from recjax.server import search, tensors
from recjax.server.limits import MAX_DEPTH, Limits
from recjax.serving.columns import Column
from recjax.serving.version import Version

_EXAMPLES = {"number": 1.5, "integer": 7, "text": "a", "hex": "68fd1e64", "time": "2026-01-31"}
_TYPES = {"number": ["number"], "integer": ["integer"], "hex": ["string"]}
_REFUSALS = {
    "400": "The request is malformed, or a value is wrong. The message names its row and column.",
    "401": "The token is missing or wrong.",
    "404": "There is no such model or version.",
    "408": "The body came too slowly.",
    "413": "The request is beyond a limit on bytes, nesting or rows.",
    "415": "The body is compressed.",
    "429": "The queue is full.",
    "503": "The model is still loading, or its store is down.",
}


class Operation(NamedTuple):
    """A route. `body` names the schema of what it takes."""

    path: str
    summary: str
    body: str | None


def document(
    name: str, operations: Iterable[Operation], version: Version, limits: Limits, has_token: bool
) -> dict[str, Any]:
    """Returns the OpenAPI document, with the columns of the model that is served."""
    paths: dict[str, dict] = {}
    examples = {"name": name, "version": version.export.path.name}
    error = {"application/json": {"schema": _object({"error": {"type": "string"}}, "error")}}
    for path, summary, body in operations:
        refusals = _REFUSALS if body else ["401", "404", "503"]
        operation: dict[str, Any] = {
            "summary": summary,
            "parameters": [
                {"name": key, "in": "path", "required": True, "schema": {"enum": [value]}}
                for key, value in examples.items()
                if f"{{{key}}}" in path
            ],
            "responses": {"200": {"description": "Success."}}
            | {status: {"description": _REFUSALS[status], "content": error} for status in refusals},
        }
        if body:
            content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{body}"}}}
            operation["requestBody"] = {"required": True, "content": content}
        paths[path] = {"post" if body else "get": operation}
    return {
        "openapi": "3.1.0",
        "info": {"title": name, "version": examples["version"], "description": _limits(limits)},
        "paths": paths,
        "components": {
            "schemas": _schemas(version, limits),
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"token": []}] * has_token,
    }


def page(content: dict[str, Any], version: Version) -> str:
    """Returns the routes, the columns and an example as HTML."""

    def table(title: str, rows: Iterable[Iterable[str]]) -> str:
        cells = ("".join(f"<td>{html.escape(cell)}</td>" for cell in row) for row in rows)
        return f"<h2>{title}</h2><table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"

    info = {key: html.escape(value) for key, value in content["info"].items()}
    routes = [
        (method.upper(), path, operation["summary"])
        for path, methods in content["paths"].items()
        for method, operation in methods.items()
    ]
    columns = version.encoder.columns(version.export.contents.signature(None))
    example = json.dumps(content["components"]["schemas"]["Instances"]["examples"][0], indent=1)
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{info["title"]}</title>'
        "<style>body{font-family:sans-serif;margin:2em}td{padding-right:1.5em}</style>"
        f"<h1>{info['title']}, version {info['version']}</h1><p>{info['description']} "
        '<a href="openapi.json">The OpenAPI document</a> has the schemas.</p>'
        + table("Routes", routes)
        + table("Columns", ([str(column)] for column in columns))
        + f"<h2>A body for POST /predict</h2><pre>{html.escape(example)}</pre>"
        + table("Errors", _REFUSALS.items())
    )


def _limits(limits: Limits) -> str:
    return (
        f"A request may have {limits.max_body_bytes:,} bytes, {limits.max_rows:,} rows and "
        f"{MAX_DEPTH} levels of nesting, and {limits.max_queue:,} requests may be under way."
    )


def _schemas(version: Version, limits: Limits) -> dict[str, Any]:
    contents = version.export.contents
    columns = version.encoder.columns(contents.signature(None))
    names = [column.name for column in columns]
    values = {column.name: _values(column) for column in columns}
    example = {
        c.name: [_EXAMPLES[c.kind]] * (c.size or 1) if c.is_list else _EXAMPLES[c.kind]
        for c in columns
    }
    options: dict[str, Any] = {
        "signature": {"enum": [each.name for each in contents.signatures]},
        "encoded": {"type": "boolean"},
    }
    if search.can_search(version):
        ids = {"type": "array", "items": {"type": ["string", "integer"]}}
        count = {"type": "integer", "minimum": 1, "maximum": search.MAX_ITEMS}
        options |= {"top_k": count, "nprobe": count, "exclude": {"type": "array", "items": ids}}
    # A row lacks the columns that its context has, and another signature reads other columns.
    row = {"anyOf": [_object(values, *names), _object(values)]}
    instances = {
        "instances": {"type": "array", "items": row, "maxItems": limits.max_rows},
        "context": _object(values),
        "parameters": _object(options | {"context": _object(values)}),
    }
    tensor = {
        "name": {"enum": names},
        "datatype": {"enum": list(tensors.DATATYPES)},
        "shape": {"type": "array", "items": {"type": "integer", "minimum": 0}, "maxItems": 2},
        "data": {"type": "array"},
    }
    outputs = {"enum": sorted({each.name for s in contents.signatures for each in s.outputs})}
    inference = {
        "id": {"type": "string"},
        "inputs": {"type": "array", "items": _object(tensor, *tensor)},
        "outputs": {"type": "array", "items": _object({"name": outputs}, "name")},
        "parameters": _object(options),
    }
    inputs = [
        {
            "name": c.name,
            "datatype": tensors.datatype_of(c),
            "shape": [1, c.size or 1],
            "data": [_EXAMPLES[c.kind]] * (c.size or 1),
        }
        for c in columns
    ]
    return {
        "Instances": _object(instances, "instances")
        | {"additionalProperties": False, "examples": [{"instances": [example]}]},
        "Tensors": _object(inference, "inputs") | {"examples": [{"inputs": inputs}]},
    }


def _values(column: Column) -> dict[str, Any]:
    single = {"type": [*_TYPES.get(column.kind, ["string", "integer"]), "null"]}
    return {"type": ["array", "string", "null"], "items": single} if column.is_list else single


def _object(properties: dict[str, Any], *required: str) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(required)}
