"""What the server refuses, and with which status."""

import dataclasses
from typing import Any

import pydantic_core

MAX_DEPTH = 200
"""Of nested arrays and objects. It is the JSON parser's own."""


@dataclasses.dataclass(frozen=True)
class Limits:
    """The most that one request may hold, and the most requests that may be under way."""

    max_body_bytes: int = 2**23
    max_rows: int = 10_000
    max_queue: int = 256
    body_timeout_s: float = 30.0

    def check_rows(self, count: int) -> None:
        if count > self.max_rows:
            raise Refusal(
                413,
                f"The request has {count:,} rows, and the limit is {self.max_rows:,}. Split it, or "
                "raise the server's --max_rows.",
            )


class Refusal(Exception):
    """A request is answered with this status and message."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def json_object(text: bytes) -> dict[str, Any]:
    """Returns the object that a request's body holds."""
    try:
        content = pydantic_core.from_json(text)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise Refusal(413, f"The JSON is nested more than {MAX_DEPTH} deep.") from None
        raise Refusal(400, f"The body is not JSON: {error}.") from None
    if not isinstance(content, dict):
        raise Refusal(400, "The body must be a JSON object.")
    return content


def option(content: dict[str, Any], key: str, kind: type) -> Any:
    """Returns a value that may be absent or null."""
    if (value := content.get(key)) is not None and type(value) is not kind:
        names = {dict: "an object", list: "an array", str: "a text", bool: "true or false"}
        raise Refusal(400, f"{key!r} must be {names.get(kind, 'an integer')}.")
    return value
