"""The generated files are up to date, the site builds, and the help's examples are valid."""

import dataclasses
import inspect
import pathlib
import re
import shlex

import pytest
from mkdocs.commands.build import build
from mkdocs.config import load_config

from recjax.cli import flags
from recjax.cli.main import JOBS, find_commands, run
from recjax.compat.dlrm.flags import parse_flags
from recjax.config.run import RunConfig
from scripts import generate_docs

ROOT = pathlib.Path(__file__).parents[1]


def test_the_generated_files_are_up_to_date():
    stale = [path.name for path, text in generate_docs.files().items() if path.read_text() != text]
    assert not stale, "Run python scripts/generate_docs.py"


def test_every_config_key_is_explained():
    for header, kind in [("", RunConfig), *generate_docs.config_tables()]:
        keys = {field.name for field in dataclasses.fields(kind)}
        assert keys == generate_docs.meanings(kind).keys(), header


@pytest.mark.slow
def test_the_site_builds_without_a_warning(tmp_path):
    build(load_config(str(ROOT / "mkdocs.yml"), site_dir=str(tmp_path)))
    assert "own_model.py" in (tmp_path / "source/examples/own_model.py/index.html").read_text()
    assert 'href="tutorial/"' in (tmp_path / "index.html").read_text()


def test_the_readme_and_the_site_list_every_page_in_one_order():
    table = (ROOT / "README.md").read_text().partition("## Manual")[2]
    listed = re.findall(r"\(docs/(\S+\.md)\)", table)
    assert ["index.md", *listed] == re.findall(r": (\S+\.md)", (ROOT / "mkdocs.yml").read_text())
    assert {ROOT / "docs" / page for page in listed} == set((ROOT / "docs").rglob("*.md"))


def test_the_help_lists_each_command_under_a_job(capsys):
    assert run(["--help"]) == 0
    groups = re.findall(r"^(.*):\n((?:  .*\n)+)", capsys.readouterr().out, re.MULTILINE)
    shown = {job: tuple(line.split()[0] for line in lines.splitlines()) for job, lines in groups}
    assert shown == JOBS
    assert sorted(sum(shown.values(), ())) == sorted(find_commands())


def test_each_commands_help_has_an_example_whose_flags_it_takes(capsys):
    for name, module in find_commands().items():
        example = inspect.getdoc(module).partition("Example:")[2]
        program, command, *words = shlex.split(example.replace("\\\n", ""))
        assert (program, command) == ("recjax", name)
        with pytest.raises(SystemExit, match="0"):
            run([name, "--help"])
        assert f"Example: recjax {name} " in " ".join(capsys.readouterr().out.split())
        if name == "dlrm":
            parse_flags(words)
        else:
            # compare's folders and launch's step come before the flags.
            first = next(i for i, word in enumerate(words) if word.startswith("--"))
            flags.parse(module.FLAGS, words[first:], None)
