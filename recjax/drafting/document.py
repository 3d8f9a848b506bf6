"""Writes a config with comments. Whatever a column is named, its name stays text."""

import json
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

_WIDTH = 100


class Entry(NamedTuple):
    """A key of a table. An entry without a key is an item of a list of tables."""

    key: str
    value: Any
    comment: str = ""


def quote(text: str) -> str:
    """Returns a TOML string that is also safe in a comment and on a terminal."""
    escaped = json.dumps(text, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in escaped)


def render(notes: Sequence[str], tables: Mapping[str, Sequence[Entry]]) -> str:
    lines = [line for note in notes for line in _comment(note, "")]
    for name, entries in tables.items():
        lines += ["", f"[{name}]"] if entries else []
        for key, value, comment in entries:
            if isinstance(value, list) and isinstance(value[0], Entry):
                lines += [f"{key} = [", *_items(value), "]"]
            elif len(line := f"{key} = {_value(value, '')}") + len(comment) + 4 <= _WIDTH:
                lines.append(f"{line}  # {comment}" if comment else line)
            else:
                lines += [*_comment(comment, ""), line]
    return "\n".join(lines) + "\n"


def _items(items: Sequence[Entry]) -> list[str]:
    lines, last = [], ""
    for _, value, comment in items:
        lines += _comment(comment, "    ") if comment != last else []
        lines.append(f"    {_value(value, '    ')},")
        last = comment
    return lines


def _comment(text: str, indent: str) -> list[str]:
    """Wraps `text`, unless it is indented as a command is."""
    text = "".join(c if c.isprintable() else "?" for c in text)
    lines = [text] if text.startswith(" ") else textwrap.wrap(text, _WIDTH - len(indent) - 2)
    return [f"{indent}# {line}" for line in lines]


def _value(value: Any, indent: str) -> str:
    if isinstance(value, Mapping):
        return f"{{ {', '.join(f'{k} = {_value(v, indent)}' for k, v in value.items())} }}"
    if isinstance(value, str):
        return quote(value)
    if not isinstance(value, list):
        is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
        return json.dumps(int(value) if is_whole else value)
    items = [_value(item, indent) for item in value]
    if len(line := ", ".join(items)) <= _WIDTH - 20:
        return f"[{line}]"
    rows = [""]
    for item in items:
        rows += [""] * (bool(rows[-1]) and len(indent + rows[-1] + item) > _WIDTH - 6)
        rows[-1] += f" {item},"
    return "[" + "".join(f"\n{indent}   {row}" for row in rows) + f"\n{indent}]"
