"""The package works away from the checkout, as a wheel built from a git URL."""

import json
import os
import pathlib
import subprocess
import sys

import pytest

import recjax
from tests import processes

ROOT = pathlib.Path(__file__).parents[1]


def pip(*arguments, **variables):
    command = [sys.executable, "-m", "pip", *map(str, arguments), "--quiet", "--no-deps"]
    subprocess.run(command, check=True, env=os.environ | variables)


def train_demo(site, folder, *settings):
    """Trains with the copy of recjax in `site`, which an editable install would otherwise hide."""
    program = f"""
import sys
sys.meta_path[:] = [each for each in sys.meta_path if "recjax" not in type(each).__module__]
sys.path.insert(0, {str(site)!r})
import recjax.cli.main
assert recjax.__file__.startswith({str(site)!r})
recjax.cli.main.main()
"""
    flags = "train", "--config=demo", "--set=train.steps=100", "--workdir=run", *settings
    return processes.finish(processes.start(*flags, program=("-c", program), cwd=folder))


@pytest.mark.slow
@pytest.mark.package_index
def test_a_wheel_from_a_git_url_trains_with_the_native_kernel(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    pip("wheel", f"git+{ROOT.as_uri()}", "--wheel-dir", tmp_path)
    pip("install", *tmp_path.glob("*.whl"), "--target", tmp_path / "site")
    assert (tmp_path / "site/recjax/embeddings/librecjax.native.so").exists()
    train_demo(tmp_path / "site", tmp_path, "--set=embeddings.kernel=cpu")
    assert json.loads((tmp_path / "run/result.json").read_text())["auc"] > 0.7


def test_every_public_name_loads():
    assert all(getattr(recjax, name) is not None for name in recjax.__all__)


def test_a_run_starts_without_the_libraries_that_it_needs_later_or_never():
    names = {"orbax", "pandas", "polars", "scipy"}
    program = f"import sys, recjax.training.loop; print({names} & set(sys.modules) or 'none')"
    assert processes.finish(processes.start(program=("-c", program))).strip() == "none"


def test_help_and_import_do_not_load_jax():
    program = "import sys, recjax.cli.main as m; m.run(['--help']); assert 'jax' not in sys.modules"
    assert "train" in processes.finish(processes.start(program=("-c", program)))
