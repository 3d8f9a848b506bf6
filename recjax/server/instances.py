"""The bodies of `POST /predict`, which are in Vertex AI's form."""

from typing import Any

import pydantic_core

from recjax.errors import suggest
from recjax.server.batching import Job, Outputs
from recjax.server.limits import Limits, Refusal, json_object
from recjax.serving.version import Version

_KEYS = ("instances", "context", "parameters")


def read_request(body: bytes, version: Version, limits: Limits) -> Job:
    content = json_object(body)
    rows, context, parameters = map(content.get, _KEYS)
    for key in content.keys() - _KEYS:
        raise Refusal(400, f"The body has the unknown key {key[:60]!r}. {suggest(key[:60], _KEYS)}")
    if not isinstance(rows, list):
        raise Refusal(400, 'The body must be {"instances": [row, ...]}, with an object a row.')
    limits.check_rows(len(rows))
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise Refusal(400, f"Row {number} must be an object, from each column to its value.")
    parameters = option(content, "parameters", dict) or {}
    # Vertex AI passes on only the instances and the parameters.
    context = option(parameters if context is None else content, "context", dict)
    return job_of(version, parameters, rows, context)


def job_of(
    version: Version, parameters: dict[str, Any], rows: list[dict], context: dict | None
) -> Job:
    signature = version.export.contents.signature(option(parameters, "signature", str))
    return Job(version, signature, bool(option(parameters, "encoded", bool)), rows, context)


def option(content: dict[str, Any], key: str, kind: type) -> Any:
    """Returns a value that may be absent or null."""
    if (value := content.get(key)) is not None and type(value) is not kind:
        names = {dict: "an object", list: "an array", str: "a text", bool: "true or false"}
        raise Refusal(400, f"{key!r} must be {names.get(kind, 'an integer')}.")
    return value


def write_response(outputs: Outputs) -> bytes:
    """Returns a value a row for one output, and otherwise an object a row."""
    lists = [values.tolist() for values in outputs.values()]
    rows = lists[0]
    if len(lists) > 1:
        rows = [dict(zip(outputs, row, strict=True)) for row in zip(*lists, strict=True)]
    return pydantic_core.to_json({"predictions": rows}, inf_nan_mode="strings")
