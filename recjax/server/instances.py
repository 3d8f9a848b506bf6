"""The bodies of `POST /predict`, which are in Vertex AI's form."""

from typing import Any

import pydantic_core

from recjax.errors import suggest
from recjax.server.batching import Job, Outputs
from recjax.server.limits import Limits, Refusal, json_object, option
from recjax.server.search import can_search, read_search
from recjax.serving.folder import Function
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
    search, encoded = (
        read_search(parameters, version, len(rows)),
        option(parameters, "encoded", bool),
    )
    signature = signature_of(version, parameters)
    return Job(version, signature, bool(encoded), rows, context, search)


def signature_of(version: Version, parameters: dict[str, Any]) -> Function:
    name = option(parameters, "signature", str)
    if parameters.get("top_k") is not None and can_search(version):
        if name not in (None, "query"):
            raise Refusal(400, "'top_k' searches with the signature 'query'; name no other.")
        name = "query"
    return version.export.contents.signature(name)


def write_response(outputs: Outputs, job: Job) -> bytes:
    """Returns a value a row for one output, and otherwise an object a row."""
    lists = [values.tolist() for values in outputs.values()]
    if job.search:  # The lists end where the catalogue has run out.
        counts = [len(items) - items.count(None) for items in lists[0]]
        lists = [[row[:n] for row, n in zip(each, counts, strict=True)] for each in lists]
    rows = lists[0]
    if len(lists) > 1:
        rows = [dict(zip(outputs, row, strict=True)) for row in zip(*lists, strict=True)]
    return pydantic_core.to_json({"predictions": rows}, inf_nan_mode="strings")
