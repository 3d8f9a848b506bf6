"""A config as a short TOML file, which leaves out what is at its default."""

import dataclasses
from typing import Any

import tomli_w

from recjax.config.run import RunConfig


def to_toml(config: RunConfig, comment: str) -> str:
    header = "".join(f"# {line}\n" for line in comment.splitlines())
    return f"{header}\n{tomli_w.dumps(stated(config))}"


def stated(value: Any) -> Any:
    """Returns settings as plain values, without those that are at their defaults."""
    if dataclasses.is_dataclass(value):
        return {
            field.name: stated(own)
            for field in dataclasses.fields(value)
            if (own := getattr(value, field.name)) is not None and own != _default(field)
        }
    if isinstance(value, dict):
        return {key: stated(each) for key, each in value.items() if each is not None}
    return [*map(stated, value)] if isinstance(value, list | tuple) else value


def _default(field: dataclasses.Field) -> Any:
    return field.default_factory() if callable(field.default_factory) else field.default
