"""Times lookup + update and the whole DLRM step beside TorchRec's fused path, on the CPU.

TorchRec installs beside recjax on Python 3.11, on Linux:

    python3.11 -m venv .venv-torchrec && . .venv-torchrec/bin/activate
    pip install . torch==2.13.0 fbgemm-gpu-cpu==1.8.0 tensordict torchmetrics==1.0.3 \\
        tqdm pyre-extensions iopath
    pip install --no-deps torchrec==1.8.0
    python benchmarks/torchrec_comparison.py --optimizer=sgd --optimizer=rowwise_adagrad

It takes about 10 GB. Run it on an idle machine: TorchRec slows down badly on shared cores.

Every side gets all cores and the same synthetic batches, already in its own input format. Before
anything is timed, a few steps from the same weights must agree. The sides then take turns, and each
figure is the median over the turns. For the whole step, recjax's side is `recjax.train` itself,
which also generates and transfers its batches; TorchRec's turns run at its evaluations.
"""

import gc
import itertools
import os
import statistics
import tempfile
import time

import jax
import numpy as np
import torchrec_side
from absl import app, flags, logging
from recjax_side import BATCH_SIZES, RecjaxSide, make_batches, make_gradients, time_turn

from recjax import load_config, train
from recjax.training.observers import Observer

STEPS_PER_TURN = {"dlrm_kaggle": 200, "dlrm_random": 17, "dlrm_day0": 4}
TASKS = {"lookup + update": "lookup_and_update", "whole step": "whole_step"}
TURN_SECONDS = 0.3
CHECKED_BATCHES = 0, 1, 0

CONFIGS = flags.DEFINE_multi_enum("config", list(BATCH_SIZES), list(BATCH_SIZES), "Workloads.")
OPTIMIZERS = flags.DEFINE_multi_enum("optimizer", "sgd", ["sgd", "rowwise_adagrad"], "For rows.")
KERNELS = flags.DEFINE_list("kernels", "cpu", "recjax's back ends.")
TURNS = flags.DEFINE_integer("turns", 7, "How often each side is timed.", lower_bound=1)


def make_config(workload, optimizer, kernel):
    settings = [
        f"train.batch_size={BATCH_SIZES[workload]}",
        f"embeddings.kernel={kernel}",
        f"optimizer.kind={optimizer}",
        "optimizer.learning_rate=0.01",
        "schedule.warmup_steps=0",
        f"train.steps={STEPS_PER_TURN[workload] * (TURNS.value + 1)}",
        f"train.log_every={STEPS_PER_TURN[workload]}",
        f"eval={{every={STEPS_PER_TURN[workload]}, batch_size=1}}",
        "data.synthetic.eval_rows=1",
    ]
    # From an accumulator of 0, a tiny eps would magnify rounding and defeat the comparison.
    return load_config(workload, settings + ["optimizer.eps=0.01"] * (optimizer != "sgd"))


def check_agreement(sides, task, ids):
    """Exits unless a few steps give every side TorchRec's results, and change the rows alike."""
    reference = None
    for name, side in sides.items():
        before = side.read_rows(ids)
        results = np.stack([getattr(side, TASKS[task])(index) for index in CHECKED_BATCHES])
        outcome = results, side.read_rows(ids) - before
        if reference is None:
            reference = outcome
            continue
        results, change = (
            np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
            for ours, theirs in zip(outcome, reference, strict=True)
        )
        print(f"{task}, {name}: results differ by {results:.0e}, the rows' change by {change:.0e}")
        # A step changes a row by few of its last bits, so the change has less precision.
        if not (results < 1e-4 and change < 2e-2):
            raise SystemExit("The sides do not compute the same thing.")


def time_lookups(sides, indices):
    seconds = {name: [] for name in sides}
    for turn in range(TURNS.value + 1):
        for name, side in sides.items():
            count = max(1, round(TURN_SECONDS / seconds[name][-1])) if turn else 1
            seconds[name].append(time_turn(side, "lookup_and_update", indices, count))
    return {name: turns[1:] for name, turns in seconds.items()}


def time_training(config, peer, indices, count):
    seconds = {"TorchRec": [], config.embeddings.kernel: []}

    class TakeTurns(Observer):
        def on_log(self, step, values):
            step_seconds = config.train.batch_size / values["samples_per_second"]
            seconds[config.embeddings.kernel].append(step_seconds)

        def on_eval(self, step, metrics):
            seconds["TorchRec"].append(time_turn(peer, "whole_step", indices, count))
            time.sleep(0.05)

    with tempfile.TemporaryDirectory() as workdir:
        train(config, "synthetic", workdir, observers=[TakeTurns()], save=False)
    return {name: turns[1:] for name, turns in seconds.items()}


def show(task, seconds):
    print(task)
    for name, turns in seconds.items():
        median = statistics.median(turns)
        ratio = statistics.median(seconds["TorchRec"]) / median
        spread = f"({1e3 * min(turns):.2f} to {1e3 * max(turns):.2f})"
        print(f"  {name:<10}{1e3 * median:9.2f} ms {spread:<22}{ratio:5.2f}x", flush=True)


def compare(workload, optimizer):
    configs = {name: make_config(workload, optimizer, name) for name in KERNELS.value}
    config = configs[KERNELS.value[0]]
    features, batch_size = config.data.features(), config.train.batch_size
    print(f"\n{workload}, batch {batch_size}, {optimizer}")
    batches, grads = make_batches(config), make_gradients(config)
    ours = {name: RecjaxSide(each, batches, grads) for name, each in configs.items()}
    sides = {"TorchRec": torchrec_side.TorchRecSide(config, batches, grads), **ours}
    ids = {f.name: np.unique([batches[i].ids[f.name] for i in CHECKED_BATCHES]) for f in features}
    sides["TorchRec"].copy_from(ours[KERNELS.value[0]].state, ids)
    for task in TASKS:
        check_agreement(sides, task, ids)

    indices, peer = itertools.cycle(range(len(batches))), sides["TorchRec"]
    show("lookup + update", time_lookups(sides, indices))
    del ours, sides
    for each in configs.values():
        gc.collect()
        show("whole step", time_training(each, peer, indices, STEPS_PER_TURN[workload]))


def main(_):
    logging.set_verbosity(logging.ERROR)
    jax.config.update("jax_platforms", "cpu")
    num_cores = len(os.sched_getaffinity(0))
    torchrec_side.start(num_cores)
    print(f"{num_cores} cores; JAX {jax.__version__}, {torchrec_side.VERSIONS}")
    for workload, optimizer in itertools.product(CONFIGS.value, OPTIMIZERS.value):
        compare(workload, optimizer)
        gc.collect()  # Frees the tables, which reference cycles hold.


if __name__ == "__main__":
    app.run(main)
