"""Writes `run_v<N>`, a work folder in today's format on synthetic data, and its later result.

    python -m tests.training.checkpoints.make_fixture

Once that format is released, the folder must never be made again: a new version gets a new one.
"""

import json
import pathlib
import shutil
import tempfile

import jax

from recjax.checkpoints.manifest import FORMAT
from recjax.training.loop import train
from tests.training.checkpoints.runs import tiny

SETTINGS = (
    "data.categorical=[{columns=['static', 'offloaded'], vocabulary_size=[5, 40]},"
    "{columns=['hash'], vocabulary_size=30, encoding='raw'}]",
    "embeddings.admit_after=2",
    "embeddings.cache_fraction=0.5",
    "sharding.strategy=uniform",
    "train.steps=6",
    "checkpoint.best_metric=auc",
)


def sample(version):
    return pathlib.Path(__file__).with_name(f"run_v{version}")


def main():
    folder = sample(FORMAT.version)
    jax.config.update("jax_num_cpu_devices", 2)
    with tempfile.TemporaryDirectory() as workdir:
        result = train(tiny(*SETTINGS, "checkpoint.keep=3"), "synthetic", workdir)
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(f"{workdir}/checkpoints/4", folder / "checkpoints" / "4")
    (folder / "result_at_step_6.json").write_text(
        json.dumps({key: result[key] for key in ("train_loss", "logloss")}) + "\n"
    )


if __name__ == "__main__":
    main()
