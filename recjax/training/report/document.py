"""The frame of a page that has no script and loads nothing."""

import html
import importlib.resources
import json
from collections.abc import Iterator
from typing import Any

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def document(title: str, body: str) -> str:
    """Returns a whole HTML document in ASCII, since a folder's name need not be valid Unicode."""
    style = importlib.resources.files(__package__).joinpath("style.css").read_text("utf-8")
    page = f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>{html.escape(title)} - recjax</title>
<style>{style}</style>
</head>
<body>
{body}
</body>
</html>
"""
    return page.encode("ascii", "xmlcharrefreplace").decode()


def section(title: str, body: str, css_class: str = "figures") -> str:
    """Returns a card under a heading, or nothing if it would be empty."""
    return body and f'<h2>{html.escape(title)}</h2><section class="{css_class}">{body}</section>\n'


def note(text: str, css_class: str = "note") -> str:
    return f'<p class="{css_class}">{html.escape(text)}</p>'


def flatten(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yields the dotted keys that are set, with their values as JSON."""
    for key, value in settings.items():
        if isinstance(value, dict) and value:
            yield from flatten(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, json.dumps(value, ensure_ascii=False)
