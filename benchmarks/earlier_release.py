"""Compares this checkout with an earlier one: the bits of short runs, a step, and start-up.

    git worktree add ../release-1 10fbdda
    python benchmarks/earlier_release.py ../release-1

Both use the installed native library, and train on synthetic data on one CPU device.
"""

import argparse
import json
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time

SMALL = "data.synthetic.train_rows=4000", "data.synthetic.eval_rows=500", "train.steps=20"
SAME_BITS = {
    "demo": (),
    "demo with dropout, clipping and microbatches": (
        *("model.dropout=0.2", "train.clip_norm=0.1", "train.microbatches=2"),
    ),
    "demo with DCNv2 and hash tables": ("model.kind=dcn_v2", "embeddings.kind=hash"),
    "demo with Wide&Deep": ("model={kind='wide_deep', wide='all', dropout=0.1}",),
    "dlrm_kaggle": (
        "data.categorical=[{count=26, vocabulary_size=1000}]",
        "data.preset=none",
        "data.dense=[{count=13}]",
    ),
}
RUN = """
import hashlib, json, sys, jax, numpy as np, recjax
from flax import nnx

class Digest(recjax.Observer):
    def on_start(self, state, *others):
        self.state = state

    def of_weights(self):
        embed = self.state.embed
        arrays = jax.tree.leaves(nnx.state(self.state.model))
        arrays += [embed.read_rows(feature.table.name) for feature in embed.features]
        return hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in arrays)).hexdigest()

folder, name, wanted, *settings = sys.argv[1:]
config, digest = recjax.load_config(name, settings), Digest()
result = recjax.train(config, "synthetic", folder, observers=[digest], save=False)
if wanted == "bits":
    print(json.dumps([digest.of_weights(), result["train_loss"], result["auc"], result["logloss"]]))
else:
    print(result["samples_per_second"])
"""


def run(checkout: pathlib.Path, config: str, wanted: str, *settings: str) -> object:
    environment = os.environ | {"PYTHONPATH": str(checkout), "JAX_PLATFORMS": "cpu"}
    with tempfile.TemporaryDirectory() as folder:
        command = sys.executable, "-c", RUN, folder, config, wanted, *settings
        return json.loads(subprocess.check_output(command, env=environment, cwd=checkout))


def first_step(checkout: pathlib.Path) -> list[float]:
    """Returns the seconds to `demo`'s first step: cold, and then with its programs cached."""
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        own = {"PYTHONPATH": str(checkout), "XDG_CACHE_HOME": folder, "PYTHONUNBUFFERED": "1"}
        for name in "cold", "warm":
            flags = "--config=demo", f"--workdir={folder}/{name}", "--set=train.steps=1"
            command, start = [sys.executable, "-m", "recjax", "train", *flags], time.perf_counter()
            with subprocess.Popen(
                command, stdout=subprocess.PIPE, text=True, env=os.environ | own, cwd=checkout
            ) as process:
                times = [time.perf_counter() for line in process.stdout if line.startswith("step ")]
            seconds.append(times[0] - start)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("earlier", type=pathlib.Path)
    parser.add_argument("--only", choices=["bits", "speed", "start"])
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    checkouts = flags.earlier.resolve(), pathlib.Path(__file__).resolve().parents[1]
    for title, settings in SAME_BITS.items() if flags.only in (None, "bits") else ():
        then, now = (run(each, title.split()[0], "bits", *SMALL, *settings) for each in checkouts)
        print(f"{title}: {'the same bits' if then == now else f'{then} became {now}'}", flush=True)
    if flags.only in (None, "start"):
        rounds = [[first_step(each) for each in checkouts] for _ in range(flags.rounds)]
        for index, name in enumerate(["cold", "warm"]):
            then, now = (statistics.median(each[side][index] for each in rounds) for side in (0, 1))
            print(
                f"First step, {name}: {then:.1f} and now {now:.1f} s, {now / then:.2f}x", flush=True
            )
    if flags.only in (None, "speed"):
        settings = "train.steps=3000", "eval.max_batches=1"
        rounds = [
            [run(each, "dlrm_kaggle", "speed", *settings) for each in checkouts]
            for _ in range(flags.rounds)
        ]
        then, now = (statistics.median(speeds) for speeds in zip(*rounds, strict=True))
        print(f"dlrm_kaggle: {then:,.0f} and now {now:,.0f} samples/s, {now / then:.2f}x")


if __name__ == "__main__":
    main()
