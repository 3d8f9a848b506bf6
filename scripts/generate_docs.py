"""Writes the manual's generated files: python scripts/generate_docs.py

The reference comes from docstrings and flag definitions, and the tutorial's notebook from its page.
"""

import ast
import dataclasses
import importlib
import inspect
import itertools
import json
import pathlib
import re
import textwrap
import typing
from collections.abc import Iterator, Mapping
from typing import Any

from absl import flags

import recjax
from recjax.cli.main import JOBS, find_commands
from recjax.compat.dlrm import flags as dlrm_flags
from recjax.config.run import RunConfig

DOCS = pathlib.Path(__file__).parents[1] / "docs"
NOTICE = "<!-- Written by scripts/generate_docs.py from the code. Do not edit. -->"

# The API page's sections, with the folders of recjax/ whose names each one lists.
API_SECTIONS = {
    "Runs": ("config", "training", "tuning", "comparing"),
    "Data": ("data",),
    "Models": ("models",),
    "Tasks and metrics": ("tasks",),
    "Tables and row optimizers": ("embeddings", "pipeline"),
    "Sharding": ("sharding",),
    "Checkpoints": ("checkpoints",),
    "Exporting and serving": ("exporting", "serving"),
    "Other systems": ("compat",),
    "Errors": ("errors",),
}
TYPES = {int: "integer", float: "number", str: "text", bool: "true or false"}
SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises):\n((?:(?: +.*)?\n)*)", re.MULTILINE)


def table(header: list[str], rows: list[list[str]]) -> str:
    # A bar would end its cell, and Markdown's dialects disagree on how to escape one in code.
    def cell(text: str) -> str:
        text = _escaped(text)
        text = re.sub(r"`([^`]*)`", lambda m: f"<code>{m[1]}</code>" if "|" in m[1] else m[0], text)
        return text.replace("|", "&#124;")

    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(cell, line))} |" for line in lines)


def _escaped(text: str) -> str:
    """Keeps a placeholder such as <name> outside code from being taken for a tag."""
    return re.sub(r"(`[^`]*`)|<(?=\w)", lambda match: match[1] or "&lt;", text)


def entries(section: str) -> dict[str, str]:
    """Splits the body of a section such as `Args:` into names and descriptions."""
    parts = re.split(r"^(\S+): ", textwrap.dedent(section), flags=re.MULTILINE)[1:]
    return {name: " ".join(text.split()) for name, text in zip(*[iter(parts)] * 2, strict=True)}


def docstring(thing: Any) -> str:
    """Returns the docstring in the source, never one that is inherited or made by `dataclass`."""
    return ast.get_docstring(definition(thing)) or ""


def definition(thing: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def commands_page() -> Iterator[str]:
    yield "# Commands"
    yield (
        "`recjax COMMAND --help` prints the same as this page, and `recjax --version` the version. "
        "A flag that is on by default is turned off with `no` in front, as in `--nodoctor`. "
        "[Exit statuses](../storage.md#exit-statuses) are the same for all commands."
    )
    known = find_commands()
    for job, names in JOBS.items():
        yield f"## {job}"
        for name in names:
            yield f"### `recjax {name}`"
            for paragraph in inspect.getdoc(known[name]).split("\n\n"):
                if paragraph.startswith("Example:"):
                    example = textwrap.dedent(paragraph.removeprefix("Example:"))
                    yield f"```sh{example}\n```"
                else:
                    is_laid_out = paragraph.startswith(("Usage:", " "))
                    yield f"```text\n{paragraph}\n```" if is_laid_out else paragraph
            rows = _dlrm_rows() if name == "dlrm" else _flag_rows(known[name].FLAGS)
            yield table(["Flag", "Default", "Meaning"], list(rows))


def _flag_rows(values: flags.FlagValues) -> Iterator[list[str]]:
    for name in sorted(values):
        flag = values[name]
        text, repeats, _ = flag.help.partition(";\n")
        if isinstance(flag, flags.EnumFlag):
            choices = ", ".join(f"`{each}`" for each in flag.parser.enum_values)
            text = f"{text.partition('>: ')[2]} One of {choices}."
        yield [f"`--{name}`", _value(flag.default), text + " It can be repeated." * bool(repeats)]


def _dlrm_rows() -> Iterator[list[str]]:
    for name, (_, default, text) in dlrm_flags._IMPLEMENTED.items():
        yield [f"`--{name}`", f"`{dlrm_flags._show(default)}`" if default else "", text]


def _value(value: Any) -> str:
    if value is None or value in ((), [], {}) or dataclasses.is_dataclass(value):
        return ""
    return f"`{json.dumps(value)}`"


def config_tables(kind: type = RunConfig, path: str = "") -> Iterator[tuple[str, type]]:
    """Yields the TOML header and the class of each table, such as `[[data.dense]]` and `Dense`."""
    for name, hint in _fields(kind).items():
        for inner, origin in _dataclasses_in(hint):
            key = path + name + ".NAME" * (origin is Mapping)
            yield f"[[{key}]]" if origin is tuple else f"[{key}]", inner
            yield from config_tables(inner, f"{key}.")


def _fields(kind: type) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


def _dataclasses_in(hint: Any, origin: Any = None) -> Iterator[tuple[type, Any]]:
    if dataclasses.is_dataclass(hint):
        yield hint, origin
    for argument in typing.get_args(hint):
        yield from _dataclasses_in(argument, typing.get_origin(hint))


def _type(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Literal:
        return ", ".join(f"`{each}`" for each in arguments)
    if origin is tuple:
        return "list"
    if origin is Mapping or dataclasses.is_dataclass(hint):
        return "table"
    if arguments:
        return " or ".join(dict.fromkeys(_type(x) for x in arguments if x is not type(None)))
    return TYPES[hint]


def meanings(kind: type) -> dict[str, str]:
    """Returns what the docstrings of a class and its bases say of its fields."""
    bases = [base for base in reversed(kind.__mro__) if dataclasses.is_dataclass(base)]
    sections = [body for base in bases for _, body in SECTION.findall(docstring(base) + "\n")]
    return {name: text for body in sections for name, text in entries(body).items()}


def config_page() -> Iterator[str]:
    yield "# Config keys"
    yield (
        "These are all the keys of a config. [Configs](../configs.md) says how to write one. The "
        "keys in `model.settings` are the arguments of [the model's class](api.md#models), and "
        "those in `task.settings` are listed with [the task](../retrieval.md). A key without a "
        "default is unset or empty."
    )
    first: dict[type, str] = {}
    headers = {h.strip("[]").removesuffix(".NAME"): h for h, _ in config_tables()}
    for header, kind in [("", RunConfig), *config_tables()]:
        yield f"## `{header}`" if header else "## The top level"
        if kind in first:
            yield f"It has the keys of [`{first[kind]}`](#{_anchor(first[kind])})."
            continue
        first[kind] = header
        if text := SECTION.sub("", docstring(kind) + "\n").replace(f"The `{header}` table.", ""):
            yield text.strip()
        described, hints, rows = meanings(kind), _fields(kind), []
        for field in dataclasses.fields(kind):
            required = field.default is field.default_factory is dataclasses.MISSING
            default = None if field.default is dataclasses.MISSING else field.default
            inner = headers.get(f"{header.strip('[]')}.{field.name}".lstrip("."))
            takes = f"[`{inner}`](#{_anchor(inner)})" if inner else _type(hints[field.name])
            cells = [takes, "required" if required else _value(default)]
            rows.append([f"`{field.name}`", *cells, described.get(field.name, "")])
        yield table(["Key", "Takes", "Default", "Meaning"], rows)


def _anchor(heading: str) -> str:
    return re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")


def api_page() -> Iterator[str]:
    yield "# Python API"
    yield (
        "All of these are attributes of `recjax`. Members of a class that are not listed may "
        "change between releases. [Concepts](../concepts.md) shows how the parts fit together."
    )
    sections: dict[str, list[str]] = {title: [] for title in API_SECTIONS}
    for name in sorted(recjax.__all__, key=str.lower):
        folder = _module_of(name).partition(".")[0]
        [title] = [title for title, folders in API_SECTIONS.items() if folder in folders]
        sections[title].append(name)
    links = [", ".join(f"[`{x}`](#recjax{x.lower()})" for x in each) for each in sections.values()]
    yield table(["Topic", "Names"], [list(row) for row in zip(sections, links, strict=True)])
    # A member is public if the rest of the manual names it.
    for_users = set(DOCS.glob("*.md")) - {DOCS / "architecture.md", DOCS / "contributing.md"}
    manual = "\n".join(page.read_text() for page in sorted(for_users))
    manual = re.sub(r"```\w*", "`", manual)
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", manual))))
    for title, names in sections.items():
        yield f"## {title}"
        for name in names:
            yield f"### `recjax.{name}`"
            yield from _describe(name, getattr(recjax, name), named - {"__init__"} | {"__call__"})


def _module_of(name: str) -> str:
    stub = pathlib.Path(recjax.__file__).with_suffix(".pyi").read_text()
    return re.search(rf"from \.(\S+) import {name} as", stub)[1]


def _describe(name: str, thing: Any, members: set[str]) -> Iterator[str]:
    if not callable(thing):
        module = inspect.getsource(importlib.import_module(f"recjax.{_module_of(name)}"))
        yield f"```py\n{name} = {thing!r}\n```"
        yield re.search(rf'^{name}\b.*\n"""((?s:.*?))"""', module, re.MULTILINE)[1]
        return
    node = definition(thing)
    if not inspect.isclass(thing):
        yield from (_signature(name, node), _prose(docstring(thing)))
        return
    if inspect.isfunction(init := thing.__init__) and init.__code__.co_filename.endswith(".py"):
        is_ours = init.__module__.startswith("recjax")
        yield _signature(name, definition(init), returns=False) if is_ours else _bases(node)
        yield from (_prose(docstring(thing)), _prose(docstring(init)) if is_ours else "")
    else:
        yield from (_signature_of_fields(thing) or _bases(node), _prose(docstring(thing)))
    for member in node.body:
        if not isinstance(member, ast.FunctionDef) or member.name not in members:
            continue
        is_override = any(member.name in vars(base) for base in thing.__mro__[1:])
        if ast.get_docstring(member) or not is_override:
            yield f"#### `{name}.{member.name}`"
            yield _signature(member.name, member)
            yield _prose(ast.get_docstring(member) or "")


def _bases(node: ast.ClassDef) -> str:
    return _call(f"class {node.name}", [ast.unparse(base) for base in node.bases])


def _signature_of_fields(kind: type) -> str:
    """Returns how a dataclass or a named tuple is made, with its types as the source has them."""
    if not dataclasses.is_dataclass(kind) and not issubclass(kind, tuple):
        return ""
    bases = [base for base in reversed(kind.__mro__) if base.__module__.startswith("recjax")]
    lines = [x for base in bases for x in definition(base).body if isinstance(x, ast.AnnAssign)]
    types = {line.target.id: ast.unparse(line.annotation) for line in lines}
    arguments = []
    for name, parameter in inspect.signature(kind).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in arguments:
            arguments.append("*")
        is_plain = isinstance(parameter.default, int | float | str | tuple | None)
        default = f" = {parameter.default!r}" if is_plain else " = ..."
        arguments.append(
            f"{name}: {types[name]}{default * (parameter.default is not parameter.empty)}"
        )
    return _call(kind.__name__, arguments)


def _signature(name: str, node: ast.FunctionDef, *, returns: bool = True) -> str:
    result = f" -> {ast.unparse(node.returns)}" if returns and node.returns else ""
    if any("property" in ast.unparse(each) for each in node.decorator_list):
        return f"```py\n{name}{result.replace(' ->', ':', 1)}\n```"

    def show(argument: ast.arg, default: ast.expr | None = None) -> str:
        return ast.unparse(argument) + (f" = {ast.unparse(default)}" if default else "")

    given = node.args
    positional = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    arguments = [x for x in map(show, positional, defaults) if x not in ("self", "cls")]
    if given.vararg or given.kwonlyargs:
        arguments.append(f"*{show(given.vararg)}" if given.vararg else "*")
    arguments += map(show, given.kwonlyargs, given.kw_defaults)
    arguments += [f"**{show(given.kwarg)}"] if given.kwarg else []
    return _call(name, arguments, result)


def _call(name: str, arguments: list[str], result: str = "") -> str:
    if len(text := f"{name}({', '.join(arguments)}){result}") > 88:
        text = "\n".join([f"{name}(", *(f"    {each}," for each in arguments), f"){result}"])
    return "```py\n" + text.replace("'", '"') + "\n```"


def _prose(text: str) -> str:
    """Turns the sections of a docstring in Google's style into Markdown."""

    def section(match: re.Match) -> str:
        if match[1] in ("Returns", "Yields"):
            return f"**{match[1]}:** {' '.join(match[2].split())}\n\n"
        items = "".join(f"- `{name}`: {each}\n" for name, each in entries(match[2]).items())
        return f"**{match[1].replace('Args', 'Arguments')}**\n\n{items}\n"

    return _escaped(SECTION.sub(section, text + "\n").strip())


def notebook(page: str) -> str:
    """Returns a page as a notebook, whose cells are its `py` and `sh` blocks and the text between.

    A `toml` block that opens with a file's name in a comment becomes a cell that writes the file.
    """
    page = re.sub(r"^!\[.*\n", "", page, flags=re.MULTILINE)  # The cells draw the pictures.
    parts = re.split(r"^```(py|sh|toml)\n(.*?)\n```\n", page, flags=re.MULTILINE | re.DOTALL)
    cells: list[dict[str, Any]] = []

    def add(kind: str, source: str, **more: Any) -> None:
        cell = {"cell_type": kind, "id": f"cell-{len(cells)}", "metadata": {}}
        cells.append(cell | more | {"source": source.splitlines(keepends=True)})

    for text, language, code in itertools.zip_longest(*[iter(parts)] * 3):
        if text.strip():
            add("markdown", text.strip())
        if language:
            magic = {"py": code, "sh": f"%%bash -e\n{code}", "toml": f"%%writefile {code[2:]}"}
            add("code", magic[language], execution_count=None, outputs=[])
    kernel = {"display_name": "Python 3", "language": "python", "name": "python3"}
    content = {"cells": cells, "metadata": {"kernelspec": kernel}}
    return json.dumps(content | {"nbformat": 4, "nbformat_minor": 5}, indent=1) + "\n"


def files() -> dict[pathlib.Path, str]:
    """Returns the text of each generated file, by its path."""
    pages = {"commands": commands_page(), "config": config_page(), "api": api_page()}
    return {DOCS / "tutorial.ipynb": notebook((DOCS / "tutorial.md").read_text())} | {
        DOCS / "reference" / f"{name}.md": "\n\n".join(filter(None, [NOTICE, *parts])) + "\n"
        for name, parts in pages.items()
    }


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
