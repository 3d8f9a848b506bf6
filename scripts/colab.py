"""Runs the quickstart notebook as Colab's "Run all" would, its install cell included.

    python3.13 scripts/colab.py [--venv=DIR] [--imported MODULE...]

It resets a virtual environment to Colab's versions of August 2026 (3 GB), starts one kernel that
has imported NumPy and pandas, and installs this working tree from the notebook. The later cells
must not use the network. Run as root on Linux, they are also cut off from it.
"""

import argparse
import os
import pathlib
import subprocess
import sys
import tempfile
import venv

ROOT = pathlib.Path(__file__).resolve().parents[1]
COLAB = """
    absl-py==1.4.0 flax==0.11.2 gcsfs==2025.3.0 jax==0.7.2 jaxlib==0.7.2 numpy==2.1.3 optax==0.2.8
    orbax-checkpoint==0.12.4 pandas==2.2.3 polars==1.35.2 protobuf==5.29.6 pyarrow==18.1.0
    tensorflow==2.20.0 tensorflow-datasets==4.9.10 ipykernel matplotlib nbclient pip uv
"""
AFTER_INSTALL = """
_contacts = []
def _record(event, details, contacts=_contacts):  # It outlives the kernel's globals.
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname"):
        contacts.append(details)
sys.addaudithook(_record)
if sys.platform == "linux" and os.geteuid() == 0:
    os.unshare(os.CLONE_NEWNET)  # The kernel's own sockets are open already, and stay so.
"""
AT_THE_END = """
assert not _contacts, _contacts
assert recjax.__file__.startswith(sys.prefix), recjax.__file__
assert abs(served.logloss - result["logloss"]) < 1e-5, (served, result)
assert min(served.auc, own.auc) > 0.7, (served, own)
for name in "numpy", "pandas", "pyarrow", "polars", "jax", "flax", "protobuf":
    print(name, importlib.metadata.version(name))
print(f"AUC {served.auc:.4f} as trained and served, {own.auc:.4f} for the notebook's own model")
"""


def reset_environment(folder: pathlib.Path) -> pathlib.Path:
    """Leaves `folder` with Colab's packages and no others, and returns its Python."""
    python = folder / "bin" / "python"
    if not python.exists():
        venv.create(folder, with_pip=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", "uv"], check=True)
    uv = python, "-m", "uv", "pip", "install", "--quiet", "--exact", f"--python={python}"
    subprocess.run([*uv, *COLAB.split()], check=True)
    return python


def run_notebook(imported: list[str]) -> None:
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "examples" / "quickstart.ipynb", as_version=4)
    install, *rest = (cell.source for cell in notebook.cells if cell.cell_type == "code")
    install = install.replace('SOURCE = ""', f"SOURCE = {str(ROOT)!r}")
    sources = f"import {', '.join(imported)}", install, AFTER_INSTALL, *rest, AT_THE_END
    notebook.cells = [nbformat.v4.new_code_cell(source) for source in sources]
    with tempfile.TemporaryDirectory() as folder:
        nbclient.NotebookClient(notebook, timeout=1800, startup_timeout=600).execute(cwd=folder)
    for cell in notebook.cells:
        print(*(out.text for out in cell.outputs if out.get("name") == "stderr"), sep="", end="")
    print(*(output.text for output in notebook.cells[-1].outputs), sep="", end="")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--venv", type=pathlib.Path, default=ROOT / ".venv-colab")
    parser.add_argument("--imported", nargs="+", default=["numpy", "pandas"])
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        return run_notebook(arguments.imported)
    os.environ.pop("PYTHONPATH", None)  # The notebook must import what it installs.
    python = reset_environment(arguments.venv.resolve())
    os.environ["PATH"] = f"{python.parent}{os.pathsep}{os.environ['PATH']}"
    os.execv(python, [python, __file__, "--inside", *sys.argv[1:]])


if __name__ == "__main__":
    main()
