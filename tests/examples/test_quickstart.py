import importlib.metadata
import importlib.util
import pathlib
import shutil
import subprocess
import sys
import types

import nbclient
import nbformat
import numpy as np
import pytest

NOTEBOOK = pathlib.Path(__file__).parents[2] / "examples" / "quickstart.ipynb"
CHECKS = """
assert abs(served.logloss - result["logloss"]) < 1e-5, (served, result)
assert min(served.auc, own.auc) > 0.7, (served, own)
assert own != served
"""


@pytest.mark.slow
def test_the_notebook_runs_and_shows_tables_and_a_plot(tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(CHECKS))
    nbclient.NotebookClient(notebook, timeout=900, startup_timeout=600).execute(cwd=tmp_path)

    def shown(code, kind):
        [cell] = [c for c in notebook.cells if c.cell_type == "code" and code in c.source]
        return cell.outputs[-1].data[kind]

    for code, word in [("plan_tables(", "user"), ("recjax.train(", "auc"), (".publish(", "AUC")]:
        assert "<table" in shown(code, "text/html")
        assert word in shown(code, "text/html")
    assert shown("plt.show()", "image/png")


@pytest.fixture
def first_cell(monkeypatch):
    """Runs the install cell where only `found` is installed, with `pip` standing in for pip."""
    cells = nbformat.read(NOTEBOOK, as_version=4).cells
    code = next(cell.source for cell in cells if cell.cell_type == "code")

    def run(pip, names, found=None, source="recjax.whl"):
        def run_pip(command, **_):
            error = pip(command[4:]) or ""
            return subprocess.CompletedProcess(command, int(bool(error)), "", error)

        with monkeypatch.context() as patch:
            patch.setattr(importlib.metadata, "distributions", lambda name: [name == found])
            patch.setattr(importlib.util, "find_spec", lambda name: name == found)
            patch.setattr(shutil, "which", lambda name: name == found)
            patch.setattr(subprocess, "run", run_pip)
            exec(code.replace('SOURCE = ""', f"SOURCE = {source!r}"), names)

    return run


@pytest.mark.parametrize(
    ("found", "package"), [("libtpu", "jax[tpu]"), ("nvidia-smi", "jax[cuda12]"), (None, "jax")]
)
def test_the_first_cell_installs_the_runtimes_jax_and_keeps_numpy(first_cell, found, package):
    commands = []
    with pytest.raises(RuntimeError, match="Set SOURCE"):
        first_cell(commands.append, {}, found, source="")
    first_cell(commands.append, {}, found)
    [command] = commands
    assert command[:4] == [package, "matplotlib", "recjax.whl", f"numpy=={np.__version__}"]


def test_the_first_cell_stops_until_a_restart_if_it_replaced_an_imported_package(
    first_cell, monkeypatch, tmp_path
):
    (file := tmp_path / "old.py").touch()
    monkeypatch.setitem(sys.modules, "shop.old", types.SimpleNamespace(__file__=str(file)))

    def pip(arguments):
        return "ResolutionImpossible" if "==" in arguments[-1] else file.unlink()

    names = {}
    for found in (None, "recjax"):
        with pytest.raises(RuntimeError, match=r"the old shop\. Choose Runtime > Restart"):
            first_cell(pip, names, found)
    first_cell(pip, {}, "recjax")
